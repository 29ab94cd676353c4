"""Walking MessagePack, and leaving the data of arrays in the file.

The msgpack library would read each array whole, and cannot say where it lies.
"""

import os
import struct
from math import prod
from typing import Any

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
CHUNKED = "__msgpack_chunked_array__"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# A first byte → what it starts, and the layout of the number or the length that follows.
_HEADS = {
    first + index: (kind, struct.Struct(f">{code}"))
    for kind, first, codes in [
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("atom", 0xCA, "fdBHIQbhiq"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for index, code in enumerate(codes)
}
_VALUES_BEFORE_AN_ARRAY = 100_000


class Decoder:
    """Reads one tree.

    Attributes:
        chunk_bytes: the size at which the file's large arrays were cut; 0 if none was.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob, self._file = blob, as_file(blob)
        self.chunk_bytes = 0

    def tree(self) -> Any:
        with parsing("the MessagePack tree"):
            tree = self._value(())
            self._expect_end(self._blob.size, ())
        return tree

    def find_array(self) -> bool:
        """Pass over values up to the first extension, and tell whether it is flax's array."""
        pending = 1
        for _ in range(_VALUES_BEFORE_AN_ARRAY):
            kind, size = self._head()
            if kind == "extension":
                end = self._file.tell() + 1 + size
                if self._take(1)[0] in (ARRAY, SCALAR):
                    return bool(self._array_header(())[2] + self._file.tell() == end)
            if kind in ("text", "bytes", "extension"):
                self._file.seek(size, os.SEEK_CUR)
            elif kind in ("map", "list"):
                pending += 2 * size if kind == "map" else size
            pending -= 1
            if not pending:
                break
        return False

    def _take(self, size: int) -> bytes:
        if size > self._blob.size - self._file.tell():
            raise InvalidFileError("the MessagePack tree is cut short or damaged")
        return self._file.read(size)

    def _head(self) -> tuple[str, Any]:
        """The kind of the next value, and an atom's value or any other's length."""
        byte = self._take(1)[0]
        if byte < 0x80 or byte >= 0xE0:
            return "atom", byte - 256 * (byte >= 0xE0)
        if byte < 0xA0:
            return "map" if byte < 0x90 else "list", byte & 0x0F
        if byte < 0xC0:
            return "text", byte & 0x1F
        if byte in _CONSTANTS:
            return "atom", _CONSTANTS[byte]
        if 0xD4 <= byte <= 0xD8:
            return "extension", 1 << (byte - 0xD4)
        if byte not in _HEADS:
            raise InvalidFileError(f"no MessagePack value starts with the byte {byte:#x}")
        kind, layout = _HEADS[byte]
        return kind, layout.unpack(self._take(layout.size))[0]

    def _value(self, path: Path) -> Any:
        if len(path) > limits.NESTING:
            raise UnsupportedError(f"the tree is nested more than {limits.NESTING} deep")
        kind, size = self._head()
        match kind:
            case "text":
                return self._take(size).decode()
            case "bytes":
                return self._take(size)
            case "list":
                return [self._value((*path, index)) for index in range(size)]
            case "map":
                return self._map(size, path)
            case "extension":
                return self._extension(size, path)
        return size

    def _map(self, size: int, path: Path) -> Any:
        node = {}
        for _ in range(size):
            key = self._value((*path, "key"))
            if type(key) not in ATOMS or key != key or key in node:
                raise InvalidFileError(f"{path_text(path)!r} has a repeated or impossible key")
            node[key] = self._value((*path, key))
        return self._unchunked(node, path) if CHUNKED in node else node

    def _extension(self, size: int, path: Path) -> Any:
        code = self._take(1)[0]
        end = self._file.tell() + size
        value: Any
        if code in (ARRAY, SCALAR):
            value = self._array(path)
            if code == SCALAR and not value.ndim:
                value = value.numpy()[()]
        elif code in (COMPLEX, _TUPLE):
            parts = self._value((*path, "parts"))
            value = complex(*parts) if code == COMPLEX else parts
        else:
            raise UnsupportedError(f"{path_text(path)!r} is of the unknown extension type {code}")
        self._expect_end(end, path)
        return value

    def _expect_end(self, end: int, path: Path) -> None:
        if self._file.tell() != end:
            what = repr(path_text(path)) if path else "the tree"
            raise InvalidFileError(f"{what} ends at byte {self._file.tell()}, and not at {end}")

    def _array_header(self, path: Path) -> tuple[list[Any], str, int]:
        if self._head() == ("list", 3):
            kind, rank = self._head()
            if kind == "list" and rank <= limits.RANK:
                shape = [self._head() for _ in range(rank)]
                kind, length = self._head()
                if kind == "text" and length < 64 and all(kind == "atom" for kind, _ in shape):
                    name = self._take(length).decode(errors="replace")
                    kind, size = self._head()
                    if kind == "bytes":
                        return [length for _, length in shape], name, size
        raise InvalidFileError(f"array {path_text(path)!r} lacks its shape, dtype or data")

    def _array(self, path: Path) -> Tensor:
        lengths, name, size = self._array_header(path)
        shape = checked_shape(lengths, path_text(path))
        if name not in BY_NAME:
            raise UnsupportedError(f"array {path_text(path)!r} has the unknown dtype {name!r}")
        dtype = BY_NAME[name]
        if size != prod(shape) * item_bytes(dtype):
            raise InvalidFileError(
                f"array {path_text(path)!r} has {size} bytes, unlike {dtype}{list(shape)}"
            )
        data = self._blob.window(self._file.tell(), size)
        self._file.seek(size, os.SEEK_CUR)
        if dtype.bits < 8:
            data = mapped(
                data, dtype.nbytes(shape), lambda chunk: pack_bits(np.asarray(chunk), dtype.bits)
            )
        return Tensor._lazy(dtype, shape, data)

    def _unchunked(self, node: dict[Any, Any], path: Path) -> Tensor:
        lengths, parts = (
            [node[key][str(index)] for index in range(len(node[key]))]
            for key in ("shape", "chunks")
        )
        shape, dtype = checked_shape(lengths, path_text(path)), parts[0].dtype
        are_whole = all(part.size * dtype.bits % 8 == 0 for part in parts[:-1])
        if not are_whole or any(type(part) is not Tensor or part.dtype != dtype for part in parts):
            raise InvalidFileError(f"the chunks of array {path_text(path)!r} don't fit together")
        self.chunk_bytes = max(self.chunk_bytes, parts[0].size * item_bytes(dtype))
        return Tensor._lazy(dtype, shape, Joined([part._blob for part in parts]))


def item_bytes(dtype: DType) -> int:
    """As in NumPy, a narrow element has a byte to itself."""
    return max(1, dtype.bits // 8)


def holds_an_array(blob: Blob) -> bool:
    try:
        return Decoder(blob).find_array()
    except CheckpointError:
        return False
