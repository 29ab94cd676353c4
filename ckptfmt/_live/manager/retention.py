"""Which saves to keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor

Mode = Literal["min", "max"]


@dataclass(frozen=True, kw_only=True)
class Retention:
    last: int | None
    best: int | None
    every: int | None
    metric: str | None
    mode: Mode

    def __post_init__(self) -> None:
        for name in ("last", "best", "every"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or count < 1):
                raise UsageError(f"keep_{name} must be a positive integer or None, not {count!r}")
        if self.best is not None and self.metric is None:
            raise UsageError("keep_best needs `metric`, the name of an entry in the state")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode is {self.mode!r}, not 'min' or 'max'")

    def score(self, checkpoint: Checkpoint) -> float | None:
        """Lower is better. None if this save has no such metric, or it is NaN."""
        value: Any = checkpoint.state.get(self.metric) if self.metric is not None else None
        if value is None:
            return None
        if isinstance(value, Tensor | np.ndarray) and value.size == 1:
            value = np.asarray(value).astype(float).item()
        if not isinstance(value, int | float | np.integer | np.floating):
            raise UsageError(
                f"the metric {self.metric!r} is a {type(value).__name__}, not a number"
            )
        return None if math.isnan(value) else float(value) * (1 if self.mode == "min" else -1)

    def ranked(self, scores: Mapping[int, float | None]) -> list[int]:
        """The steps that have a score, best first; of equals, the earlier."""
        return [
            step for _, step in sorted((s, step) for step, s in scores.items() if s is not None)
        ]

    def lacks_metric(self, scores: Mapping[int, float | None]) -> bool:
        """Whether the best are wanted and can't be told, as when the metric is misspelt."""
        return self.best is not None and not self.ranked(scores)

    def surplus(self, scores: Mapping[int, float | None], newest: int) -> list[int]:
        """The steps that no rule keeps. Later ones are another run's, and are left alone."""
        if self.last is None and self.best is None and self.every is None:
            return []
        scores = {step: score for step, score in scores.items() if step <= newest}
        kept = {*sorted(scores)[-(self.last or 1) :], *self.ranked(scores)[: self.best or 0]}
        return [s for s in sorted(scores) if s not in kept and (not self.every or s % self.every)]
