"""What a report says of a hand-over."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Handover:
    """How well one optimizer continues in another framework.

    Attributes:
        conditions: what must hold for the verdict to; or why it is impossible.
        error: for an approximate one, the most by which a weight can differ after the next step.
            Where the learning rate is not known, it is to be multiplied by that.
        settings: the arguments with which to build the target's optimizer.
        steps: whatever else building it takes.
    """

    optimizer: str
    source: str
    target: str
    verdict: Literal["exact", "conditional", "approximate", "impossible"]
    conditions: list[str] = field(default_factory=list)
    error: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    steps: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        opening = f"optimizer {self.optimizer!r}, from {self.source} to {self.target}"
        if self.verdict == "impossible":
            return f"{opening}, cannot be continued: {self.conditions[0]}"
        verdict = "exact"
        if self.error is not None:
            verdict = f"approximate, by at most {self.error:.2g} in the next step"
        conditions = f", if {' and '.join(self.conditions)}" if self.conditions else ""
        return f"{opening}: {verdict}{conditions}"
