"""The native format: a sealed safetensors file with a manifest, or a folder of shards."""

from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._native import container, folder_reader, folder_writer, schema, sealed, shards
from ckptfmt._native.packing import NATIVE_FILE, Packing
from ckptfmt._native.sharing import Sharing
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage.drafts import is_draft
from ckptfmt._storage.files import FileBlob, Unwatched
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for


def _detect(source: Source) -> bool:
    return sealed.begins(source.head) or folder_reader.detect(source)


def _read(source: Source) -> ReadResult:
    if source.is_folder or folder_reader.detect(source):
        result = ReadResult.from_manifest(folder_reader.read(source))
        return replace(result, rewrite=_rewrite_folder)
    blob = source.blob
    if not source.use_manifest:
        _, tensors = container.parse(blob, container.read_header(blob))
        return ReadResult(Checkpoint(weights=tensors))
    header = sealed.read_header(blob)
    if source.verify and isinstance(blob, FileBlob):
        blob = Unwatched(blob)  # The look would add a sixth to the time of a tiny tensor.
    metadata, tensors = container.parse(blob, header)
    if shards.DIGESTS_KEY in metadata and container.MANIFEST_KEY not in metadata:
        raise UnsupportedError("this is one shard of a checkpoint; name the folder that it is in")
    manifest = metadata.get(container.MANIFEST_KEY, "").encode()
    return ReadResult.from_manifest(unpack(source, schema.NATIVE, manifest, tensors))


def _write(checkpoint: Checkpoint, output: Output) -> None:
    if output.options.max_shard_size is None and not _replaces_shards(output):
        try:
            _write_file(checkpoint, output)
            return
        except container.HeaderTooLargeError:
            if output.path is None:
                raise
    write_folder(checkpoint, output)


def _rewrite_folder(checkpoint: Checkpoint, output: Output) -> None:
    """Write the reset of a folder, which stays one unless it goes to a stream."""
    if output.path is None:
        _write(checkpoint, output)
    else:
        write_folder(checkpoint, output)


def write_folder(checkpoint: Checkpoint, output: Output, sharing: Sharing | None = None) -> None:
    """Write a folder of shards, of which some may be those of an earlier folder."""
    folder_writer.enter(output)
    folder_writer.write(checkpoint, output, sharing=sharing)


def _write_file(checkpoint: Checkpoint, output: Output) -> None:
    packing = Packing(checkpoint, NATIVE_FILE)
    sealed.write(
        output.main_file(),
        packing.tensors,
        lambda digests: {container.MANIFEST_KEY: packing.manifest(digests).decode()},
    )


def _replaces_shards(output: Output) -> bool:
    """Return whether the destination is a folder of shards, or what a killed save left of one."""
    if output.path is None:
        return False
    store = store_for(output.path)
    info = store.stat(output.path)
    if info is None or not info.is_folder:
        return False
    names = list(store.list(output.path))
    return folder_reader.is_folder(names) or any(is_draft(name, shards.DRAFTS) for name in names)


FORMAT = Format(
    name=schema.NATIVE,
    suffixes=(".ckptfmt",),
    summary="the native format; also a valid safetensors file",
    detect=_detect,
    read=_read,
    write=_write,
    metadata="kept",
    shards=True,
)
