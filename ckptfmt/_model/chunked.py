"""Reading an array that a library stores in chunks, which may be tiny and very many."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.strides import Shape, blocks

# A chunk costs time even if it was never written, so it counts as this many bytes of data.
CHUNK_COST = 512
# HDF5 takes some 6 kB of memory for each chunk that one read touches, and tensorstore 500 bytes.
_CHUNKS_PER_READ = 1024

Index = tuple[slice, ...]


def whole(shape: Shape) -> Index:
    return tuple(slice(0, length) for length in shape)


def count_chunks(shape: Shape, chunk_shape: Shape) -> int:
    return prod(map(len, _chunk_starts(whole(shape), chunk_shape)))


def read_in_batches(
    read: Callable[[Index], Array], index: Index, chunk_shape: Shape, dtype: np.dtype[Any]
) -> Array:
    """Read part of an array, a limited number of chunks at a time."""
    starts = _chunk_starts(index, chunk_shape)
    counts = tuple(map(len, starts))
    if prod(counts) <= _CHUNKS_PER_READ:
        return read(index)
    values: Array = np.empty([axis.stop - axis.start for axis in index], dtype)
    for batch in blocks(counts, 1, _CHUNKS_PER_READ):
        source, target = [], []
        for axis, axis_starts, numbers in zip(index, starts, batch, strict=True):
            span = axis_starts[numbers]
            start, stop = max(span.start, axis.start), min(span.stop, axis.stop)
            source.append(slice(start, stop))
            target.append(slice(start - axis.start, stop - axis.start))
        values[tuple(target)] = read(tuple(source))
    return values


def _chunk_starts(index: Index, chunk_shape: Shape) -> list[range]:
    """Return where, along each axis, the chunks begin that an index touches."""
    return [
        range(axis.start - axis.start % length, axis.stop, length)
        for axis, length in zip(index, chunk_shape, strict=True)
    ]
