"""One safetensors file."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.optimizer import is_name
from ckptfmt._native import container
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source

CARRIER = Carrier(
    name="safetensors", holds=container.holds, reserved=lambda _: {container.METADATA}
)


def detect(source: Source) -> bool:
    # There is no magic number. A header is JSON, and far shorter than 2**32 bytes.
    return source.head[4:8] == bytes(4) and source.head[8:].lstrip().startswith(b"{")


def read(source: Source) -> Checkpoint:
    metadata, tensors = container.parse(source.blob, container.read_header(source.blob))
    manifest = find_manifest(metadata)
    if manifest is not None and source.use_manifest:
        return unpack(source, CARRIER.name, manifest, tensors)
    return Checkpoint(weights=tensors, origin=origin(metadata))


def find_manifest(metadata: Mapping[str, Any]) -> bytes | None:
    return next((str(v).encode() for k, v in metadata.items() if _is_manifest(k, str(v))), None)


def _is_manifest(key: str, value: str) -> bool:
    # Known by its key or by its text, so that damage to one can't make the file look plain.
    return key == container.MANIFEST_KEY or value.startswith('{"ckptfmt":')


def origin(metadata: Mapping[str, str]) -> Origin | None:
    theirs = {
        key: value
        for key, value in metadata.items()
        if not key.startswith("ckptfmt.") and not _is_manifest(key, value)
    }
    return Origin(CARRIER.name, dict(sorted(theirs.items()))) if theirs else None


def metadata_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The metadata that a checkpoint came with, and "format", which Accelerate insists on."""
    theirs = layout_of(checkpoint, CARRIER.name).items()
    return {"format": "pt"} | {k: v for k, v in theirs if is_name(k) and is_name(v)}


def write(checkpoint: Checkpoint, output: Output) -> None:
    packing = Packing(checkpoint, CARRIER)
    theirs = metadata_of(checkpoint)
    container.write(
        output.main_file(),
        packing.tensors,
        lambda digests: {**theirs, container.MANIFEST_KEY: packing.manifest(digests).decode()},
    )
