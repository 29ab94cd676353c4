"""Rules as objects. A TOML file says the same, key for key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ckptfmt._model.errors import UsageError
from ckptfmt._rules.steps import Step

Names = str | Sequence[str]


def listed(names: Names) -> list[str]:
    """Return one pattern, or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


@dataclass(frozen=True)
class StripPrefix:
    """A rule that takes whole leading segments off the names that have them."""

    prefix: str


@dataclass(frozen=True)
class AddPrefix:
    """A rule that puts a segment before every weight's name."""

    prefix: str


@dataclass(frozen=True)
class Select:
    """A rule that drops the weights that match none of these patterns, with their slots."""

    names: Names


@dataclass(frozen=True)
class Drop:
    """A rule that drops the weights that match, with their slots; or slots, by flat names."""

    names: Names


@dataclass(frozen=True)
class Move:
    """A rule that makes the tensors `to` from the tensors `source`, by way of `steps`.

    Attributes:
        source: a pattern, or several. The first is matched, and the others are filled in.
        to: by default, the same names. One result may go to several names.
        keep: whether the sources also stay where they are.
        replace: whether a tensor that is in the way gives up its place.
        slots: "drop" lets the sources' slots go, where they can't follow.
        evidence: why the rule is there, for its reader.
    """

    source: Names
    to: Names | None = None
    steps: Sequence[Step] = ()
    keep: bool = False
    replace: bool = False
    slots: Literal["follow", "drop"] = "follow"
    evidence: str | None = None

    def __post_init__(self) -> None:
        has_names = bool(self.source) and (self.to is None or bool(listed(self.to)))
        if not has_names or not all(isinstance(step, Step) for step in self.steps):
            raise UsageError(
                "a rule needs names to take from and to go to, and only steps as steps"
            )


Rule = StripPrefix | AddPrefix | Select | Drop | Move


@dataclass(frozen=True)
class Rules:
    """Rules, which apply one after the other, and what a reset is to make of the result.

    Attributes:
        ignore_extra: patterns of the source's tensors that may have no place.
        keep_missing: patterns of the target's tensors that may get no value.
        unchanged: name → digest, for weights that the graph holds in a form that can't be
            renewed. A reset is refused once such a weight has changed.
        same: lists of the rules' results that must be equal, since the graph's tensor could be
            any of them.
        tied: lists of the source's names for one weight. Any of them serves for those it lacks.
        config: a config file's name → the settings that shaped the graph, each as JSON.
        unmatched: the name of a target's tensor → why `match` found no rule for it.
        graph: the digest of the one graph that these rules are for.
        proven: whether they were seen to rebuild all of that graph's weights.
    """

    rules: Sequence[Rule] = ()
    ignore_extra: Names = ()
    keep_missing: Names = ()
    unchanged: Mapping[str, str] = field(default_factory=dict)
    graph: str | None = None
    proven: bool | None = None
    same: Sequence[Sequence[str]] = ()
    tied: Sequence[Sequence[str]] = ()
    config: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    unmatched: Mapping[str, str] = field(default_factory=dict)
    # Where each rule is written, for messages.
    _positions: Sequence[str] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if not all(isinstance(rule, Rule) for rule in self.rules):
            raise UsageError("rules must be those of ckptfmt.rules; a step goes inside a Move")

    def _caveats(self) -> list[str]:
        """Return the ways in which these rules change the course of training."""
        steps = (step for rule in self.rules if isinstance(rule, Move) for step in rule.steps)
        return list(dict.fromkeys(step._caveat for step in steps if step._caveat))

    def _position(self, index: int) -> str:
        """Say where a rule is, for a message."""
        return self._positions[index] if index < len(self._positions) else f"rule {index + 1}"
