"""Tensors that are computed from others, as they are read."""

from collections.abc import Callable, Iterator

import numpy as np

from ckptfmt._model.blob import Generated, mapped
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor


def derived(dtype: DType, shape: Shape, compute: Callable[..., Array], *inputs: Tensor) -> Tensor:
    """Return a tensor that calls `compute` on the inputs' values each time that it is read.

    The inputs are held whole meanwhile, and no longer.
    """

    def generate() -> Iterator[memoryview]:
        return Tensor(compute(*(tensor.numpy() for tensor in inputs))).chunks()

    return Tensor._lazy(dtype, shape, Generated(dtype.nbytes(shape), generate))


def widened(array: Array) -> Array:
    """Return the array in single precision if it is narrower, and otherwise as it is."""
    return array if array.itemsize >= 4 else array.astype(np.float32)


def cast(tensor: Tensor, dtype: DType, name: str = "a tensor") -> Tensor:
    """Return a tensor in another dtype. Reading it is refused where a value doesn't fit."""
    if dtype == tensor.dtype:
        return tensor

    def convert(values: Array) -> Array:
        return rounded(values, dtype, name)

    if min(dtype.bits, tensor.dtype.bits) < 8:
        return derived(dtype, tensor.shape, convert, tensor)
    element = tensor.dtype.numpy()
    blob = mapped(
        tensor._blob, dtype.nbytes(tensor.shape), lambda data: convert(np.frombuffer(data, element))
    )
    return Tensor._lazy(dtype, tensor.shape, blob)


def rounded(values: Array, dtype: DType, name: str) -> Array:
    """Round values to a dtype, or refuse the tensor of this name if one of them overflows."""
    with np.errstate(all="ignore"):
        result = (widened(values) if dtype.inexact else values).astype(dtype.numpy())
        lost = _out_of_range(values, result, dtype)
    if lost.any():
        raise RefusedError(
            f"{name!r} holds {values[lost].flat[0]}, which overflows {dtype}", tensor=name
        )
    return result


def _out_of_range(values: Array, result: Array, dtype: DType) -> Array:
    """Return a mask of the values that the cast has done more to than round."""
    if not dtype.inexact:
        return np.asarray((result.astype(values.dtype) != values) | ((result < 0) != (values < 0)))
    before, after = widened(values), widened(result)
    if dtype.bits < 8:  # Such a type has no infinity or NaN, and saturates.
        return np.asarray(~(np.abs(before) <= 1.25 * np.abs(after) + 0.5))
    overflowed = np.isfinite(before) & ~np.isfinite(after)
    return np.asarray(overflowed | (np.isinf(before) & ~np.isinf(after)))


def is_uniform(tensor: Tensor) -> bool:
    """Tell whether all its elements are the same, as a bias's or a norm's are before training."""
    width = max(1, tensor.dtype.bits // 8)
    first = None
    for chunk in tensor.chunks():
        if first is None:
            first = bytes(chunk[:width])
        if bytes(chunk) != first * (len(chunk) // width):
            return False
    return True
