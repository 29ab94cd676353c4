"""What a rule can do to tensors. Nothing is read until the result is."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import isqrt, prod
from typing import Any, ClassVar, Literal

import numpy as np

from ckptfmt._model.arithmetic import cast, derived, rounded, widened
from ckptfmt._model.dtypes import Array, DType, dtype_named
from ckptfmt._model.errors import UsageError
from ckptfmt._model.interpolation import Mode, resized
from ckptfmt._model.tensor import Tensor, checked_shape, describe, filled

# Every step by its name in a file, and the other way. A step enters these by being defined.
STEPS: dict[str, Any] = {}
STEP_NAMES: dict[type, str] = {}


class Step:
    """Something that turns a list of tensors into another. Most steps treat each one alike."""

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

    def _plain_steps(self, tensors: list[Tensor]) -> list["Step"]:
        """Return the steps that it comes down to for these tensors."""
        return [self]

    def _for_gradients(self) -> "Step":
        """Return the step that a gradient takes, and all that is gathered from gradients."""
        return self

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        """Return the results for these tensors, which messages call by `name`."""
        return [self._each(tensor) for tensor in tensors]

    def _each(self, tensor: Tensor) -> Tensor:
        """Return the result for one tensor, in a step that treats each alike."""
        raise NotImplementedError


def run(steps: Sequence[Step], tensors: list[Tensor], name: str) -> list[Tensor]:
    """Apply steps, one after the other, to tensors that messages call by `name`."""
    for step in steps:
        try:
            tensors = step._apply(tensors, name)
        except UsageError as error:
            raise UsageError(f"{STEP_NAMES[type(step)]} of {name!r}: {error.message}") from None
    return tensors


def step_names(steps: Sequence[Step]) -> list[str]:
    """Return what a file calls each of these steps."""
    return [STEP_NAMES[type(step)] for step in steps]


def only_casts(steps: Sequence[Step]) -> bool:
    """Tell whether these steps, if there are any, change nothing but the dtype."""
    return all(isinstance(step, Cast) for step in steps)


def checked_axis(axis: int, tensor: Tensor) -> int:
    """Return an axis counted from the front, refusing one that the tensor lacks."""
    if not -tensor.ndim <= axis < tensor.ndim:
        raise UsageError(f"{describe(tensor)} has no axis {axis}")
    return axis % tensor.ndim


def _resized(tensor: Tensor, axis: int, length: int) -> tuple[int, ...]:
    """Return a tensor's shape with another length along one axis."""
    return checked_shape((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]), "the result")


def _along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    """Return the index that slices one axis."""
    return (*(slice(None) for _ in range(axis)), slice(start, stop))


def _viewed(tensor: Tensor, view: Callable[[Array], Array]) -> Tensor:
    """Return the tensor that a NumPy view gives, without reading anything."""
    # NumPy works the shape out, and judges the arguments, on an array that takes no memory.
    try:
        shape = view(np.broadcast_to(np.False_, tensor.shape)).shape
    except (ValueError, IndexError) as error:
        raise UsageError(f"for {describe(tensor)}: {error}") from None
    return derived(tensor.dtype, shape, view, tensor)


@dataclass(frozen=True)
class Cast(Step):
    """A rounding to another dtype. A float one leaves integers alone, and slots keep theirs."""

    dtype: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_named(self.dtype).value)

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        dtype = DType(self.dtype)
        return [
            cast(tensor, dtype, name) if tensor.dtype.kind == dtype.kind else tensor
            for tensor in tensors
        ]


@dataclass(frozen=True)
class Transpose(Step):
    """A permutation of the axes; by default, their reversal."""

    axes: Sequence[int] | None = None

    def _each(self, tensor: Tensor) -> Tensor:
        return _viewed(tensor, lambda array: array.transpose(self.axes))


@dataclass(frozen=True)
class Reshape(Step):
    """A change of shape, in which one length may be -1."""

    shape: Sequence[int]

    def _each(self, tensor: Tensor) -> Tensor:
        known = prod(length for length in self.shape if length != -1)
        inferred = tensor.size // known if known else tensor.size
        shape = tuple(inferred if length == -1 else length for length in self.shape)
        if prod(shape) != tensor.size or min(shape, default=0) < 0:
            raise UsageError(f"{describe(tensor)} cannot have the shape {list(self.shape)}")
        return Tensor._lazy(tensor.dtype, shape, tensor._blob)


