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
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.tensor import Tensor, checked_shape, has_whole_rows
from ckptfmt._native import strict_json
from ckptfmt._storage.pump import end_to_end, pump
from ckptfmt._storage.temporary import TemporaryFile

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


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def holds(tensor: Tensor) -> bool:
    return tensor.dtype in CODES and has_whole_rows(tensor)


def read_header(blob: Blob) -> bytes:
    """The length and the JSON text."""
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
    """The metadata, and the tensors in the header's order."""
    return parse_with_offsets(blob, header)[:2]


def parse_with_offsets(
    blob: Blob, header: bytes
) -> tuple[dict[str, str], dict[str, Tensor], dict[str, int]]:
    members = strict_json.decode(
        header[LENGTH.size :], dict[str, msgspec.Raw], "the header", "header-json"
    )
    metadata = strict_json.decode(
        bytes(members.pop(METADATA, b"null")), _Metadata, "the metadata", "header-json"
    )
    entries = strict_json.decode(
        msgspec.json.encode(members), dict[str, _Entry], "the header", "header-json"
    )
    _check_layout(entries, blob.size - len(header))
    tensors = {}
    for name, entry in entries.items():
        dtype = _DTYPES.get(entry.dtype)
        if dtype is None:
            raise InvalidFileError(
                f"tensor {name!r} has the unknown dtype {entry.dtype!r}", rule="tensor-dtype"
            )
        shape = checked_shape(entry.shape, name)
        begin, end = entry.data_offsets
        if prod(shape) * dtype.bits % 8:
            raise InvalidFileError(
                f"tensor {name!r} is {dtype}{list(shape)}, which ends within a byte",
                rule="tensor-size",
            )
        if end - begin != dtype.nbytes(shape):
            raise InvalidFileError(
                f"tensor {name!r} has {end - begin} bytes, but {dtype}{list(shape)} takes "
                f"{dtype.nbytes(shape)}",
                rule="tensor-size",
            )
        tensors[name] = Tensor._lazy(dtype, shape, blob.window(len(header) + begin, end - begin))
    offsets = {name: len(header) + entry.data_offsets[0] for name, entry in entries.items()}
    return metadata or {}, tensors, offsets


def _check_layout(entries: Mapping[str, _Entry], size: int) -> None:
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
    """Leaves room for the header, and returns it."""
    # Wide types go first, so that every tensor is aligned without a gap.
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.bits)
    placed = end_to_end(0, [tensors[key]._blob for key in keys])
    spans = {key: (at, at + blob.size) for key, (at, blob) in zip(keys, placed, strict=True)}
    entries = {k: _Entry(CODES[t.dtype], t.shape, spans[k]) for k, t in tensors.items()}

    def header(digests: Digests | None) -> bytes:
        text = msgspec.json.encode({METADATA: metadata(digests), **entries})
        text += b" " * (-(LENGTH.size + len(text)) % ALIGNMENT)
        return LENGTH.pack(len(text)) + text

    start = len(header(None))
    if start - LENGTH.size > limits.HEADER_BYTES:
        raise UnsupportedError(
            f"the header would take {start:,} bytes, over the limit of {limits.HEADER_BYTES:,}; "
            "keep bulky state as arrays, not as lists"
        )
    sums = pump(file, [(start + offset, blob) for offset, blob in placed])
    digests = {key: own.digests for key, own in zip(keys, sums, strict=True)}
    return header(digests), digests
