"""From the variables and the object graph of a TensorFlow 2 checkpoint to a Checkpoint."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ckptfmt._frameworks.keras import algorithms as keras
from ckptfmt._frameworks.keras import layer_classes
from ckptfmt._frameworks.keras.legacy import slot_name_splits
from ckptfmt._frameworks.tensorflow import NAME, graph
from ckptfmt._frameworks.tensorflow.algorithms import NUMBERED_SLOTS
from ckptfmt._frameworks.tensorflow.graph import Node, SlotLink, Variable
from ckptfmt._frameworks.tensorflow.optimizers import (
    KERAS_COUNTERS,
    Slots,
    keras_optimizer,
    v1_optimizer,
)
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.errors import UnsupportedError, UsageError, quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.format import ReadResult

# The attributes of a Keras optimizer that lead to the weights, and to the optimizer that it wraps.
_TRAINED, _INNER = "_trainable_variables", "inner_optimizer"
_STEP_PATHS, _EPOCH_PATHS = ("global_step", "step"), ("epoch",)
# The paths and the names of variables that are no weights: counters, metrics and generators.
_STATE_PATH = re.compile(r"(^|/)(save_counter$|_state_var$|(keras_api/|_)metrics/|_loss_tracker/)")
_STATE_NAME = re.compile(r"(^|/)seed_generator_state$")
_MOST_OPTIMIZERS = 1000


def to_checkpoint(
    nodes: Sequence[Node],
    tensors: Mapping[str, Tensor],
    strings: Mapping[str, Any],
    opaque: Sequence[str],
    assumed: Assumptions,
) -> ReadResult:
    """Sort a bundle's values into weights, optimizers, counters and state."""
    variables = graph.variables_in(nodes, tensors, {*strings, *opaque})
    reader = _GraphReader(nodes, variables, assumed)
    step, epoch = reader.take_counter(_STEP_PATHS), reader.take_counter(_EPOCH_PATHS)
    weights = reader.take_weights()
    optimizers = reader.take_optimizers(step)
    if step is None:
        step = shared_counter(optimizer.step for optimizer in optimizers.values())

    kinds = {
        name: kind
        for name in weights
        if (kind := layer_classes.KINDS.get(name.rpartition("/")[2])) is not None
    }
    kinds |= {name: "parameter" for optimizer in optimizers.values() for name in optimizer.slots}
    namer = Namer()
    state = {
        namer.claim(graph.short_key(key)): value
        for key, value in {**tensors, **strings}.items()
        if key not in reader.taken_keys
    }
    checkpoint = Checkpoint(
        weights=weights,
        kinds=kinds,
        optimizers=optimizers,
        step=step,
        epoch=epoch,
        state=state,
        origin=Origin(NAME),
    )
    return ReadResult(checkpoint, notes=tuple(reader.notes), binding_notes=tuple(reader.guesses))


