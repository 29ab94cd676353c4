"""The nearest that another framework's optimizer comes to an update rule, and what that takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckptfmt._frameworks.algorithms import are_variants
from ckptfmt._frameworks.forms import Decay, Impossible, UpdateRule
from ckptfmt._model.roles import Role
from ckptfmt._optimizers.update_rule import Implementation


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """The target's rule, and how the source's slots become the target's.

    Attributes:
        is_exact: False if the two put epsilon in different places.
        conditions: what must hold for the two to go on alike.
        steps: what building the target takes besides its arguments.
        scales, shifts: a slot is multiplied by its role's scale, and then its shift is added.
    """

    rule: UpdateRule
    is_exact: bool
    conditions: list[str]
    steps: list[str]
    scales: Mapping[Role, float]
    shifts: Mapping[Role, float]


def adapt(
    source_rule: UpdateRule,
    source: Implementation,
    target: Implementation,
    declared: Mapping[str, Any],
    step: int,
) -> Adaptation:
    """Work out how the target continues a rule after so many updates, or raise Impossible.

    `declared` is what is known of the target's hyperparameters.
    """
    rule = replace(
        _undamped(source_rule),
        decay=_decay(source_rule, target),
        epsilon_place=target.form.epsilon,
        rate_in_momentum=target.form.rate_in_momentum,
    )
    rule = target.form.as_built(rule, {**target.form.switches_for(source_rule), **declared})
    rule = _with_fixed_settings(rule, target, step)
    rule, shifts, is_exact = _fit_epsilon(source_rule, rule, target)
    conditions, scales = [], {}
    if source_rule.setting("momentum"):
        scales[Role.MOMENTUM] = _momentum_ratio(source_rule, rule)
        if bool(source_rule.rate_in_momentum) != bool(rule.rate_in_momentum):
            if source_rule.is_scheduled or target.has_schedule(declared):
                raise _parted_by_schedule(target)
            conditions.append("the learning rate is constant")
    if source_rule.guessed:
        keys = ", ".join(dict.fromkeys(map(source.key, source_rule.guessed)))
        conditions.append(f"the target has the source's {keys}, which the source doesn't record")
    return Adaptation(
        rule=rule,
        is_exact=is_exact,
        conditions=conditions,
        steps=[*_schedule_steps(source_rule), *target.form.building_steps(rule)],
        scales=scales,
        shifts=shifts,
    )


def _undamped(rule: UpdateRule) -> UpdateRule:
    """Move dampening into the rate: it only scales what goes into the momentum, as that does."""
    rate = None if rule.rate is None else rule.rate * (1 - rule.setting("dampening"))
    return replace(rule, rate=rate).with_settings(dampening=0.0)


def _decay(source_rule: UpdateRule, target: Implementation) -> Decay:
    """Return the target's kind of weight decay, or raise Impossible if it can't be the source's."""
    decay = target.decay({})
    kinds_are_one = target.algorithm.is_linear and not source_rule.setting("momentum")
    if not source_rule.weight_decay or kinds_are_one:
        return decay
    if source_rule.decay == decay or target.form.decoupling_switch is not None:
        return source_rule.decay
    reason = f"its weight decay is {source_rule.decay}, unlike that of {target}"
    for name, form in target.framework.forms.items():
        variant = replace(target, name=name, form=form)
        if are_variants(name, target.name) and variant.decay({}) == source_rule.decay:
            raise Impossible(f"{reason}; build the target as {name}")
    raise Impossible(reason)


def _with_fixed_settings(rule: UpdateRule, target: Implementation, step: int) -> UpdateRule:
    """Give a rule the settings that the target has no argument for, if that changes nothing."""
    adjustable = {*target.settings, *target.algorithm.switches.values()}
    fixed = {name: 0.0 for name in rule.settings if name not in adjustable}
    fixed |= target.form.fixed
    fixed_rule = rule.with_settings(**fixed)
    has_settled = target.algorithm.has_settled
    if has_settled is not None and has_settled(rule, step) and has_settled(fixed_rule, step):
        return fixed_rule
    for name, value in fixed.items():
        if rule.setting(name) != value:
            raise Impossible(
                f"it works by a {name} of {rule.setting(name):g}, and {target} by one of "
                f"{value:g}, which can't be changed"
            )
    return fixed_rule


class _EpsilonFit(NamedTuple):
    rule: UpdateRule
    shifts: dict[Role, float]
    is_exact: bool


def _fit_epsilon(source_rule: UpdateRule, rule: UpdateRule, target: Implementation) -> _EpsilonFit:
    """Bring the target's epsilon as near to the source's as their places allow."""
    epsilon = source_rule.setting("epsilon")
    source_place, target_place = source_rule.epsilon_place, rule.epsilon_place
    if source_place == target_place or not epsilon:
        return _EpsilonFit(rule, {}, is_exact=True)
    absorbing_slot = target.algorithm.absorbs_epsilon
    if absorbing_slot is not None and (source_place, target_place) == ("inside the root", "added"):
        return _EpsilonFit(rule.with_settings(epsilon=0.0), {absorbing_slot: epsilon}, True)
    shifts = {}
    if target_place == "inside the maximum":
        shifts[Role.INFINITY_NORM] = epsilon
    elif source_place == "inside the maximum":
        shifts[Role.INFINITY_NORM] = -epsilon
    elif target_place == "inside the root":
        rule = rule.with_settings(epsilon=epsilon**2)
    elif source_place == "inside the root":
        rule = rule.with_settings(epsilon=epsilon**0.5)
    return _EpsilonFit(rule, shifts, is_exact=False)


def _momentum_ratio(source_rule: UpdateRule, target_rule: UpdateRule) -> float:
    """Return the target's momentum slot over the source's."""
    if source_rule.rate_in_momentum and target_rule.rate_in_momentum:
        return source_rule.rate_in_momentum * target_rule.rate_in_momentum
    return _momentum_scale(target_rule) / _momentum_scale(source_rule)


def _momentum_scale(rule: UpdateRule) -> float:
    """Return the momentum slot over the plain decayed sum of what goes into it."""
    scale = 1 - rule.setting("dampening")
    if not rule.rate_in_momentum:
        return scale
    if not rule.rate:
        raise Impossible(
            "one side keeps the learning rate in its momentum, so the rate must be known"
        )
    return rule.rate_in_momentum * rule.rate * scale


def _parted_by_schedule(target: Implementation) -> Impossible:
    reason = "one side keeps the learning rate in its momentum, so under a schedule they part ways"
    advice = target.form.schedule_advice()
    return Impossible(reason if advice is None else f"{reason}. {advice}")


def _schedule_steps(source_rule: UpdateRule) -> list[str]:
    steps = []
    if source_rule.rate is None or source_rule.is_scheduled:
        steps.append("give the target the source's learning rate or schedule")
    dampening = source_rule.setting("dampening")
    if source_rule.is_scheduled and dampening:
        steps.append(f"multiply the schedule by {1 - dampening:g}, for the dampening")
    return steps
