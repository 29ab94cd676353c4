"""A reader of flax's MessagePack that leaves the data of arrays in the file.

The msgpack library would read each array whole, and cannot say where it lies.
"""

import os
import struct
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, Joined, mapped
from ckptfmt._model.dtypes import BY_NAME, DType, pack_bits
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UnsupportedError
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._model.tree import ATOMS, Path, path_text
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import parsing

# Extension types. Only Orbax writes the last.
ARRAY, COMPLEX, SCALAR, _TUPLE = 1, 2, 3, 4
# The key that marks a dict as one array, cut into chunks.
CHUNKED = "__msgpack_chunked_array__"
# In Orbax's tree, this and a name stand for an array that is stored apart.
ORBAX_PLACEHOLDER = "PLACEHOLDER://"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# A first byte → what it starts, and the layout of the number or the length that follows.
_HEADS = {
    first_byte + index: (kind, struct.Struct(f">{code}"))
    for kind, first_byte, codes in [
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("atom", 0xCA, "fdBHIQbhiq"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for index, code in enumerate(codes)
}
# Detection gives up on a file that has no array among so many values.
_VALUES_BEFORE_AN_ARRAY = 100_000
_LONGEST_DTYPE_NAME = 63


class Decoded(NamedTuple):
    """A file's tree, in which arrays are lazy tensors.

    Attributes:
        chunk_bytes: the size at which its large arrays were cut; 0 if none was.
    """

    tree: Any
    chunk_bytes: int


class _ArrayHeader(NamedTuple):
    """What comes before an array's data, unchecked."""

    shape: list[Any]
    dtype: str
    nbytes: int


def decode(blob: Blob) -> Decoded:
    """Read the one tree that a file consists of."""
    with parsing("the MessagePack tree"):
        return _Decoder(blob).decode()


def holds_an_array(blob: Blob) -> bool:
    """Tell whether a file is MessagePack with an array of flax's in it. There is no signature."""
    try:
        return _Decoder(blob).finds_an_array()
    except CheckpointError:
        return False


def item_bytes(dtype: DType) -> int:
    """Return an element's size in the file, where a narrow one has a byte to itself."""
    return max(1, dtype.bits // 8)


class _Decoder:
    """Reads one file from its start. A `path` is that of the value at hand, for messages."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._file = as_file(blob)
        self._chunk_bytes = 0

    def decode(self) -> Decoded:
        tree = self._read_value(())
        self._expect_end(self._blob.size, ())
        return Decoded(tree, self._chunk_bytes)

    def finds_an_array(self) -> bool:
        """Pass over values up to the first with an array's code, and tell whether it is one."""
        values_left = 1
        for _ in range(_VALUES_BEFORE_AN_ARRAY):
            kind, size = self._read_head()
            values_left -= 1
            if kind == "extension" and self._read(1)[0] in (ARRAY, SCALAR):
                end = self._file.tell() + size
                header = self._read_array_header(())
                return bool(self._file.tell() + header.nbytes == end)
            if kind in ("text", "bytes", "extension"):
                self._file.seek(size, os.SEEK_CUR)
            elif kind == "map":
                values_left += 2 * size
            elif kind == "list":
                values_left += size
            if not values_left:
                break
        return False

    def _read(self, size: int) -> bytes:
        if size > self._blob.size - self._file.tell():
            raise InvalidFileError("the MessagePack tree is cut short or damaged")
        return self._file.read(size)

    def _read_head(self) -> tuple[str, Any]:
        """Return the kind of the next value, and an atom's value or any other's length."""
        byte = self._read(1)[0]
        if byte < 0x80:
            return "atom", byte
        if byte < 0x90:
            return "map", byte & 0x0F
        if byte < 0xA0:
            return "list", byte & 0x0F
        if byte < 0xC0:
            return "text", byte & 0x1F
        if byte >= 0xE0:
            return "atom", byte - 256
        if byte in _CONSTANTS:
            return "atom", _CONSTANTS[byte]
        if 0xD4 <= byte <= 0xD8:
            return "extension", 1 << (byte - 0xD4)
        if byte not in _HEADS:
            raise InvalidFileError(f"no MessagePack value starts with the byte {byte:#x}")
        kind, layout = _HEADS[byte]
        return kind, layout.unpack(self._read(layout.size))[0]

    def _read_value(self, path: Path) -> Any:
        if len(path) > limits.NESTING:
            raise UnsupportedError(f"the tree is nested more than {limits.NESTING} deep")
        kind, number = self._read_head()
        match kind:
            case "text":
                return self._read(number).decode()
            case "bytes":
                return self._read(number)
            case "list":
                return [self._read_value((*path, index)) for index in range(number)]
            case "map":
                return self._read_map(number, path)
            case "extension":
                return self._read_extension(number, path)
        return number

    def _read_map(self, length: int, path: Path) -> Any:
        node = {}
        for _ in range(length):
            key = self._read_value((*path, "key"))
            # A NaN is unequal to itself, and so could never be looked up.
            if type(key) not in ATOMS or key != key or key in node:
                raise InvalidFileError(f"{path_text(path)!r} has a repeated or impossible key")
            node[key] = self._read_value((*path, key))
        return self._join_chunks(node, path) if CHUNKED in node else node

    def _read_extension(self, size: int, path: Path) -> Any:
        code = self._read(1)[0]
        end = self._file.tell() + size
        value: Any
        if code in (ARRAY, SCALAR):
            value = self._read_array(path)
            if code == SCALAR and not value.ndim:
                value = value.numpy()[()]
        elif code == COMPLEX:
            value = complex(*self._read_value((*path, "parts")))
        elif code == _TUPLE:
            value = self._read_value((*path, "parts"))
        else:
            raise UnsupportedError(f"{path_text(path)!r} is of the unknown extension type {code}")
        self._expect_end(end, path)
        return value

    def _expect_end(self, end: int, path: Path) -> None:
        if self._file.tell() != end:
            what = repr(path_text(path)) if path else "the tree"
            raise InvalidFileError(f"{what} ends at byte {self._file.tell()}, and not at {end}")

    def _read_array_header(self, path: Path) -> _ArrayHeader:
        """Read a list of shape, dtype and bytes, up to where those bytes start."""

        def expect(expected_kind: str) -> Any:
            kind, number = self._read_head()
            if kind != expected_kind:
                raise _malformed_array(path)
            return number

        if expect("list") != 3:
            raise _malformed_array(path)
        rank = expect("list")
        if rank > limits.RANK:
            raise _malformed_array(path)
        shape = [expect("atom") for _ in range(rank)]
        name_length = expect("text")
        if name_length > _LONGEST_DTYPE_NAME:
            raise _malformed_array(path)
        dtype = self._read(name_length).decode(errors="replace")
        return _ArrayHeader(shape, dtype, expect("bytes"))

    def _read_array(self, path: Path) -> Tensor:
        name = path_text(path)
        header = self._read_array_header(path)
        shape = checked_shape(header.shape, name)
        if header.dtype not in BY_NAME:
            raise UnsupportedError(f"array {name!r} has the unknown dtype {header.dtype!r}")
        dtype = BY_NAME[header.dtype]
        if header.nbytes != prod(shape) * item_bytes(dtype):
            raise InvalidFileError(
                f"array {name!r} has {header.nbytes} bytes, unlike {dtype}{list(shape)}"
            )
        data = self._blob.window(self._file.tell(), header.nbytes)
        self._file.seek(header.nbytes, os.SEEK_CUR)
        if dtype.bits < 8:
            data = mapped(
                data, dtype.nbytes(shape), lambda chunk: pack_bits(np.asarray(chunk), dtype.bits)
            )
        return Tensor._lazy(dtype, shape, data)

    def _join_chunks(self, node: dict[Any, Any], path: Path) -> Tensor:
        shape = checked_shape(_numbered_items(node["shape"]), path_text(path))
        chunks = _numbered_items(node["chunks"])
        dtype = chunks[0].dtype
        are_alike = all(type(chunk) is Tensor and chunk.dtype == dtype for chunk in chunks)
        # Packed chunks can be joined only if they end where a byte does.
        if not are_alike or any(chunk.size * dtype.bits % 8 for chunk in chunks[:-1]):
            raise InvalidFileError(f"the chunks of array {path_text(path)!r} don't fit together")
        self._chunk_bytes = max(self._chunk_bytes, chunks[0].size * item_bytes(dtype))
        return Tensor._lazy(dtype, shape, Joined([chunk._blob for chunk in chunks]))


def _malformed_array(path: Path) -> InvalidFileError:
    return InvalidFileError(f"array {path_text(path)!r} lacks its shape, dtype or data")


def _numbered_items(node: dict[str, Any]) -> list[Any]:
    """Return the items of a tuple, which flax stores as a dict keyed "0", "1" and so on."""
    return [node[str(index)] for index in range(len(node))]
