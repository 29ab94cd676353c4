"""What an exact resume would lack. State is known by the names that trainers give it."""

import re
from collections.abc import Iterator

from ckptfmt._checks.findings import Finding, finding
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tree import walk
from ckptfmt._optimizers.order import HOW_TO_BIND

_RNG = r"(^|[^a-z])p?rngs?($|[^a-z])|random_?states?|bit_generator|seed_generator"
_SCHEDULER = r"sched|last_epoch"
# A Trainer works the position out from the step.
_DATA = r"loader|sampler|iterator|data_state|dl_state|batch_progress|trainer_state|epoch_start"


def check_resumable(checkpoint: Checkpoint) -> Iterator[Finding]:
    keys = {key for path, _ in walk(checkpoint.state, ()) for key in path if isinstance(key, str)}

    def has(pattern: str) -> bool:
        return any(re.search(pattern, key, re.IGNORECASE) for key in keys)

    optimizers = {n: own for n, own in checkpoint.optimizers.items() if own.algorithm != AVERAGING}
    if not optimizers:
        yield finding("resume-optimizer", "it has no optimizer state")
    if checkpoint.step is None:
        yield finding("resume-step", "it doesn't say how many updates were done")
    if not has(_RNG):
        yield finding("resume-rng", "it has no random state, so dropout and shuffling would differ")
    if not has(_DATA):
        yield finding("resume-data", "it has no position in the data, which matters mid-epoch")
    for name, optimizer in optimizers.items():
        if any("initial_lr" in group.hyperparameters for group in optimizer.groups) and not has(
            _SCHEDULER
        ):
            yield finding(
                "resume-scheduler", f"optimizer {name!r} has a scheduler, whose state is absent"
            )
        if optimizer.binding == "unbound":
            yield finding("resume-unbound", f"optimizer {name!r} is unbound; {HOW_TO_BIND}")
        if Role.MASTER not in optimizer.roles.values() and _has_wider_slots(checkpoint, name):
            yield finding(
                "resume-masters",
                f"optimizer {name!r} has wider slots than weights, but no master copies",
            )


def _has_wider_slots(checkpoint: Checkpoint, name: str) -> bool:
    return any(
        getattr(value, "shape", None) == weight.shape
        and value.nbytes > weight.nbytes
        and weight.ndim
        for parameter, slots in checkpoint.optimizers[name].slots.items()
        if (weight := checkpoint.weights.get(parameter))
        for value in slots.values()
    )
