"""Reading strided views in C order, in bounded memory."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from ckptfmt._model.blob import CHUNK, Blob, Generated, bytes_of
from ckptfmt._model.dtypes import Array

Shape = tuple[int, ...]

# A transposed view costs one sweep of its storage for each block, so blocks are large.
_BLOCK = 8 * CHUNK
_GAP_WORTH_SKIPPING = 2**16


def c_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of an array of this shape in C order."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def element_type(itemsize: int) -> np.dtype[Any]:
    """Return a type for moving elements of this size, whatever they mean."""
    return np.dtype(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")


def blocks(shape: Shape, itemsize: int, limit: int = CHUNK) -> Iterator[tuple[slice, ...]]:
    """Yield indices that cut an array into consecutive C-order runs of at most `limit` bytes."""
    if prod(shape) * itemsize <= limit:
        yield tuple(slice(0, length) for length in shape)
        return
    rows = max(1, limit // (prod(shape[1:]) * itemsize))
    for start in range(0, shape[0], rows):
        for inner in blocks(shape[1:], itemsize, limit):
            yield (slice(start, min(start + rows, shape[0])), *inner)


def strided(storage: Blob, itemsize: int, offset: int, shape: Shape, strides: Shape) -> Blob:
    """Return a view's bytes in C order. The offset and the strides count elements."""
    size = prod(shape) * itemsize
    if size == 0:
        return storage.window(0, 0)
    if _is_contiguous(shape, strides):
        return storage.window(offset * itemsize, size)
    span = storage.window(offset * itemsize, _span(shape, strides) * itemsize)
    element = element_type(itemsize)

    def generate() -> Iterator[memoryview]:
        for index in blocks(shape, itemsize, _BLOCK):
            block = np.empty([axis.stop - axis.start for axis in index], element)
            first = sum(axis.start * stride for axis, stride in zip(index, strides, strict=True))
            _gather(span, block, first, strides)
            yield bytes_of(block)
            del block

    return Generated(size, generate)


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    axes = zip(shape, strides, c_strides(shape), strict=True)
    return all(length == 1 or actual == expected for length, actual, expected in axes)


def _span(shape: Shape, strides: Shape) -> int:
    """Count the elements of storage from a view's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _gather(storage: Blob, out: Array, offset: int, strides: Shape) -> None:
    """Fill `out`, halving it until the bytes that it spans are few or mostly wanted."""
    itemsize = out.itemsize
    span = _span(out.shape, strides) * itemsize
    if span <= min(CHUNK, max(_GAP_WORTH_SKIPPING, 8 * out.nbytes)):
        data = storage.read(offset * itemsize, span)
        axes = zip(out.shape, strides, strict=True)
        steps = [stride * itemsize if length > 1 else 0 for length, stride in axes]
        out[...] = np.ndarray(out.shape, out.dtype, data, strides=steps)
        return
    axis = max((a for a in range(out.ndim) if out.shape[a] > 1), key=strides.__getitem__)
    half = out.shape[axis] // 2
    before: tuple[Any, ...] = (slice(None),) * axis
    _gather(storage, out[(*before, slice(half))], offset, strides)
    _gather(storage, out[(*before, slice(half, None))], offset + half * strides[axis], strides)
