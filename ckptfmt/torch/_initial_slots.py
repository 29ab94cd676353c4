"""Starting anew an optimizer whose class may make its state when it is built."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import Caution, Finding
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt.torch import _tensors
from ckptfmt.torch._run import Run


def with_initial_slots(
    run: Run, current: Checkpoint, fresh: Checkpoint
) -> tuple[Checkpoint, list[Finding]]:
    """Give back to each optimizer of another library the slots that it was built with.

    `fresh` has no slots where torch's own optimizers have none before their first step.
    """
    optimizers = dict(fresh.optimizers)
    findings: list[Finding] = []
    for name, optimizer in run.optimizers.items():
        optimizer_class = type(optimizer.live)
        if optimizer_class.__init__.__module__.startswith("torch.optim."):
            continue
        slots = _initial_slots(current.optimizers[name], current, fresh)
        if slots is None:
            findings.append(
                Caution(
                    f"the state of optimizer {name!r} was emptied; if {optimizer_class.__name__} "
                    "makes its state in __init__, build it again"
                )
            )
            continue
        for parameter, fresh_slots in optimizers[name].slots.items():
            slots[parameter] = {**slots.get(parameter, {}), **fresh_slots}
        optimizers[name] = replace(optimizers[name], slots=slots)
    return replace(fresh, optimizers=optimizers), findings


def _initial_slots(
    optimizer: Optimizer, current: Checkpoint, fresh: Checkpoint
) -> dict[str, dict[str, Any]] | None:
    """Return a live optimizer's slots for the new weights; None if it shows any sign of a step.

    Before a step, each slot is one constant, or a copy of its weight.
    """
    by_slot: dict[str, dict[str, Any]] = {}
    for parameter, slots in optimizer.slots.items():
        for slot, value in slots.items():
            if role_of(optimizer, slot) not in (*PENDING, Role.MASTER):
                by_slot.setdefault(slot, {})[parameter] = value
    initial: dict[str, dict[str, Any]] = {}
    for slot, values in by_slot.items():
        if _is_constant(values.values()):
            new_values = values
        elif _are_copies(values, current):
            new_values = {parameter: fresh.weights[parameter] for parameter in values}
        else:
            return None
        for parameter, value in new_values.items():
            initial.setdefault(parameter, {})[slot] = value
    return initial


def _are_copies(values: dict[str, Any], current: Checkpoint) -> bool:
    return all(
        type(value) is Tensor and same_bits(value, current.weights[parameter])
        for parameter, value in values.items()
    )


def _is_constant(values: Collection[Any]) -> bool:
    """Tell whether all hold one number. A lone number may be a counter, so it must be zero."""
    if not all(type(value) is Tensor for value in values):
        return not any(values)
    numbers = set()
    for value in values:
        if not value.size:
            continue
        flat = _tensors.read(value).flatten()
        if not (flat == flat[0]).all():
            return False
        numbers.add(flat[0].item())
    return numbers <= {0} or (len(numbers) == 1 and any(value.size > 1 for value in values))
