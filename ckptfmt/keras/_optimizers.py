"""A live optimizer, seen as the reader would see it in a file."""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from ckptfmt._frameworks.keras import algorithms
from ckptfmt._frameworks.keras.algorithms import PRODUCT
from ckptfmt._frameworks.keras.layout import Place
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE, SCALER
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.variant import FIXED_SLOTS
from ckptfmt.keras._variables import distinct, lazy, read


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer that makes the updates: the one inside a loss scaler, if it is one."""
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaler else optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer was built for."""
    return list(unwrapped(optimizer)._trainable_variables)


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's config, as a file has it."""
    with warnings.catch_warnings(
        action="ignore"
    ):  # Keras warns of lambdas, which are never loaded.
        try:
            config = optimizer.get_config()
        except NotImplementedError:  # A schedule needn't describe itself in order to train.
            unscheduled = object.__new__(type(optimizer))
            vars(unscheduled).update(vars(optimizer), _learning_rate=None)
            schedule = {"class_name": type(optimizer._learning_rate).__name__}
            config = {**unscheduled.get_config(), RATE: schedule}
        return {
            key: json.loads(json.dumps(keras.saving.serialize_keras_object(value)))
            for key, value in config.items()
            if key != "name"
        }


class LiveOptimizer:
    """One optimizer, with its loss scaler if it has one.

    Attributes:
        live, inner: the optimizer as it was passed, and the one that makes the updates.
        parameters: the names of the weights that it trains, in its order.
        places: the id() of each of its variables → where a checkpoint has the value.
        view: its state, which reads the live variables.
    """

    def __init__(self, name: str, live: Any, weight_names: Mapping[int, str]) -> None:
        """Wrap an optimizer. `weight_names` is keyed by the id() of each variable."""
        self.name, self.live, self.inner = name, live, unwrapped(live)
        cls = type(self.inner)
        self.algorithm = algorithms.algorithm_of(
            {"module": cls.__module__, "class_name": cls.__name__}
        )
        self.parameters = [weight_names[id(variable)] for variable in parameters_of(live)]
        self.variables = distinct(live.variables)
        self.places = self._find_places()
        self.view = self._view()

    def _find_places(self) -> dict[int, Place]:
        counter, *variables = distinct(self.inner.variables)
        places: dict[int, Place] = {id(counter): ("step", self.name)}
        slots = _find_slots(self.inner, variables, parameters_of(self.live))
        attributes = _attribute_names(self.inner)
        shared_namer = Namer([PENDING_BATCHES, *SCALER])
        slot_namers = [Namer() for _ in self.parameters]
        for variable in variables:
            key = attributes.get(id(variable), variable.name)
            if slot := slots.get(id(variable)):
                parameter, namer = self.parameters[slot.position], slot_namers[slot.position]
                places[id(variable)] = ("slot", self.name, parameter, namer.claim(slot.name))
            elif key != RATE and algorithms.has_shared_product(self.algorithm):
                places[id(variable)] = ("product", self.name)
            else:
                places[id(variable)] = ("shared", self.name, shared_namer.claim(key))
        scaler_variables = [variable for variable in self.variables if id(variable) not in places]
        for index, variable in enumerate(scaler_variables):
            key = SCALER[index] if index < len(SCALER) else shared_namer.claim(variable.name)
            places[id(variable)] = ("shared", self.name, key)
        return places

    def _view(self) -> Optimizer:
        slots: dict[str, dict[str, Any]] = {}
        shared: dict[str, Any] = {}
        products = []
        for variable in self.variables:
            match self.places[id(variable)]:
                case ("slot", _, parameter, slot):
                    slots.setdefault(parameter, {})[slot] = lazy(variable)
                case ("shared", _, key):
                    shared[key] = lazy(variable)
                case ("product", _):
                    products.append(variable)
        # Keras has one product for all parameters, where other frameworks have one for each.
        for product in products:
            for values in slots.values():
                values[PRODUCT] = lazy(product)
        step = int(read(self.inner.variables[0]))
        if batches := self.inner.gradient_accumulation_steps:  # Keras counts batches then.
            step, shared[PENDING_BATCHES] = divmod(step, batches)
        slot_names = [slot for values in slots.values() for slot in values]
        return Optimizer(
            algorithm=self.algorithm,
            variant={**algorithms.variant(self.algorithm), FIXED_SLOTS: True},
            groups=[Group(self.parameters, settings_of(self.inner))],
            step=step,
            slots=slots,
            roles=algorithms.roles(self.algorithm, slot_names),
            shared=shared,
        )


class _Slot(NamedTuple):
    """A slot's name, and the position of its parameter in the optimizer."""

    position: int
    name: str


def _find_slots(
    optimizer: Any, variables: Sequence[Any], parameters: Sequence[Any]
) -> dict[int, _Slot]:
    """Tell which variables are slots, and whose. The result is keyed by their id().

    Keras names a slot after its parameter's path, but paths needn't be unique, and a slot may be
    made without a name. Its place in a list that has an entry for each parameter then tells.
    """
    positions_by_path = defaultdict(list)
    for position, parameter in enumerate(parameters):
        positions_by_path[parameter.path.replace("/", "_")].append(position)
    listed_slots = _listed_slots(optimizer, len(parameters))
    slots = {}
    for variable in variables:
        readings = [
            slot
            for slot in _readings(variable.name, positions_by_path)
            if tuple(parameters[slot.position].shape) == tuple(variable.shape)
        ]
        listed = listed_slots.get(id(variable))
        if len(readings) == 1:
            slots[id(variable)] = readings[0]
        elif listed is not None:
            agreeing = (slot for slot in readings if slot.position == listed.position)
            slots[id(variable)] = next(agreeing, listed)
    return slots


def _readings(name: str, positions_by_path: Mapping[str, list[int]]) -> list[_Slot]:
    """Return each way to read a name as a parameter's path and a slot, the longest path first."""
    cuts = [index for index in reversed(range(len(name))) if name[index] == "_"]
    return [
        _Slot(position, name[cut + 1 :])
        for cut in cuts
        for position in positions_by_path.get(name[:cut], ())
    ]


def _listed_slots(optimizer: Any, parameter_count: int) -> dict[int, _Slot]:
    """Return the members of the attributes that list one for each parameter, by their id()."""
    slots = {}
    for key, value in vars(optimizer).items():
        is_per_parameter = isinstance(value, list | tuple) and len(value) == parameter_count
        if is_per_parameter and key != "_variables":
            for position, member in enumerate(value):
                slots[id(member)] = _Slot(position, key.lstrip("_"))
    return slots


def _attribute_names(optimizer: Any) -> dict[int, str]:
    """Name the variables that are attributes. Keras's names may be numbered by the process."""
    return {
        id(value): key.lstrip("_")
        for key, value in vars(optimizer).items()
        if isinstance(value, keras.Variable)
    }
