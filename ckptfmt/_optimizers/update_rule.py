"""Reading an update rule from a framework's hyperparameters, and writing it as them."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ckptfmt._frameworks.algorithms import Algorithm, algorithm_named
from ckptfmt._frameworks.forms import Decay, Form, Framework, Impossible, Setting, UpdateRule
from ckptfmt._frameworks.registry import framework_of
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import Variant

_WEIGHT_DECAY = Setting("weight_decay", 0.0)


@dataclass(frozen=True)
class Implementation:
    """One framework's optimizer of one name, with its entries in the two tables.

    Attributes:
        settings: those of its form, by neutral name.
    """

    framework: Framework
    name: str
    algorithm: Algorithm
    form: Form
    settings: Mapping[str, Setting]

    @classmethod
    def of(cls, optimizer: Optimizer) -> Self:
        """Look an optimizer up, or raise Impossible if it is not one that is handed over."""
        framework, name = framework_of(optimizer), optimizer.algorithm
        if name is None:
            reason = f"the algorithm of the {framework.name} optimizer is not known"
            if not framework.records_algorithm:
                reason += f"; {assumption('algorithm')} names it"
            raise Impossible(reason)
        algorithm, form = algorithm_named(name), framework.forms.get(name)
        if algorithm is None or form is None or form.settings is None:
            raise Impossible(f"{framework.name}'s {name} has no equal in another framework")
        return cls(framework, name, algorithm, form, form.settings)

    def __str__(self) -> str:
        return f"{self.framework.name}'s {self.name}"

    def key(self, setting: str) -> str:
        """Return the framework's key for a setting, or the neutral name if it has none."""
        return self.settings[setting].key if setting in self.settings else setting

    def check(self, hyperparameters: Mapping[str, Any]) -> None:
        """Raise Impossible if the hyperparameters make it something that its entry is not."""
        for key in self.framework.peculiar_settings:
            if hyperparameters.get(key):
                raise Impossible(f"no other framework has {self.framework.name}'s {key}")
        for key, expected in self.form.holds_if.items():
            if bool(hyperparameters.get(key, expected)) != expected:
                reason = f"{self} is another algorithm with {key}={not expected}"
                if not self.framework.records_algorithm:
                    reason += f"; {assumption('algorithm')} must name that one"
                raise Impossible(reason)

    def has_schedule(self, hyperparameters: Mapping[str, Any]) -> bool:
        """Tell whether the rate is a schedule's config, in place of a number."""
        return isinstance(hyperparameters.get(self.framework.rate_key), dict)

    def read(self, optimizer: Optimizer, hyperparameters: Mapping[str, Any]) -> UpdateRule:
        """Return the rule by which the optimizer updates a group with these hyperparameters."""
        self.check(hyperparameters)
        settings, guessed = self._read_settings(hyperparameters, set(optimizer.roles.values()))
        weight_decay = _number(hyperparameters, _WEIGHT_DECAY)
        if weight_decay is None:
            weight_decay = self.form.default_decay
            if weight_decay:
                guessed.append(_WEIGHT_DECAY.key)
        if weight_decay and Variant.of(optimizer).weight_decay == "unknown":
            raise Impossible(
                "the file doesn't tell whether its weight decay is decoupled; restore it in "
                f"{self.framework.name}, and save it again"
            )
        has_scheduler = not self.framework.derived_settings.isdisjoint(hyperparameters)
        rule = UpdateRule(
            settings=settings,
            rate=_number(hyperparameters, Setting(self.framework.rate_key, 0.0)),
            is_scheduled=has_scheduler or self.has_schedule(hyperparameters),
            weight_decay=weight_decay,
            decay=self.decay(hyperparameters),
            epsilon_place=self.form.epsilon,
            rate_in_momentum=self.form.rate_in_momentum,
            guessed=tuple(guessed),
        )
        return self.form.as_built(rule, hyperparameters)

    def _read_settings(
        self, hyperparameters: Mapping[str, Any], roles: Set[str]
    ) -> tuple[dict[str, float], list[str]]:
        """Return the settings by neutral name, and those of them that had to be guessed."""
        settings, guessed = dict(self.form.fixed), []
        for name, setting in self.settings.items():
            value = _number(hyperparameters, setting)
            if value is None:
                if name == "momentum" and Role.MOMENTUM in roles:
                    raise Impossible(
                        f"the file doesn't say its momentum; {assumption(setting.key)} gives it"
                    )
                value = setting.default
                # What is off by default is taken to be off.
                if value:
                    guessed.append(name)
            settings[name] = value
        for role, switch in self.algorithm.switches.items():
            if role in roles:
                settings[switch] = True
        return settings, guessed

    def decay(self, hyperparameters: Mapping[str, Any]) -> Decay:
        """Return how it applies weight decay. Decay that it has no argument for is coupled."""
        switch = self.form.decoupling_switch
        if switch is not None and hyperparameters.get(switch):
            return "decoupled"
        return "coupled" if self.form.decay is None else self.form.decay

    def arguments(self, rule: UpdateRule) -> dict[str, Any]:
        """Return the arguments with which it is built to follow a rule."""
        rate = {} if rule.rate is None else {self.framework.rate_key: rule.rate}
        return rate | self.form.arguments(rule)

    def without_guesses(self, rule: UpdateRule, hyperparameters: Mapping[str, Any]) -> UpdateRule:
        """Return a rule whose guesses are replaced by these hyperparameters' values.

        What the user built the target with is better evidence than a default.
        """
        for name in rule.guessed:
            value = _number(hyperparameters, self.settings.get(name, Setting(name, 0.0)))
            if value is None:
                continue
            if name == _WEIGHT_DECAY.key:
                rule = replace(rule, weight_decay=value)
            else:
                rule = rule.with_settings(**{name: value})
        return rule


def _number(hyperparameters: Mapping[str, Any], setting: Setting) -> float | None:
    """Return a setting's value; None unless it is there, and is a number."""
    value = hyperparameters.get(setting.key)
    if setting.position is not None:
        if not isinstance(value, list | tuple) or len(value) != 2:
            return None
        value = value[setting.position]
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.size == 1:
        value = np.asarray(value).item()
    return value if isinstance(value, int | float) else None
