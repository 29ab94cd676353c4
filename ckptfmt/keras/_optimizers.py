"""A live optimizer, seen as the reader would see it in a file."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from ckptfmt._frameworks.keras import algorithms
from ckptfmt._frameworks.keras.algorithms import PRODUCT
from ckptfmt._frameworks.keras.layout import Place
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE, SCALER
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.variant import FIXED_SLOTS
from ckptfmt.keras import _slots
from ckptfmt.keras._variables import distinct, lazy, read


def unwrapped(optimizer: Any) -> Any:
    """The one that makes the updates."""
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    """The variables that it was built for."""
    return list(unwrapped(optimizer)._trainable_variables)


class LiveOptimizer:
    """One optimizer, with its loss scaler if it has one.

    Attributes:
        places: the id() of each of its variables → where a checkpoint has the value.
        view: its state, which reads the live variables.
    """

    def __init__(self, name: str, live: Any, weight_names: Mapping[int, str]) -> None:
        """`weight_names` is by the id() of each variable."""
        self.name, self.live, self.inner = name, live, unwrapped(live)
        cls = type(self.inner)
        self.algorithm = algorithms.algorithm_of(
            {"module": cls.__module__, "class_name": cls.__name__}
        )
        self.parameters = [weight_names[id(variable)] for variable in parameters_of(live)]
        self.variables = distinct(live.variables)
        self.places: dict[int, Place] = {}
        self._place()
        self.view = self._view()

    def _place(self) -> None:
        counter, *variables = distinct(self.inner.variables)
        self.places[id(counter)] = ("step", self.name)
        owners = _slots.owners(self.inner, variables, parameters_of(self.live))
        attributes = _slots.attribute_names(self.inner)
        shared, slots = Namer([PENDING_BATCHES, *SCALER]), [Namer() for _ in self.parameters]
        for variable in variables:
            key = attributes.get(id(variable), variable.name)
            if id(variable) in owners:
                at, slot = owners[id(variable)]
                place: Place = ("slot", self.name, self.parameters[at], slots[at].claim(slot))
            elif self.algorithm == "nadam" and key != RATE:
                place = ("product", self.name)
            else:
                place = ("shared", self.name, shared.claim(key))
            self.places[id(variable)] = place
        outer = [variable for variable in self.variables if id(variable) not in self.places]
        for at, variable in enumerate(outer):
            key = SCALER[at] if at < len(SCALER) else shared.claim(variable.name)
            self.places[id(variable)] = ("shared", self.name, key)

    def _view(self) -> Optimizer:
        slots: dict[str, dict[str, Any]] = {}
        shared: dict[str, Any] = {}
        for variable in self.variables:
            match self.places[id(variable)]:
                case ("slot", _, parameter, slot):
                    slots.setdefault(parameter, {})[slot] = lazy(variable)
                case ("shared", _, key):
                    shared[key] = lazy(variable)
                case ("product", _):
                    for own in slots.values():
                        own[PRODUCT] = lazy(variable)
        step = int(read(self.inner.variables[0]))
        if batches := self.inner.gradient_accumulation_steps:
            step, shared[PENDING_BATCHES] = divmod(step, batches)
        return Optimizer(
            algorithm=self.algorithm,
            variant={**algorithms.variant(self.algorithm), FIXED_SLOTS: True},
            groups=[Group(self.parameters, settings_of(self.inner))],
            step=step,
            slots=slots,
            roles=algorithms.roles(self.algorithm, (s for own in slots.values() for s in own)),
            shared=shared,
        )


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Its config, as a file has it."""
    with warnings.catch_warnings(action="ignore"):  # Of lambdas, which we never load.
        try:
            config = optimizer.get_config()
        except NotImplementedError:  # A schedule needn't describe itself in order to train.
            twin = object.__new__(type(optimizer))
            vars(twin).update(vars(optimizer), _learning_rate=None)
            schedule = {"class_name": type(optimizer._learning_rate).__name__}
            config = {**twin.get_config(), RATE: schedule}
        return {
            key: json.loads(json.dumps(keras.saving.serialize_keras_object(value)))
            for key, value in config.items()
            if key != "name"
        }
