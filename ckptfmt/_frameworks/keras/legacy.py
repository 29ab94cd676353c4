"""From the tree of a legacy file to a Checkpoint. Keras 2 wrote these, and Keras 3 still can.

Each layer is a group, and attributes list the layers and their variables in order. Variables have
names, which are spelt differently from release to release.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._frameworks.keras import algorithms, layer_classes
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, PRODUCT
from ckptfmt._frameworks.keras.layout import (
    LEGACY,
    NAME,
    TEXTS,
    VARIABLES,
    FileTree,
    hyperparameters_of,
    part_of,
    unwrapped,
)
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._frameworks.keras.parameter_order import Unit, owners
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Binding, Group, Optimizer, position_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.format import ReadResult

# Groups of the file. The last is listed like a layer, and has the model's own variables.
_MODEL, _OPTIMIZER, _TOP_LEVEL = "model_weights", "optimizer_weights", "top_level_model_weights"

_COUNTER_NAME = re.compile(r"(^|/)iter(ations?)?(_\d+)?$")
_PRODUCT_NAME = re.compile(r"(?i)(^|/)(momentum_cache|m_schedule|variable)(_\d+)?$")
# The releases that may have sorted an optimizer's parameters by name.
_SORTING_RELEASE = re.compile(r"[01]\.|2\.0\.")


class _Variable(NamedTuple):
    """A variable, with its name as the file spells it, which need not be unique."""

    spelling: str
    dataset: str
    tensor: Tensor


@dataclass(frozen=True)
class _Model:
    """The weights of a file.

    Attributes:
        variables: by our name for each.
        layers: the path of each layer with weights → its class.
        units: the weights that may be trained, in the model's order.
    """

    variables: dict[str, _Variable] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)
    units: list[Unit] = field(default_factory=list)


class _Slots(NamedTuple):
    """An optimizer's slots by parameter, and its variables that are no slots."""

    slots: dict[str, dict[str, Tensor]]
    binding: Binding
    rest: list[_Variable]


def is_legacy(tree: FileTree) -> bool:
    return _layers_group(tree) is not None


def to_checkpoint(tree: FileTree) -> ReadResult:
    """Sort a legacy file's variables into weights, an optimizer and state."""
    root = tree.attributes.get("/", {})
    config = _text(root.get("model_config", "null"))
    training_config = json.loads(_text(root.get("training_config", "null")))
    model = _read_model(tree, json.loads(config))
    optimizer_variables = list(_variables_in(tree, _OPTIMIZER))

    kinds = dict(model.kinds)
    optimizers: dict[str, Optimizer] = {}
    notes: list[str] = []
    if optimizer_variables:
        entry = unwrapped(part_of(training_config, "optimizer_config"))
        release = _text(root.get("keras_version", "0."))
        optimizer, notes = _read_optimizer(optimizer_variables, entry, model, release)
        optimizers["main"] = optimizer
        kinds |= {name: "parameter" for name in optimizer.slots if name in model.variables}

    listed = {variable.dataset for variable in (*model.variables.values(), *optimizer_variables)}
    state = {
        "training_config": training_config,
        VARIABLES: {path: tensor for path, tensor in tree.tensors.items() if path not in listed},
        TEXTS: tree.texts,
    }
    checkpoint = Checkpoint(
        weights={name: variable.tensor for name, variable in model.variables.items()},
        kinds=kinds,
        optimizers=optimizers,
        step=optimizers["main"].step if optimizers else None,
        state={key: value for key, value in state.items() if value},
        origin=Origin(NAME, {"container": LEGACY, "config": config, "layers": model.layers}),
    )
    left_out = ("the legacy Keras layout (it is only read)",)
    return ReadResult(checkpoint, notes=tuple(notes), left_out=left_out)


def _layers_group(tree: FileTree) -> str | None:
    """Return where the layers are, in a whole model or in a file of weights; None in any other."""
    for group in (_MODEL, "/"):
        if {"layer_names", "layer_names0"} & tree.attributes.get(group, {}).keys():
            return group
    return None


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _listed_names(tree: FileTree, group: str, attribute: str) -> list[str]:
    """Return a group's list of names. One too long for an attribute goes on in numbered ones."""
    attributes = tree.attributes.get(group, {})
    pieces = [attributes[attribute]] if attribute in attributes else []
    for number in count():
        if f"{attribute}{number}" not in attributes:
            break
        pieces.append(attributes[f"{attribute}{number}"])
    return [_text(name) for piece in pieces for name in np.asarray(piece).ravel().tolist()]


