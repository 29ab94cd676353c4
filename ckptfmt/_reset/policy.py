"""What the user has decided about a reset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ckptfmt._model.errors import UsageError
from ckptfmt._rules.rules import Rules

OptimizerPolicy = Literal["carry", "ignore", "fresh"]
ExtraPolicy = Literal["error", "ignore"]
MissingPolicy = Literal["error", "keep"]

# Source name → target name, or pairs of them, or the command line's "OLD=NEW".
NameMap = Mapping[str, str] | Iterable[tuple[str, str] | str]


@dataclass(frozen=True, kw_only=True)
class Policy:
    optimizer: OptimizerPolicy = "carry"
    extra: ExtraPolicy = "error"
    missing: MissingPolicy = "error"
    map: NameMap = ()
    rules: Rules = field(default_factory=Rules)
    keep_hyperparameters: bool = False
    carry_averages: bool = False  # Even where the optimizer is ignored.

    def __post_init__(self) -> None:
        options = {"optimizer": OptimizerPolicy, "extra": ExtraPolicy, "missing": MissingPolicy}
        for option, choices in options.items():
            if getattr(self, option) not in get_args(choices):
                raise UsageError(
                    f"{option} is {getattr(self, option)!r}, not one of {get_args(choices)}"
                )
