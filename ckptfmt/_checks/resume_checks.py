"""Checks for what an exact resume would lack. State is known by the names that trainers give it."""

import re
from collections.abc import Iterator

from ckptfmt._checks.findings import Finding, finding
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tree import walk
from ckptfmt._optimizers.order import how_to_bind

_RNG = r"(^|[^a-z])p?rngs?($|[^a-z])|random_?states?|bit_generator|seed_generator"
_SCHEDULER = r"sched|last_epoch"
# A Trainer works the position out from the step.
_DATA = r"loader|sampler|iterator|data_state|dl_state|batch_progress|trainer_state|epoch_start"


def check_resumable(checkpoint: Checkpoint) -> Iterator[Finding]:
    keys = {key for path, _ in walk(checkpoint.state, ()) for key in path if isinstance(key, str)}

    def state_has(pattern: str) -> bool:
        return any(re.search(pattern, key, re.IGNORECASE) for key in keys)

    optimizers = {
        name: optimizer
        for name, optimizer in checkpoint.optimizers.items()
        if optimizer.algorithm != AVERAGING
    }
    if not optimizers:
        yield finding("resume-optimizer", "it has no optimizer state")
    if checkpoint.step is None:
        yield finding("resume-step", "it doesn't say how many updates were done")
    if not state_has(_RNG):
        yield finding("resume-rng", "it has no random state, so dropout and shuffling would differ")
    if not state_has(_DATA):
        yield finding("resume-data", "it has no position in the data, which matters mid-epoch")
    for name, optimizer in optimizers.items():
        if _is_scheduled(optimizer) and not state_has(_SCHEDULER):
            message = f"optimizer {name!r} has a scheduler, whose state is absent"
            yield finding("resume-scheduler", message)
        if optimizer.binding == "unbound":
            yield finding("resume-unbound", f"optimizer {name!r} is unbound; {how_to_bind()}")
        if Role.MASTER not in optimizer.roles.values() and _has_wider_slots(optimizer, checkpoint):
            message = f"optimizer {name!r} has wider slots than weights, but no master copies"
            yield finding("resume-masters", message)


def _is_scheduled(optimizer: Optimizer) -> bool:
    """Tell whether a scheduler has left its mark on an optimizer's groups."""
    return any("initial_lr" in group.hyperparameters for group in optimizer.groups)


def _has_wider_slots(optimizer: Optimizer, checkpoint: Checkpoint) -> bool:
    """Tell whether some slot has its weight's shape in a wider dtype, as in mixed precision."""
    for parameter, slots in optimizer.slots.items():
        weight = checkpoint.weights.get(parameter)
        if weight is None or weight.ndim == 0:
            continue
        for value in slots.values():
            if getattr(value, "shape", None) == weight.shape and value.nbytes > weight.nbytes:
                return True
    return False
