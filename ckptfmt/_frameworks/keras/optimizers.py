"""From a Keras 3 optimizer, which a file has as a list of variables with no names, to an Optimizer.

The list is the iteration, perhaps the learning rate, and then the slots. Which slots there are
depends on the algorithm and on a few settings, the switches, which only a config records.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from ckptfmt._frameworks.keras import algorithms
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, BEFORE, PRODUCT, Arrangement
from ckptfmt._frameworks.keras.layout import Place, hyperparameters_of
from ckptfmt._frameworks.keras.model import Node
from ckptfmt._frameworks.keras.parameter_order import Chains, owners
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import UsageError
from ckptfmt._model.optimizer import Binding, Group, Optimizer, position_name
from ckptfmt._model.options import assumption
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import FIXED_SLOTS, SESSION_SETTINGS
from ckptfmt._storage.assumptions import Assumptions

# Keys of the shared state.
RATE = "learning_rate"
PENDING_BATCHES = "accumulated_batches"
SCALER = ("scaler_iteration", "scaler_learning_rate", "scaler_step_counter", "loss_scale")

# What may be assumed of a switch: its types, and how to say so. Most are just on or off.
_FLAG = ((bool,), "true or false")
_NUMERIC_SWITCHES = {
    "momentum": ((int, float), "a number"),
    ACCUMULATION: ((int,), "a whole number"),
}


class ParsedOptimizer(NamedTuple):
    """An optimizer that was read from a file.

    Attributes:
        places: each of its datasets → where a checkpoint has the value.
    """

    optimizer: Optimizer
    places: dict[str, Place]
    notes: list[str]


class _Variable(NamedTuple):
    dataset: str
    tensor: Tensor


class _Reading(NamedTuple):
    """One way in which an optimizer could have made a list of variables."""

    settings: Mapping[str, Any]
    has_rate: bool
    arrangement: Arrangement


def read_optimizer(
    name: str, node: Node, entry: dict[str, Any], chains: Chains, assumed: Assumptions
) -> ParsedOptimizer:
    """Make the optimizer that a checkpoint has under `name` out of a node's variables.

    Args:
        entry: its class and config; empty if the file has none.
        chains: the model's weights, among which its parameters are.
    """
    return _OptimizerReader(name, entry, chains).read(node, assumed)


class _OptimizerReader:
    """Reads one optimizer. Whatever turns out to be neither slot nor step becomes shared."""

    def __init__(self, name: str, entry: dict[str, Any], chains: Chains) -> None:
        self._name = name
        self._entry = entry
        self._chains = chains
        self._slots: dict[str, dict[str, Tensor]] = {}
        self._shared: dict[str, Any] = {}
        self._places: dict[str, Place] = {}
        self._notes: list[str] = []

    def read(self, node: Node, assumed: Assumptions) -> ParsedOptimizer:
        inner = node.children.get("inner_optimizer")
        if inner is None or not inner.variables:
            inner = node
        if self._entry:
            algorithm = algorithms.algorithm_of(self._entry)
            settings = hyperparameters_of(self._entry)
        else:
            algorithm = self._guess_algorithm(inner, assumed)
            settings = _assumed_switches(algorithm, assumed)

        iteration, *variables = _variables_of(inner)
        shapes = [variable.tensor.shape for variable in variables]
        readings = self._likely_readings(algorithm, settings, shapes)
        if readings:
            has_rate = readings[0].has_rate
        else:
            has_rate = shapes[:1] == [()] and isinstance(settings.get(RATE), int | float)
        if has_rate:
            rate = variables.pop(0)
            self._add_shared(RATE, rate)
            if RATE in settings:  # Keras goes by the variable.
                settings[RATE] = rate.tensor.numpy().item()
        binding = self._add_slots(algorithm, readings, variables)
        may_accumulate = any(reading.settings[ACCUMULATION] for reading in readings)
        step = self._step(iteration, as_counter(settings.get(ACCUMULATION)), may_accumulate)
        if inner is not node:
            self._add_loss_scaler(node, inner)
        for dataset, tensor in node.all_variables():
            if dataset not in self._places:
                self._add_shared(dataset, _Variable(dataset, tensor))

        variant = {**algorithms.variant(algorithm), FIXED_SLOTS: True}
        if not self._entry:
            variant[SESSION_SETTINGS] = True
        slot_names = [slot for slots in self._slots.values() for slot in slots]
        optimizer = Optimizer(
            algorithm=algorithm,
            variant=variant,
            groups=[Group(list(self._slots), settings)],
            step=step,
            slots=self._slots,
            roles=algorithms.roles(algorithm, slot_names),
            shared=self._shared,
            binding=binding,
        )
        return ParsedOptimizer(optimizer, self._places, self._notes)

    def _guess_algorithm(self, node: Node, assumed: Assumptions) -> str | None:
        """Return the algorithm that the user names, or else that of the optimizer's own name."""
        if given := assumed.get("algorithm"):
            algorithm = algorithms.algorithm_named(given)
            if algorithm is None:
                raise UsageError(
                    f"{assumption('algorithm')} must name one of Keras's optimizers, not {given!r}"
                )
            return algorithm
        algorithm = algorithms.algorithm_named(node.name)
        if algorithm is None:
            self._note(f"is of no known class; {assumption('algorithm')} names it")
        else:
            self._note(f"is taken to be {algorithm}, since it is called {node.name!r}")
        return algorithm

    def _likely_readings(
        self, algorithm: str | None, settings: Mapping[str, Any], shapes: list[Shape]
    ) -> list[_Reading]:
        """Return the readings to go by, which agree on all but the names of slots; else none."""
        if algorithm is None:
            return []
        units = [unit for chain in self._chains for unit in chain]
        trained = [shape for unit in units if unit.trainable for shape in unit.shapes]
        readings = list(_readings(algorithm, settings, shapes, trained))

        # Prefer those whose parameters the model has. Without any, as under LoRA, the slots still
        # get their names.
        available = Counter(shape for unit in units for shape in unit.shapes)
        if fitting := [r for r in readings if Counter(r.arrangement.shapes) <= available]:
            readings = fitting

        # Prefer those that need neither EMA nor gradient accumulation, which few runs use.
        unstated = [key for key in BEFORE if key not in settings]
        if plain := [r for r in readings if not any(r.settings[key] for key in unstated)]:
            others = [reading for reading in readings if reading not in plain]
            if any(reading.arrangement != plain[0].arrangement for reading in others):
                self._note(
                    "is taken to have no EMA and no gradient accumulation; otherwise pass "
                    f"{assumption('use_ema')} or {assumption(ACCUMULATION)}"
                )
            readings = plain

        structures = {
            (reading.has_rate, *(position for position, _ in reading.arrangement.slots))
            for reading in readings
        }
        return readings if len(structures) == 1 else []

    def _add_slots(
        self, algorithm: str | None, readings: list[_Reading], variables: list[_Variable]
    ) -> Binding:
        """Give each variable to its parameter, and return how sure that is."""
        if not variables:
            return "recorded"
        if not readings:
            self._note("is unbound, since its variables fit no one known layout")
            for position, variable in enumerate(variables):
                self._add_slot(position_name(position), "variable", variable)
            return "unbound"

        arrangement = readings[0].arrangement
        parameters = owners(arrangement.shapes, self._chains, as_configured=bool(self._entry))
        binding: Binding = "inferred"
        if parameters is None:
            self._note("is unbound, since its slots fit the weights in no way, or in several")
            parameters = [position_name(position) for position in range(len(arrangement.shapes))]
            binding = "unbound"

        for index, (position, slot) in enumerate(arrangement.slots):
            parameter = parameters[position]
            if any(reading.arrangement.slots[index] != (position, slot) for reading in readings):
                slot = f"slot_{len(self._slots.get(parameter, ()))}"
                undecided = assumption(*_undecided_switches(readings))
                self._note(f"has slots that are only numbered; {undecided} names them")
            self._add_slot(parameter, slot, variables[index])
        if algorithms.has_shared_product(algorithm):
            self._add_product(variables[-1])
        return binding

    def _add_product(self, variable: _Variable) -> None:
        """Give every parameter the product that Keras keeps once, as other frameworks have it."""
        if not self._slots:
            self._add_shared(PRODUCT, variable)
            return
        for slots in self._slots.values():
            slots[PRODUCT] = variable.tensor
        self._places[variable.dataset] = ("product", self._name)

    def _step(
        self, iteration: _Variable, batches_per_update: int | None, may_accumulate: bool
    ) -> int | None:
        """Return the number of updates. Under gradient accumulation, Keras counts batches."""
        count = as_counter(iteration.tensor)
        if count is None or (count > 0 and may_accumulate and not batches_per_update):
            self._note(f"has no known step; see {assumption(ACCUMULATION)}")
            self._add_shared("iteration", iteration)
            return None
        self._places[iteration.dataset] = ("step", self._name)
        if batches_per_update:
            count, self._shared[PENDING_BATCHES] = divmod(count, batches_per_update)
        return count

    def _add_loss_scaler(self, scaler: Node, inner: Node) -> None:
        """Add a LossScaleOptimizer, which lists its variables, and then the inner ones again."""
        listed, originals = _variables_of(scaler), _variables_of(inner)
        scaler_variables, copies = listed[: -len(originals)], listed[-len(originals) :]
        if [v.tensor.shape for v in copies] != [v.tensor.shape for v in originals]:
            return
        for copy, original in zip(copies, originals, strict=True):
            self._places[copy.dataset] = self._places[original.dataset]
        for key, variable in zip(SCALER, scaler_variables, strict=False):
            self._add_shared(key, variable)

    def _add_shared(self, key: str, variable: _Variable) -> None:
        self._shared[key] = variable.tensor
        self._places[variable.dataset] = ("shared", self._name, key)

    def _add_slot(self, parameter: str, slot: str, variable: _Variable) -> None:
        self._slots.setdefault(parameter, {})[slot] = variable.tensor
        self._places[variable.dataset] = ("slot", self._name, parameter, slot)

    def _note(self, text: str) -> None:
        note = f"optimizer {self._name!r} {text}"
        if note not in self._notes:
            self._notes.append(note)


