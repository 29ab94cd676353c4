"""The safetensors container, streamed.

The library's writer needs every tensor in memory, and scrambles transposed arrays.
"""

import struct
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import msgspec

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob
from ckptfmt._model.collector import gc_paused
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, checked_shape, has_whole_rows
from ckptfmt._native import strict_json
from ckptfmt._storage.drafts import TemporaryFile
from ckptfmt._storage.pump import end_to_end, pump

METADATA = "__metadata__"
MANIFEST_KEY = "ckptfmt.manifest"
LENGTH = struct.Struct("<Q")
ALIGNMENT = 64

CODES = {
    DType.BOOL: "BOOL",
    DType.INT8: "I8",
    DType.INT16: "I16",
    DType.INT32: "I32",
    DType.INT64: "I64",
    DType.UINT8: "U8",
    DType.UINT16: "U16",
    DType.UINT32: "U32",
    DType.UINT64: "U64",
    DType.FLOAT4_E2M1FN: "F4",
    DType.FLOAT8_E4M3FN: "F8_E4M3",
    DType.FLOAT8_E4M3FNUZ: "F8_E4M3FNUZ",
    DType.FLOAT8_E5M2: "F8_E5M2",
    DType.FLOAT8_E5M2FNUZ: "F8_E5M2FNUZ",
    DType.FLOAT8_E8M0FNU: "F8_E8M0",
    DType.BFLOAT16: "BF16",
    DType.FLOAT16: "F16",
    DType.FLOAT32: "F32",
    DType.FLOAT64: "F64",
    DType.COMPLEX64: "C64",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}

Digests = Mapping[str, str]
_Metadata: Any = dict[str, str] | None


class HeaderTooLargeError(UnsupportedError):
    """What is to be written needs several files. Nothing has been written to this one."""


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def holds(tensor: Tensor) -> bool:
    """Return whether safetensors can store a tensor as it is."""
    return tensor.dtype in CODES and has_whole_rows(tensor)


def read_header(blob: Blob) -> bytes:
    """Return the start of a file: the header's length, and its JSON text."""
    if blob.size >= LENGTH.size:
        (length,) = LENGTH.unpack(blob.read(0, LENGTH.size))
        if length <= min(limits.HEADER_BYTES, blob.size - LENGTH.size):
            return bytes(blob.read(0, LENGTH.size + length))
    raise InvalidFileError(
        f"the header is longer than the file, or than {limits.HEADER_BYTES:,} bytes; "
        "the file is cut short or damaged",
        rule="header-size",
    )


def parse(blob: Blob, header: bytes) -> tuple[dict[str, str], dict[str, Tensor]]:
    """Return the metadata, and the tensors in the header's order."""
    return _parse(blob, header)[:2]


def parse_with_offsets(
    blob: Blob, header: bytes
) -> tuple[dict[str, str], dict[str, Tensor], dict[str, int]]:
    """Return what `parse` does, and each tensor's offset in the file."""
    metadata, tensors, entries = _parse(blob, header)
    offsets = {key: len(header) + entry.data_offsets[0] for key, entry in entries.items()}
    return metadata, tensors, offsets


def _parse(
    blob: Blob, header: bytes
) -> tuple[dict[str, str], dict[str, Tensor], dict[str, _Entry]]:
    members = strict_json.decode(
        header[LENGTH.size :], dict[str, msgspec.Raw], "the header", "header-json"
    )
    metadata = strict_json.decode(
        bytes(members.pop(METADATA, b"null")), _Metadata, "the metadata", "header-json"
    )
    entries = strict_json.decode(
        msgspec.json.encode(members), dict[str, _Entry], "the header", "header-json"
    )
    with gc_paused(len(entries)):
        _check_layout(entries, blob.size - len(header))
        return metadata or {}, _tensors(blob, len(header), entries), entries


