"""The facts of an optimizer's `variant` that steer a reset, and the keys they are stored under."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption

FRAMEWORK = "framework"
FIXED_SLOTS = "fixed_slots"
SESSION_SETTINGS = "session_settings"
INITIAL = "initial"
EPSILON = "epsilon"
UNEXPLAINED = "unexplained"
WEIGHT_DECAY = "weight_decay"
ASSUMED_SETTINGS = "assumed_settings"
STORED_AS = "stored_as"
NAME_INFIX = "accl_infix"

# These tell how a file holds an optimizer, or what was known of it, and not how it trains.
_ABOUT_THE_FILE = frozenset(
    {FIXED_SLOTS, SESSION_SETTINGS, INITIAL, UNEXPLAINED, ASSUMED_SETTINGS, STORED_AS, NAME_INFIX}
)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """An optimizer's variant facts, typed. A fact of another type counts as absent.

    Attributes:
        framework: whose form of the algorithm it is.
        fixed_slots: whether it has a place for the slots that it holds, and for no others.
        session_settings: whether its file holds no hyperparameters, which the program supplies.
        initial: slot → the number that it starts at, where its role doesn't tell.
        epsilon: where epsilon enters the update, unless it is added to the corrected root.
        unexplained: what must be assumed before its slots mean anything in other kinds of file.
        weight_decay: how weight decay is applied; "unknown" if the file doesn't tell.
    """

    framework: str | None
    fixed_slots: bool
    session_settings: bool
    initial: Mapping[str, Any]
    epsilon: str | None
    unexplained: tuple[str, ...]
    weight_decay: str | None

    @classmethod
    def of(cls, optimizer: Optimizer) -> Self:
        """Read the facts from an optimizer, which may have come from any file."""

        def fact(key: str, kind: type, default: Any = None) -> Any:
            value = optimizer.variant.get(key)
            return value if isinstance(value, kind) else default

        return cls(
            framework=fact(FRAMEWORK, str),
            fixed_slots=fact(FIXED_SLOTS, bool, False),
            session_settings=fact(SESSION_SETTINGS, bool, False),
            initial=fact(INITIAL, Mapping, {}),
            epsilon=fact(EPSILON, str),
            unexplained=tuple(map(str, fact(UNEXPLAINED, list, []))),
            weight_decay=fact(WEIGHT_DECAY, str),
        )


def training_facts(optimizer: Optimizer) -> dict[str, Any]:
    """Return the variant facts that may affect training, as any that isn't known here may."""
    facts = {key: fact for key, fact in optimizer.variant.items() if key not in _ABOUT_THE_FILE}
    if Variant.of(optimizer).weight_decay == "unknown":
        del facts[WEIGHT_DECAY]
    return facts


def what_to_assume(optimizer: Optimizer) -> str:
    """Spell the assumptions that would explain an optimizer's slots; empty if none is needed."""
    keys = Variant.of(optimizer).unexplained
    return str(assumption(*keys)) if keys else ""
