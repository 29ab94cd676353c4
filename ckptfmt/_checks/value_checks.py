"""Checks that a checkpoint's values make sense, and that its optimizers fit its weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckptfmt._checks.findings import Finding, finding, finding_of_error
from ckptfmt._frameworks.algorithms import half_present
from ckptfmt._frameworks.quantization import quantized_parts
from ckptfmt._model.checkpoint import Checkpoint, misfits
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.flat import Entry, entries, slot_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.report import counted
from ckptfmt._model.roles import FACTORS, PENDING, Role, role_of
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

# Reads a tensor, and yields its values a run at a time.
Reader = Callable[[Entry], Iterable[Array]]


class _BadValues(NamedTuple):
    """How many of a tensor's values are of each kind that it should not have."""

    nans: int
    infinities: int
    negatives: int


def check_tensors(
    checkpoint: Checkpoint, may_be_infinite: Callable[[str], bool], values_of: Reader
) -> Iterator[Finding]:
    """Read every tensor, which checks its checksums, and judge the weights and the slots.

    Args:
        may_be_infinite: tells by a weight's name whether it, and its slots, may hold infinities.
    """
    aliases, parts = checkpoint.aliases, quantized_parts(checkpoint.weights)
    for entry in entries(checkpoint):
        if entry.name in aliases:
            continue
        if parts.get(entry.name) == "packed":  # Its bits are no floats, so they are only read.
            bits = Tensor._lazy(DType.UINT8, (entry.tensor.nbytes,), entry.tensor._blob)
            entry = Entry(entry.name, bits, entry.part)
        try:
            yield from _check_tensor(checkpoint, entry, may_be_infinite, values_of)
        except CheckpointError as error:
            yield finding_of_error(error, entry.name)


def _check_tensor(
    checkpoint: Checkpoint, entry: Entry, may_be_infinite: Callable[[str], bool], values_of: Reader
) -> Iterator[Finding]:
    name, tensor = entry.name, entry.tensor
    role = role_of(checkpoint.optimizers[entry.optimizer], entry.slot) if entry.slot else None
    is_square = role in _NEVER_NEGATIVE or entry.slot in _SQUARES
    nans, infinities, negatives = _count_bad_values(
        values_of(entry),
        # State may hold any value, such as an infinite best loss.
        must_be_finite=entry.part in ("weight", "slot") and tensor.dtype.inexact,
        must_not_be_negative=is_square and tensor.dtype.kind == "float",
    )
    if role in PENDING:
        if nans or infinities:
            message = f"{name!r} is not finite, as under too high a loss scale"
            yield finding("gradient-overflow", message, name)
        return
    if nans:
        message = f"{name!r} has {nans:,} NaN among {counted(tensor.size, 'value')}"
        yield finding("nan", message, name)
    if infinities and not may_be_infinite(entry.parameter or name):
        advice = f"if it is a mask, {option('allow_inf')} takes its name"
        yield finding("inf", f"{name!r} has {infinities:,} inf; {advice}", name)
    if negatives:
        how_many = counted(negatives, "negative value")
        message = f"{name!r} has {how_many}, though it is made of squares"
        yield finding("negative-moment", message, name)


def _count_bad_values(
    runs: Iterable[Array], *, must_be_finite: bool, must_not_be_negative: bool
) -> _BadValues:
    """Read all of a tensor, and count only the kinds of value that it must not have."""
    nans = infinities = negatives = 0
    for run in runs:
        with np.errstate(invalid="ignore"):
            if must_be_finite and not np.isfinite(run).all():
                nans += int(np.isnan(run).sum())
                infinities += int(np.isinf(run).sum())
            if must_not_be_negative:
                negatives += int((run < 0).sum())
    return _BadValues(nans, infinities, negatives)


