"""What each of PopART's optimizers keeps in its numbered accumulators."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.variant import EPSILON, INITIAL
from ckptfmt.converters.onnx.popart.names import ADVANCED, STEP

# The stored slots whose meaning depends on the algorithm.
ACCUMULATORS = {ADVANCED, "Accl1", "Accl2", "Accl3"}

# The only algorithm that has an advanced accumulator.
ADVANCING_ALGORITHM = "sgd"
LOSS_SCALING = "loss_scaling"


@dataclass(frozen=True)
class Slot:
    """What an accumulator holds.

    Attributes:
        name: torch's, which a torch optimizer needs and no other minds.
        degree: the power of the gradient in it, and so of a factor on the gradient.
    """

    name: str
    role: Role
    degree: int = 1


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """One of PopART's optimizers.

    Attributes:
        slots: by stored name. A file has all of them, but for the `optional` ones.
        hyperparameters: those that can be assumed, besides the rate and the weight decay.
        has_step: whether it stores a count of updates for each weight.
        needs_idle_step: whether torch wants such a count, although no update depends on it.
        centered_by: the stored slot that only its centred form has. Its momentum is then 0
            unless it has the slot for that too.
        scaling: the setting by which the stored slots may be scaled.
        variant: the facts in which it differs from torch's.
    """

    slots: Mapping[str, Slot]
    hyperparameters: tuple[str, ...]
    optional: Set[str] = frozenset()
    has_step: bool = False
    needs_idle_step: bool = False
    centered_by: str | None = None
    scaling: str | None = None
    variant: Mapping[str, Any] = field(default_factory=dict)

    def fits(self, stored_slots: Set[str]) -> bool:
        """Tell whether a file with these stored slots may come from this algorithm."""
        allowed = set(self.slots)
        if self.has_step:
            allowed.add(STEP)
        return allowed - self.optional <= stored_slots <= allowed


_MOMENTUM = Slot("momentum_buffer", Role.MOMENTUM)
_SQUARE_AVERAGE = Slot("square_avg", Role.SECOND_MOMENT)
_FIRST_MOMENT = Slot("exp_avg", Role.FIRST_MOMENT)

_SGD = Algorithm(
    slots={ADVANCED: _MOMENTUM, "Accl1": _MOMENTUM},
    optional={ADVANCED, "Accl1"},
    hyperparameters=("momentum", "dampening"),
    scaling="velocity_scaling",
)
_ADAM = Algorithm(
    slots={"Accl1": _FIRST_MOMENT, "Accl2": Slot("exp_avg_sq", Role.SECOND_MOMENT, degree=2)},
    hyperparameters=("beta1", "beta2", "eps"),
    has_step=True,
    scaling=LOSS_SCALING,
)
_ADAM_NO_BIAS = replace(_ADAM, has_step=False, needs_idle_step=True)
_RMSPROP = Algorithm(
    slots={
        "Accl1": _SQUARE_AVERAGE,
        "Accl2": Slot("grad_avg", Role.FIRST_MOMENT),
        "Accl3": _MOMENTUM,
    },
    optional={"Accl2", "Accl3"},
    hyperparameters=("eps", "momentum", "alpha"),
    needs_idle_step=True,
    centered_by="Accl2",
)

ALGORITHMS = {
    ADVANCING_ALGORITHM: _SGD,
    "adam": _ADAM,
    "adamw": _ADAM,
    "lamb": _ADAM,
    "adam_no_bias": _ADAM_NO_BIAS,
    "lamb_no_bias": _ADAM_NO_BIAS,
    "adamax": replace(
        _ADAM,
        slots={"Accl1": _FIRST_MOMENT, "Accl2": Slot("exp_inf", Role.INFINITY_NORM)},
        variant={EPSILON: "outside the norm"},
    ),
    "adagrad": Algorithm(
        slots={"Accl1": Slot("sum", Role.SQUARED_SUM), "Accl3": _MOMENTUM},
        optional={"Accl3"},
        hyperparameters=("eps", "momentum"),
        needs_idle_step=True,
        variant={INITIAL: {"sum": 0}},
    ),
    "rmsprop": _RMSPROP,
    "rmsprop_tf": replace(_RMSPROP, variant={INITIAL: {_SQUARE_AVERAGE.name: 1}}),
    "adadelta": Algorithm(
        slots={
            "Accl1": _SQUARE_AVERAGE,
            "Accl2": Slot("acc_delta", Role.SQUARED_UPDATE),
            "Accl3": _MOMENTUM,
        },
        optional={"Accl3"},
        hyperparameters=("eps", "momentum", "rho"),
        needs_idle_step=True,
    ),
}


def algorithm_of(optimizer: Optimizer) -> Algorithm:
    """Return the entry of an optimizer whose algorithm is known to be one of PopART's."""
    assert optimizer.algorithm is not None
    return ALGORITHMS[optimizer.algorithm]