@dataclass(frozen=True)
class Flip(Step):
    """A reversal of the order along these axes."""

    axes: Sequence[int]

    def _each(self, tensor: Tensor) -> Tensor:
        return _viewed(tensor, lambda array: np.flip(array, tuple(self.axes)))


@dataclass(frozen=True)
class Slice(Step):
    """The part from `start` up to `stop` along an axis."""

    start: int = 0
    stop: int | None = None
    axis: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = checked_axis(self.axis, tensor)
        if any(
            end is not None and abs(end) > tensor.shape[axis] for end in (self.start, self.stop)
        ):
            raise UsageError(f"the slice reaches past the end of {describe(tensor)}")
        index = _along(axis, self.start, self.stop)
        return _viewed(tensor, lambda array: array[index])


@dataclass(frozen=True)
class Take(Step):
    """Several slices, each [start, stop], end to end."""

    ranges: Sequence[tuple[int, int]]
    axis: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = checked_axis(self.axis, tensor)
        length = tensor.shape[axis]
        if not self.ranges or not all(0 <= start <= stop <= length for start, stop in self.ranges):
            raise UsageError(f"the ranges must lie within axis {axis} of {describe(tensor)}")

        def take(array: Array) -> Array:
            parts = [array[_along(axis, start, stop)] for start, stop in self.ranges]
            return np.concatenate(parts, axis)

        shape = _resized(tensor, axis, sum(stop - start for start, stop in self.ranges))
        return derived(tensor.dtype, shape, take, tensor)


@dataclass(frozen=True)
class Reorder(Step):
    """A new order for the equal blocks of an axis, such as a cell's gates."""

    order: Sequence[int]
    axis: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        count, length = len(self.order), tensor.shape[checked_axis(self.axis, tensor)]
        if not count or sorted(self.order) != list(range(count)) or length % count:
            raise UsageError(
                f"{list(self.order)} is no order of equal blocks of {describe(tensor)}"
            )
        size = length // count
        ranges = [(block * size, (block + 1) * size) for block in self.order]
        return Take(ranges, self.axis)._each(tensor)


