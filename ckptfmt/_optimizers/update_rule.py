"""An update rule in no framework's terms, read from a framework's settings and written as them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._optimizers.table import (
    ALGORITHMS,
    DECOUPLED_NAMES,
    FAMILIES,
    OPTAX_DECAYS,
    PECULIAR,
    RATE_KEYS,
    Decay,
    Epsilon,
    Form,
    Key,
)


class Impossible(Exception):
    """Its text says why."""


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """An algorithm of the table, with its settings and its variant facts.

    Attributes:
        rate: None if it is not known.
        guessed: the numbers that were taken from the framework's defaults.
    """

    algorithm: str
    framework: str
    rate: float | None = None
    is_scheduled: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    amsgrad: bool = False
    centered: bool = False
    weight_decay: float = 0.0
    decay: Decay | None = None
    epsilon_place: Epsilon | None = None
    rate_in_momentum: int = 0
    guessed: tuple[str, ...] = field(default=(), compare=False)

    @property
    def form(self) -> Form:
        return ALGORITHMS[self.algorithm][self.framework]

    def key(self, setting: str) -> Key:
        return self.form.settings[setting][0] if setting in self.form.settings else setting

    def momentum_scale(self) -> float:
        """The momentum slot, over the plain decayed sum of what goes into it."""
        if self.rate_in_momentum and not self.rate:
            raise Impossible(
                "one side keeps the learning rate in its momentum, so the rate must be known"
            )
        rate = self.rate_in_momentum * (self.rate or 0) or 1
        return rate * (1 - self.dampening)


def family_of(optimizer: Optimizer) -> str:
    framework, name = optimizer.variant["framework"], optimizer.algorithm
    if name is None:
        how = "; --assume algorithm=... names it" * (framework == "optax")
        raise Impossible(f"the algorithm of the {framework} optimizer is not known{how}")
    if framework not in ALGORITHMS.get(FAMILIES.get(name, ""), ()):
        raise Impossible(f"{framework}'s {name} has no equal in another framework")
    return FAMILIES[name]


def refuse_peculiar(framework: str, settings: Mapping[str, Any]) -> None:
    if odd := [key for key in PECULIAR[framework] if settings.get(key)]:
        raise Impossible(f"no other framework has {framework}'s {odd[0]}")


def read(optimizer: Optimizer, settings: Mapping[str, Any]) -> UpdateRule:
    framework, algorithm = optimizer.variant["framework"], family_of(optimizer)
    form, name = ALGORITHMS[algorithm][framework], optimizer.algorithm or ""
    refuse_peculiar(framework, settings)
    stated = {own: _number(settings, key) for own, (key, _) in form.settings.items()}
    values = {
        own: form.settings[own][1] if value is None else value for own, value in stated.items()
    }
    guessed = [own for own, value in stated.items() if value is None and values[own]]
    weight_decay = _number(settings, "weight_decay")
    if weight_decay is None and framework == "optax" and name in OPTAX_DECAYS:
        weight_decay, guessed = OPTAX_DECAYS[name], [*guessed, "weight_decay"]
    if weight_decay and optimizer.variant.get("weight_decay") == "unknown":
        raise Impossible(
            "the file doesn't tell Adam from AdamW; restore it in torch, and save it again"
        )
    rate = _number(settings, RATE_KEYS[framework])
    rule = UpdateRule(
        algorithm=algorithm,
        framework=framework,
        rate=rate,
        is_scheduled="initial_lr" in settings
        or isinstance(settings.get(RATE_KEYS[framework]), dict),
        weight_decay=weight_decay or 0.0,
        decay="decoupled" if name in DECOUPLED_NAMES else form.decay or "coupled",
        epsilon_place=form.epsilon,
        rate_in_momentum=form.rate_in_momentum,
        guessed=tuple(guessed),
        **values,
    )
    roles = set(optimizer.roles.values())
    if Role.MOMENTUM in roles and "momentum" in form.settings and not rule.momentum:
        raise Impossible("the file doesn't say its momentum; --assume momentum=... gives it")
    rule = replace(rule, amsgrad=Role.MAX_SECOND_MOMENT in roles or rule.amsgrad)
    rule = replace(
        rule, centered=algorithm == "rmsprop" and (Role.FIRST_MOMENT in roles or rule.centered)
    )
    return as_built(rule, settings) if framework == "optax" else rule


def as_built(rule: UpdateRule, settings: Mapping[str, Any]) -> UpdateRule:
    """An optax chain can be put together in more ways than one, and the user says which."""
    if rule.algorithm != "sgd" and settings.get("nesterov"):
        raise Impossible(f"no other framework has Nesterov momentum in {rule.algorithm}")
    if rule.amsgrad:
        if settings.get("bias_correction_nu", True):
            raise Impossible(
                "optax's AMSGrad takes its maximum after the bias correction, unlike the others. "
                "With bias_correction_nu=False it can be continued, if you --assume that"
            )
        rule = replace(rule, epsilon_place="before the bias correction")
    if rule.algorithm == "rmsprop" and "eps_in_sqrt" in settings:
        rule = replace(
            rule, epsilon_place="inside the root" if settings["eps_in_sqrt"] else "added"
        )
    if rule.algorithm == "sgd" and settings.get("rate_first"):
        rule = replace(rule, rate_in_momentum=-1)
    return rule


def without_guesses(rule: UpdateRule, settings: Mapping[str, Any]) -> UpdateRule:
    """What the user built the target with is better evidence than a default."""
    built: dict[str, Any] = {own: _number(settings, rule.key(own)) for own in rule.guessed}
    return replace(rule, **{own: value for own, value in built.items() if value is not None})


def written(rule: UpdateRule) -> dict[str, Any]:
    """The arguments with which the rule's framework builds it."""
    settings: dict[str, Any] = {} if rule.rate is None else {RATE_KEYS[rule.framework]: rule.rate}
    for own, (key, default) in rule.form.settings.items():
        value = type(default)(getattr(rule, own))
        if isinstance(key, str):
            settings[key] = value
        else:
            settings[key[0]] = (*settings.get(key[0], ()), value)
    is_argument = rule.form.decay is not None or rule.decay == "decoupled"
    if rule.weight_decay or is_argument:
        settings["weight_decay"] = rule.weight_decay
    if rule.framework == "optax":
        if "momentum" in settings:
            settings["momentum"] = rule.momentum or None
        if rule.algorithm == "rmsprop":
            settings["eps_in_sqrt"] = rule.epsilon_place != "added"
        if rule.amsgrad:
            settings["bias_correction_nu"] = False
    return settings


def _number(settings: Mapping[str, Any], key: Key) -> Any:
    """None unless the setting is there, and is a number."""
    value = settings.get(key if isinstance(key, str) else key[0])
    if not isinstance(key, str):
        value = value[key[1]] if isinstance(value, list | tuple) and len(value) == 2 else None
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.size == 1:
        value = np.asarray(value).item()
    return value if isinstance(value, int | float) else None
