"""The history of the saves in a folder, and what follows from it. Nothing here touches a file."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ckptfmt._files.run_record import Health, Mode, Position, SaveRecord
from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.tensor import Tensor

# The run of the saves that have no record: those of earlier releases, and of other writers.
UNRECORDED = "0"


@dataclass(frozen=True)
class Problem:
    """Why a save can't be used.

    Attributes:
        kind: "unfinished" is a folder without the file that commits it. "foreign" is a sound
            checkpoint of another step. "unreadable" may be sound, but can't be read here and now.
        error: what reading an unreadable save raised.
    """

    kind: Literal["damaged", "unfinished", "foreign", "unreadable"]
    message: str
    error: CheckpointError | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Save:
    """What is known of one save. `History` works out `sequence` and `is_abandoned`.

    Attributes:
        name: its name in the run's folder.
        stamp: changes when it is replaced.
        metrics: the numbers in its state.
        health: None until a save that has no record is read.
        sequence: its place among the others; None if its header can't be read.
    """

    name: str
    step: int
    stamp: object = None
    record: SaveRecord | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    health: Health | None = None
    problem: Problem | None = None
    sequence: int | None = None
    is_abandoned: bool = False

    @property
    def run(self) -> str:
        return UNRECORDED if self.record is None else self.record.run

    @property
    def position(self) -> Position:
        return Position(self.sequence or 0, self.step)

    @property
    def is_finished(self) -> bool:
        return self.problem is None or self.problem.kind != "unfinished"

    @property
    def diverged(self) -> int:
        """How many of its weights are known to have turned NaN or infinite."""
        return 0 if self.health is None else self.health.diverged


class Scoring(NamedTuple):
    """How saves are ranked."""

    metric: str | None = None
    mode: Mode = "min"

    def score(self, save: Save) -> float | None:
        """Return a number that is lower for a better save; None if the metric is absent or NaN."""
        value = None if self.metric is None else save.metrics.get(self.metric)
        if value is None or math.isnan(value):
            return None
        return value if self.mode == "min" else -value

    def ranked(self, saves: Iterable[Save]) -> list[Save]:
        """Return the saves that have a score, best first. Of equals, the older comes first."""
        scored = [(score, save) for save in saves if (score := self.score(save)) is not None]
        scored.sort(key=lambda pair: (pair[0], pair[1].position))
        return [save for _, save in scored]


def as_metric(value: Any) -> float | None:
    """Return an entry of a state as a number, or None if it is not one real number."""
    if isinstance(value, Tensor | np.ndarray) and value.size == 1:
        array = np.asarray(value)
        return float(array.astype(float).item()) if np.can_cast(array.dtype, float) else None
    if isinstance(value, float | np.floating | np.integer):
        return float(value)
    if isinstance(value, int) and value.bit_length() < 1024:
        return float(value)
    return None


class History:
    """The saves of a folder, in the order in which they were made.

    Args:
        rollbacks: copies of the records of saves that made a rollback, which outlive those saves.

    Attributes:
        saves: all of them, oldest first. Those whose header can't be read come first.
        usable: those without a known problem.
        last_records: the record of each run's last save, which says what the run has abandoned.
    """

    def __init__(self, saves: Iterable[Save], rollbacks: Iterable[SaveRecord] = ()) -> None:
        placed = _placed(list(saves))
        self.rollbacks = {record.run: record for record in rollbacks}
        records = [*self.rollbacks.values(), *(save.record for save in placed if save.record)]
        self._records = sorted(records, key=lambda record: record.sequence)
        self.last_records = {record.run: record for record in self._records}
        self.saves = [self._marked(save) for save in placed]
        self.usable = [save for save in self.saves if save.problem is None]

    def _marked(self, save: Save) -> Save:
        last = self.last_records.get(save.run)
        if last is None or save.sequence is None:
            return save
        is_abandoned = any(gap.covers(save.position) for gap in last.abandoned)
        return replace(save, is_abandoned=True) if is_abandoned else save

    @property
    def last_sequence(self) -> int:
        return self._records[-1].sequence if self._records else 0

    def scoring(self, given: Scoring) -> Scoring:
        """Return the given scoring or, if it has no metric, the one that was last recorded."""
        if given.metric is None:
            for record in reversed(self._records):
                if record.metric is not None:
                    return Scoring(record.metric, record.mode)
        return given

    def resume_order(self) -> list[Save]:
        """Return the usable saves in the order in which a resume tries them.

        The healthy come before the diverged, then the live before the abandoned, and then the
        newer before the older.
        """
        newest_first = self.usable[::-1]
        return sorted(newest_first, key=lambda save: (save.diverged, save.is_abandoned))

    def best_order(self, scoring: Scoring) -> list[Save]:
        """Return the usable saves that have a score: the healthy first, and then the better."""
        return sorted(scoring.ranked(self.usable), key=lambda save: save.diverged)

    def passed_over(self, chosen: Save | None) -> list[Save]:
        """Return the damaged and diverged saves that may be newer than this one, newest first."""
        skipped = []
        for save in self.saves:
            if chosen is None:
                is_skipped = save.problem is not None
            elif save.problem is None and save.diverged <= chosen.diverged:
                is_skipped = False
            else:
                is_skipped = _may_be_newer(save, chosen)
            if is_skipped:
                skipped.append(save)
        return sorted(skipped, key=lambda save: (save.step, save.position), reverse=True)


def _may_be_newer(save: Save, chosen: Save) -> bool:
    if save.sequence is not None:
        return save.position > chosen.position
    earlier = None if chosen.record is None else chosen.record.earlier
    return save.step >= chosen.step or (earlier is not None and save.name not in earlier)


def _placed(saves: list[Save]) -> list[Save]:
    """Sort the saves, after placing those that have no record.

    Such a save is as a rule an earlier release's, and older than all that have one. But it may
    have been put there since, as by `convert`. It then follows the last save that did not see it,
    and whose step it has reached.
    """
    recorded = [(save.step, save.record) for save in saves if save.record is not None]
    seen_by_all = min((record.highest_unrecorded for _, record in recorded), default=math.inf)
    placed = []
    for save in saves:
        if save.record is None and save.sequence is not None and save.step > seen_by_all:
            before = [
                record.sequence
                for step, record in recorded
                if record.highest_unrecorded < save.step and step <= save.step
            ]
            placed.append(replace(save, sequence=max(before, default=0)))
        else:
            placed.append(save)
    return sorted(
        placed,
        key=lambda save: (save.sequence is not None, save.position, not save.record, save.name),
    )
