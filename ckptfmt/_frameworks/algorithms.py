"""The algorithms, in no framework's terms. spec/algorithms.md is generated from this table.

Each framework that has one of them says so in its own `algorithms.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._frameworks.forms import UpdateRule
from ckptfmt._model.dtypes import Array
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role, role_of


class StepBounds(NamedTuple):
    """What the slots tell of a next step of rate * N / (root + epsilon), whatever the gradient.

    Attributes:
        floor: the least that the root can become.
        gain, kept: abs(N) is at most `kept` plus `gain` times the root.
        correction: what the root is divided by, to correct its bias.
    """

    floor: Array
    gain: float
    kept: Array | float = 0.0
    correction: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """An entry in the table. One without formulas is known, but is not handed over.

    Attributes:
        slot_formulas, update_formula: its row in the spec.
        examples: its rows in the manual: a title → hyperparameters. Under "algorithm" there
            may be one of its other names, and under "step" a count of updates.
        other_names: those of its variants, such as the one with decoupled weight decay.
        required_roles: the slots that a parameter can't have only some of.
        switches: a slot → the setting that is on wherever there is such a slot.
        needs_count: whether its update depends on the number of updates so far.
        is_linear: whether, without momentum, it steps by the rate times the gradient.
        absorbs_epsilon: a slot that never decays, so that epsilon can be made a part of it.
        step_bounds: takes a rule, the slots' absolute values and the number of the next update.
            It is needed only if frameworks put epsilon in different places.
        implied_slots: a scalar slot that some frameworks do without → the value that they go by,
            given a rule and the number of updates so far.
        has_settled: tells whether, after so many updates, a rule no longer depends on the
            settings that some framework has fixed.
    """

    slot_formulas: str | None = None
    update_formula: str | None = None
    examples: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    other_names: tuple[str, ...] = ()
    required_roles: tuple[Role, ...] = ()
    switches: Mapping[Role, str] = field(default_factory=dict)
    needs_count: bool = False
    is_linear: bool = False
    absorbs_epsilon: Role | None = None
    step_bounds: Callable[[UpdateRule, Mapping[Role, Array], int], StepBounds] | None = None
    implied_slots: Mapping[Role, Callable[[UpdateRule, int], float]] = field(default_factory=dict)
    has_settled: Callable[[UpdateRule, int], bool] | None = None


def _adam_bounds(rule: UpdateRule, slots: Mapping[Role, Array], t: int) -> StepBounds:
    beta1, beta2 = rule.setting("beta1"), rule.setting("beta2")
    correction = (1 - beta2**t) ** 0.5
    square = np.maximum(beta2 * slots[Role.SECOND_MOMENT], slots.get(Role.MAX_SECOND_MOMENT, 0))
    return StepBounds(
        floor=np.sqrt(square) / correction,
        gain=(1 - beta1) / (1 - beta1**t) * correction / (1 - beta2) ** 0.5,
        kept=beta1 * slots[Role.FIRST_MOMENT] / (1 - beta1**t),
        correction=correction,
    )


def _adamax_bounds(rule: UpdateRule, slots: Mapping[Role, Array], t: int) -> StepBounds:
    beta1, beta2 = rule.setting("beta1"), rule.setting("beta2")
    norm = slots[Role.INFINITY_NORM]
    if rule.epsilon_place == "inside the maximum":
        norm = np.maximum(norm - rule.setting("epsilon"), 0)
    return StepBounds(
        floor=beta2 * norm,
        gain=(1 - beta1) / (1 - beta1**t),
        kept=beta1 * slots[Role.FIRST_MOMENT] / (1 - beta1**t),
    )


def _rmsprop_bounds(rule: UpdateRule, slots: Mapping[Role, Array], t: int) -> StepBounds:
    beta2 = rule.setting("beta2")
    mean = slots.get(Role.FIRST_MOMENT, 0.0)
    gradient_share = (1 - beta2) * beta2 if rule.setting("centered") else 1 - beta2
    return StepBounds(
        floor=np.sqrt(beta2 * np.maximum(slots[Role.SECOND_MOMENT] - mean**2, 0)),
        gain=gradient_share**-0.5,
        kept=mean,
    )


def _adagrad_bounds(rule: UpdateRule, slots: Mapping[Role, Array], t: int) -> StepBounds:
    return StepBounds(floor=np.sqrt(slots[Role.SQUARED_SUM]), gain=1.0)


def _nadam_has_settled(rule: UpdateRule, step: int) -> bool:
    """Tell whether the momentum has risen to beta1, to the last bit of double precision."""
    return bool(0.96 ** (rule.setting("momentum_decay") * (step + 1)) < 2**-53)


ALGORITHMS = {
    "sgd": Algorithm(
        slot_formulas="momentum b ← μb + (1 - d)g, with dampening d",
        update_formula="ηb; with Nesterov, η(g + μb)",
        examples={
            "SGD with momentum, Nesterov or dampening": {"momentum": 0.9},
            "the same, with weight decay": {"momentum": 0.9, "weight_decay": 0.1},
        },
        is_linear=True,
    ),
    "adam": Algorithm(
        slot_formulas="first moment m ← β₁m + (1 - β₁)g; second moment v ← β₂v + (1 - β₂)g²",
        update_formula="η(m/c₁) / (√(v/c₂) + ε). AMSGrad uses the greatest v so far",
        examples={
            "Adam": {},
            "Adam with weight decay": {"weight_decay": 0.1},
            "AdamW": {"algorithm": "adamw", "weight_decay": 0.1},
            "AMSGrad": {"amsgrad": True},
            "AMSGrad, `bias_correction_nu=False` in optax": {
                "amsgrad": True,
                "bias_correction_nu": False,
            },
        },
        other_names=("adamw", "amsgrad"),
        required_roles=(Role.FIRST_MOMENT, Role.SECOND_MOMENT),
        switches={Role.MAX_SECOND_MOMENT: "amsgrad"},
        needs_count=True,
        step_bounds=_adam_bounds,
    ),
    "adamax": Algorithm(
        slot_formulas="m as above; infinity norm u ← max(β₂u, abs(g))",
        update_formula="η(m/c₁) / (u + ε)",
        examples={"Adamax": {}},
        other_names=("adamaxw",),
        required_roles=(Role.FIRST_MOMENT, Role.INFINITY_NORM),
        needs_count=True,
        step_bounds=_adamax_bounds,
    ),
    "nadam": Algorithm(
        slot_formulas=(
            "m and v as above; momentum product P ← Pμₜ, where μₜ = β₁(1 - 0.96^(ψt) / 2) and "
            "ψ is the `momentum_decay`"
        ),
        update_formula="η(μₜ₊₁m / (1 - Pμₜ₊₁) + (1 - μₜ)g / (1 - P)) / (√(v/c₂) + ε)",
        examples={
            "NAdam": {},
            "NAdam, `momentum_decay=1` in torch": {"momentum_decay": 1},
            "NAdam, once its momentum has settled": {"step": 250_000},
        },
        other_names=("nadamw",),
        required_roles=(Role.FIRST_MOMENT, Role.SECOND_MOMENT),
        needs_count=True,
        implied_slots={Role.MOMENTUM_PRODUCT: lambda rule, step: rule.setting("beta1") ** step},
        has_settled=_nadam_has_settled,
    ),
    "radam": Algorithm(required_roles=(Role.FIRST_MOMENT, Role.SECOND_MOMENT)),
    "rmsprop": Algorithm(
        slot_formulas=(
            "v as above; if centered, m ← β₂m + (1 - β₂)g, and v - m² is used for v; "
            "momentum b ← μb + g / (√v + ε)"
        ),
        update_formula="ηb",
        examples={"RMSprop, centered or not": {}, "the same, with momentum": {"momentum": 0.9}},
        required_roles=(Role.SECOND_MOMENT,),
        switches={Role.FIRST_MOMENT: "centered"},
        step_bounds=_rmsprop_bounds,
    ),
    "adagrad": Algorithm(
        slot_formulas="squared sum h ← h + g²",
        update_formula="ηg / (√h + ε)",
        examples={"Adagrad": {}},
        required_roles=(Role.SQUARED_SUM,),
        absorbs_epsilon=Role.SQUARED_SUM,
        step_bounds=_adagrad_bounds,
    ),
    "adadelta": Algorithm(
        slot_formulas=(
            "v as above; Δ = g√(e + ε) / √(v + ε); then squared update e ← β₂e + (1 - β₂)Δ²"
        ),
        update_formula="ηΔ",
        examples={"Adadelta": {}},
        required_roles=(Role.SECOND_MOMENT, Role.SQUARED_UPDATE),
    ),
    "lion": Algorithm(
        slot_formulas="momentum b ← β₂b + (1 - β₂)g, after the update",
        update_formula="η sign(β₁b + (1 - β₁)g)",
        examples={"Lion": {}},
    ),
}

_BY_ANY_NAME = {
    name: algorithm
    for main_name, algorithm in ALGORITHMS.items()
    for name in (main_name, *algorithm.other_names)
}


def algorithm_named(name: str | None) -> Algorithm | None:
    """Return the entry for this name, which may be one of its other names."""
    return _BY_ANY_NAME.get(name or "")


def are_variants(name: str | None, other_name: str | None) -> bool:
    """Tell whether two names are those of one algorithm, as "adam" and "adamw" are."""
    algorithm = algorithm_named(name)
    return algorithm is not None and algorithm is algorithm_named(other_name)


def half_present(optimizer: Optimizer) -> list[tuple[str, str]]:
    """Return each parameter that has some of its algorithm's slots, with one that it lacks.

    A parameter with none has merely not been updated yet.
    """
    algorithm = algorithm_named(optimizer.algorithm)
    if algorithm is None:
        return []
    required = algorithm.required_roles
    slot_names = {role: slot for slot, role in optimizer.roles.items()}
    lacking = []
    for parameter, slots in optimizer.slots.items():
        present = {role_of(optimizer, slot) for slot in slots}
        if present & {Role.STEP, *required}:
            absent = [role for role in required if role not in present]
            lacking += [(parameter, slot_names.get(role, role)) for role in absent]
    return lacking
