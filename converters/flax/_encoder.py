"""A tree as the bytes that flax would write, with the data of arrays still to be fetched."""

import struct
from typing import Any

import msgpack
import numpy as np

from ckptfmt._model.blob import Blob, InMemory, mapped
from ckptfmt._model.dtypes import from_numpy, unpack_bits
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import ATOMS, Path, path_text
from ckptfmt.converters.flax.decoder import ARRAY, CHUNKED, COMPLEX, SCALAR, item_bytes

# flax cuts larger arrays into chunks of this size.
CHUNK_BYTES = 2**30

_FIXED_EXTENSIONS = {1 << power: 0xD4 + power for power in range(5)}
_LARGEST_DATA = 2**32 - 2**10


class Encoder:
    """Encodes one tree.

    Attributes:
        parts: the file's bytes, in order.
        lost: the values that MessagePack cannot hold. None is in their place.
    """

    def __init__(self, tree: Any, chunk_bytes: int) -> None:
        self._chunk_bytes, self._packer = chunk_bytes, msgpack.Packer()
        self._pending = bytearray()
        self.parts: list[Blob] = []
        self.lost: list[str] = []
        self._value(tree, (), may_chunk=True)
        self._flush()

    def _flush(self) -> None:
        self.parts.append(InMemory(bytes(self._pending)))
        self._pending.clear()

    def _value(self, value: Any, path: Path, *, may_chunk: bool) -> None:
        if isinstance(value, np.ndarray | np.generic) and from_numpy(value.dtype):
            code = ARRAY if isinstance(value, np.ndarray) else SCALAR
            self._array(Tensor(value), code, path, may_chunk=may_chunk)
        elif isinstance(value, Tensor):
            self._array(value, ARRAY, path, may_chunk=may_chunk)
        elif isinstance(value, dict) and CHUNKED not in value and all(map(_is_atom, value)):
            self._pending += self._packer.pack_map_header(len(value))
            for key, child in value.items():
                self._pending += self._packer.pack(key)
                self._value(child, (*path, key), may_chunk=may_chunk)
        elif type(value) is tuple:
            self._value(_numbered(value), path, may_chunk=may_chunk)
        elif type(value) is list:
            self._pending += self._packer.pack_array_header(len(value))
            for index, child in enumerate(value):
                # flax doesn't look for chunks within a list.
                self._value(child, (*path, index), may_chunk=False)
        elif type(value) is complex:
            parts = self._packer.pack([value.real, value.imag])
            self._pending += _extension_head(COMPLEX, len(parts)) + parts
        elif _is_atom(value):
            self._pending += self._packer.pack(value)
        else:
            self._lose(f"{path_text(path)}, a {type(value).__name__} that flax cannot store")

    def _lose(self, item: str) -> None:
        self.lost.append(item)
        self._pending += self._packer.pack(None)

    def _array(self, tensor: Tensor, code: int, path: Path, *, may_chunk: bool) -> None:
        data, width = _unpacked(tensor), item_bytes(tensor.dtype)
        if may_chunk and tensor.ndim and data.size > self._chunk_bytes:
            size = max(1, self._chunk_bytes // width) * width
            starts = range(0, data.size, size)
            pack = self._packer.pack
            self._pending += self._packer.pack_map_header(3) + pack(CHUNKED) + pack(True)
            self._pending += pack("shape") + pack(_numbered(tensor.shape)) + pack("chunks")
            self._pending += self._packer.pack_map_header(len(starts))
            for index, start in enumerate(starts):
                chunk = data.window(start, min(size, data.size - start))
                self._pending += pack(str(index))
                self._data(code, (chunk.size // width,), tensor.dtype.value, chunk)
        elif data.size > _LARGEST_DATA:
            self._lose(f"{path_text(path)}, an array of over 4 GiB within a list")
        else:
            self._data(code, tensor.shape, tensor.dtype.value, data)

    def _data(self, code: int, shape: tuple[int, ...], dtype: str, data: Blob) -> None:
        pack = self._packer.pack
        header = b"\x93" + pack(shape) + pack(dtype) + _sized(0xC4, data.size)
        self._pending += _extension_head(code, len(header) + data.size) + header
        self._flush()
        self.parts.append(data)


def _is_atom(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return is_name(value) if type(value) is str else type(value) in ATOMS


def _numbered(items: tuple[Any, ...]) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}


def _sized(first: int, size: int) -> bytes:
    """The shortest of three heads, whose lengths take one, two and four bytes."""
    width = (size >= 2**8) + (size >= 2**16)
    return struct.pack(f">B{'BHI'[width]}", first + width, size)


def _extension_head(code: int, size: int) -> bytes:
    head = bytes([_FIXED_EXTENSIONS[size]]) if size in _FIXED_EXTENSIONS else _sized(0xC7, size)
    return head + bytes([code])


def _unpacked(tensor: Tensor) -> Blob:
    bits = tensor.dtype.bits
    if bits >= 8:
        return tensor._blob
    padded = tensor.nbytes * 8 // bits
    codes = mapped(tensor._blob, padded, lambda chunk: unpack_bits(np.asarray(chunk), bits))
    return codes.window(0, tensor.size)
