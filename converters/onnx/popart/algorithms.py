"""What each of PopART's optimizers keeps in its numbered accumulators."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._model.roles import Role
from ckptfmt.converters.onnx.popart.names import ADVANCED, STEP

NUMBERED = {ADVANCED, "Accl1", "Accl2", "Accl3"}

# The variant fact that gives each slot its stored name, since SGD has a choice of two.
STORED_AS = "stored_as"


@dataclass(frozen=True)
class Slot:
    """Slots get torch's names, which a torch optimizer needs and no other minds.

    Attributes:
        degree: the power of the gradient in it, and so of a factor on the gradient.
    """

    name: str
    role: Role
    degree: int = 1


@dataclass(frozen=True)
class Algorithm:
    """`slots` are by stored name. A file has all of them, but for the `optional` ones.

    Attributes:
        scaling: the setting by which the stored slots may be scaled.
        facts: the variant facts in which it differs from torch's.
    """

    slots: Mapping[str, Slot]
    hyperparameters: tuple[str, ...]
    optional: Set[str] = frozenset()
    has_step: bool = False
    scaling: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)

    def fits(self, stored: Set[str]) -> bool:
        allowed = {*self.slots, *[STEP] * self.has_step}
        return allowed - self.optional <= stored <= allowed


_MOMENTUM = Slot("momentum_buffer", Role.MOMENTUM)
_SQUARES = Slot("square_avg", Role.SECOND_MOMENT)


def _adam(second: Slot | None = None, *, has_step: bool = True, **facts: Any) -> Algorithm:
    slots = {
        "Accl1": Slot("exp_avg", Role.FIRST_MOMENT),
        "Accl2": second or Slot("exp_avg_sq", Role.SECOND_MOMENT, degree=2),
    }
    settings = ("beta1", "beta2", "eps")
    return Algorithm(slots, settings, has_step=has_step, scaling="loss_scaling", facts=facts)


def _adaptive(slots: Mapping[str, Slot], *settings: str, **facts: Any) -> Algorithm:
    optional = {"Accl3", *(name for name, slot in slots.items() if slot.name == "grad_avg")}
    slots = {**slots, "Accl3": _MOMENTUM}
    return Algorithm(slots, ("eps", "momentum", *settings), optional, facts=facts)


_RMSPROP = {"Accl1": _SQUARES, "Accl2": Slot("grad_avg", Role.FIRST_MOMENT)}

ALGORITHMS = {
    "sgd": Algorithm(
        {ADVANCED: _MOMENTUM, "Accl1": _MOMENTUM},
        ("momentum", "dampening"),
        optional={ADVANCED, "Accl1"},
        scaling="velocity_scaling",
    ),
    **dict.fromkeys(("adam", "adamw", "lamb"), _adam()),
    **dict.fromkeys(("adam_no_bias", "lamb_no_bias"), _adam(has_step=False)),
    "adamax": _adam(Slot("exp_inf", Role.INFINITY_NORM), epsilon="outside the norm"),
    "adagrad": _adaptive({"Accl1": Slot("sum", Role.SQUARED_SUM)}, initial={"sum": 0}),
    "rmsprop": _adaptive(_RMSPROP, "alpha"),
    "rmsprop_tf": _adaptive(_RMSPROP, "alpha", initial={_SQUARES.name: 1}),
    "adadelta": _adaptive(
        {"Accl1": _SQUARES, "Accl2": Slot("acc_delta", Role.SQUARED_UPDATE)}, "rho"
    ),
}
