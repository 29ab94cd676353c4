"""Starting anew an optimizer whose class may make its state when it is built."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset.report import ResetReport
from ckptfmt.torch import _tensors
from ckptfmt.torch._run import Run


def with_initial_slots(
    run: Run, current: Checkpoint, fresh: Checkpoint, report: ResetReport
) -> Checkpoint:
    """`fresh` has no slots where torch's own optimizers have none before their first step."""
    optimizers = dict(fresh.optimizers)
    for name, optimizer in run.optimizers.items():
        if type(optimizer.live).__init__.__module__.startswith("torch.optim."):
            continue
        slots = _initial_slots(current.optimizers[name], current, fresh)
        if slots is None:
            report.warnings.append(
                f"the state of optimizer {name!r} was emptied; if {type(optimizer.live).__name__} "
                "makes its state in __init__, build it again"
            )
            continue
        for parameter, own in optimizers[name].slots.items():
            slots[parameter] = {**slots.get(parameter, {}), **own}
        optimizers[name] = replace(optimizers[name], slots=slots)
    return replace(fresh, optimizers=optimizers)


def _initial_slots(
    optimizer: Optimizer, current: Checkpoint, fresh: Checkpoint
) -> dict[str, dict[str, Any]] | None:
    """None unless it shows no sign of a step: each slot is one constant, or its weight's copy."""
    by_slot: dict[str, dict[str, Any]] = {}
    for parameter, own in optimizer.slots.items():
        for slot, value in own.items():
            if role_of(optimizer, slot) not in (*PENDING, Role.MASTER):
                by_slot.setdefault(slot, {})[parameter] = value
    slots: dict[str, dict[str, Any]] = {}
    for slot, values in by_slot.items():
        if not _is_constant(values.values()):
            if not all(
                type(v) is Tensor and same_bits(v, current.weights[p]) for p, v in values.items()
            ):
                return None
            values = {parameter: fresh.weights[parameter] for parameter in values}
        for parameter, value in values.items():
            slots.setdefault(parameter, {})[slot] = value
    return slots


def _is_constant(values: Collection[Any]) -> bool:
    """A lone number may be a counter, so it must be zero."""
    if not all(type(value) is Tensor for value in values):
        return not any(values)
    seen = set()
    for value in filter(lambda tensor: tensor.size, values):
        flat = _tensors.read(value).flatten()
        if not (flat == flat[0]).all():
            return False
        seen.add(flat[0].item())
    return seen <= {0} or (len(seen) == 1 and any(value.size > 1 for value in values))
