"""Telling torch's optimizers apart. A state dict doesn't name its class."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from ckptfmt._model.roles import Role

_ADAM = {"exp_avg": Role.FIRST_MOMENT, "exp_avg_sq": Role.SECOND_MOMENT}
_MOMENTUM = {"momentum_buffer": Role.MOMENTUM}

ROLES: dict[str, dict[str, Role]] = {
    "sgd": _MOMENTUM,
    "nag": _MOMENTUM,
    "muon": _MOMENTUM,
    "adam": {**_ADAM, "max_exp_avg_sq": Role.MAX_SECOND_MOMENT},
    "adamw": {**_ADAM, "max_exp_avg_sq": Role.MAX_SECOND_MOMENT},
    "adamax": {"exp_avg": Role.FIRST_MOMENT, "exp_inf": Role.INFINITY_NORM},
    "nadam": {**_ADAM, "mu_product": Role.MOMENTUM_PRODUCT},
    "radam": _ADAM,
    "rmsprop": {"square_avg": Role.SECOND_MOMENT, "grad_avg": Role.FIRST_MOMENT, **_MOMENTUM},
    "adagrad": {"sum": Role.SQUARED_SUM},
    "adadelta": {"square_avg": Role.SECOND_MOMENT, "acc_delta": Role.SQUARED_UPDATE},
    "adafactor": {
        "row_var": Role.ROW_FACTOR,
        "col_var": Role.COLUMN_FACTOR,
        "variance": Role.SECOND_MOMENT,
    },
}

# The first algorithm that has all of these hyperparameters and slots, and no other slots, is it.
_SIGNATURES = [
    ("sgd", {"momentum", "dampening"}),
    ("nag", {"momentum", "lr_old"}),
    ("muon", {"momentum", "ns_steps"}),
    ("adam", {"betas", "amsgrad"}),
    ("nadam", {"betas", "momentum_decay"}),
    ("radam", {"betas", "decoupled_weight_decay"}),
    ("adamax", {"betas", "exp_inf"}),
    ("adamax", {"betas", "capturable"}),  # Before its first step.
    ("rmsprop", {"alpha", "centered"}),
    ("adagrad", {"lr_decay"}),
    ("adadelta", {"rho", "eps"}),
    ("adafactor", {"beta2_decay"}),
]


def identify(groups: Sequence[Mapping[str, Any]], slots: Set[str]) -> str | None:
    if not groups:
        return "sgd" if slots == _MOMENTUM.keys() else None
    for algorithm, marks in _SIGNATURES:
        if marks <= {*groups[0], *slots} and slots <= {"step", *ROLES[algorithm]}:
            decoupled = all(group.get("decoupled_weight_decay") is True for group in groups)
            return "adamw" if algorithm == "adam" and decoupled else algorithm
    return None


def variant(algorithm: str | None, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    facts = {"framework": "torch"}
    # Before torch 2.6, Adam and AdamW saved the same keys.
    if algorithm == "adam" and "decoupled_weight_decay" not in groups[0]:
        facts["weight_decay"] = "unknown"
    return facts
