"""The values in a folder's data files: whole objects, and tensors that lie in chunks."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.blob import Blob
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.pieces import Box, Cell, Grid, Tiled, crop
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._storage import zip_reader
from ckptfmt._storage.source import errors_at
from ckptfmt.converters.dcp._metadata import Chunk, Extent, Sharded
from ckptfmt.converters.torch.archive import Archive
from ckptfmt.converters.torch.saved_objects import source_of

# The chunks' edges cut a tensor into cells: one for each chunk, if the sharding is regular.
_CELLS_PER_CHUNK = 1024


def read_object(extent: Extent, key: str, *, verify: bool) -> Any:
    """Return the object in one torch.save archive. Errors name it by its `key`."""
    source = source_of(extent.blob, extent.file, verify=verify)
    with errors_at(extent.file):
        directory = zip_reader.directory(source)
        members = {name.partition("/")[2]: info for name, info in directory.items()}
        if vocabulary.PICKLE not in members:
            raise InvalidFileError(f"the data of {key!r} is not a whole torch.save archive")
        archive = Archive(source, members)
        # Opening a member checks its name, and a damaged one would hide the byte order.
        for name in members:
            archive.member(name).tensor = key
        value, _ = archive.unpickle("data")
    return value


def join_chunks(key: str, sharded: Sharded, *, verify: bool) -> Tensor:
    """Return one lazy tensor that reads from all of a sharded tensor's chunks."""
    dtype = sharded.dtype
    grid, chunk_numbers = _tiling(key, sharded)
    blobs = [_ChunkData(key, dtype, chunk, verify) for chunk in sharded.chunks]
    itemsize = max(1, dtype.bits // 8)

    def cell_data(cell: Cell) -> Blob:
        blob = blobs[chunk_numbers[cell]]
        box = Box(blob.chunk.offsets, blob.chunk.shape)
        return crop(blob, itemsize, box.shape, grid.box(cell).intersection(box))

    shape = _in_elements(sharded.shape, dtype)
    if len(blobs) == 1:
        return Tensor._lazy(dtype, shape, blobs[0])
    return Tensor._lazy(dtype, shape, Tiled(grid, itemsize, cell_data, is_random_access=False))


def _in_elements(shape: Shape, dtype: DType) -> Shape:
    """Return a shape of torch's in single elements: it counts 4-bit floats in pairs."""
    if dtype.bits == 4:
        return (*shape[:-1], 2 * prod(shape[-1:]))
    return shape


def _tiling(key: str, sharded: Sharded) -> tuple[Grid, Array]:
    """Return the grid of the chunks' edges, and the number of the one chunk that has each cell."""
    shape = sharded.shape

    def broken(how: str) -> InvalidFileError:
        return InvalidFileError(f"the chunks of {key!r}, {list(shape)}, {how}", tensor=key)

    if not all(_lies_inside(chunk, shape) for chunk in sharded.chunks):
        raise broken("reach outside it")
    boxes = [Box(chunk.offsets, chunk.shape) for chunk in sharded.chunks]
    grid = Grid.around(shape, boxes)
    if prod(grid.counts) > _CELLS_PER_CHUNK * max(1, len(boxes)):
        raise UnsupportedError(f"the chunks of {key!r} are too irregular to be checked")
    chunk_numbers = np.full(grid.counts, -1, np.int32)
    for number, box in enumerate(boxes):
        cells = tuple(slice(span.start, span.stop) for span in grid.spans(box))
        if (chunk_numbers[cells] >= 0).any():
            raise broken("overlap")
        chunk_numbers[cells] = number
    if missing := prod(shape) - sum(prod(chunk.shape) for chunk in sharded.chunks):
        raise broken(f"leave {missing:,} of its values out; not every rank saved its part")
    return grid, chunk_numbers


def _lies_inside(chunk: Chunk, shape: Shape) -> bool:
    if len(chunk.offsets) != len(shape) or len(chunk.shape) != len(shape):
        return False
    axes = zip(chunk.offsets, chunk.shape, shape, strict=True)
    return all(offset + size <= length for offset, size, length in axes)


class _ChunkData(Blob):
    """A chunk's values. A folder may have very many, so each archive is opened on demand."""

    def __init__(self, key: str, dtype: DType, chunk: Chunk, verify: bool) -> None:
        self.chunk = chunk
        self._key = key
        self._dtype = dtype
        self._verify = verify
        self._shape = _in_elements(chunk.shape, dtype)
        self.size = dtype.nbytes(self._shape)

    @cached_property
    def _data(self) -> Blob:
        saved = read_object(self.chunk.extent, self._key, verify=self._verify)
        tensor = vocabulary.tensor_in(saved)
        if tensor is None or (tensor.dtype, tensor.shape) != (self._dtype, self._shape):
            raise InvalidFileError(
                f"the chunk of {self._key!r} at {list(self.chunk.offsets)} is "
                f"{describe(tensor) if tensor else 'no plain tensor'}, "
                f"not {self._dtype}{list(self._shape)}",
                path=self.chunk.extent.file,
                tensor=self._key,
            )
        return tensor._blob

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._data.read_into(buffer, offset)

    def chunks(self) -> Iterator[memoryview]:
        return self._data.chunks()
