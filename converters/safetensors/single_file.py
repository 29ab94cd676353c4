"""One safetensors file."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import container
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source
from ckptfmt.converters.safetensors.metadata import FORMAT_NAME, for_header, with_metadata

SUFFIX = ".safetensors"

CARRIER = Carrier(name=FORMAT_NAME, holds=container.holds, reserved=lambda _: {container.METADATA})


def detect(source: Source) -> bool:
    # There is no magic number. A header is JSON, and far shorter than 2**32 bytes.
    return source.head[4:8] == bytes(4) and source.head[8:].lstrip().startswith(b"{")


def read(source: Source) -> ReadResult:
    metadata, tensors = container.parse(source.blob, container.read_header(source.blob))
    return interpret(source, tensors, metadata, find_manifest(metadata))


def interpret(
    source: Source,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    manifest: bytes | None,
) -> ReadResult:
    """Return the checkpoint that a manifest describes, or else take all tensors for weights."""
    foreign_metadata = {
        key: value
        for key, value in sorted(metadata.items())
        if not key.startswith("ckptfmt.") and not _is_manifest(key, value)
    }
    if manifest is not None and source.use_manifest:
        checkpoint = unpack(source, CARRIER.name, manifest, tensors)
        # Another tool may have edited the metadata beside the manifest.
        return ReadResult.from_manifest(with_metadata(checkpoint, foreign_metadata))
    origin = Origin(CARRIER.name, foreign_metadata) if foreign_metadata else None
    return ReadResult(Checkpoint(weights=tensors, origin=origin))


def find_manifest(metadata: Mapping[str, Any]) -> bytes | None:
    """Return the text of ckptfmt's manifest, if the metadata has one."""
    for key, value in metadata.items():
        if _is_manifest(key, str(value)):
            return str(value).encode()
    return None


def _is_manifest(key: str, value: str) -> bool:
    # Known by its key or by its text, so that damage to one can't make the file look plain.
    return key == container.MANIFEST_KEY or value.startswith('{"ckptfmt":')


def write(checkpoint: Checkpoint, output: Output) -> None:
    packing, metadata = Packing(checkpoint, CARRIER), for_header(checkpoint)
    container.write(
        output.main_file(),
        packing.tensors,
        lambda digests: {**metadata, container.MANIFEST_KEY: packing.manifest(digests).decode()},
    )
