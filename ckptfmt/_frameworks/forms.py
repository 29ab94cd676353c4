"""The types of the optimizer tables: an update rule, and a framework's form of an algorithm."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from ckptfmt._model.roles import Role

Epsilon = Literal["added", "before the bias correction", "inside the root", "inside the maximum"]
Decay = Literal["coupled", "decoupled"]


class Impossible(Exception):
    """An optimizer can't be continued in another framework. The text says why."""


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """How an optimizer updates, in no framework's terms.

    Attributes:
        settings: the algorithm's numbers and switches, by neutral names such as "beta1".
        rate: None if it is not known.
        rate_in_momentum: the momentum slot holds the rate times this, unless it is 0.
        guessed: the settings that were taken from the framework's defaults.
    """

    settings: Mapping[str, float]
    rate: float | None
    is_scheduled: bool
    weight_decay: float
    decay: Decay
    epsilon_place: Epsilon | None
    rate_in_momentum: int
    guessed: tuple[str, ...] = field(compare=False)

    def setting(self, name: str) -> float:
        """Return a setting's value, which is 0 if the algorithm doesn't have it."""
        return self.settings.get(name, 0.0)

    def with_settings(self, **settings: float) -> Self:
        """Return the rule with these settings changed."""
        return replace(self, settings={**self.settings, **settings})


class Setting(NamedTuple):
    """A framework's key for a setting, and its default. `position` is its place in a pair."""

    key: str
    default: float
    position: int | None = None


@dataclass(frozen=True, kw_only=True)
class Form:
    """One framework's form of one algorithm: an entry in that framework's table.

    Attributes:
        slots: role → the slot's name there.
        other_slots: the names of slots that have no role.
        count_slot: the slot in which each parameter counts its updates, if there is one.
        is_eager: whether it makes its slots at once, though its framework's others wait.
        settings: by neutral name. None if the optimizer is not handed over.
        fixed: the settings that it has no argument for, with the values that it works by.
        holds_if: the hyperparameters that would make it another algorithm, if they were
            given and were not like this.
        decay: None if the optimizer takes no weight decay as an argument.
        default_decay: its weight decay, unless it is given one.
        decoupling_switch: the hyperparameter that makes its weight decay decoupled.
        rate_in_momentum: the momentum slot holds the rate times this, unless it is 0.
    """

    slots: Mapping[Role, str] = field(default_factory=dict)
    other_slots: tuple[str, ...] = ()
    count_slot: str | None = None
    is_eager: bool = False
    settings: Mapping[str, Setting] | None = None
    fixed: Mapping[str, float] = field(default_factory=dict)
    holds_if: Mapping[str, bool] = field(default_factory=dict)
    decay: Decay | None = None
    default_decay: float = 0.0
    decoupling_switch: str | None = None
    epsilon: Epsilon | None = None
    rate_in_momentum: int = 0

    @property
    def slot_names(self) -> tuple[str, ...]:
        return (*self.slots.values(), *self.other_slots)

    def roles(self, slot_names: Iterable[str]) -> dict[str, Role]:
        """Return the role of each of these slots that has one."""
        wanted = set(slot_names)
        return {slot: role for role, slot in self.slots.items() if slot in wanted}

    # A framework whose optimizers can be put together in several ways overrides the rest.

    def as_built(self, rule: UpdateRule, hyperparameters: Mapping[str, Any]) -> UpdateRule:
        """Return the rule as it is under the switches among these hyperparameters."""
        return rule

    def switches_for(self, rule: UpdateRule) -> dict[str, Any]:
        """Return the switches that bring it nearest to a rule, where the user names none."""
        return {}

    def arguments(self, rule: UpdateRule) -> dict[str, Any]:
        """Return the arguments, less the rate, that build an optimizer with this rule."""
        arguments: dict[str, Any] = {}
        for name, setting in (self.settings or {}).items():
            value = type(setting.default)(rule.setting(name))
            if setting.position is None:
                arguments[setting.key] = value
            else:
                arguments[setting.key] = (*arguments.get(setting.key, ()), value)
        if rule.weight_decay or self.decay is not None:
            arguments["weight_decay"] = rule.weight_decay
        if rule.weight_decay and self.decoupling_switch is not None:
            arguments[self.decoupling_switch] = rule.decay == "decoupled"
        return arguments

    def building_steps(self, rule: UpdateRule) -> list[str]:
        """Return what building an optimizer with this rule takes besides its arguments."""
        return []

    def schedule_advice(self) -> str | None:
        """Return how to build it so that its momentum holds the rate, if that can be done."""
        return None


@dataclass(frozen=True, kw_only=True)
class Framework:
    """A framework's table of optimizers, and the habits that they share.

    Attributes:
        name: as `variant["framework"]` stores it.
        forms: by the name that `Optimizer.algorithm` has.
        rate_key: the hyperparameter that holds the learning rate.
        records_algorithm: whether its files tell the algorithm, or the user must.
        lazy_slots: whether its optimizers make their slots at the first step.
        how_to_build: advice for an optimizer that has no slots yet.
        update_settings: the hyperparameters that are worth a note if a source lacks them.
        derived_settings: the hyperparameters that a scheduler adds, and an optimizer may lack.
        peculiar_settings: the hyperparameters that change the update, and that no other
            framework has. They must be off.
        gradient_settings: what its optimizers do to gradients, and elsewhere the training loop
            does → the hyperparameters that turn that on.
        pending_batches_key: the shared state that counts the batches since the last update.
    """

    name: str
    forms: Mapping[str, Form] = field(default_factory=dict)
    rate_key: str = "learning_rate"
    records_algorithm: bool = True
    lazy_slots: bool = False
    how_to_build: str | None = None
    update_settings: frozenset[str] = frozenset(
        {"lr", "momentum", "dampening", "weight_decay", "betas", "eps", "alpha", "rho"}
    )
    derived_settings: frozenset[str] = frozenset()
    peculiar_settings: tuple[str, ...] = ()
    gradient_settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    pending_batches_key: str | None = None

    def makes_slots_lazily(self, algorithm: str | None) -> bool:
        """Tell whether an optimizer has no slots until its first step."""
        form = self.forms.get(algorithm or "")
        return self.lazy_slots and not (form is not None and form.is_eager)
