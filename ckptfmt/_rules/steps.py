"""What a rule can do to tensors. Nothing is read until the result is."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, ClassVar, Literal

import numpy as np

from ckptfmt._model.arithmetic import cast, derived, rounded, widened
from ckptfmt._model.checkpoint import fits
from ckptfmt._model.dtypes import Array, DType, dtype_named
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor, checked_shape, describe, filled

# Every step by its name in a file, and the other way. A step enters these by being defined.
STEPS: dict[str, Any] = {}
STEP_NAMES: dict[type, str] = {}


class Step:
    """A step turns a list of tensors into another. Most treat each one alike."""

    # Whether it only moves elements about, so that an accumulator can do as its weight does.
    _rearranges: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        STEP_NAMES[cls] = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower().lstrip("_")
        if not cls.__name__.startswith("_"):
            STEPS[STEP_NAMES[cls]] = cls

    @property
    def _caveat(self) -> str | None:
        """How it changes the course of training, although the slots follow."""
        return None

    def _plain(self, tensors: list[Tensor]) -> list["Step"]:
        """The steps that it comes down to for these tensors."""
        return [self]

    def _for_gradients(self) -> "Step":
        """What it does to a gradient, and to all that is gathered from gradients."""
        return self

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        return [self._each(tensor) for tensor in tensors]

    def _each(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


def _axis(axis: int, tensor: Tensor) -> int:
    if not -tensor.ndim <= axis < tensor.ndim:
        raise UsageError(f"{describe(tensor)} has no axis {axis}")
    return axis % tensor.ndim


def _resized(tensor: Tensor, axis: int, length: int) -> tuple[int, ...]:
    return checked_shape((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]), "the result")


def _viewed(tensor: Tensor, view: Callable[[Array], Array]) -> Tensor:
    """NumPy works the shape out, and judges the arguments, on an array that takes no memory."""
    try:
        shape = view(np.broadcast_to(np.False_, tensor.shape)).shape
    except (ValueError, IndexError) as error:
        raise UsageError(f"for {describe(tensor)}: {error}") from None
    return derived(tensor.dtype, shape, view, tensor)


@dataclass(frozen=True)
class Cast(Step):
    """Round to another dtype. Integers are left alone by a float one, and slots keep theirs."""

    dtype: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_named(self.dtype).value)

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        dtype = DType(self.dtype)
        return [cast(t, dtype, name) if t.dtype.kind == dtype.kind else t for t in tensors]


@dataclass(frozen=True)
class Transpose(Step):
    """Permute the axes; by default, reverse them."""

    axes: Sequence[int] | None = None

    def _each(self, tensor: Tensor) -> Tensor:
        return _viewed(tensor, lambda array: array.transpose(self.axes))


@dataclass(frozen=True)
class Reshape(Step):
    """One length may be -1."""

    shape: Sequence[int]

    def _each(self, tensor: Tensor) -> Tensor:
        known = prod(length for length in self.shape if length != -1)
        shape = tuple(tensor.size // (known or 1) if n == -1 else n for n in self.shape)
        if prod(shape) != tensor.size or min(shape, default=0) < 0:
            raise UsageError(f"{describe(tensor)} cannot have the shape {list(self.shape)}")
        return Tensor._lazy(tensor.dtype, shape, tensor._blob)


@dataclass(frozen=True)
class Flip(Step):
    axes: Sequence[int]

    def _each(self, tensor: Tensor) -> Tensor:
        return _viewed(tensor, lambda array: np.flip(array, tuple(self.axes)))


@dataclass(frozen=True)
class Slice(Step):
    start: int = 0
    stop: int | None = None
    axis: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = _axis(self.axis, tensor)
        if max(abs(self.start), abs(self.stop or 0)) > tensor.shape[axis]:
            raise UsageError(f"the slice reaches past the end of {describe(tensor)}")
        index = (*[slice(None)] * axis, slice(self.start, self.stop))
        return _viewed(tensor, lambda array: array[index])


@dataclass(frozen=True)
class Take(Step):
    """Several slices, each [start, stop], end to end."""

    ranges: Sequence[tuple[int, int]]
    axis: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = _axis(self.axis, tensor)
        if not self.ranges or not all(0 <= a <= b <= tensor.shape[axis] for a, b in self.ranges):
            raise UsageError(f"the ranges must lie within axis {axis} of {describe(tensor)}")

        def take(array: Array) -> Array:
            before = [slice(None)] * axis
            return np.concatenate([array[(*before, slice(a, b))] for a, b in self.ranges], axis)

        shape = _resized(tensor, axis, sum(stop - start for start, stop in self.ranges))
        return derived(tensor.dtype, shape, take, tensor)


@dataclass(frozen=True)
class Reorder(Step):
    """Cut an axis into equal blocks, such as a cell's gates, and put them in this order."""

    order: Sequence[int]
    axis: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        count, length = len(self.order), tensor.shape[_axis(self.axis, tensor)]
        if not count or sorted(self.order) != list(range(count)) or length % count:
            raise UsageError(
                f"{list(self.order)} is no order of equal blocks of {describe(tensor)}"
            )
        size = length // count
        return Take([(n * size, (n + 1) * size) for n in self.order], self.axis)._each(tensor)


