"""What the user has decided about a reset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ckptfmt._model.errors import UsageError
from ckptfmt._optimizers.binding import BindChoice
from ckptfmt._reset.samples import CheckLike
from ckptfmt._rules.rules import Rules

OptimizerPolicy = Literal["carry", "ignore", "fresh"]
ExtraPolicy = Literal["error", "ignore"]
MissingPolicy = Literal["error", "keep"]

# Source name → target name, or pairs of them, or the command line's "OLD=NEW".
NameMap = Mapping[str, str] | Iterable[tuple[str, str] | str]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The options of `ckptfmt.reset`, and those that a live restore adds.

    Attributes:
        keep: the layers that keep their values whatever the source has; None if that is no option.
        keep_hyperparameters: whether the target's optimizers keep their settings.
        carry_averages: whether averaged weights are carried even where optimizers are ignored.
    """

    optimizer: OptimizerPolicy = "carry"
    extra: ExtraPolicy = "error"
    missing: MissingPolicy = "error"
    map: NameMap = ()
    rules: Rules = field(default_factory=Rules)
    check: CheckLike = None
    bind: BindChoice = field(default_factory=BindChoice)
    keep: tuple[str, ...] | None = None
    keep_hyperparameters: bool = False
    carry_averages: bool = False

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, get_args(OptimizerPolicy))
        check_choice("extra", self.extra, get_args(ExtraPolicy))
        check_choice("missing", self.missing, get_args(MissingPolicy))
        check_choice("bind", self.bind.chosen, (*self.bind.offered, None))


def check_choice(keyword: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Refuse a value that an option can't have."""
    if value not in choices:
        raise UsageError(f"{keyword} is {value!r}, not one of {choices}")
