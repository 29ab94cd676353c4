"""torch's optimizers, and how to tell them apart. A state dict doesn't name its class."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._frameworks.forms import Decay, Form, Framework, Setting
from ckptfmt._model.roles import Role
from ckptfmt._model.variant import FRAMEWORK, WEIGHT_DECAY

_COUNT = "step"
_DECOUPLING_SWITCH = "decoupled_weight_decay"


@dataclass(frozen=True, kw_only=True)
class TorchForm(Form):
    """An optimizer of torch.

    Attributes:
        marks: a state dict is this optimizer's if it has all the hyperparameters and slots of
            one of these sets, and no slots of another optimizer.
        decoupled_name: what it is called if every group has decoupled weight decay.
    """

    marks: tuple[Set[str], ...]
    decoupled_name: str | None = None
    count_slot: str | None = _COUNT
    decay: Decay | None = "coupled"


_MOMENTUM = {Role.MOMENTUM: "momentum_buffer"}
_MOMENTS = {Role.FIRST_MOMENT: "exp_avg", Role.SECOND_MOMENT: "exp_avg_sq"}
_BETAS = {
    "beta1": Setting("betas", 0.9, position=0),
    "beta2": Setting("betas", 0.999, position=1),
    "epsilon": Setting("eps", 1e-8),
}
_ADAM = TorchForm(
    marks=({"betas", "amsgrad"},),
    slots={**_MOMENTS, Role.MAX_SECOND_MOMENT: "max_exp_avg_sq"},
    settings={**_BETAS, "amsgrad": Setting("amsgrad", False)},
    epsilon="added",
)

# The first entry whose marks fit is the one.
FORMS = {
    "sgd": TorchForm(
        marks=({"momentum", "dampening"},),
        slots=_MOMENTUM,
        count_slot=None,
        settings={
            "momentum": Setting("momentum", 0.0),
            "nesterov": Setting("nesterov", False),
            "dampening": Setting("dampening", 0.0),
        },
    ),
    "nag": TorchForm(marks=({"momentum", "lr_old"},), slots=_MOMENTUM, count_slot=None),
    "muon": TorchForm(marks=({"momentum", "ns_steps"},), slots=_MOMENTUM, count_slot=None),
    "adam": replace(_ADAM, decoupled_name="adamw", holds_if={_DECOUPLING_SWITCH: False}),
    "adamw": replace(_ADAM, marks=(), decay="decoupled", default_decay=1e-2),
    "nadam": TorchForm(
        marks=({"betas", "momentum_decay"},),
        slots={**_MOMENTS, Role.MOMENTUM_PRODUCT: "mu_product"},
        settings={**_BETAS, "momentum_decay": Setting("momentum_decay", 4e-3)},
        decoupling_switch=_DECOUPLING_SWITCH,
        epsilon="added",
    ),
    "radam": TorchForm(marks=({"betas", _DECOUPLING_SWITCH},), slots=_MOMENTS),
    "adamax": TorchForm(
        # The second set tells it before its first step.
        marks=({"betas", "exp_inf"}, {"betas", "capturable"}),
        slots={Role.FIRST_MOMENT: "exp_avg", Role.INFINITY_NORM: "exp_inf"},
        settings=_BETAS,
        epsilon="inside the maximum",
    ),
    "rmsprop": TorchForm(
        marks=({"alpha", "centered"},),
        slots={Role.SECOND_MOMENT: "square_avg", Role.FIRST_MOMENT: "grad_avg", **_MOMENTUM},
        settings={
            "beta2": Setting("alpha", 0.99),
            "epsilon": Setting("eps", 1e-8),
            "momentum": Setting("momentum", 0.0),
            "centered": Setting("centered", False),
        },
        epsilon="added",
    ),
    "adagrad": TorchForm(
        marks=({"lr_decay"},),
        slots={Role.SQUARED_SUM: "sum"},
        is_eager=True,
        settings={"epsilon": Setting("eps", 1e-10)},
        epsilon="added",
    ),
    "adadelta": TorchForm(
        marks=({"rho", "eps"},),
        slots={Role.SECOND_MOMENT: "square_avg", Role.SQUARED_UPDATE: "acc_delta"},
        settings={"beta2": Setting("rho", 0.9), "epsilon": Setting("eps", 1e-6)},
        epsilon="inside the root",
    ),
    "adafactor": TorchForm(
        marks=({"beta2_decay"},),
        slots={
            Role.ROW_FACTOR: "row_var",
            Role.COLUMN_FACTOR: "col_var",
            Role.SECOND_MOMENT: "variance",
        },
    ),
}

TORCH = Framework(
    name="torch",
    forms=FORMS,
    rate_key="lr",
    # A first step is not always a step from zeros: SGD's is undamped.
    lazy_slots=True,
    derived_settings=frozenset({"initial_lr"}),
    peculiar_settings=("maximize", "lr_decay"),
)

# The table as readers need it: algorithm → slot → role.
ROLES = {name: form.roles(form.slot_names) for name, form in FORMS.items()}


def identify(groups: Sequence[Mapping[str, Any]], slots: Set[str]) -> str | None:
    """Return the algorithm that has these groups' hyperparameters and these slots, if any."""
    if not groups:
        return "sgd" if slots == set(_MOMENTUM.values()) else None
    keys = {*groups[0], *slots}
    for name, form in FORMS.items():
        if any(marks <= keys for marks in form.marks) and slots <= {_COUNT, *form.slot_names}:
            if form.decoupled_name and all(g.get(_DECOUPLING_SWITCH) is True for g in groups):
                return form.decoupled_name
            return name
    return None


def variant(algorithm: str | None, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the variant facts of an optimizer whose groups have these hyperparameters."""
    facts = {FRAMEWORK: TORCH.name}
    form = FORMS.get(algorithm or "")
    # Before torch 2.6, Adam and AdamW saved the same keys.
    if form is not None and form.decoupled_name and _DECOUPLING_SWITCH not in groups[0]:
        facts[WEIGHT_DECAY] = "unknown"
    return facts