def _variables_of(node: Node) -> list[_Variable]:
    return [_Variable(dataset, tensor) for dataset, tensor in node.variables.items()]


def _readings(
    algorithm: str, settings: Mapping[str, Any], shapes: list[Shape], trained: list[Shape]
) -> Iterator[_Reading]:
    """Yield each reading of the variables after the iteration, trying unknown switches both ways.

    `trained` has the shapes of the weights that the config calls trainable.
    """
    unknown = [key for key in algorithms.switches_of(algorithm) if key not in settings]
    # A schedule has no variable, and Keras 2 doesn't count the rate among its variables.
    may_have_rate = shapes[:1] == [()] and not isinstance(settings.get(RATE), dict)
    for has_rate in (False, True) if may_have_rate else (False,):
        slot_shapes = shapes[1:] if has_rate else shapes
        if slot_shapes and algorithms.has_shared_product(algorithm):
            if slot_shapes[-1] != ():
                continue
            slot_shapes = slot_shapes[:-1]
        for values in product((False, True), repeat=len(unknown)):
            tried = {**settings, **dict(zip(unknown, values, strict=True))}
            arrangement = algorithms.arrange_slots(algorithm, tried, slot_shapes, trained)
            if arrangement is not None:
                yield _Reading(tried, has_rate, arrangement)


def _undecided_switches(readings: list[_Reading]) -> list[str]:
    """Return the switches on which readings differ."""
    first = readings[0].settings
    return [key for key in first if any(r.settings[key] != first[key] for r in readings)]


def _assumed_switches(algorithm: str | None, assumed: Assumptions) -> dict[str, Any]:
    """Return the switches that the user states, which are text if from the command line."""
    switches = {}
    for key in algorithms.switches_of(algorithm):
        given = assumed.get(key)
        if given is None:
            continue
        try:
            value = json.loads(given.lower()) if isinstance(given, str) else given
        except ValueError:
            value = None
        types, expected = _NUMERIC_SWITCHES.get(key, _FLAG)
        if type(value) not in types or value < 0:
            raise UsageError(f"{assumption(key)} must be {expected}, not {given!r}")
        switches[key] = value
    return switches
