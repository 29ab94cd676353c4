"""Tensors that are computed from others, as they are read."""

from collections.abc import Callable, Iterator

import numpy as np

from ckptfmt._model.blob import Generated, mapped
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor


def derived(dtype: DType, shape: Shape, compute: Callable[..., Array], *inputs: Tensor) -> Tensor:
    """The inputs are held whole while the result is read, and no longer."""

    def generate() -> Iterator[memoryview]:
        return Tensor(compute(*(tensor.numpy() for tensor in inputs))).chunks()

    return Tensor._lazy(dtype, shape, Generated(dtype.nbytes(shape), generate))


def widened(array: Array) -> Array:
    """Floats narrower than single precision, in single precision."""
    return array if array.itemsize >= 4 else array.astype(np.float32)


def cast(tensor: Tensor, dtype: DType, name: str = "a tensor") -> Tensor:
    """Reading the result is refused where a value doesn't fit the new type."""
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
    with np.errstate(all="ignore"):
        result = (widened(values) if dtype.inexact else values).astype(dtype.numpy())
        lost = _out_of_range(values, result, dtype)
    if lost.any():
        raise RefusedError(
            f"{name!r} holds {values[lost].flat[0]}, which overflows {dtype}", tensor=name
        )
    return result


def _out_of_range(values: Array, result: Array, dtype: DType) -> Array:
    if not dtype.inexact:
        return np.asarray((result.astype(values.dtype) != values) | ((result < 0) != (values < 0)))
    before, after = widened(values), widened(result)
    if dtype.bits < 8:  # Such a type has no infinity or NaN, and saturates.
        return np.asarray(~(np.abs(before) <= 1.25 * np.abs(after) + 0.5))
    overflowed = np.isfinite(before) & ~np.isfinite(after)
    return np.asarray(overflowed | (np.isinf(before) & ~np.isinf(after)))


def is_uniform(tensor: Tensor) -> bool:
    """Whether all its elements are the same, as a bias's or a norm's are before training."""
    width, first = max(1, tensor.dtype.bits // 8), None
    for chunk in tensor.chunks():
        first = first or bytes(chunk[:width])
        if bytes(chunk) != first * (len(chunk) // width):
            return False
    return True
