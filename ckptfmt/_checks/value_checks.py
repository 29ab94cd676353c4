"""Whether a checkpoint's contents make sense."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from ckptfmt._checks.findings import Finding, finding
from ckptfmt._model.checkpoint import Checkpoint, misfits
from ckptfmt._model.counters import as_counter
from ckptfmt._model.flat import Entry, slot_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.report import counted
from ckptfmt._model.roles import FACTORS, PENDING, Role, half_present, role_of
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, describe

_NEVER_NEGATIVE = FACTORS | {
    Role.SECOND_MOMENT,
    Role.MAX_SECOND_MOMENT,
    Role.INFINITY_NORM,
    Role.SQUARED_SUM,
    Role.SQUARED_UPDATE,
}
# These names mean a square in whatever optimizer they appear.
_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg")


def check_values(
    checkpoint: Checkpoint,
    entry: Entry,
    may_be_infinite: Callable[[str], bool],
    advance: Callable[[int], None] | None,
) -> Iterator[Finding]:
    """Reads the tensor, which checks its checksums too. State may hold any value."""
    name, tensor = entry.name, entry.tensor
    role = role_of(checkpoint.optimizers[entry.optimizer], entry.slot) if entry.slot else None
    is_judged = entry.part in ("weight", "slot") and tensor.dtype.inexact
    is_square = tensor.dtype.kind == "float" and (role in _NEVER_NEGATIVE or entry.slot in _SQUARES)
    nans = infinities = negatives = 0
    for run in runs(tensor, advance):
        with np.errstate(invalid="ignore"):
            if is_judged and not np.isfinite(run).all():
                nans, infinities = (
                    nans + int(np.isnan(run).sum()),
                    infinities + int(np.isinf(run).sum()),
                )
            negatives += int((run < 0).sum()) if is_square else 0
    if role in PENDING:
        if nans or infinities:
            yield finding(
                "gradient-overflow", f"{name!r} is not finite, as under too high a loss scale", name
            )
        return
    if nans:
        yield finding(
            "nan", f"{name!r} has {nans:,} NaN among {counted(tensor.size, 'value')}", name
        )
    if infinities and not may_be_infinite(entry.parameter or name):
        message = f"{name!r} has {infinities:,} inf; if it is a mask, --allow-inf takes its name"
        yield finding("inf", message, name)
    if negatives:
        message = (
            f"{name!r} has {counted(negatives, 'negative value')}, though it is made of squares"
        )
        yield finding("negative-moment", message, name)


def check_optimizers(checkpoint: Checkpoint) -> Iterator[Finding]:
    for name, optimizer in checkpoint.optimizers.items():
        if optimizer.binding != "unbound" and checkpoint.weights:
            yield from _check_owners(checkpoint, name, optimizer)
        yield from _check_presence(name, optimizer)
        yield from _check_counters(checkpoint, name, optimizer)


def _check_owners(checkpoint: Checkpoint, name: str, optimizer: Optimizer) -> Iterator[Finding]:
    for parameter, slots in optimizer.slots.items():
        weight = checkpoint.weights.get(parameter)
        if weight is None:
            if slots:
                message = f"optimizer {name!r} has slots for {parameter!r}, which is no weight"
                yield finding(
                    "slot-without-weight", message, slot_name(name, parameter, next(iter(slots)))
                )
            continue
        for slot, value in slots.items():
            if isinstance(value, Tensor) and misfits(value, weight, role_of(optimizer, slot)):
                flat = slot_name(name, parameter, slot)
                message = f"{flat!r} is {describe(value)}, and its weight {describe(weight)}"
                yield finding("slot-shape", message, flat)


def _check_presence(name: str, optimizer: Optimizer) -> Iterator[Finding]:
    lacking = half_present(optimizer) if optimizer.roles else []
    for parameter, slot in lacking:
        flat = slot_name(name, parameter, slot)
        yield finding(
            "half-present",
            f"{flat!r} is absent, though the parameter's other slots are there",
            flat,
        )
    if lacking:
        return
    for parameters in [group.parameters for group in optimizer.groups] or [optimizer.parameters]:
        lasting = {
            own: frozenset(
                s for s in optimizer.slots.get(own, ()) if role_of(optimizer, s) not in PENDING
            )
            for own in parameters
        }
        [(usual, _)] = Counter(filter(None, lasting.values())).most_common(1) or [(frozenset(), 0)]
        for parameter, own in lasting.items():
            if own and own < usual:
                flat = slot_name(name, parameter, min(usual - own))
                yield finding(
                    "uneven-slots", f"{flat!r} is absent, unlike its group's others", flat
                )


def _check_counters(checkpoint: Checkpoint, name: str, optimizer: Optimizer) -> Iterator[Finding]:
    slots = (item for own in optimizer.slots.values() for item in own.items())
    own = [as_counter(value) for slot, value in slots if role_of(optimizer, slot) == Role.STEP]
    counts = sorted({count for count in (*own, optimizer.step) if count is not None})
    if not counts:
        return
    said = f"optimizer {name!r} has counted {counts[0]}" + f" to {counts[-1]}" * (len(counts) > 1)
    step = counts[-1] if checkpoint.step is None else checkpoint.step
    # A loop may save its index, which is one less. Skipped updates only make a counter lag.
    if counts[-1] > step + 1:
        yield finding("counter-ahead", f"{said} updates, but the checkpoint's step is only {step}")
    elif len(counts) > 1 or (counts[0] != step and len(checkpoint.optimizers) == 1):
        yield finding(
            "counters-differ", f"{said} updates, and the checkpoint's step is {checkpoint.step}"
        )
