"""The algorithms, and each framework's form of them. spec/algorithms.md says the same in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckptfmt._model.roles import Role

FRAMEWORKS = ("torch", "keras", "optax")

Epsilon = Literal["added", "before the bias correction", "inside the root", "inside the maximum"]
Decay = Literal["coupled", "decoupled"]
# A hyperparameter's key, or a key and an index into it.
Key = str | tuple[str, int]


@dataclass(frozen=True)
class Form:
    """One framework's form of one algorithm.

    Attributes:
        settings: the neutral name of a setting → its key there, and its default.
        slots: role → the slot's name there.
        decay: None if the framework's optimizer takes no weight decay as an argument.
        rate_in_momentum: the momentum slot holds the rate times this, unless it is 0.
    """

    settings: Mapping[str, tuple[Key, Any]]
    slots: Mapping[Role, str]
    decay: Decay | None
    epsilon: Epsilon | None = None
    rate_in_momentum: int = 0


_M, _V, _MAX = Role.FIRST_MOMENT, Role.SECOND_MOMENT, Role.MAX_SECOND_MOMENT
_B, _U, _H, _E = Role.MOMENTUM, Role.INFINITY_NORM, Role.SQUARED_SUM, Role.SQUARED_UPDATE

_TORCH_BETAS: dict[str, tuple[Key, Any]] = {
    "beta1": (("betas", 0), 0.9),
    "beta2": (("betas", 1), 0.999),
    "epsilon": ("eps", 1e-8),
}
_KERAS_BETAS = {"beta1": ("beta_1", 0.9), "beta2": ("beta_2", 0.999), "epsilon": ("epsilon", 1e-7)}
_OPTAX_BETAS = {"beta1": ("b1", 0.9), "beta2": ("b2", 0.999), "epsilon": ("eps", 1e-8)}
_SGD = {"momentum": ("momentum", 0.0), "nesterov": ("nesterov", False)}
_AMSGRAD = {"amsgrad": ("amsgrad", False)}
_RMSPROP = {"momentum": ("momentum", 0.0), "centered": ("centered", False)}

ALGORITHMS: dict[str, dict[str, Form]] = {
    "sgd": {
        "torch": Form(
            {**_SGD, "dampening": ("dampening", 0.0)}, {_B: "momentum_buffer"}, "coupled"
        ),
        "keras": Form(_SGD, {_B: "momentum"}, "decoupled", rate_in_momentum=-1),
        "optax": Form(_SGD, {_B: "trace"}, None),
    },
    "adam": {
        "torch": Form(
            {**_TORCH_BETAS, **_AMSGRAD},
            {_M: "exp_avg", _V: "exp_avg_sq", _MAX: "max_exp_avg_sq"},
            "coupled",
            "added",
        ),
        "keras": Form(
            {**_KERAS_BETAS, **_AMSGRAD},
            {_M: "momentum", _V: "velocity", _MAX: "velocity_hat"},
            "decoupled",
            "before the bias correction",
        ),
        "optax": Form(_OPTAX_BETAS, {_M: "mu", _V: "nu", _MAX: "nu_max"}, None, "added"),
    },
    "adamax": {
        "torch": Form(
            _TORCH_BETAS, {_M: "exp_avg", _U: "exp_inf"}, "coupled", "inside the maximum"
        ),
        "keras": Form(_KERAS_BETAS, {_M: "momentum", _U: "norm"}, "decoupled", "added"),
        "optax": Form(_OPTAX_BETAS, {_M: "mu", _U: "nu"}, None, "inside the maximum"),
    },
    "rmsprop": {
        "torch": Form(
            {"beta2": ("alpha", 0.99), "epsilon": ("eps", 1e-8), **_RMSPROP},
            {_V: "square_avg", _M: "grad_avg", _B: "momentum_buffer"},
            "coupled",
            "added",
        ),
        "keras": Form(
            {"beta2": ("rho", 0.9), "epsilon": ("epsilon", 1e-7), **_RMSPROP},
            {_V: "velocity", _M: "average_gradient", _B: "momentum"},
            "decoupled",
            "inside the root",
            rate_in_momentum=1,
        ),
        "optax": Form(
            {"beta2": ("decay", 0.9), "epsilon": ("eps", 1e-8), **_RMSPROP},
            {_V: "nu", _M: "mu", _B: "trace"},
            None,
            "inside the root",
            rate_in_momentum=-1,
        ),
    },
    "adagrad": {
        "torch": Form({"epsilon": ("eps", 1e-10)}, {_H: "sum"}, "coupled", "added"),
        "keras": Form(
            {"epsilon": ("epsilon", 1e-7)}, {_H: "accumulator"}, "decoupled", "inside the root"
        ),
        "optax": Form({"epsilon": ("eps", 1e-7)}, {_H: "sum_of_squares"}, None, "inside the root"),
    },
    "adadelta": {
        "torch": Form(
            {"beta2": ("rho", 0.9), "epsilon": ("eps", 1e-6)},
            {_V: "square_avg", _E: "acc_delta"},
            "coupled",
            "inside the root",
        ),
        "keras": Form(
            {"beta2": ("rho", 0.95), "epsilon": ("epsilon", 1e-7)},
            {_V: "accumulated_grad", _E: "accumulated_delta_var"},
            "decoupled",
            "inside the root",
        ),
        "optax": Form(
            {"beta2": ("rho", 0.9), "epsilon": ("eps", 1e-6)},
            {_V: "e_g", _E: "e_x"},
            "coupled",
            "inside the root",
        ),
    },
    "lion": {
        "keras": Form(
            {"beta1": ("beta_1", 0.9), "beta2": ("beta_2", 0.99)}, {_B: "momentum"}, "decoupled"
        ),
        "optax": Form({"beta1": ("b1", 0.9), "beta2": ("b2", 0.99)}, {_B: "mu"}, "decoupled"),
    },
}

RATE_KEYS = {"torch": "lr", "keras": "learning_rate", "optax": "learning_rate"}

# Other names for a row of the table, and the default weight decay that optax gives them.
DECOUPLED_NAMES = {"adamw": "adam", "adamaxw": "adamax"}
FAMILIES = {**{name: name for name in ALGORITHMS}, **DECOUPLED_NAMES, "amsgrad": "adam"}
OPTAX_DECAYS = {"adamw": 1e-4, "adamaxw": 1e-4, "lion": 1e-3}

# Settings that change the update, and that no other framework has. They must be off.
PECULIAR = {
    "torch": ("maximize", "lr_decay"),
    "keras": ("ema_overwrite_frequency",),
    "optax": ("eps_root", "bias_correction"),
}