def _variables_in(tree: FileTree, group: str) -> Iterator[_Variable]:
    """Yield the tensors that a group lists, in its order."""
    for name in _listed_names(tree, group, "weight_names"):
        dataset = "/".join(step for step in f"{group}/{name}".split("/") if step)
        if dataset in tree.tensors:
            yield _Variable(name.removesuffix(":0"), dataset, tree.tensors[dataset])
        elif dataset not in tree.texts:
            raise InvalidFileError(f"group {group!r} lists {name!r}, which it doesn't hold")


def _read_model(tree: FileTree, config: Any) -> _Model:
    """Name the layers' variables, and tell their kinds where they have a built-in layer's names."""
    group = _layers_group(tree) or "/"
    entries = dict(_layer_entries(config))
    model, namer = _Model(), Namer()
    for layer in dict.fromkeys([*_listed_names(tree, group, "layer_names"), _TOP_LEVEL]):
        is_frozen = part_of(entries.get(layer), "config").get("trainable") is False
        for variable in _variables_in(tree, f"{group}/{layer}".lstrip("/")):
            name = namer.claim(_weight_name(layer, variable.spelling))
            model.variables[name] = variable
            # The variable may be that of a layer within this one.
            owner, _, variable_name = name.rpartition("/")
            owner_entry = entries.get(owner, {})
            if owner:
                model.layers[owner] = owner_entry.get("class_name")
            if layer in entries:
                model.layers[layer] = entries[layer].get("class_name")

            kind = layer_classes.KINDS.get(variable_name)
            if kind is not None:
                model.kinds[name] = kind
            if kind == "buffer":
                continue
            trainable = None
            if is_frozen:
                trainable = False
            elif kind == "parameter":
                trainable = part_of(owner_entry, "config").get("trainable")
            model.units.append(Unit((name,), (variable.tensor.shape,), trainable))
    return model


