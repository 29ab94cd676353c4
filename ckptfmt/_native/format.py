"""The native format: a sealed safetensors file with a manifest, or a folder of shards."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._native import container, folder_reader, folder_writer, schema, sealed, shards
from ckptfmt._native.packing import NATIVE_FILE, Packing
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage.format import Format
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.temporary import is_draft


def _detect(source: Source) -> bool:
    return sealed.begins(source.head) or folder_reader.detect(source)


def _read(source: Source) -> Checkpoint:
    if source.is_folder or folder_reader.detect(source):
        return folder_reader.read(source)
    blob = source.blob
    if not source.use_manifest:
        return Checkpoint(weights=container.parse(blob, container.read_header(blob))[1])
    metadata, tensors = container.parse(blob, sealed.read_header(blob))
    if shards.DIGESTS_KEY in metadata and container.MANIFEST_KEY not in metadata:
        raise UnsupportedError("this is one shard of a checkpoint; name the folder that it is in")
    return unpack(source, schema.NATIVE, metadata.get(container.MANIFEST_KEY, "").encode(), tensors)


def _write(checkpoint: Checkpoint, output: Output) -> None:
    if output.options.max_shard_size is not None or _stays_a_folder(output):
        folder_writer.enter(output)
        folder_writer.write(checkpoint, output)
        return
    packing = Packing(checkpoint, NATIVE_FILE)
    sealed.write(
        output.main_file(),
        packing.tensors,
        lambda digests: {container.MANIFEST_KEY: packing.manifest(digests).decode()},
    )


def _stays_a_folder(output: Output) -> bool:
    """Whether it replaces a folder of shards, or is the reset of one."""
    path, template = output.path, output.options.template
    if path is None:
        return False
    if template is not None and folder_reader.detect(template):
        return True
    store = store_for(path)
    found = store.facts(path)
    names = list(store.listing(path)) if found and found.is_folder else []
    return folder_reader.is_folder(names) or any(is_draft(own, shards.DRAFTS) for own in names)


FORMAT = Format(
    name=schema.NATIVE,
    suffixes=(".ckptfmt",),
    summary="the native format; also a valid safetensors file",
    detect=_detect,
    read=_read,
    write=_write,
    shards=True,
)