@dataclass(frozen=True)
class Split(Step):
    """A cut into this many equal parts, or into parts of these lengths."""

    parts: int | Sequence[int]
    axis: int = 0

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        return [part for tensor in tensors for part in self._parts(tensor)]

    def _parts(self, tensor: Tensor) -> list[Tensor]:
        length, parts = tensor.shape[checked_axis(self.axis, tensor)], self.parts
        if not isinstance(parts, int):
            sizes = parts
        elif 0 < parts <= length:
            sizes = [length // parts] * parts
        else:
            sizes = []
        if sum(sizes) != length or min(sizes, default=0) < 1:
            raise UsageError(f"axis {self.axis} of {describe(tensor)} doesn't split into {parts}")
        ends = zip(accumulate(sizes), sizes, strict=True)
        return [Slice(end - size, end, self.axis)._each(tensor) for end, size in ends]


@dataclass(frozen=True)
class Concatenate(Step):
    """The tensors joined along an axis."""

    axis: int = 0

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        first, axis = tensors[0], checked_axis(self.axis, tensors[0])
        forms = {(tensor.dtype, tensor.ndim, _resized(tensor, axis, 0)) for tensor in tensors}
        if len(forms) > 1:
            raise UsageError(f"{', '.join(map(describe, tensors))} don't join along axis {axis}")
        shape = _resized(first, axis, sum(tensor.shape[axis] for tensor in tensors))
        return [derived(first.dtype, shape, lambda *arrays: np.concatenate(arrays, axis), *tensors)]


@dataclass(frozen=True)
class Pad(Step):
    """An axis grown to `length`, with a number or the "mean" along it.

    A slot's new rows are as in a new optimizer; an average's or a master copy's, as the weight's.
    """

    length: int
    axis: int = 0
    value: float | Literal["mean"] = 0.0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = checked_axis(self.axis, tensor)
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
    """The values repeated to fill a shape."""

    shape: Sequence[int]
    _rearranges = False

    def _each(self, tensor: Tensor) -> Tensor:
        return _viewed(tensor, lambda array: np.broadcast_to(array, tuple(self.shape)))


class _Arithmetic(Step):
    """A step that computes new values, which slots can't follow."""

    _rearranges = False

    def _compute(self, like: Tensor, formula: Callable[..., Any], *tensors: Tensor) -> Tensor:
        """Return a formula's result, shaped as `like`, and rounded to the first tensor's dtype.

        It is computed in at least single precision.
        """
        if not all(tensor.dtype.kind == "float" for tensor in tensors):
            raise UsageError(f"{', '.join(map(describe, tensors))} must be floating-point")

        def compute(*arrays: Array) -> Array:
            with np.errstate(all="ignore"):
                result = np.asarray(formula(*map(widened, arrays)))
            return rounded(result, tensors[0].dtype, "a step's result")

        return derived(tensors[0].dtype, like.shape, compute, *tensors)


@dataclass(frozen=True)
class Scale(_Arithmetic):
    """A multiplication by a number."""

    factor: float

    def _each(self, tensor: Tensor) -> Tensor:
        return self._compute(tensor, lambda array: array * self.factor, tensor)


@dataclass(frozen=True)
class Add(_Arithmetic):
    """The addition of a number: to every element, or to `ranges` of them, counted in C order."""

    offset: float
    ranges: Sequence[tuple[int, int]] | None = None

    def _each(self, tensor: Tensor) -> Tensor:
        ranges = [(0, tensor.size)] if self.ranges is None else self.ranges
        if not all(0 <= start <= stop <= tensor.size for start, stop in ranges):
            raise UsageError(f"the ranges must lie within {describe(tensor)}")

        def add(array: Array) -> Array:
            elements = array.flatten()
            for start, stop in ranges:
                elements[start:stop] += self.offset
            return elements.reshape(array.shape)

        return self._compute(tensor, add, tensor)


@dataclass(frozen=True)
class Exp(_Arithmetic):
    """The exponential of each element."""

    def _each(self, tensor: Tensor) -> Tensor:
        return self._compute(tensor, np.exp, tensor)


@dataclass(frozen=True)
class Activate(_Arithmetic):
    """An activation function of each element, as a gate has."""

    function: Literal["tanh", "sigmoid", "softplus"]

    def _each(self, tensor: Tensor) -> Tensor:
        functions: dict[str, Callable[[Array], Any]] = {
            "tanh": np.tanh,
            "sigmoid": lambda array: 1 / (1 + np.exp(-array)),
            "softplus": lambda array: np.logaddexp(0, array),
        }
        return self._compute(tensor, functions[self.function], tensor)


@dataclass(frozen=True)
class Multiply(_Arithmetic):
    """The product of a tensor and a second one: a single factor, or one per index of `axis`."""

    axis: int = 0

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        first, axis = tensors[0], checked_axis(self.axis, tensors[0])
        if len(tensors) != 2 or tensors[1].size not in (1, first.shape[axis]):
            raise UsageError(f"it takes a tensor, then a scalar or a vector as long as axis {axis}")
        spread = [-1 if each == axis else 1 for each in range(first.ndim)]
        return [self._compute(first, lambda array, by: array * by.reshape(spread), *tensors)]


@dataclass(frozen=True)
class Interpolate(_Arithmetic):
    """A table with a row for each cell of a square grid, after `skip` rows, for another grid."""

    size: tuple[int, int]
    mode: Mode = "bicubic"
    skip: int = 0

    def _each(self, tensor: Tensor) -> Tensor:
        axis = checked_axis(-2, tensor)
        cells, channels = tensor.shape[axis] - self.skip, tensor.shape[-1]
        side = isqrt(max(cells, 0))
        if self.skip < 0 or side**2 != cells or prod(tensor.shape[:axis]) != 1:
            raise UsageError(f"{describe(tensor)} is no square grid after {self.skip} rows")
        if min(side, channels, *self.size) < 1:
            raise UsageError("both grids must have cells")
        shape = _resized(tensor, axis, self.skip + prod(self.size))

        def interpolate(array: Array) -> Array:
            skipped, grid = np.split(array.reshape(-1, channels), [self.skip])
            grid = resized(grid.reshape(side, side, channels), self.size, self.mode)
            return np.concatenate([skipped, grid.reshape(-1, channels)]).reshape(shape)

        return self._compute(filled(tensor.dtype, shape, 0), interpolate, tensor)
