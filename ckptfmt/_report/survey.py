"""Reading the saves. Each tensor is read twice: for itself, and to be compared with the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckptfmt._checks.findings import Finding
from ckptfmt._checks.movement import Movement, Part, typical_rms
from ckptfmt._checks.validate import findings_of
from ckptfmt._files import io
from ckptfmt._frameworks.buffers import is_buffer, may_be_mask
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import Array
from ckptfmt._model.flat import Entry, entries
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._report.distribution import BINS, Distribution
from ckptfmt._report.saves import checkpoint_of

# `turned` counts the values that have become NaN or infinite since the save before.
COLUMNS = (
    *("norm", "change", "min", "max", "mean", "std"),
    *("first_bin", "width", "non_finite", "turned"),
)
NORM, CHANGE, TURNED = (COLUMNS.index(name) for name in ("norm", "change", "turned"))
_FULL_BIN = np.iinfo(np.uint16).max


class Row(NamedTuple):
    """A tensor, as it was in the last save that has it.

    Attributes:
        owner, role: a slot's weight, and what the slot is to it.
    """

    name: str
    part: Part
    type: str
    size: int
    nbytes: int
    owner: str
    role: str


class Measures(NamedTuple):
    """What one save's tensors are like, each at its row's index. One that it lacks has only NaN.

    Attributes:
        numbers: for each, the `COLUMNS`.
        histograms: for each, the bins' counts in proportion to the fullest, and rounded up.
        other_bytes: those of the tensors that have no row, such as counters and random states.
    """

    numbers: Array
    histograms: Array
    other_bytes: int = 0


NOTHING = Measures(np.empty((0, len(COLUMNS))), np.empty((0, BINS), np.uint16))


@dataclass
class Survey:
    """The rows of all the saves so far, and each save's measures."""

    rows: list[Row] = field(default_factory=list)
    measures: list[Measures] = field(default_factory=list)
    indexes: dict[str, int] = field(default_factory=dict)

    def add(
        self,
        opened: io.Opened | Checkpoint,
        earlier: Mapping[str, Tensor],
        advance: Callable[[int], None],
    ) -> tuple[list[Finding], dict[str, Tensor]]:
        """Measure and validate a save in one reading.

        Args:
            earlier: the tensors to compare with.

        Returns:
            Its findings, and those of its tensors that could be read.
        """
        checkpoint = checkpoint_of(opened)
        other_bytes, aliases, indexes = 0, checkpoint.aliases, {}
        for entry in entries(checkpoint):
            if (row := _row_of(checkpoint, entry)) is None:
                other_bytes += entry.tensor.nbytes
            elif entry.name not in aliases:
                indexes[entry.name] = self._place(row)
        numbers = np.full((len(self.rows), len(COLUMNS)), np.nan)
        measures = Measures(numbers, np.zeros((len(self.rows), BINS), np.uint16), other_bytes)
        reading = _Reading(checkpoint, indexes, measures, earlier, advance)
        findings = findings_of(opened, reading.values_of)
        reading.fill_in_changes(self.rows)
        self.measures.append(measures)
        return findings, reading.tensors

    def add_unreadable(self) -> None:
        self.measures.append(NOTHING)

    def column(self, index: int) -> Array:
        """Return one of the `COLUMNS`, as a table of saves by rows."""
        table = np.full((len(self.measures), len(self.rows)), np.nan)
        for line, measures in zip(table, self.measures, strict=True):
            line[: len(measures.numbers)] = measures.numbers[:, index]
        return table

    def _place(self, row: Row) -> int:
        index = self.indexes.setdefault(row.name, len(self.rows))
        self.rows[index : index + 1] = [row]
        return index


def _row_of(checkpoint: Checkpoint, entry: Entry) -> Row | None:
    """Return a tensor's row; none for what says nothing of a layer, or may overflow by design."""
    tensor, role = entry.tensor, ""
    part: Part
    if entry.part == "weight":
        part = "buffer" if is_buffer(checkpoint, entry.name) else "weight"
    elif entry.part == "slot":
        part, role = "slot", role_of(checkpoint.optimizers[entry.optimizer], entry.slot) or ""
        if role == Role.STEP or role in PENDING:
            return None
    else:
        return None
    label = role.replace("_", " ") or entry.slot
    return Row(
        entry.name, part, describe(tensor), tensor.size, tensor.nbytes, entry.parameter, label
    )


class _Reading:
    """Measures a save's tensors while validation reads them.

    Attributes:
        tensors: those that have been read to their end.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        indexes: Mapping[str, int],
        measures: Measures,
        earlier: Mapping[str, Tensor],
        advance: Callable[[int], None],
    ) -> None:
        self._checkpoint, self._indexes, self._measures = checkpoint, indexes, measures
        self._earlier, self._advance = earlier, advance
        self._movements: dict[int, Movement] = {}
        self.tensors: dict[str, Tensor] = {}

    def values_of(self, entry: Entry) -> Iterator[Array]:
        """Yield a tensor's values, and record its measures once the last has been taken."""
        name, tensor = entry.name, entry.tensor
        if name not in self._indexes:
            yield from runs(tensor, self._advance)
            return
        old = self._earlier.get(name)
        old_runs = runs(old) if old is not None and old.shape == tensor.shape else None
        distribution, movement = Distribution(), Movement()
        for run in runs(tensor, self._advance):
            distribution.add(run)
            if old_runs is not None:
                movement.add(next(old_runs), run)
            yield run
        if old_runs is not None:
            self._movements[self._indexes[name]] = movement
        is_mask = entry.part == "weight" and may_be_mask(self._checkpoint, name)
        if is_mask and not distribution.nans:
            turned = 0
        elif old_runs is None:
            turned = distribution.nans + distribution.infinities
        else:
            turned = movement.non_finite
        self._record(self._indexes[name], distribution, turned)
        self.tensors[name] = tensor

    def _record(self, index: int, values: Distribution, turned: int) -> None:
        moments = [values.min, values.max, values.mean, values.std]
        self._measures.numbers[index] = [
            values.norm,
            math.nan,
            *(moments if values.count else [math.nan] * len(moments)),
            values.first_bin,
            values.width,
            values.nans + values.infinities,
            turned,
        ]
        if values.count:
            shares = values.counts / values.counts.max()
            self._measures.histograms[index] = np.ceil(shares * _FULL_BIN)

    def fill_in_changes(self, rows: list[Row]) -> None:
        """Record the relative changes, for which all of a kind must have been read."""
        kinds: dict[tuple[Part, str], dict[int, Movement]] = defaultdict(dict)
        for index, movement in self._movements.items():
            kinds[rows[index].part, rows[index].role][index] = movement
        for movements in kinds.values():
            typical = typical_rms(movements.values())
            for index, movement in movements.items():
                self._measures.numbers[index, CHANGE] = movement.relative(typical)
