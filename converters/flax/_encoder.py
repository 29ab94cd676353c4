"""A tree as the bytes that flax would write, with the data of its arrays still to be fetched.

The msgpack library packs all but the arrays, each of which it would need whole in memory.
"""

import struct
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ckptfmt._model.blob import Blob, InMemory, mapped
from ckptfmt._model.dtypes import DType, from_numpy, unpack_bits
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import ATOMS, Path, path_text
from ckptfmt._storage.loss import Loss
from ckptfmt.converters.flax.decoder import ARRAY, CHUNKED, COMPLEX, SCALAR, item_bytes

# MessagePack's first bytes for bytes and for an extension, whose length then takes one byte.
_BIN_8, _EXT_8 = 0xC4, 0xC7
# The size of an extension → a first byte that says so by itself.
_FIXED_EXTENSIONS = {1: 0xD4, 2: 0xD5, 4: 0xD6, 8: 0xD7, 16: 0xD8}
# An extension is under 4 GiB, with its array's shape and dtype.
_LARGEST_DATA = 2**32 - 2**10


class Encoded(NamedTuple):
    """A tree in MessagePack.

    Attributes:
        parts: the file's bytes, in order.
        lost: the values that it cannot hold. None is in their place.
    """

    parts: list[Blob]
    lost: list[Loss]


def encode(tree: Any, chunk_bytes: int) -> Encoded:
    """Encode a tree as flax does, cutting each array of over `chunk_bytes` into chunks."""
    return _Encoder(chunk_bytes).encode(tree)


class _Encoder:
    """Encodes one tree."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._packer = msgpack.Packer()
        # The bytes since the last array's data.
        self._pending = bytearray()
        self._parts: list[Blob] = []
        self._lost: list[Loss] = []

    def encode(self, tree: Any) -> Encoded:
        self._add(tree, (), may_chunk=True)
        self._flush()
        return Encoded(self._parts, self._lost)

    def _add(self, value: Any, path: Path, *, may_chunk: bool) -> None:
        if isinstance(value, Tensor):
            self._add_array(value, ARRAY, path, may_chunk=may_chunk)
        elif isinstance(value, np.ndarray | np.generic) and from_numpy(value.dtype):
            code = ARRAY if isinstance(value, np.ndarray) else SCALAR
            self._add_array(Tensor(value), code, path, may_chunk=may_chunk)
        elif isinstance(value, dict) and CHUNKED not in value and all(map(_is_atom, value)):
            self._pending += self._packer.pack_map_header(len(value))
            for key, child in value.items():
                self._pack(key)
                self._add(child, (*path, key), may_chunk=may_chunk)
        elif type(value) is tuple:
            self._add(_numbered(value), path, may_chunk=may_chunk)
        elif type(value) is list:
            self._pending += self._packer.pack_array_header(len(value))
            for index, child in enumerate(value):
                # flax doesn't look for chunks within a list.
                self._add(child, (*path, index), may_chunk=False)
        elif type(value) is complex:
            parts = self._packer.pack([value.real, value.imag])
            self._pending += _extension_head(COMPLEX, len(parts)) + parts
        elif _is_atom(value):
            self._pack(value)
        else:
            self._lose(f"{path_text(path)}, a {type(value).__name__} that flax cannot store")

    def _add_array(self, tensor: Tensor, code: int, path: Path, *, may_chunk: bool) -> None:
        data = _as_in_numpy(tensor)
        if may_chunk and tensor.ndim and data.size > self._chunk_bytes:
            self._add_chunks(code, tensor.shape, tensor.dtype, data)
        elif data.size > _LARGEST_DATA:
            self._lose(f"{path_text(path)}, an array of over 4 GiB within a list")
        else:
            self._add_extension(code, tensor.shape, tensor.dtype, data)

    def _add_chunks(self, code: int, shape: Shape, dtype: DType, data: Blob) -> None:
        """Add an array as a dict of a mark, its shape and its flat chunks."""
        width = item_bytes(dtype)
        chunk_size = max(1, self._chunk_bytes // width) * width
        starts = range(0, data.size, chunk_size)
        self._pending += self._packer.pack_map_header(3)
        self._pack(CHUNKED, True, "shape", _numbered(shape), "chunks")
        self._pending += self._packer.pack_map_header(len(starts))
        for index, start in enumerate(starts):
            chunk = data.window(start, min(chunk_size, data.size - start))
            self._pack(str(index))
            self._add_extension(code, (chunk.size // width,), dtype, chunk)

    def _add_extension(self, code: int, shape: Shape, dtype: DType, data: Blob) -> None:
        """Add an array as an extension, which holds a list of its shape, dtype and bytes."""
        header = self._packer.pack_array_header(3)
        header += self._packer.pack(shape) + self._packer.pack(dtype.value)
        header += _sized_head(_BIN_8, data.size)
        self._pending += _extension_head(code, len(header) + data.size) + header
        self._flush()
        self._parts.append(data)

    def _lose(self, text: str) -> None:
        self._lost.append(Loss(text))
        self._pack(None)

    def _pack(self, *values: Any) -> None:
        for value in values:
            self._pending += self._packer.pack(value)

    def _flush(self) -> None:
        self._parts.append(InMemory(bytes(self._pending)))
        self._pending.clear()


def _is_atom(value: Any) -> bool:
    """Tell whether MessagePack has a type of its own for a value that holds no others."""
    if type(value) is int:
        return -(2**63) <= value < 2**64
    if type(value) is str:
        return is_name(value)
    return type(value) in ATOMS


def _numbered(items: tuple[Any, ...]) -> dict[str, Any]:
    """Return a tuple as flax stores it."""
    return {str(index): item for index, item in enumerate(items)}


def _sized_head(first_byte: int, size: int) -> bytes:
    """Return the shortest of a type's three heads, whose lengths take one, two and four bytes."""
    if size < 2**8:
        return struct.pack(">BB", first_byte, size)
    if size < 2**16:
        return struct.pack(">BH", first_byte + 1, size)
    return struct.pack(">BI", first_byte + 2, size)


def _extension_head(code: int, size: int) -> bytes:
    if size in _FIXED_EXTENSIONS:
        return bytes([_FIXED_EXTENSIONS[size], code])
    return _sized_head(_EXT_8, size) + bytes([code])


def _as_in_numpy(tensor: Tensor) -> Blob:
    """Return a tensor's bytes, with a byte of its own for each element that is narrower."""
    bits = tensor.dtype.bits
    if bits >= 8:
        return tensor._blob
    padded_size = tensor.nbytes * 8 // bits
    codes = mapped(tensor._blob, padded_size, lambda chunk: unpack_bits(np.asarray(chunk), bits))
    return codes.window(0, tensor.size)
