"""One lazy tensor from its chunks."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np

from ckptfmt._model.blob import Blob, Generated, Joined, bytes_of
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.strides import Shape, blocks, c_strides
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt.converters.dcp._archives import object_in
from ckptfmt.converters.dcp._metadata import Chunk, Sharded
from ckptfmt.converters.torch._vocabulary import tensor_in

# The chunks' edges cut a tensor into cells: one for each chunk, if the sharding is regular.
_CELLS_PER_CHUNK = 1024


def assembled(key: str, sharded: Sharded, *, verify: bool) -> Tensor:
    _check_tiling(key, sharded)
    dtype, shape = sharded.dtype, sharded.shape
    chunks = sorted(sharded.chunks, key=lambda chunk: chunk.offsets)
    parts = [_ChunkData(key, dtype, chunk, verify) for chunk in chunks]
    blob: Blob
    if all(chunk.shape[1:] == shape[1:] for chunk in chunks):
        blob = parts[0] if len(parts) == 1 else Joined(parts)
    else:
        itemsize = max(1, dtype.bits // 8)
        blob = Generated(prod(shape) * itemsize, lambda: _interleave(shape, itemsize, parts))
    return Tensor._lazy(dtype, _in_elements(shape, dtype), blob)


def _in_elements(shape: Shape, dtype: DType) -> Shape:
    """torch counts 4-bit floats in pairs."""
    return (*shape[:-1], 2 * prod(shape[-1:])) if dtype.bits == 4 else shape


def _check_tiling(key: str, sharded: Sharded) -> None:
    """Every element must be in exactly one chunk."""

    def broken(how: str) -> InvalidFileError:
        return InvalidFileError(f"the chunks of {key!r}, {list(shape)}, {how}", tensor=key)

    shape, boxes = sharded.shape, []
    for chunk in sharded.chunks:
        box = [(at, at + length) for at, length in zip(chunk.offsets, chunk.shape, strict=False)]
        if not len(chunk.offsets) == len(chunk.shape) == len(shape) or any(
            end > length for (_, end), length in zip(box, shape, strict=True)
        ):
            raise broken("reach outside it")
        boxes.append(box)
    if len(boxes) > 1:
        edges = [
            sorted({edge for span in axis for edge in span}) for axis in zip(*boxes, strict=True)
        ]
        grid = [len(axis) - 1 for axis in edges]
        if prod(grid) > _CELLS_PER_CHUNK * len(boxes):
            raise UnsupportedError(f"the chunks of {key!r} are too irregular to be checked")
        taken = np.zeros(grid, bool)
        numbers = [{edge: number for number, edge in enumerate(axis)} for axis in edges]
        for box in boxes:
            cells = tuple(slice(n[a], n[b]) for n, (a, b) in zip(numbers, box, strict=True))
            if taken[cells].any():
                raise broken("overlap")
            taken[cells] = True
    if missing := prod(shape) - sum(prod(chunk.shape) for chunk in sharded.chunks):
        raise broken(f"leave {missing:,} of its values out; not every rank saved its part")


class _ChunkData(Blob):
    """A chunk's values. A folder may have very many, so each archive is opened on demand."""

    def __init__(self, key: str, dtype: DType, chunk: Chunk, verify: bool) -> None:
        self._key, self._dtype, self.chunk, self._verify = key, dtype, chunk, verify
        self._shape = _in_elements(chunk.shape, dtype)
        self.size = dtype.nbytes(self._shape)

    @cached_property
    def _data(self) -> Blob:
        tensor = tensor_in(object_in(self.chunk.archive, self._key, verify=self._verify))
        if tensor is None or (tensor.dtype, tensor.shape) != (self._dtype, self._shape):
            raise InvalidFileError(
                f"the chunk of {self._key!r} at {list(self.chunk.offsets)} is "
                f"{describe(tensor) if tensor else 'no plain tensor'}, "
                f"not {self._dtype}{list(self._shape)}",
                path=self.chunk.archive.file,
                tensor=self._key,
            )
        return tensor._blob

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._data.read_into(buffer, offset)

    def chunks(self) -> Iterator[memoryview]:
        return self._data.chunks()


def _interleave(shape: Shape, itemsize: int, parts: list[_ChunkData]) -> Iterator[memoryview]:
    """A block is one run of the tensor, so what it shares with a chunk is one run of that."""
    starts = np.array([part.chunk.offsets for part in parts])
    ends = starts + [part.chunk.shape for part in parts]
    for index in blocks(shape, itemsize):
        corner = np.array([axis.start for axis in index])
        block = np.empty([axis.stop - axis.start for axis in index], f"V{itemsize}")
        lows, highs = np.maximum(starts, corner), np.minimum(ends, corner + block.shape)
        for number in np.flatnonzero((lows < highs).all(axis=1)):
            part, low, high = parts[number], lows[number], highs[number]
            target = block[tuple(map(slice, low - corner, high - corner))]
            first = int((low - starts[number]) @ c_strides(part.chunk.shape))
            data = part.read(first * itemsize, target.nbytes)
            target[...] = np.frombuffer(data, block.dtype).reshape(target.shape)
        yield bytes_of(block)
