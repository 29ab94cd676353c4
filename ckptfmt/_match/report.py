"""What `match` found, on both sides."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ckptfmt._model.options import Spelling, option
from ckptfmt._model.report import Report
from ckptfmt._rules.files import dumps
from ckptfmt._rules.rules import Rules

# What `unused` says of a weight that may well belong in the target.
NO_PLACE = "no place was found for it, so a reset will take it for extra"
# The answer which says that the remaining rivals are made in the same order on both sides.
IN_ORDER = "in-order"


@dataclass(frozen=True)
class Matched:
    """A tensor of the target that has a rule: what makes it, and what shows that to be right."""

    target: str
    sources: list[str]
    steps: list[str]
    evidence: str
    proven: bool


@dataclass(frozen=True, kw_only=True)
class MatchReport(Report):
    """The result of `match`. Each tensor of the target is in `matched`, `constants` or `unmatched`.

    Attributes:
        proven: whether the rules rebuilt every weight of the graph from this source.
        unmatched: the name of a target's tensor → why it has no rule.
        unused: the name of a source's weight → what a reset will make of it.
        advice: which save a run's folder stood for, and what to do about any doubts.
    """

    rules: Rules
    proven: bool
    matched: list[Matched]
    constants: list[str]
    unmatched: dict[str, str]
    unused: dict[str, str]
    advice: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints with `--json`, which has the rules as TOML."""
        return asdict(replace(self, rules=Rules())) | {"rules": dumps(self.rules)}


def assuming(key: str, value: str) -> Spelling:
    """Spell an answer that a report asks for, with the form that its value takes."""
    flag = option("assume", f"{key}={value}").command_line
    return Spelling(flag, f'assume={{"{key}": "{value}"}}')
