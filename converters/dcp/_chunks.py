"""One lazy tensor from its chunks."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np

from ckptfmt._frameworks.torch.vocabulary import tensor_in
from ckptfmt._model.blob import Blob
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.pieces import Box, Cell, Grid, Tiled, crop
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt.converters.dcp._archives import object_in
from ckptfmt.converters.dcp._metadata import Chunk, Sharded

# The chunks' edges cut a tensor into cells: one for each chunk, if the sharding is regular.
_CELLS_PER_CHUNK = 1024


def assembled(key: str, sharded: Sharded, *, verify: bool) -> Tensor:
    dtype, shape = sharded.dtype, sharded.shape
    grid, owners = _tiling(key, sharded)
    parts = [_ChunkData(key, dtype, chunk, verify) for chunk in sharded.chunks]
    itemsize = max(1, dtype.bits // 8)

    def piece(cell: Cell) -> Blob:
        part = parts[owners[cell]]
        box = Box(part.chunk.offsets, part.chunk.shape)
        return crop(part, itemsize, box.shape, grid.box(cell).within(box))

    blob = parts[0] if len(parts) == 1 else Tiled(grid, itemsize, piece, is_random_access=False)
    return Tensor._lazy(dtype, _in_elements(shape, dtype), blob)


def _in_elements(shape: Shape, dtype: DType) -> Shape:
    """torch counts 4-bit floats in pairs."""
    return (*shape[:-1], 2 * prod(shape[-1:])) if dtype.bits == 4 else shape


def _tiling(key: str, sharded: Sharded) -> tuple[Grid, Array]:
    """The grid of the chunks' edges, and each cell's chunk, of which there must be exactly one."""

    def broken(how: str) -> InvalidFileError:
        return InvalidFileError(f"the chunks of {key!r}, {list(shape)}, {how}", tensor=key)

    shape, boxes = sharded.shape, [Box(chunk.offsets, chunk.shape) for chunk in sharded.chunks]
    for box in boxes:
        if not len(box.corner) == len(box.shape) == len(shape) or any(
            at + size > length for at, size, length in zip(*box, shape, strict=True)
        ):
            raise broken("reach outside it")
    grid = Grid.around(shape, boxes)
    if prod(grid.counts) > _CELLS_PER_CHUNK * max(1, len(boxes)):
        raise UnsupportedError(f"the chunks of {key!r} are too irregular to be checked")
    owners = np.full(grid.counts, -1, np.int32)
    for number, box in enumerate(boxes):
        cells = tuple(slice(span.start, span.stop) for span in grid.spans(box))
        if (owners[cells] >= 0).any():
            raise broken("overlap")
        owners[cells] = number
    if missing := prod(shape) - sum(prod(chunk.shape) for chunk in sharded.chunks):
        raise broken(f"leave {missing:,} of its values out; not every rank saved its part")
    return grid, owners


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
