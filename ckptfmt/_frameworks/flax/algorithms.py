"""optax's optimizers, and what the fields of their states mean. A file names no algorithm."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfmt._frameworks.forms import Form, Framework, Impossible, Setting, UpdateRule
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.options import assumption
from ckptfmt._model.roles import Role

PENDING_GRADIENTS = "acc_grads"
_COUNT = "count"


@dataclass(frozen=True, kw_only=True)
class OptaxForm(Form):
    """An optimizer of optax. It is a chain of links, which the user may have rearranged.

    Attributes:
        optional_slots: those that only some settings call for.
        root_switch: the argument that puts epsilon inside the root.
        rate_switch: the assumption that the chain scales by the rate before it traces.
    """

    optional_slots: Set[str] = frozenset()
    root_switch: str | None = None
    rate_switch: str | None = None
    holds_if: Mapping[str, bool] = field(default_factory=lambda: {"nesterov": False})

    @property
    def required_slots(self) -> set[str]:
        return set(self.slot_names) - self.optional_slots

    def as_built(self, rule: UpdateRule, hyperparameters: Mapping[str, Any]) -> UpdateRule:
        if rule.setting("amsgrad"):
            if hyperparameters.get("bias_correction_nu", True):
                raise Impossible(
                    "optax's AMSGrad takes its maximum after the bias correction, unlike the "
                    "others. With bias_correction_nu=False it can be continued, if you say so "
                    f"with {assumption('bias_correction_nu')}"
                )
            rule = replace(rule, epsilon_place="before the bias correction")
        if self.root_switch is not None and self.root_switch in hyperparameters:
            is_inside = hyperparameters[self.root_switch]
            rule = replace(rule, epsilon_place="inside the root" if is_inside else "added")
        if self.rate_switch is not None and hyperparameters.get(self.rate_switch):
            rule = replace(rule, rate_in_momentum=-1)
        return rule

    def switches_for(self, rule: UpdateRule) -> dict[str, Any]:
        if self.root_switch is None:
            return {}
        return {self.root_switch: rule.epsilon_place != "added"}

    def arguments(self, rule: UpdateRule) -> dict[str, Any]:
        arguments = super().arguments(rule) | self.switches_for(rule)
        if arguments.get("momentum") == 0:
            arguments["momentum"] = None  # With 0, optax would keep a trace.
        if rule.setting("amsgrad"):
            arguments["bias_correction_nu"] = False
        return arguments

    def building_steps(self, rule: UpdateRule) -> list[str]:
        steps = []
        if rule.weight_decay and self.decay is None:
            steps.append("put optax.add_decayed_weights(weight_decay) first in the chain")
        if rule.setting("amsgrad"):
            steps.append("multiply the rate by sqrt(1 - b2 ** (count + 1)), in a schedule")
        return steps

    def schedule_advice(self) -> str | None:
        if self.rate_switch is None:
            return None
        return (
            "A chain that scales by the rate and then traces does too, if you say so with "
            f"{assumption(self.rate_switch)}"
        )


_MOMENTS = {Role.FIRST_MOMENT: "mu", Role.SECOND_MOMENT: "nu"}
_BETAS = {
    "beta1": Setting("b1", 0.9),
    "beta2": Setting("b2", 0.999),
    "epsilon": Setting("eps", 1e-8),
}
_ADAM = OptaxForm(
    slots={**_MOMENTS, Role.MAX_SECOND_MOMENT: "nu_max"},
    optional_slots={"nu_max"},
    settings=_BETAS,
    epsilon="added",
)
_ADAMAX = OptaxForm(
    slots={Role.FIRST_MOMENT: "mu", Role.INFINITY_NORM: "nu"},
    settings=_BETAS,
    epsilon="inside the maximum",
)
_NADAM = OptaxForm(
    slots=_MOMENTS,
    settings=_BETAS,
    # Its momentum is b1 from the first update on, as that of the others is with this decay.
    fixed={"momentum_decay": 1000.0},
    holds_if={"nesterov": True},
    epsilon="added",
)

FORMS = {
    "sgd": OptaxForm(
        slots={Role.MOMENTUM: "trace"},
        optional_slots={"trace"},
        settings={"momentum": Setting("momentum", 0.0), "nesterov": Setting("nesterov", False)},
        holds_if={},
        rate_switch="rate_first",
    ),
    "adam": _ADAM,
    "adamw": replace(_ADAM, decay="decoupled", default_decay=1e-4),
    "amsgrad": replace(_ADAM, optional_slots=set()),
    "adamax": _ADAMAX,
    "adamaxw": replace(_ADAMAX, decay="decoupled", default_decay=1e-4),
    "nadam": _NADAM,
    "nadamw": replace(_NADAM, decay="decoupled", default_decay=1e-4),
    "radam": OptaxForm(slots=_MOMENTS),
    "lamb": OptaxForm(slots=_MOMENTS),
    "rmsprop": OptaxForm(
        slots={Role.SECOND_MOMENT: "nu", Role.FIRST_MOMENT: "mu", Role.MOMENTUM: "trace"},
        optional_slots={"mu", "trace"},
        settings={
            "beta2": Setting("decay", 0.9),
            "epsilon": Setting("eps", 1e-8),
            "momentum": Setting("momentum", 0.0),
            "centered": Setting("centered", False),
        },
        epsilon="inside the root",
        root_switch="eps_in_sqrt",
        rate_in_momentum=-1,
    ),
    "adagrad": OptaxForm(
        slots={Role.SQUARED_SUM: "sum_of_squares"},
        settings={"epsilon": Setting("eps", 1e-7)},
        epsilon="inside the root",
    ),
    "adadelta": OptaxForm(
        slots={Role.SECOND_MOMENT: "e_g", Role.SQUARED_UPDATE: "e_x"},
        settings={"beta2": Setting("rho", 0.9), "epsilon": Setting("eps", 1e-6)},
        decay="coupled",
        epsilon="inside the root",
    ),
    "lion": OptaxForm(
        slots={Role.MOMENTUM: "mu"},
        settings={"beta1": Setting("b1", 0.9), "beta2": Setting("b2", 0.99)},
        decay="decoupled",
        default_decay=1e-3,
    ),
    "muon": OptaxForm(other_slots=("mu",)),
    # The factors have no role, since optax chooses their axes by size, not as rows and columns.
    "adafactor": OptaxForm(other_slots=("v_row", "v_col", "v")),
}

OPTAX = Framework(
    name="optax",
    forms=FORMS,
    records_algorithm=False,
    peculiar_settings=("eps_root", "bias_correction"),
)

# The settings that an optimizer was built with, which only the user can tell.
_TABLED = [setting for form in FORMS.values() for setting in (form.settings or {}).values()]
_NUMBERS = [setting.key for setting in _TABLED if not isinstance(setting.default, bool)]
_FLAGS = [setting.key for setting in _TABLED if isinstance(setting.default, bool)]
_SWITCHES = [key for form in FORMS.values() for key in (form.root_switch, form.rate_switch) if key]
NUMBER_SETTINGS = tuple(
    dict.fromkeys(
        [OPTAX.rate_key, *_NUMBERS, "eps_root", "weight_decay", "initial_accumulator_value"]
    )
)
FLAG_SETTINGS = tuple(dict.fromkeys([*_FLAGS, *_SWITCHES, "bias_correction_nu"]))

# Fields of links that go with any algorithm.
_COMMON_FIELDS = {"trace", "ema", PENDING_GRADIENTS}
# Adam, Adamax, AdaBelief and Yogi all have these, and differ in what "nu" is.
_AMBIGUOUS_STATE = {_COUNT, "mu", "nu"}


def _known_states() -> dict[frozenset[str], Mapping[str, Role]]:
    """Map the per-parameter fields of each state to their roles, where no algorithm is named."""
    states: dict[frozenset[str], Mapping[str, Role]] = {
        frozenset({"trace"}): {"trace": Role.MOMENTUM},
        frozenset({"mu"}): {"mu": Role.FIRST_MOMENT},
        frozenset({"ema"}): {},
    }
    for form in FORMS.values():
        if form.required_slots:
            states.setdefault(frozenset(form.required_slots), form.roles(form.required_slots))
    return states


_STATES = _known_states()
FIELDS = frozenset(_COMMON_FIELDS).union(*_STATES)


def is_known_state(keys: Set[str]) -> bool:
    """Tell whether these are the fields of the state of some link."""
    return frozenset(keys - {_COUNT}) in _STATES


def role_of_field(name: str, keys: Set[str], algorithm: str | None) -> Role | None:
    """Return a field's role. `keys` are the count and the per-parameter fields of its state."""
    if name == PENDING_GRADIENTS:
        return Role.GRADIENT
    fields = frozenset(keys - {_COUNT})
    form = FORMS.get(algorithm or "")
    if form is not None and form.required_slots <= fields <= set(form.slots.values()):
        return form.roles(fields).get(name)
    if name == "nu" and keys == _AMBIGUOUS_STATE:
        # Under multi_transform, the algorithm that is named may be another branch's.
        return form.roles(fields).get(name) if form is not None else None
    return _STATES.get(fields, {}).get(name)


def checked_algorithm(assumed: object, fields: Set[str], optimizer: str) -> str | None:
    """Return the algorithm that the user named, unless the optimizer's fields belie it."""
    if assumed is None:
        return None
    algorithm = str(assumed).lower()
    if algorithm not in FORMS:
        known = quote_names(sorted(FORMS), len(FORMS))
        raise UsageError(f"{assumption('algorithm')} takes one of {known}")
    required = FORMS[algorithm].required_slots
    is_adaptive = bool(fields & (FIELDS - _COMMON_FIELDS))
    if not required <= fields or (is_adaptive and not required):
        slots = quote_names(sorted(fields)) if fields else "of no algorithm"
        raise UsageError(
            f"optimizer {optimizer!r} has the slots {slots}, which are not those of {algorithm}"
        )
    return algorithm
