"""Reading counters, which frameworks keep as ints, floats and scalar tensors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.tensor import Tensor, filled


def as_counter(value: Any) -> int | None:
    """Return the count that a value stands for, or None if it is not certainly one."""
    if isinstance(value, Tensor):
        value = value.numpy() if value.size == 1 and value.dtype.in_numpy else None
    if isinstance(value, np.ndarray):
        value = value.reshape(-1)[0] if value.size == 1 else None
    if isinstance(value, float | np.floating):
        # A float counter stops growing where adding one no longer changes it.
        can_grow = value + type(value)(1) > value
        value = int(value) if float(value).is_integer() and can_grow else None
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        return None
    return int(value) if 0 <= value < limits.COUNTER else None


def counter_like(model: Any, count: int) -> Any:
    """Return a count, held the way `model` holds its own."""
    if isinstance(model, Tensor):
        return filled(model.dtype, model.shape, count)
    if isinstance(model, np.ndarray):
        return np.full_like(model, count)
    return type(model)(count)


def step_by_powers(powers: Iterable[tuple[Tensor | None, float]]) -> int | None:
    """Return the step t on which Adam's powers agree, given each with its beta: beta ** (t + 1)."""
    exponents = set()
    for tensor, beta in powers:
        if tensor is None or tensor.size != 1 or tensor.dtype.kind != "float":
            return None
        power = float(tensor.numpy().item())
        if not (1e-30 < power < 1 and 0 < beta < 1):
            return None
        exponents.add(round(math.log(power, beta), 1))
    return as_counter(exponents.pop() - 1) if len(exponents) == 1 else None


def shared_counter(counters: Iterable[int | None]) -> int | None:
    """Return the value that all the counters have, or None if they differ."""
    distinct = set(counters)
    return distinct.pop() if len(distinct) == 1 else None