def _layer_entries(model: Any, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path of each layer within a model's config, with its class and config."""
    config = part_of(model).get("config")
    # An early Sequential's config is a bare list.
    listed = config if isinstance(config, list) else part_of(config).get("layers")
    if not isinstance(listed, list):
        return
    for entry in map(part_of, listed):
        path = f"{prefix}{part_of(entry, 'config').get('name')}"
        yield path, entry
        yield from _layer_entries(entry, f"{path}/")


def _weight_name(layer: str, spelling: str) -> str:
    """Name a weight as Keras 3 would, with no scopes before its layer and no number after it."""
    if layer == _TOP_LEVEL:
        return spelling
    *scopes, variable = spelling.split("/")
    if layer in scopes:
        scopes = scopes[scopes.index(layer) + 1 :]
    elif spelling.startswith(f"{layer}/"):  # The layer's own name has a slash in it.
        return spelling
    elif scopes and layer_classes.numbered(scopes[0])[0] == layer:
        scopes = scopes[1:]
    return "/".join((layer, *scopes, variable))


def _read_optimizer(
    variables: list[_Variable], entry: dict[str, Any], model: _Model, release: str
) -> tuple[Optimizer, list[str]]:
    """Return the optimizer with these variables and this class and config, and notes on it."""
    algorithm = algorithms.algorithm_of(entry)
    settings = hyperparameters_of(entry)
    slots, binding, rest = _slots_by_name(variables, model)
    if any(variable.tensor.ndim for variable in rest):
        slots, binding, rest = _slots_by_order(variables, algorithm, settings, model, release)
    notes = []
    if binding == "unbound":
        notes.append("the optimizer is unbound, since its slots fit the weights in no one way")

    shared: dict[str, Any] = {variable.spelling: variable.tensor for variable in rest}
    counters = [name for name in shared if _COUNTER_NAME.search(name)]
    if not counters and rest and binding != "recorded":
        counters = [rest[0].spelling]
        notes.append(f"the optimizer's first variable, {counters[0]!r}, is taken as its step")
    # The last, since a LossScaleOptimizer's counter comes before the one that counts updates.
    step = as_counter(shared[counters[-1]]) if counters else None
    if step is not None:
        del shared[counters[-1]]
        if batches_per_update := as_counter(settings.get(ACCUMULATION)):
            step, shared[PENDING_BATCHES] = divmod(step, batches_per_update)

    if rates := [name for name in shared if name.endswith(f"/{RATE}")]:
        shared[RATE] = shared.pop(rates[-1])  # Its prefix is numbered by the process.
    products = [name for name in shared if _PRODUCT_NAME.search(name)]
    if algorithms.has_shared_product(algorithm) and slots and len(products) == 1:
        product = shared.pop(products[0])
        slots = {parameter: {**values, PRODUCT: product} for parameter, values in slots.items()}

    slot_names = [slot for values in slots.values() for slot in values]
    optimizer = Optimizer(
        algorithm=algorithm,
        variant=algorithms.variant(algorithm),
        groups=[Group(list(slots), settings)],
        step=step,
        slots=slots,
        roles=algorithms.roles(algorithm, slot_names),
        shared=shared,
        binding=binding,
    )
    return optimizer, notes


def _slots_by_name(variables: Sequence[_Variable], model: _Model) -> _Slots:
    """Bind the variables whose names have a weight's name in them."""
    # A slot's name has its weight's as it is, or with underscores for slashes.
    pairs = {
        (spelling, name)
        for name, weight in model.variables.items()
        for spelling in (weight.spelling, weight.spelling.replace("/", "_"))
    }
    uses = Counter(spelling for spelling, _ in pairs)
    weight_by_spelling = {spelling: name for spelling, name in pairs if uses[spelling] == 1}

    slots: dict[str, dict[str, Tensor]] = {}
    rest = []
    for variable in variables:
        splits = [split for split in slot_name_splits(variable.spelling) if split[0] in uses]
        spelling, slot = max(splits, key=lambda split: len(split[0]), default=("", ""))
        weight = weight_by_spelling.get(spelling)
        if (
            weight
            and slot not in slots.get(weight, {})
            and model.variables[weight].tensor.shape == variable.tensor.shape
        ):
            slots.setdefault(weight, {})[slot] = variable.tensor
        else:
            rest.append(variable)
    return _Slots(slots, "recorded", rest)


def slot_name_splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read a variable's name as a weight's name and a slot's."""
    parts = name.split("/")
    for start in range(1, len(parts)):
        yield "/".join(parts[start:-1]), parts[-1]  # optimizer/dense/kernel/m
        yield "/".join(parts[start:]), parts[start - 1]  # optimizer/m/dense/kernel
    words = parts[-1].split("_")
    for end in range(max(1, len(words) - 3), len(words)):
        yield "_".join(words[:end]), "_".join(words[end:])  # optimizer/dense_kernel_momentum


def _slots_by_order(
    variables: list[_Variable],
    algorithm: str | None,
    settings: dict[str, Any],
    model: _Model,
    release: str,
) -> _Slots:
    """Bind variables that have no telling names. Each kind of slot came in a block of its own."""
    start = next(index for index, variable in enumerate(variables) if variable.tensor.ndim)
    rest, unnamed = variables[:start], variables[start:]
    # With this setting off, some releases had a third block of one-element placeholders.
    if settings.get("amsgrad") is False:
        end = len(unnamed) - len(unnamed) // 3
        if all(variable.tensor.shape == (1,) for variable in unnamed[end:]):
            rest, unnamed = [*rest, *unnamed[end:]], unnamed[:end]

    arrangement = None
    # The later optimizers, which have these settings, interleave their slots.
    if "use_ema" not in settings and not settings.get("centered"):
        blocks = [(slot,) for slot in algorithms.legacy_slots(algorithm, settings)]
        arrangement = algorithms.arrange(blocks, [variable.tensor.shape for variable in unnamed])
    if arrangement is None:
        places = [(position, "variable") for position in range(len(unnamed))]
        parameters = None
    else:
        places = arrangement.slots
        parameters = _owners(arrangement.shapes, model, release)

    slots: dict[str, dict[str, Tensor]] = {}
    for (position, slot), variable in zip(places, unnamed, strict=True):
        parameter = parameters[position] if parameters else position_name(position)
        slots.setdefault(parameter, {})[slot] = variable.tensor
    return _Slots(slots, "inferred" if parameters else "unbound", rest)


def _owners(shapes: Sequence[Shape], model: _Model, release: str) -> list[str] | None:
    """Return the weight for each shape, if the orders that this release may have used agree."""
    orders = [model.units]
    if _SORTING_RELEASE.match(release):
        orders.append(
            sorted(model.units, key=lambda unit: model.variables[unit.names[0]].spelling + ":0")
        )
    assignments = set()
    for order in orders:
        if names := owners(shapes, [order], as_configured=True):
            assignments.add(tuple(names))
    return list(assignments.pop()) if len(assignments) == 1 else None
