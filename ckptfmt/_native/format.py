"""The native format: a safetensors file with a manifest, and a checksum of its header."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._native import container, schema
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage.checksums import BLANK_DIGEST, is_sealed, seal
from ckptfmt._storage.format import Format
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source

_CHECKSUM_KEY = "ckptfmt.checksum"
_PREFIX = b'{"__metadata__":{"format":"pt","ckptfmt.checksum":"'
_CHECKSUM_AT = container.LENGTH.size + len(_PREFIX)

_CARRIER = Carrier(
    name=schema.NATIVE, holds=container.holds, reserved=lambda _: {container.METADATA}, copies=False
)


def _detect(source: Source) -> bool:
    return source.head.startswith(_PREFIX, container.LENGTH.size)


def _read(source: Source) -> Checkpoint:
    header = container.read_header(source.blob)
    if not source.use_manifest:
        return Checkpoint(weights=container.parse(source.blob, header)[1])
    if not header.startswith(_PREFIX, container.LENGTH.size):
        raise InvalidFileError("the header doesn't begin as a native one", rule="header-prefix")
    if not is_sealed(header, _CHECKSUM_AT):
        raise InvalidFileError(f"the header is damaged. {IF_EDITED}", rule="header-checksum")
    metadata, tensors = container.parse(source.blob, header)
    manifest = metadata.get(container.MANIFEST_KEY, "").encode()
    return unpack(source, _CARRIER.name, manifest, tensors)


def _write(checkpoint: Checkpoint, output: Output) -> None:
    packing = Packing(checkpoint, _CARRIER)

    def metadata(digests: container.Digests | None) -> dict[str, str]:
        manifest = packing.manifest(digests).decode()
        # Accelerate refuses a file without "format".
        return {"format": "pt", _CHECKSUM_KEY: BLANK_DIGEST, container.MANIFEST_KEY: manifest}

    container.write(
        output.main_file(), packing.tensors, metadata, lambda header: seal(header, _CHECKSUM_AT)
    )


FORMAT = Format(
    name=schema.NATIVE,
    suffixes=(".ckptfmt",),
    summary="the native format; also a valid safetensors file",
    detect=_detect,
    read=_read,
    write=_write,
)
