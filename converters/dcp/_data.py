"""The values in a folder's data files: whole objects, and tensors that lie in chunks."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.blob import Blob
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.pieces import Box
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tiling import tiled
from ckptfmt._storage import zip_reader
from ckptfmt._storage.source import errors_at
from ckptfmt.converters.dcp._metadata import Chunk, Extent, Sharded
from ckptfmt.converters.torch.archive import Archive
from ckptfmt.converters.torch.saved_objects import source_of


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
    boxes = [Box(chunk.offsets, chunk.shape) for chunk in sharded.chunks]
    blobs = [_ChunkData(key, dtype, chunk, verify) for chunk in sharded.chunks]
    data = tiled(key, sharded.shape, max(1, dtype.bits // 8), boxes, blobs)
    return Tensor._lazy(dtype, _in_elements(sharded.shape, dtype), data)


def _in_elements(shape: Shape, dtype: DType) -> Shape:
    """Return a shape of torch's in single elements: it counts 4-bit floats in pairs."""
    if dtype.bits == 4:
        return (*shape[:-1], 2 * prod(shape[-1:]))
    return shape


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
