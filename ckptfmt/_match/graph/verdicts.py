"""What can become of a place of a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptfmt._match.graph.recipes import Recipe


@dataclass(frozen=True)
class Choice:
    """A place's recipe, which is proven if it rebuilt the place from this source.

    Attributes:
        others: the recipes that explain the place as well, and so must go on giving the same.
    """

    recipe: Recipe
    proven: bool
    others: tuple[Recipe, ...] = ()

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return (self.recipe, *self.others)


@dataclass(frozen=True)
class Unmatched:
    """A place for which no recipe can be trusted.

    Attributes:
        omitted: the weights that went into it besides the one that the reason asks a rule for.
    """

    reason: str
    omitted: Sequence[str] = ()


@dataclass(frozen=True)
class Held:
    """A place that keeps its value, for which these weights must keep theirs."""

    origins: Sequence[str]


@dataclass(frozen=True)
class Open:
    """A place that no recipe has rebuilt.

    Attributes:
        rival: a weight that has its values, although the structure names another.
    """

    rival: str | None = None


Verdict = Choice | Unmatched | Held | Open
# By the names of places.
Verdicts = Mapping[str, Verdict]


def choices_among(verdicts: Verdicts) -> dict[str, Choice]:
    """Return the verdicts that have chosen a recipe."""
    return {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, Choice)}
