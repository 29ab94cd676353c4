"""A safetensors file whose header has a checksum: a native file, or a shard."""

from collections.abc import Callable, Mapping

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import container
from ckptfmt._native.unpacking import IF_EDITED
from ckptfmt._storage.checksums import BLANK_DIGEST, DIGEST_LENGTH, is_sealed, seal
from ckptfmt._storage.drafts import TemporaryFile

# Accelerate refuses a file without "format".
_OPENING = {"format": "pt", "ckptfmt.checksum": BLANK_DIGEST}
_PREFIX = b'{"__metadata__":{"format":"pt","ckptfmt.checksum":"'
_CHECKSUM_AT = container.LENGTH.size + len(_PREFIX)


def begins(head: bytes) -> bool:
    """Return whether a file starts as a sealed one does."""
    return head.startswith(_PREFIX, container.LENGTH.size)


def checksum_of(header: bytes) -> str:
    return header[_CHECKSUM_AT : _CHECKSUM_AT + DIGEST_LENGTH].decode()


def read_header(blob: Blob) -> bytes:
    """Return a file's header, if it matches its checksum."""
    header = container.read_header(blob)
    if not begins(header):
        raise InvalidFileError("the header doesn't begin as a native one", rule="header-prefix")
    if not is_sealed(header, _CHECKSUM_AT):
        raise InvalidFileError(f"the header is damaged. {IF_EDITED}", rule="header-checksum")
    return header


def header_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """Return the sealed header that `write` would give a file."""
    _, header = container.lay_out(tensors, lambda _: {**_OPENING, **metadata})
    return seal(header(None), _CHECKSUM_AT)


def write(
    file: TemporaryFile,
    tensors: Mapping[str, Tensor],
    metadata: Callable[[container.Digests | None], Mapping[str, str]],
) -> bytes:
    """Write a file as `container.write` does, and return its sealed header."""
    header, _ = container.write_data(
        file, tensors, lambda digests: {**_OPENING, **metadata(digests)}
    )
    header = seal(header, _CHECKSUM_AT)
    file.write_at(0, header)
    return header