def check_optimizers(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Check each optimizer's slots against the weights and one another, and its counters."""
    for name, optimizer in checkpoint.optimizers.items():
        if optimizer.binding != "unbound" and checkpoint.weights:
            yield from _check_slots_fit(checkpoint, name, optimizer)
        yield from _check_slots_present(checkpoint, name, optimizer)
        yield from _check_counters(checkpoint, name, optimizer)


def _check_slots_fit(checkpoint: Checkpoint, name: str, optimizer: Optimizer) -> Iterator[Finding]:
    for parameter, slots in optimizer.slots.items():
        weight = checkpoint.weights.get(parameter)
        if weight is None:
            if slots:
                first_slot = slot_name(name, parameter, next(iter(slots)))
                message = f"optimizer {name!r} has slots for {parameter!r}, which is no weight"
                yield finding("slot-without-weight", message, first_slot)
            continue
        for slot, value in slots.items():
            if isinstance(value, Tensor) and misfits(value, weight, role_of(optimizer, slot)):
                flat_name = slot_name(name, parameter, slot)
                message = f"{flat_name!r} is {describe(value)}, and its weight {describe(weight)}"
                yield finding("slot-shape", message, flat_name)


def _check_slots_present(
    checkpoint: Checkpoint, name: str, optimizer: Optimizer
) -> Iterator[Finding]:
    """Report the slots that the algorithm needs, or else those that a group's others have."""
    lacking = half_present(optimizer) if optimizer.roles else []
    for parameter, slot in lacking:
        flat_name = slot_name(name, parameter, slot)
        message = f"{flat_name!r} is absent, though the parameter's other slots are there"
        yield finding("half-present", message, flat_name)
    if lacking:
        return
    for parameters in [group.parameters for group in optimizer.groups] or [optimizer.parameters]:
        by_rank = defaultdict(list)
        for parameter in parameters:
            # An unknown algorithm may treat matrices and vectors differently.
            rank = None if optimizer.algorithm else _rank_of(checkpoint, optimizer, parameter)
            by_rank[rank].append(parameter)
        for alike in by_rank.values():
            yield from _check_slots_even(name, optimizer, alike)


def _rank_of(checkpoint: Checkpoint, optimizer: Optimizer, parameter: str) -> int:
    """Return the number of a parameter's axes, by its slots if its weight is not known."""
    if parameter in checkpoint.weights:
        return checkpoint.weights[parameter].ndim
    slots = optimizer.slots.get(parameter, {}).values()
    return max((value.ndim for value in slots if isinstance(value, Tensor)), default=0)


def _is_usual(optimizer: Optimizer, slot: str) -> bool:
    """Tell whether any parameter should have a slot, unlike a gradient or the slot of one axis."""
    role = role_of(optimizer, slot)
    return role not in PENDING and not (role is None and slot[-1:].isdigit())


def _check_slots_even(
    name: str, optimizer: Optimizer, parameters: Sequence[str]
) -> Iterator[Finding]:
    """Report the parameters that have only some of the slots that are usual in their group."""
    lasting_slots = {}
    for parameter in parameters:
        slots = optimizer.slots.get(parameter, ())
        # One with no slots at all has merely not been updated yet.
        if lasting := frozenset(slot for slot in slots if _is_usual(optimizer, slot)):
            lasting_slots[parameter] = lasting
    if not lasting_slots:
        return
    [(usual, _)] = Counter(lasting_slots.values()).most_common(1)
    for parameter, lasting in lasting_slots.items():
        if lasting < usual:
            flat_name = slot_name(name, parameter, min(usual - lasting))
            message = f"{flat_name!r} is absent, unlike its group's others"
            yield finding("uneven-slots", message, flat_name)


def _check_counters(checkpoint: Checkpoint, name: str, optimizer: Optimizer) -> Iterator[Finding]:
    counters = [optimizer.step]
    for slots in optimizer.slots.values():
        for slot, value in slots.items():
            if role_of(optimizer, slot) == Role.STEP:
                counters.append(as_counter(value))
    counts = [count for count in counters if count is not None]
    if not counts:
        return
    lowest, highest = min(counts), max(counts)
    span = str(lowest) if lowest == highest else f"{lowest} to {highest}"
    fact = f"optimizer {name!r} has counted {span} updates"
    step = highest if checkpoint.step is None else checkpoint.step
    # A loop may save its index, which is one less. Skipped updates only make a counter lag.
    if highest > step + 1:
        yield finding("counter-ahead", f"{fact}, but the checkpoint's step is only {step}")
    elif lowest != highest or (lowest != step and len(checkpoint.optimizers) == 1):
        yield finding("counters-differ", f"{fact}, and the checkpoint's step is {checkpoint.step}")