class _GraphReader:
    """Takes the parts of a checkpoint out of a graph's variables. What is left is state."""

    def __init__(
        self, nodes: Sequence[Node], variables: Mapping[int, Variable], assumed: Assumptions
    ) -> None:
        self._nodes, self._variables, self._assumed = nodes, variables, assumed
        self._optimizers = dict.fromkeys(filter(self._is_optimizer, range(1, len(nodes))))
        if len(self._optimizers) > _MOST_OPTIMIZERS:
            raise UnsupportedError(f"it has over {_MOST_OPTIMIZERS:,} optimizers")
        # An optimizer of Keras 3 lists the weights, so their shortest paths would lead through it.
        self._paths = graph.paths_from(nodes, 0, ends=self._optimizers)
        self._names: dict[int, str] = {}
        self.taken_keys: set[str] = set()
        self.notes: list[str] = []
        self.guesses: list[str] = []

    def _is_optimizer(self, number: int) -> bool:
        attributes = self._nodes[number].children
        has_counter = any(attributes.get(name) in self._variables for name in KERAS_COUNTERS)
        has_more = "_variables" in attributes or "decay" in attributes
        return bool(self._nodes[number].slots) or (has_counter and has_more)

    def _take(self, number: int) -> Tensor:
        self.taken_keys.add(self._variables[number].key)
        return self._variables[number].tensor

    def _is_free(self, number: int) -> bool:
        return number in self._variables and self._variables[number].key not in self.taken_keys

    def _listed(self, number: int, attribute: str) -> list[int]:
        """Return the variables in an object's list."""
        child = self._nodes[number].children.get(attribute)
        items = [] if child is None else self._nodes[child].children.values()
        return [item for item in items if item in self._variables]

    def take_counter(self, attributes: Sequence[str]) -> int | None:
        """Take the first of these attributes of the root that is a counter."""
        for attribute in attributes:
            number = self._nodes[0].children.get(attribute, 0)
            if self._is_free(number) and as_counter(self._variables[number].tensor) is not None:
                return as_counter(self._take(number))
        return None

    def take_weights(self) -> dict[str, Tensor]:
        numbers = [number for number, path in self._paths.items() if not _STATE_PATH.search(path)]
        for optimizer in self._optimizers:
            numbers += self._listed(optimizer, _TRAINED)
            numbers += [link.owner for link in self._nodes[optimizer].slots]
        weights = {
            number: self._variables[number]
            for number in numbers
            if self._is_free(number) and not _STATE_NAME.search(self._variables[number].name)
        }
        self._names = graph.weight_names(weights, self._paths)
        parents = [number for number in self._paths if number not in self._optimizers]
        named = {name: number for number, name in self._names.items()}
        named |= graph.ties(self._nodes, self._paths, self._names, parents)
        return {name: self._take(number) for name, number in named.items()}

    def take_optimizers(self, step: int | None) -> dict[str, Optimizer]:
        # A LossScaleOptimizer's own variables are state.
        places = {
            self._nodes[number].children.get(_INNER, number): self._paths[number]
            for number in self._optimizers
            if number in self._paths
        }
        namer, optimizers = Namer(), {}
        for number, path in places.items():
            name = namer.claim("main" if len(places) == 1 else path)
            optimizers[name] = self._take_optimizer(
                number, name, step if len(places) == 1 else None
            )
        return optimizers

    def _take_optimizer(self, number: int, name: str, step: int | None) -> Optimizer:
        node = self._nodes[number]
        links = [
            link
            for link in node.slots or self._links_by_name(number)
            if link.owner in self._names and self._is_free(link.value)
        ]
        slots: Slots = {}
        for link in links:
            slots.setdefault(self._names[link.owner], {})[link.slot] = self._take(link.value)
        attributes = {key: child for key, child in node.children.items() if self._is_free(child)}
        shared = {key: self._take(child) for key, child in attributes.items()}
        if strays := [n for n in self._listed(number, "_variables") if self._is_free(n)]:
            listed = quote_names(self._variables[stray].name for stray in strays)
            self.notes.append(f"no one weight fits these variables of optimizer {name!r}: {listed}")
            shared |= {graph.short_key(self._variables[n].key): self._take(n) for n in strays}

        members = [*attributes.values(), *(link.value for link in links)]
        variable_names = [self._variables[member].name for member in members]
        if shared.keys().isdisjoint(KERAS_COUNTERS):
            return v1_optimizer(_v1_algorithm(variable_names), slots, shared, step, self._assumed)
        algorithm = self._keras_algorithm(name, variable_names)
        return keras_optimizer(algorithm, slots, shared, self._assumed)

    def _links_by_name(self, optimizer: int) -> list[SlotLink]:
        """Find the slots of a newer Keras optimizer, which are named after their weights."""
        owners: dict[str, list[int]] = defaultdict(list)
        trained = self._listed(optimizer, _TRAINED)
        for number in trained or self._names:
            name = self._variables[number].name
            for spelling in {name, name.replace("/", "_")}:
                owners[spelling].append(number)
        values: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number in filter(self._is_free, self._listed(optimizer, "_variables")):
            name = self._variables[number].name
            if name.count("/") < limits.NESTING:
                splits = [split for split in slot_name_splits(name) if split[0] in owners]
                if splits:
                    values[max(splits, key=lambda split: len(split[0]))].append(number)

        links = []
        for (spelling, slot), numbers in values.items():
            # Weights of one name have their slots in the order of the optimizer's own list.
            if len(numbers) == len(owners[spelling]) and (trained or len(numbers) == 1):
                pairs = zip(owners[spelling], numbers, strict=True)
                links += [SlotLink(owner, slot, value) for owner, value in pairs]
        return links

    def _keras_algorithm(self, optimizer: str, variable_names: list[str]) -> str | None:
        """Return the algorithm that the user names, or else that of the optimizer's own name."""
        if given := self._assumed.get("algorithm"):
            if algorithm := keras.algorithm_named(given):
                return algorithm
            raise UsageError(
                f"{assumption('algorithm')} must name one of Keras's optimizers, not {given!r}"
            )
        for name in variable_names:
            for scope in name.split("/")[:-1]:
                if algorithm := keras.algorithm_named(scope):
                    self.guesses.append(
                        f"optimizer {optimizer!r} is taken to be {algorithm}, since it is called "
                        f"{scope!r}"
                    )
                    return algorithm
        self.guesses.append(
            f"optimizer {optimizer!r} is of no known class; {assumption('algorithm')} names it"
        )
        return None


def _v1_algorithm(variable_names: list[str]) -> str | None:
    makers = (name.rpartition("/")[2] for name in variable_names)
    return next((NUMBERED_SLOTS[maker][0] for maker in makers if maker in NUMBERED_SLOTS), None)