def _tensors(blob: Blob, start: int, entries: Mapping[str, _Entry]) -> dict[str, Tensor]:
    """Make the lazy tensors, whose data begins at `start`. Each dtype and shape is checked once."""
    tensors = {}
    forms: dict[tuple[str, Shape], tuple[DType, Shape, int]] = {}
    for name, entry in entries.items():
        if (form := forms.get((entry.dtype, entry.shape))) is None:
            form = forms[entry.dtype, entry.shape] = _form(name, entry)
        dtype, shape, size = form
        begin, end = entry.data_offsets
        if end - begin != size:
            raise InvalidFileError(
                f"tensor {name!r} has {end - begin} bytes, but {dtype}{list(shape)} takes {size}",
                rule="tensor-size",
            )
        tensors[name] = Tensor._unchecked(dtype, shape, blob.window(start + begin, size))
    return tensors


def _form(name: str, entry: _Entry) -> tuple[DType, Shape, int]:
    """Return an entry's dtype, its shape and the number of bytes that they call for."""
    dtype = _DTYPES.get(entry.dtype)
    if dtype is None:
        raise InvalidFileError(
            f"tensor {name!r} has the unknown dtype {entry.dtype!r}", rule="tensor-dtype"
        )
    shape = checked_shape(entry.shape, name)
    if prod(shape) * dtype.bits % 8:
        raise InvalidFileError(
            f"tensor {name!r} is {dtype}{list(shape)}, which ends within a byte", rule="tensor-size"
        )
    return dtype, shape, dtype.nbytes(shape)


def _check_layout(entries: Mapping[str, _Entry], size: int) -> None:
    """Raise unless the tensors cover the data exactly."""
    position = 0
    for begin, end in sorted(entry.data_offsets for entry in entries.values()):
        if begin != position or end < begin:
            raise InvalidFileError(
                f"tensors overlap or leave a gap at data byte {position}", rule="data-layout"
            )
        position = end
    if position != size:
        cause = "is cut short" if size < position else "has bytes added at its end"
        raise InvalidFileError(
            f"the tensors take {position:,} bytes and there are {size:,}; the file {cause}",
            rule="data-layout",
        )


def write(
    file: TemporaryFile,
    tensors: Mapping[str, Tensor],
    metadata: Callable[[Digests | None], Mapping[str, str]],
) -> Digests:
    """Write the data, and then the header, so that an unfinished file has none.

    `metadata` is called before and after the digests are known, and must keep its length.
    """
    header, digests = write_data(file, tensors, metadata)
    file.write_at(0, header)
    return digests


def write_data(
    file: TemporaryFile,
    tensors: Mapping[str, Tensor],
    metadata: Callable[[Digests | None], Mapping[str, str]],
) -> tuple[bytes, Digests]:
    """Write the data after room for the header, and return that header and the digests."""
    keys, header = lay_out(tensors, metadata)
    start = len(header(None))
    if start - LENGTH.size > limits.HEADER_BYTES:
        raise HeaderTooLargeError(
            f"the header would take {start:,} bytes, over the limit of {limits.HEADER_BYTES:,}; "
            "write to a path that ends in .ckptfmt, which can become a folder"
        )
    with gc_paused(len(keys)):
        placed = end_to_end(start, [tensors[key]._blob for key in keys])
    digests = {key: sums.digests for key, sums in zip(keys, pump(file, placed), strict=True)}
    return header(digests), digests


def lay_out(
    tensors: Mapping[str, Tensor], metadata: Callable[[Digests | None], Mapping[str, str]]
) -> tuple[list[str], Callable[[Digests | None], bytes]]:
    """Return the keys in the order of their data, and a function from digests to the header."""
    # Wide types go first, so that every tensor is aligned without a gap.
    keys = sorted(tensors, key=lambda key: -tensors[key]._dtype.bits)
    entries: dict[str, _Entry | None] = dict.fromkeys(tensors)
    end = 0
    with gc_paused(len(keys)):
        for key in keys:
            tensor = tensors[key]
            begin, end = end, end + tensor._blob.size
            entries[key] = _Entry(CODES[tensor._dtype], tensor._shape, (begin, end))
    # The entries are encoded once, as the JSON that follows the metadata.
    listed = b"," + msgspec.json.encode(entries)[1:] if entries else b"}"
    del entries

    def header(digests: Digests | None) -> bytes:
        opening = msgspec.json.encode({METADATA: metadata(digests)})[:-1]
        padding = -(LENGTH.size + len(opening) + len(listed)) % ALIGNMENT
        length = LENGTH.pack(len(opening) + len(listed) + padding)
        return b"".join((length, opening, listed, b" " * padding))

    return keys, header
