"""What `match` found, on both sides."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ckptfmt._model.report import Report
from ckptfmt._rules.files import dumps
from ckptfmt._rules.rules import Rules


@dataclass(frozen=True)
class Matched:
    target: str
    sources: list[str]
    steps: list[str]
    evidence: str
    proven: bool


@dataclass(frozen=True, kw_only=True)
class MatchReport(Report):
    """Every tensor of the target is in `matched`, `constants` or `unmatched`.

    Attributes:
        proven: whether the rules rebuilt every weight of the graph from this source.
        unmatched: the name of a target's tensor → why it has no rule.
        unused: the name of a source's weight → what a reset will make of it.
    """

    rules: Rules
    proven: bool
    matched: list[Matched]
    constants: list[str]
    unmatched: dict[str, str]
    unused: dict[str, str]
    advice: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(replace(self, rules=Rules())) | {"rules": dumps(self.rules)}
