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
    """The slots can't follow their weights. Its text says why."""


def follow(
    optimizer: Optimizer,
    hyperparameters: Mapping[str, Any],
    sources: Sequence[tuple[Tensor, Slots]],
    steps: Sequence[Step],
    count: int,
) -> list[dict[str, Any]]:
    """Return the slots of the `count` weights that the steps make, from each source's slots."""
    for step in steps:
        if not step._rearranges:
            raise CannotFollow(f"{STEP_NAMES[type(step)]} has no meaning for them")
    weights = [weight for weight, _ in sources]
    _, first_slots = sources[0]
    if any(slots.keys() != first_slots.keys() for _, slots in sources):
        raise CannotFollow("the weights that are joined have different slots")
    steps = _plain_steps(steps, weights)
    moves = [step for step in steps if not isinstance(step, Cast)]
    results: list[dict[str, Any]] = [{} for _ in range(count)]
    for slot in first_slots:
        values = [slots[slot] for _, slots in sources]
        role = role_of(optimizer, slot)
        if role in FACTORS and moves:
            made = [_transposed_factor(optimizer, first_slots, role, weights, moves)]
        elif role != Role.STEP and _are_shaped_like(values, weights):
            # A gradient has its weight's dtype, and any other slot keeps the one that it has.
            followed = steps if role == Role.GRADIENT else moves
            adapted = [_for_slot(step, slot, role, hyperparameters) for step in followed]
            made = run(adapted, values, slot)
        elif not moves:
            made = values
        elif all(_is_scalar(value) and same(value, values[0]) for value in values):
            made = values[:1]
        else:
            raise CannotFollow(f"{slot!r} is neither shaped like its weight nor one common number")
        if len(made) == 1:
            made = [made[0] for _ in results]
        for result, value in zip(results, made, strict=True):
            result[slot] = value
    return results


def _plain_steps(steps: Sequence[Step], tensors: list[Tensor]) -> list[Step]:
    """Return the steps with each layout replaced by what it comes to for these tensors."""
    plain = []
    for step in steps:
        plain += step._plain_steps(tensors)
        tensors = run([step], tensors, "")
    return plain


def _are_shaped_like(values: Sequence[Any], weights: Sequence[Tensor]) -> bool:
    return all(
        isinstance(value, Tensor) and value.shape == weight.shape
        for value, weight in zip(values, weights, strict=True)
    )


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.size == 1
    return not isinstance(value, list | tuple | dict)


def _for_slot(step: Step, slot: str, role: str | None, hyperparameters: Mapping[str, Any]) -> Step:
    """Return the step that does to a slot what this one does to its weight."""
    if role in _COPIES_OF_THE_WEIGHT:
        return step
    if isinstance(step, Pad):
        return replace(step, value=_initial_value(slot, role, hyperparameters))
    return step._for_gradients()


def _initial_value(slot: str, role: str | None, hyperparameters: Mapping[str, Any]) -> Any:
    """Return what a new optimizer has in a slot."""
    if slot == "step_size":  # Rprop's steps start at the rate, and would never grow from zero.
        return hyperparameters.get("lr", 0.0)
    if role == Role.SQUARED_SUM:
        return hyperparameters.get("initial_accumulator_value", 0.0)
    return 0.0


def _transposed_factor(
    optimizer: Optimizer, slots: Slots, role: str | None, weights: list[Tensor], moves: list[Step]
) -> Tensor:
    """Return a transposed matrix's row factor, which is its column factor, or the other way."""
    opposites = [slot for slot in slots if role_of(optimizer, slot) in FACTORS - {role}]
    is_one_matrix = len(weights) == 1 and weights[0].ndim == 2
    if not (is_one_matrix and len(moves) == 1 and _swaps_axes(moves[0]) and len(opposites) == 1):
        raise CannotFollow("factored moments follow only the transposition of a matrix")
    [opposite] = opposites
    return run([Transpose()], [slots[opposite]], opposite)[0]


def _swaps_axes(step: Step) -> bool:
    """Tell whether a step swaps the two axes of a matrix."""
    return isinstance(step, Transpose) and (step.axes is None or list(step.axes) == [1, 0])
