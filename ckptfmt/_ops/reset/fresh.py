"""An optimizer as it is before its first step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.counters import counter_like
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role, role_of
from ckptfmt._model.tensor import Tensor, cast, filled
from ckptfmt._ops.reset.account import ResetReport

# The roles that don't start at zero.
_START_AS_WEIGHT = (Role.AVERAGE, Role.MASTER)
_STARTS_AT_ONE = Role.MOMENTUM_PRODUCT


def freshened(
    name: str, optimizer: Optimizer, weights: Mapping[str, Tensor], report: ResetReport
) -> Optimizer:
    step = optimizer.step and 0
    # torch makes its slots at the first step, which is not always a step from zeros: SGD's
    # is undamped. Adagrad alone makes them at once.
    if optimizer.variant.get("framework") == "torch" and optimizer.algorithm != "adagrad":
        return replace(optimizer, slots={}, step=None)
    settings = {p: group.hyperparameters for group in optimizer.groups for p in group.parameters}
    slots: dict[str, dict[str, Any]] = {}
    unknown = set()
    for parameter, own in optimizer.slots.items():
        slots[parameter] = {}
        for slot, value in own.items():
            role = role_of(optimizer, slot)
            start = _start(role, value, weights.get(parameter), settings.get(parameter, {}))
            if start is not None:
                slots[parameter][slot] = start
            elif role != Role.GRADIENT:
                unknown.add(slot)
    report.conflicts.extend(
        f"The initial value of slot {slot!r} of optimizer {name!r} is not known; "
        "--optimizer ignore leaves it as it is."
        for slot in sorted(unknown)
    )
    return replace(optimizer, slots=slots, step=step)


def _start(role: str | None, old: Any, weight: Tensor | None, settings: Mapping[str, Any]) -> Any:
    if role not in set(Role) or role == Role.GRADIENT:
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
