"""Reading a Keras 3 optimizer, which is a list of variables with no names."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from ckptfmt._frameworks.keras import algorithms
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, BEFORE, PRODUCT, Arrangement
from ckptfmt._frameworks.keras.layout import Place, part_of
from ckptfmt._frameworks.keras.model import Model, Node
from ckptfmt._frameworks.keras.parameter_order import owners
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.optimizer import Binding, Group, Optimizer, position_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import FIXED_SLOTS, SESSION_SETTINGS
from ckptfmt._storage.source import Source

# Keys of the shared state.
RATE = "learning_rate"
PENDING_BATCHES = "accumulated_batches"
SCALER = ("scaler_iteration", "scaler_learning_rate", "scaler_step_counter", "loss_scale")
# The settings that are no switches.
_ASSUMABLE = {"momentum": ((int, float), "a number"), ACCUMULATION: ((int,), "a whole number")}


class Reading(NamedTuple):
    """One way in which an optimizer could have made a list of variables."""

    settings: Mapping[str, Any]
    has_rate: bool
    arrangement: Arrangement


def readings(
    algorithm: str, settings: Mapping[str, Any], shapes: list[Shape], trained: list[Shape]
) -> Iterator[Reading]:
    """`shapes` are those after the iteration. Settings that aren't given are tried both ways."""
    unknown = [key for key in algorithms.switches_of(algorithm) if key not in settings]
    # A schedule has no variable, and Keras 2 doesn't count the rate among its variables.
    may_have_rate = shapes[:1] == [()] and not isinstance(settings.get(RATE), dict)
    for has_rate, *values in product({may_have_rate, False}, *[(False, True)] * len(unknown)):
        tried = {**settings, **dict(zip(unknown, values, strict=True))}
        blocks, rest = algorithms.blocks_of(algorithm, tried), shapes[has_rate:]
        if algorithm == "nadam" and rest and rest.pop() != ():
            continue
        if algorithm == "muon" and rest:
            arrangement = algorithms.arrange_muon(blocks, rest, trained)
        else:
            arrangement = algorithms.arrange(blocks, rest)
        if arrangement is not None:
            yield Reading(tried, has_rate, arrangement)


