"""The settings that an optax optimizer was built with, which only the user can tell."""

from typing import Any

from ckptfmt._storage.assumptions import Assumptions

# A variant fact: the hyperparameters that were assumed, and so need no place in the tree.
ASSUMED = "assumed_settings"

_NUMBERS = (
    "learning_rate",
    "momentum",
    "b1",
    "b2",
    "eps",
    "eps_root",
    "weight_decay",
    "decay",
    "initial_accumulator_value",
    "rho",
)
_FLAGS = ("nesterov", "centered", "eps_in_sqrt", "bias_correction_nu", "rate_first")


def assumed_settings(assumed: Assumptions) -> dict[str, Any]:
    settings = {key: assumed.number(key) for key in _NUMBERS}
    settings |= {key: assumed.flag(key) for key in _FLAGS}
    return {key: value for key, value in settings.items() if value is not None}
