"""An optimizer as it is before its first step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.registry import framework_of
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.counters import counter_like
from ckptfmt._model.findings import Conflict, Finding, Remedy
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption, option
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import Variant

_START_AS_WEIGHT = (Role.AVERAGE, Role.MASTER)
_KNOWN_ROLES = frozenset(Role)


def initial_state(
    name: str, optimizer: Optimizer, weights: Mapping[str, Tensor]
) -> tuple[Optimizer, list[Finding]]:
    """Return an optimizer as it would start on these weights, and what stands in the way."""
    # A first step is not always a step from zeros, as torch's SGD's is undamped. So an optimizer
    # that makes its slots at that step is left without them.
    is_lazy = framework_of(optimizer).makes_slots_lazily(optimizer.algorithm)
    variant = Variant.of(optimizer)
    settings = {
        parameter: group.hyperparameters
        for group in optimizer.groups
        for parameter in group.parameters
    }
    slots: dict[str, dict[str, Any]] = {}
    unknown = set()
    for parameter, old_slots in optimizer.slots.items():
        for slot, old in old_slots.items():
            role = role_of(optimizer, slot)
            if role in PENDING or (is_lazy and role not in _START_AS_WEIGHT):
                continue
            number = variant.initial.get(slot, _initial_number(role, settings.get(parameter, {})))
            value = _initial_value(role, old, weights.get(parameter), number)
            if value is None:
                unknown.add(slot)
            else:
                slots.setdefault(parameter, {})[slot] = value
    step = None if is_lazy or optimizer.step is None else 0
    findings: list[Finding] = [_unknown_start(name, slot, variant) for slot in sorted(unknown)]
    return replace(optimizer, slots=slots, step=step), findings


def _initial_number(role: str | None, settings: Mapping[str, Any]) -> Any:
    if role == Role.SQUARED_SUM:
        return settings.get("initial_accumulator_value")
    return 1 if role == Role.MOMENTUM_PRODUCT else 0


def _initial_value(role: str | None, old: Any, weight: Tensor | None, number: Any) -> Any:
    """Return a slot's first value, in the form of its `old` one; None if it is not known."""
    if role in _START_AS_WEIGHT:
        if weight is None or not isinstance(old, Tensor):
            return None
        return cast(weight, old.dtype)
    if role not in _KNOWN_ROLES or number is None:
        return None
    return counter_like(old, number)


def _unknown_start(name: str, slot: str, variant: Variant) -> Conflict:
    remedies = [Remedy("leaves it as it is", (option("optimizer", "ignore"),))]
    if variant.unexplained:
        remedies.insert(0, Remedy("tells it", (assumption(*variant.unexplained),)))
    return Conflict(
        f"The initial value of slot {slot!r} of optimizer {name!r} is not known", tuple(remedies)
    )
