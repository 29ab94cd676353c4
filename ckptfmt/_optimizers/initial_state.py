"""An optimizer as it is before its first step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.arithmetic import cast
from ckptfmt._model.counters import counter_like
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import INITIAL, what_to_assume
from ckptfmt._reset.report import ResetReport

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
    recorded = optimizer.variant.get(INITIAL)
    initial = recorded if isinstance(recorded, dict) else {}
    slots: dict[str, dict[str, Any]] = {}
    unknown = set()
    for parameter, own in optimizer.slots.items():
        for slot, value in own.items():
            role = role_of(optimizer, slot)
            if role in PENDING or (is_lazy and role not in _START_AS_WEIGHT):
                continue
            number = initial.get(slot, _number(role, settings.get(parameter, {})))
            start = _start(role, value, weights.get(parameter), number)
            if start is None:
                unknown.add(slot)
            else:
                slots.setdefault(parameter, {})[slot] = start
    without = f" without {needed}" if (needed := what_to_assume(optimizer)) else ""
    report.conflicts.extend(
        f"The initial value of slot {slot!r} of optimizer {name!r} is not known{without}; "
        "--optimizer ignore leaves it as it is."
        for slot in sorted(unknown)
    )
    step = None if is_lazy or optimizer.step is None else 0
    return replace(optimizer, slots=slots, step=step)


def _number(role: str | None, settings: Mapping[str, Any]) -> Any:
    if role == Role.SQUARED_SUM:
        return settings.get("initial_accumulator_value")
    return int(role == _STARTS_AT_ONE)


def _start(role: str | None, old: Any, weight: Tensor | None, value: Any) -> Any:
    if role not in set(Role):
        return None
    if role in _START_AS_WEIGHT:
        return cast(weight, old.dtype) if weight and isinstance(old, Tensor) else None
    return None if value is None else counter_like(old, value)
