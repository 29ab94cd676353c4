"""How a weight's slots follow it through a rule's steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptfmt._model.compare import same
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import FACTORS, Role, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.steps import STEP_NAMES, Cast, Pad, Step, Transpose, run

Slots = Mapping[str, Any]

_COPIES_OF_THE_WEIGHT = (Role.MASTER, Role.AVERAGE)


class CannotFollow(Exception):
    """Its text says why."""


def follow(
    optimizer: Optimizer,
    settings: Mapping[str, Any],
    sources: Sequence[tuple[Tensor, Slots]],
    steps: Sequence[Step],
    count: int,
) -> list[dict[str, Any]]:
    """The slots of the `count` weights that the steps make, from each source and its slots."""
    if arithmetic := [step for step in steps if not step._rearranges]:
        raise CannotFollow(f"{STEP_NAMES[type(arithmetic[0])]} has no meaning for them")
    weights, first = [weight for weight, _ in sources], sources[0][1]
    if any(slots.keys() != first.keys() for _, slots in sources):
        raise CannotFollow("the weights that are joined have different slots")
    results: list[dict[str, Any]] = [{} for _ in range(count)]
    steps = _plain(steps, weights)
    moves = [step for step in steps if not isinstance(step, Cast)]
    for slot in first:
        values, role = [slots[slot] for _, slots in sources], role_of(optimizer, slot)
        shapes = [value.shape if isinstance(value, Tensor) else None for value in values]
        if role in FACTORS and moves:
            made = [_transposed_factor(optimizer, first, role, weights, moves)]
        elif shapes == [weight.shape for weight in weights] and role != Role.STEP:
            # A gradient has its weight's dtype.
            own = [
                _for_slot(s, slot, role, settings)
                for s in (steps if role == Role.GRADIENT else moves)
            ]
            made = run(own, values, slot)
        elif not moves:
            made = values
        elif all(map(_is_scalar, values)) and all(same(values[0], value) for value in values):
            made = values[:1]
        else:
            raise CannotFollow(f"{slot!r} is neither shaped like its weight nor one common number")
        for result, value in zip(results, made * (count // len(made)), strict=True):
            result[slot] = value
    return results


def _plain(steps: Sequence[Step], tensors: list[Tensor]) -> list[Step]:
    plain = []
    for step in steps:
        plain += step._plain(tensors)
        tensors = run([step], tensors, "")
    return plain


def _is_scalar(value: Any) -> bool:
    return (
        value.size == 1 if isinstance(value, Tensor) else not isinstance(value, list | tuple | dict)
    )


def _for_slot(step: Step, slot: str, role: str | None, settings: Mapping[str, Any]) -> Step:
    """New rows of a slot are as they would be in a new optimizer."""
    if role in _COPIES_OF_THE_WEIGHT:
        return step
    if not isinstance(step, Pad):
        return step._for_gradients()
    start = settings.get("initial_accumulator_value", 0.0) if role == Role.SQUARED_SUM else 0.0
    # Rprop's steps start at the rate, and would never grow from zero.
    return replace(step, value=settings.get("lr", start) if slot == "step_size" else start)


def _transposed_factor(
    optimizer: Optimizer, slots: Slots, role: str | None, weights: list[Tensor], moves: list[Step]
) -> Tensor:
    """A matrix's row factor is its transpose's column factor."""
    [step, *more], other = moves, [s for s in slots if role_of(optimizer, s) in FACTORS - {role}]
    is_swap = isinstance(step, Transpose) and list(step.axes or (1, 0)) == [1, 0]
    if more or not is_swap or [weight.ndim for weight in weights] != [2] or len(other) != 1:
        raise CannotFollow("factored moments follow only the transposition of a matrix")
    return run([Transpose()], [slots[other[0]]], other[0])[0]
