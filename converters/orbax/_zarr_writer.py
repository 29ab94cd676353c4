"""An array as a folder of uncompressed Zarr 2 chunks, which takes no library to write."""

import json
from collections.abc import Iterator

import numpy as np

from ckptfmt._model.blob import Blob, InMemory, Joined, mapped
from ckptfmt._model.dtypes import DType, unpack_bits
from ckptfmt._model.pieces import Grid
from ckptfmt._model.tensor import Tensor, filled

# A reader holds a whole chunk to take any part of it.
_CHUNK_BYTES = 2**25
# The types that tensorstore knows by name, beyond NumPy's.
_EXTENSIONS = {
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e3m4",
    "float8_e8m0fnu",
    "float4_e2m1fn",
    "int4",
    "int2",
}


def can_hold(dtype: DType) -> bool:
    return dtype.in_numpy or dtype.value in _EXTENSIONS


def files_of(tensor: Tensor) -> Iterator[tuple[str, Blob]]:
    """Yield the name and the contents of each file in an array's folder."""
    dtype, data = tensor.dtype, _a_byte_or_more_each(tensor)
    itemsize = max(1, dtype.bits // 8)
    grid = Grid.in_runs(tensor.shape, _CHUNK_BYTES // itemsize)
    chunk_shape = [lengths[0] if lengths else 1 for lengths in grid.lengths]
    description = {
        "zarr_format": 2,
        "shape": tensor.shape,
        "chunks": chunk_shape,
        "dtype": dtype.numpy().str if dtype.in_numpy else dtype.value,
        "order": "C",
        "compressor": None,
        "fill_value": None,
        "filters": None,
    }
    yield ".zarray", InMemory(json.dumps(description).encode())
    chunk_size = int(np.prod(chunk_shape)) * itemsize
    for cell in grid.cells():
        box = grid.box(cell)
        size = int(np.prod(box.shape)) * itemsize
        run = data.window(box.offset_in(tensor.shape) * itemsize, size)
        # A chunk at the edge is as large as the others.
        padding = filled(DType.UINT8, (chunk_size - size,), 0)._blob
        yield ".".join(map(str, cell)) or "0", Joined([run, padding]) if padding.size else run


def _a_byte_or_more_each(tensor: Tensor) -> Blob:
    bits = tensor.dtype.bits
    if bits >= 8:
        return tensor._blob
    size = tensor.nbytes * 8 // bits
    unpacked = mapped(tensor._blob, size, lambda d: unpack_bits(np.frombuffer(d, np.uint8), bits))
    return unpacked.window(0, tensor.size)
