"""An optimizer as it is before its first step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.counters import counter_like
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, cast, filled
from ckptfmt._ops.reset.account import ResetReport

# The roles that don't start at zero.
_START_AS_WEIGHT = (Role.AVERAGE, Role.MASTER)
_STARTS_AT_ONE = Role.MOMENTUM_PRODUCT


def freshened(
    name: str, optimizer: Optimizer, weights: Mapping[str, Tensor], report: ResetReport
) -> Optimizer:
    # torch makes its slots at the first step, which is not always a step from zeros: SGD's
    # is undamped. Adagrad alone makes them at once.
    is_lazy = optimizer.variant.get("framework") == "torch" and optimizer.algorithm != "adagrad"
    settings = {p: group.hyperparameters for group in optimizer.groups for p in group.parameters}
    slots: dict[str, dict[str, Any]] = {}
    unknown = set()
    for parameter, own in optimizer.slots.items():
        for slot, value in own.items():
            role = role_of(optimizer, slot)
            if role in PENDING or (is_lazy and role not in _START_AS_WEIGHT):
                continue
            start = _start(role, value, weights.get(parameter), settings.get(parameter, {}))
            if start is None:
                unknown.add(slot)
            else:
                slots.setdefault(parameter, {})[slot] = start
    report.conflicts.extend(
        f"The initial value of slot {slot!r} of optimizer {name!r} is not known; "
        "--optimizer ignore leaves it as it is."
        for slot in sorted(unknown)
    )
    return replace(optimizer, slots=slots, step=None if is_lazy else optimizer.step and 0)


def _start(role: str | None, old: Any, weight: Tensor | None, settings: Mapping[str, Any]) -> Any:
    if role not in set(Role):
        return None
    if role in _START_AS_WEIGHT:
        return cast(weight, old.dtype) if weight and isinstance(old, Tensor) else None
    value = (
        settings.get("initial_accumulator_value")
        if role == Role.SQUARED_SUM
        else int(role == _STARTS_AT_ONE)
    )
    if value is None:
        return None
    return (
        filled(old.dtype, old.shape, value) if isinstance(old, Tensor) else counter_like(old, value)
    )
