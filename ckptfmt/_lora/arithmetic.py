"""A weight with its update added, a chunk at a time as it is read."""

from collections.abc import Iterator

import numpy as np

from ckptfmt._lora.adapter import Layer
from ckptfmt._model.arithmetic import derived, rounded, widened
from ckptfmt._model.blob import Generated, bytes_of
from ckptfmt._model.dtypes import Array
from ckptfmt._model.tensor import Tensor


def with_update(
    weight: Tensor, layer: Layer, name: str, *, is_transposed: bool, rounds_update: bool
) -> Tensor:
    """Return a weight plus the scaled product of a layer's factors, which alone are held whole.

    Args:
        is_transposed: whether the weight is [in, out].
        rounds_update: whether the update is rounded to the weight's dtype before it is added.
    """
    dtype = weight.dtype

    def generate() -> Iterator[memoryview]:
        a = widened(layer.a.numpy()).reshape(layer.a.shape[0], -1)
        b = widened(layer.b.numpy()).reshape(layer.b.shape[0], -1)
        left, right = (a.T, b.T) if is_transposed else (b, a)
        start = 0
        for chunk in weight.chunks():
            values = np.frombuffer(chunk, dtype.numpy())
            update = _part_of_product(left, right, start, values.size)
            update *= layer.scale
            if rounds_update:
                update = widened(rounded(update, dtype, name))
            yield bytes_of(rounded(widened(values) + update, dtype, name))
            start += values.size

    return Tensor._lazy(dtype, weight.shape, Generated(weight.nbytes, generate))


def with_bias_update(bias: Tensor, update: Tensor, scale: float, name: str) -> Tensor:
    """Return a bias plus a scaled update."""

    def add(values: Array, change: Array) -> Array:
        return rounded(widened(values) + widened(change) * scale, bias.dtype, name)

    return derived(bias.dtype, bias.shape, add, bias, update)


def _part_of_product(left: Array, right: Array, start: int, count: int) -> Array:
    """Return a run of the elements of `left @ right`, counted in C order."""
    width = right.shape[1]
    first_row, skipped = divmod(start, width)
    last_row = (start + count - 1) // width
    rows: Array = left[first_row : last_row + 1] @ right
    return rows.reshape(-1)[skipped : skipped + count]