@dataclass(frozen=True)
class Split(Step):
    """Into this many equal parts, or into parts of these lengths."""

    parts: int | Sequence[int]
    axis: int = 0

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        return [part for tensor in tensors for part in self._parts(tensor)]

    def _parts(self, tensor: Tensor) -> list[Tensor]:
        length, parts = tensor.shape[_axis(self.axis, tensor)], self.parts
        sizes = [length // max(parts, 1)] * min(parts, length) if isinstance(parts, int) else parts
        if sum(sizes) != length or min(sizes, default=0) < 1:
            raise UsageError(f"axis {self.axis} of {describe(tensor)} doesn't split into {parts}")
        ends = zip(accumulate(sizes), sizes, strict=True)
        return [Slice(end - size, end, self.axis)._each(tensor) for end, size in ends]


@dataclass(frozen=True)
class Concatenate(Step):
    axis: int = 0

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        first, axis = tensors[0], _axis(self.axis, tensors[0])
        if len({(t.dtype, t.ndim, _resized(t, axis, 0)) for t in tensors}) > 1:
            raise UsageError(f"{', '.join(map(describe, tensors))} don't join along axis {axis}")
        shape = _resized(first, axis, sum(tensor.shape[axis] for tensor in tensors))
        return [derived(first.dtype, shape, lambda *arrays: np.concatenate(arrays, axis), *tensors)]


@dataclass(frozen=True)
class Pad(Step):
    """Grow an axis to `length`, with a number or the "mean" along it.

    A slot's new rows are as in a new optimizer; an average's or a master copy's, as the weight's.
    """

    length: int
    axis: int = 0
    value: float | Literal["mean"] = 0.0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = _axis(self.axis, tensor)
        if self.length < tensor.shape[axis]:
            raise UsageError(f"axis {axis} of {describe(tensor)} is longer than {self.length}")
        added = _resized(tensor, axis, self.length - tensor.shape[axis])

        def pad(array: Array) -> Array:
            fill = widened(array).mean(axis, keepdims=True) if self.value == "mean" else self.value
            padding = rounded(np.asarray(fill), tensor.dtype, "the padding")
            return np.concatenate([array, np.broadcast_to(padding, added)], axis)

        return derived(tensor.dtype, _resized(tensor, axis, self.length), pad, tensor)


@dataclass(frozen=True)
class Broadcast(Step):
    shape: Sequence[int]
    _rearranges = False

    def _each(self, tensor: Tensor) -> Tensor:
        return _viewed(tensor, lambda array: np.broadcast_to(array, tuple(self.shape)))


class _Arithmetic(Step):
    """Computes in at least single precision, and rounds to the first tensor's dtype."""

    _rearranges = False

    def _compute(self, like: Tensor, formula: Callable[..., Any], *tensors: Tensor) -> Tensor:
        if not all(tensor.dtype.kind == "float" for tensor in tensors):
            raise UsageError(f"{', '.join(map(describe, tensors))} must be floating-point")

        def compute(*arrays: Array) -> Array:
            with np.errstate(all="ignore"):
                result = np.asarray(formula(*map(widened, arrays)))
            return rounded(result, tensors[0].dtype, "a step's result")

        return derived(tensors[0].dtype, like.shape, compute, *tensors)


@dataclass(frozen=True)
class Scale(_Arithmetic):
    factor: float

    def _each(self, tensor: Tensor) -> Tensor:
        return self._compute(tensor, lambda array: array * self.factor, tensor)


@dataclass(frozen=True)
class Add(_Arithmetic):
    offset: float

    def _each(self, tensor: Tensor) -> Tensor:
        return self._compute(tensor, lambda array: array + self.offset, tensor)


@dataclass(frozen=True)
class Exp(_Arithmetic):
    def _each(self, tensor: Tensor) -> Tensor:
        return self._compute(tensor, np.exp, tensor)


@dataclass(frozen=True)
class FoldWeightNorm(_Arithmetic):
    """From a direction and a magnitude, whose axes of length 1 are those that the norm spans."""

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        shapes = [tensor.shape for tensor in tensors]
        if len(shapes) != 2 or len(shapes[1]) not in (0, len(shapes[0])) or not fits(*shapes[::-1]):
            raise UsageError("it takes a direction, and then a magnitude that broadcasts to it")
        spanned = tuple(axis for axis, length in enumerate(shapes[1]) if length == 1)
        axes = spanned if shapes[1] else None

        def fold(direction: Array, magnitude: Array) -> Any:
            return direction * (magnitude / np.sqrt(np.square(direction).sum(axes, keepdims=True)))

        return [self._compute(tensors[0], fold, *tensors)]


@dataclass(frozen=True)
class FoldBatchNorm(_Arithmetic):
    """The weight and the bias of a layer and its BatchNorm, as one layer.

    It takes the layer's weight and optional bias, the norm's optional weight and bias, and then
    the mean and the variance. `axis` counts output channels.
    """

    eps: float
    axis: int = 0

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        weight, *vectors = tensors
        axis = _axis(self.axis, weight)
        if not 2 <= len(vectors) <= 5 or any(v.shape != (weight.shape[axis],) for v in vectors):
            raise UsageError(
                f"it takes a weight, and 2 to 5 vectors as long as its axis {axis}, not "
                + ", ".join(map(describe, tensors))
            )
        if len(vectors) < 4:
            vectors[-2:-2] = [filled(weight.dtype, vectors[0].shape, value) for value in (1, 0)]
        *bias, gamma, beta, mean, variance = vectors
        spread = [-1 if own == axis else 1 for own in range(weight.ndim)]

        def folded_weight(weight: Array, gamma: Array, variance: Array) -> Any:
            return weight * (gamma / np.sqrt(variance + self.eps)).reshape(spread)

        def folded_bias(
            beta: Array, gamma: Array, mean: Array, variance: Array, bias: Any = 0
        ) -> Any:
            return (bias - mean) * (gamma / np.sqrt(variance + self.eps)) + beta

        return [
            self._compute(weight, folded_weight, weight, gamma, variance),
            self._compute(beta, folded_bias, beta, gamma, mean, variance, *bias),
        ]


def run(steps: Sequence[Step], tensors: list[Tensor], name: str) -> list[Tensor]:
    for step in steps:
        try:
            tensors = step._apply(tensors, name)
        except UsageError as error:
            raise UsageError(f"{STEP_NAMES[type(step)]} of {name!r}: {error.message}") from None
    return tensors
