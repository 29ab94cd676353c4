"""Which saves of a run to keep. Nothing here touches a file."""

from dataclasses import dataclass
from typing import NamedTuple

from ckptfmt._files.runs.history import History, Save, Scoring, as_metric
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError


class Pruning(NamedTuple):
    """The saves to delete, and those that must be sound if that is to be safe.

    Attributes:
        recent, best: the saves that are kept as such, in place of the surplus.
        lacks_metric: whether the best are wanted and can't be told, as when the metric is misspelt.
    """

    surplus: list[Save]
    recent: list[Save]
    best: list[Save]
    lacks_metric: bool = False


@dataclass(frozen=True, kw_only=True)
class Retention:
    """A Manager's `keep_last`, `keep_best` and `keep_every`, and how it ranks saves."""

    last: int | None
    best: int | None
    every: int | None
    scoring: Scoring

    def __post_init__(self) -> None:
        for name in ("last", "best", "every"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                raise UsageError(f"keep_{name} must be a positive integer or None, not {count!r}")
        if self.best is not None and self.scoring.metric is None:
            raise UsageError("keep_best needs `metric`, the name of an entry in the state")
        if self.scoring.mode not in ("min", "max"):
            raise UsageError(f"mode is {self.scoring.mode!r}, not 'min' or 'max'")

    @property
    def keeps_all(self) -> bool:
        return self.last is None and self.best is None and self.every is None

    def check_metric(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint whose metric is there, but is no number."""
        metric = self.scoring.metric
        value = None if metric is None else checkpoint.state.get(metric)
        if value is not None and as_metric(value) is None:
            raise UsageError(f"the metric {metric!r} is a {type(value).__name__}, not a number")

    def pruning(self, history: History, run: str) -> Pruning:
        """Decide what a run no longer needs.

        Other runs' saves and damaged ones are left alone. The rules are applied to the healthy
        saves of the live line, so no diverged or abandoned save takes the place of one.
        """
        saves = [save for save in history.usable if save.run == run]
        if not saves or self.keeps_all:
            return Pruning([], [], [])
        least_diverged = min(save.diverged for save in saves)
        healthy = [save for save in saves if save.diverged == least_diverged]
        line = [save for save in healthy if not save.is_abandoned]
        count = self.last or 1

        recent = _last_of_each_step(line)[-count:]
        # The best of all stays too, though a rollback has abandoned it.
        best = [save for among in (line, healthy) for save in self._best_of(among)]
        periodic = self._periodic(line) + self._periodic(healthy)
        # The newest are kept even if they have diverged, to show what went wrong.
        newest = _last_of_each_step([save for save in saves if not save.is_abandoned])[-count:]
        # An abandoned save can be gone back to until the line's recent saves have all passed it.
        oldest_step = recent[0].step if recent else -1
        ahead = [save for save in healthy if save.is_abandoned and save.step > oldest_step]

        kept = {save.name for save in (*recent, *best, *periodic, *newest, *ahead)}
        surplus = [save for save in saves if save.name not in kept]
        if surplus and self.best is not None and not self.scoring.ranked(saves):
            return Pruning([], [], [], lacks_metric=True)
        return Pruning(surplus, recent, best if self.scoring.ranked(surplus) else [])

    def _best_of(self, saves: list[Save]) -> list[Save]:
        return self.scoring.ranked(saves)[: self.best or 0]

    def _periodic(self, saves: list[Save]) -> list[Save]:
        if self.every is None:
            return []
        return [save for save in _last_of_each_step(saves) if save.step % self.every == 0]


def _last_of_each_step(saves: list[Save]) -> list[Save]:
    """Leave out the saves that a later one of the same step has superseded."""
    last = {save.step: save for save in saves}
    return [save for save in saves if last[save.step] is save]
