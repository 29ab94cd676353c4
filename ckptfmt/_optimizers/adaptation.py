"""The nearest that another framework comes to an update rule, and what that takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._model.roles import Role
from ckptfmt._optimizers.table import ALGORITHMS, DECOUPLED_NAMES, RATE_KEYS, Decay
from ckptfmt._optimizers.update_rule import Impossible, UpdateRule, as_built

_OPTAX_DECOUPLES = ("adam", "adamax", "lion")


@dataclass(frozen=True)
class Adaptation:
    """A slot of the source is multiplied by its role's scale, and then its shift is added."""

    rule: UpdateRule
    is_exact: bool
    conditions: list[str]
    steps: list[str]
    scales: Mapping[str, float]
    shifts: Mapping[str, float]


def adapt(source: UpdateRule, framework: str, name: str, declared: Mapping[str, Any]) -> Adaptation:
    """`name` is the target's algorithm, and `declared` what is known of its settings."""
    form = ALGORITHMS[source.algorithm][framework]
    rule = replace(
        source,
        framework=framework,
        # Dampening only scales what goes into the momentum, as the rate does.
        rate=source.rate and source.rate * (1 - source.dampening),
        dampening=0.0,
        epsilon_place=form.epsilon,
        rate_in_momentum=form.rate_in_momentum,
    )
    if framework == "optax":
        nearest = {"eps_in_sqrt": source.epsilon_place != "added"}
        rule = as_built(rule, nearest | dict(declared))
    rule = replace(rule, decay=_decay(source, framework, name))
    rule, shifts, is_exact = _with_epsilon(source, rule)
    conditions, scales = [], {}
    if source.momentum:
        scales[Role.MOMENTUM.value] = _momentum_ratio(source, rule)
        if bool(source.rate_in_momentum) != bool(rule.rate_in_momentum):
            conditions.append(_constant_rate(source, rule, declared))
    if source.guessed:
        keys = ", ".join(str(source.key(own)) for own in source.guessed)
        conditions.append(f"the target has the source's {keys}, which the source doesn't record")
    return Adaptation(rule, is_exact, conditions, _steps(source, rule), scales, shifts)


def _decay(source: UpdateRule, framework: str, name: str) -> Decay | None:
    own = "decoupled" if name in DECOUPLED_NAMES else ALGORITHMS[source.algorithm][framework].decay
    # Without momentum, SGD's two kinds of decay are one.
    if not source.weight_decay or (source.algorithm == "sgd" and not source.momentum):
        return own or "coupled"
    if source.decay == (own or "coupled"):
        return source.decay
    has_it = framework == "optax" and source.algorithm in _OPTAX_DECOUPLES
    has_it = has_it or (framework == "torch" and source.algorithm == "adam")
    other = f"{source.algorithm}w" if source.decay == "decoupled" else source.algorithm
    advice = f"; build the target as {other}" if has_it and source.algorithm != "lion" else ""
    raise Impossible(
        f"its weight decay is {source.decay}, unlike that of {framework}'s {name}{advice}"
    )


def _with_epsilon(
    source: UpdateRule, rule: UpdateRule
) -> tuple[UpdateRule, dict[str, float], bool]:
    epsilon, places = source.epsilon, (source.epsilon_place, rule.epsilon_place)
    if places[0] == places[1] or not epsilon:
        return rule, {}, True
    if rule.algorithm == "adagrad" and places[1] == "added":
        # A sum never decays, so epsilon can be made a part of it.
        return replace(rule, epsilon=0.0), {Role.SQUARED_SUM.value: epsilon}, True
    if "inside the maximum" in places:
        shift = epsilon if places[0] == "added" else -epsilon
        return rule, {Role.INFINITY_NORM.value: shift}, False
    if "inside the root" in places:
        return replace(rule, epsilon=epsilon ** (2 if places[0] == "added" else 0.5)), {}, False
    return rule, {}, False


def _momentum_ratio(source: UpdateRule, rule: UpdateRule) -> float:
    if source.rate_in_momentum and rule.rate_in_momentum:
        return source.rate_in_momentum * rule.rate_in_momentum
    return rule.momentum_scale() / source.momentum_scale()


def _constant_rate(source: UpdateRule, rule: UpdateRule, declared: Mapping[str, Any]) -> str:
    if source.is_scheduled or isinstance(declared.get(RATE_KEYS[rule.framework]), dict):
        chain = (
            ". A chain that scales by the rate and then traces does too: --assume rate_first=true"
        )
        raise Impossible(
            "one side keeps the learning rate in its momentum, so under a schedule they part ways"
            + chain * (rule.framework == "optax" and rule.algorithm == "sgd")
        )
    return "the learning rate is constant"


def _steps(source: UpdateRule, rule: UpdateRule) -> list[str]:
    """What building the target takes besides its settings."""
    optax = rule.framework == "optax"
    steps = []
    if source.rate is None or source.is_scheduled:
        steps.append("give the target the source's learning rate or schedule")
    if source.is_scheduled and source.dampening:
        steps.append(f"multiply the schedule by {1 - source.dampening:g}, for the dampening")
    if optax and rule.weight_decay and rule.decay == "coupled" and rule.form.decay is None:
        steps.append("put optax.add_decayed_weights(weight_decay) first in the chain")
    if optax and rule.amsgrad:
        steps.append("multiply the rate by sqrt(1 - b2 ** (count + 1)), in a schedule")
    return steps