class OptimizerReader:
    """Reads one optimizer, and adds the places of its variables to the model's."""

    def __init__(self, source: Source, model: Model, name: str, entry: dict[str, Any]) -> None:
        """`entry` is its class and config; empty if the file has none."""
        self._source, self._model, self._name, self._entry = source, model, name, entry
        self._shared: dict[str, Any] = {}
        self._slots: dict[str, dict[str, Tensor]] = {}

    def read(self, node: Node) -> Optimizer:
        inner = node.children.get("inner_optimizer", node)
        inner = inner if inner.variables else node
        algorithm, settings = self._identify(inner)
        (counter, iteration), *variables = inner.variables.items()
        found = self._likely(algorithm, settings, [tensor.shape for _, tensor in variables])
        first = variables[0][1] if variables else None
        may_be_rate = first is not None and not first.ndim and _is_rate(settings)
        has_rate = found[0].has_rate if found else may_be_rate
        if has_rate:
            self._share(RATE, *variables.pop(0))
            if RATE in settings:  # Keras goes by the variable.
                settings[RATE] = self._shared[RATE].numpy().item()
        binding = self._bind(algorithm, found, variables)
        accumulates = any(reading.settings[ACCUMULATION] for reading in found)
        step = self._count(counter, iteration, settings.get(ACCUMULATION), accumulates)
        self._place_the_rest(node, inner)
        variant = {**algorithms.variant(algorithm), FIXED_SLOTS: True}
        return Optimizer(
            algorithm=algorithm,
            variant=variant if self._entry else {**variant, SESSION_SETTINGS: True},
            groups=[Group(list(self._slots), settings)],
            step=step,
            slots=self._slots,
            roles=algorithms.roles(algorithm, (s for own in self._slots.values() for s in own)),
            shared=self._shared,
            binding=binding,
        )

    def _note(self, text: str) -> None:
        self._source.note(f"optimizer {self._name!r} {text}")

    def _identify(self, node: Node) -> tuple[str | None, dict[str, Any]]:
        if self._entry:
            algorithm = algorithms.algorithm_of(self._entry)
            stated = part_of(self._entry, "config")
            return algorithm, {key: value for key, value in stated.items() if key != "name"}
        given = self._source.assumed.get("algorithm")
        algorithm = algorithms.algorithm_named(given or node.name)
        if given and not algorithm:
            raise UsageError(f"--assume algorithm={given} names none of Keras's optimizers")
        if not algorithm:
            self._note("is of no known class; --assume algorithm=... names it")
        elif not given:
            self._note(f"is taken to be {algorithm}, since it is called {node.name!r}")
        keys = algorithms.switches_of(algorithm)
        assumed = {key: self._source.assumed.get(key) for key in keys}
        return algorithm, {k: _setting(k, v) for k, v in assumed.items() if v is not None}

    def _likely(
        self, algorithm: str | None, settings: dict[str, Any], shapes: list[Shape]
    ) -> list[Reading]:
        """The readings to go by, which agree on all but the names of slots."""
        if algorithm is None:
            return []
        units = [unit for chain in self._model.chains for unit in chain]
        trained = [shape for unit in units if unit.trainable for shape in unit.shapes]
        available = Counter(shape for unit in units for shape in unit.shapes)
        found = list(readings(algorithm, settings, shapes, trained))
        # Slots whose weights are not in the file, as under LoRA, still keep their names.
        found = [r for r in found if not Counter(r.arrangement.shapes) - available] or found
        plain = [r for r in found if not any(r.settings[k] for k in BEFORE if k not in settings)]
        if plain and any(r.arrangement != plain[0].arrangement for r in found if r not in plain):
            self._note(
                "is taken to have no EMA and no gradient accumulation; otherwise pass "
                f"--assume use_ema=true or --assume {ACCUMULATION}=..."
            )
        found = plain or found
        kinds = {(r.has_rate, *(at for at, _ in r.arrangement.slots)) for r in found}
        return found if len(kinds) == 1 else []

    def _bind(
        self, algorithm: str | None, found: list[Reading], variables: list[tuple[str, Tensor]]
    ) -> Binding:
        if not variables:
            return "recorded"
        if not found:
            self._note("is unbound, since its variables fit no one known layout")
            for position, variable in enumerate(variables):
                self._slot(position_name(position), "variable", *variable)
            return "unbound"
        shapes = found[0].arrangement.shapes
        names = owners(shapes, self._model.chains, as_configured=bool(self._entry))
        if names is None:
            self._note("is unbound, since its slots fit the weights in no way, or in several")
        parameters = names or list(map(position_name, range(len(shapes))))
        options = zip(*(reading.arrangement.slots for reading in found), strict=True)
        for variable, ((at, slot), *others) in zip(variables, options, strict=False):
            if any(other != slot for _, other in others):
                slot = f"slot_{len(self._slots.get(parameters[at], ()))}"
                keys = [k for k in found[0].settings if len({r.settings[k] for r in found}) > 1]
                self._note(
                    f"has slots that are only numbered; --assume {quote_names(keys)} names them"
                )
            self._slot(parameters[at], slot, *variable)
        if algorithm == "nadam":
            # Keras has one product for all parameters, and the model one for each.
            dataset, tensor = variables[-1]
            for own in self._slots.values():
                own[PRODUCT] = tensor
            self._model.places[dataset] = ("product", self._name)
            if not self._slots:
                self._share(PRODUCT, dataset, tensor)
        return "unbound" if names is None else "inferred"

    def _count(self, dataset: str, iteration: Tensor, every: Any, accumulates: bool) -> int | None:
        """Under gradient accumulation, Keras counts batches and not updates."""
        count, batches = as_counter(iteration), as_counter(every)
        if count is None or (accumulates and not batches and count):
            self._note(f"has no known step; see --assume {ACCUMULATION}=...")
            self._share("iteration", dataset, iteration)
            return None
        self._model.places[dataset] = ("step", self._name)
        if batches:
            count, self._shared[PENDING_BATCHES] = divmod(count, batches)
        return count

    def _place_the_rest(self, node: Node, inner: Node) -> None:
        places: dict[str, Place] = self._model.places
        if inner is not node:
            # A LossScaleOptimizer lists its own variables, and then the inner ones again.
            outer, copied = list(node.variables.items()), list(inner.variables.items())
            own, copies = outer[: -len(copied)], outer[-len(copied) :]
            if [t.shape for _, t in copies] == [t.shape for _, t in copied]:
                places |= {a: places[b] for (a, _), (b, _) in zip(copies, copied, strict=True)}
                for key, variable in zip(SCALER, own, strict=False):
                    self._share(key, *variable)
        for dataset, tensor in node.all_variables():
            if dataset not in places:
                self._share(dataset, dataset, tensor)

    def _share(self, key: str, dataset: str, tensor: Tensor) -> None:
        self._shared[key], self._model.places[dataset] = tensor, ("shared", self._name, key)

    def _slot(self, parameter: str, slot: str, dataset: str, tensor: Tensor) -> None:
        self._slots.setdefault(parameter, {})[slot] = tensor
        self._model.places[dataset] = ("slot", self._name, parameter, slot)


def _is_rate(settings: Mapping[str, Any]) -> bool:
    return isinstance(settings.get(RATE), int | float)


def _setting(key: str, given: Any) -> Any:
    try:
        value = json.loads(given.lower()) if isinstance(given, str) else given
    except ValueError:
        value = None
    types, expected = _ASSUMABLE.get(key, ((bool,), "true or false"))
    if type(value) not in types or value < 0:
        raise UsageError(f"--assume {key} must be {expected}, not {given!r}")
    return value
