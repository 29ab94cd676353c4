"""Names for the variables of a Keras 3 model, from its file's tree and from its config, if any.

The file has a group for each layer, under the attribute or the list that holds the layer, and the
layer's variables as "vars/0", "vars/1" and so on. The config has an entry for each layer, with
its class and its settings.

Without a config, a layer's class is known only by its name. So a custom layer with a built-in one's
name, and variables of the same ranks, gets the built-in one's variable names.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.keras import layer_classes
from ckptfmt._frameworks.keras.algorithms import algorithm_named
from ckptfmt._frameworks.keras.layer_classes import class_named, is_built_in, numbered, snake_case
from ckptfmt._frameworks.keras.layout import FileTree, Place, part_of
from ckptfmt._frameworks.keras.parameter_order import Unit
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor

# A list in the file → the key under which a config lists the same layers.
_LISTS = {"layers": "layers", "_layer_checkpoint_dependencies": "layers", "cells": "cells"}
_STATE_KEY = re.compile(r"_?(compile_)?metrics|_?seed_generators?")
_METRIC_KEY = re.compile("metric|tracker")


@dataclass
class Node:
    """A layer, a metric, an optimizer, or a list of them.

    Attributes:
        name: what Keras calls it. Lists have none, nor has anything in the files of early releases.
        variables: the path of each of its own datasets → the tensor, in Keras's order.
    """

    name: str | None = None
    is_list: bool = True
    variables: dict[str, Tensor] = field(default_factory=dict)
    children: dict[str, "Node"] = field(default_factory=dict)

    def all_variables(self) -> Iterator[tuple[str, Tensor]]:
        """Yield its own variables, and then those of all that is within it."""
        yield from self.variables.items()
        for child in self.children.values():
            yield from child.all_variables()


@dataclass(frozen=True)
class ModelVariables:
    """The variables of a model, sorted and named.

    Attributes:
        kinds: of the weights of known layers.
        state: the variables of metrics and seed generators, by dataset.
        places: each dataset of the weights and the state → where a checkpoint has it.
        optimizers: the path of each optimizer → its node, which is left unread.
        layers: the path of each layer with weights → its class.
        chains: the weights that may be trained, in runs whose order is known.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    optimizers: dict[str, Node] = field(default_factory=dict)
    layers: dict[str, str | None] = field(default_factory=dict)
    chains: list[list[Unit]] = field(default_factory=list)


def read_model(tree: FileTree, config: Any) -> ModelVariables:
    """Sort and name a tree's variables. `config` is the model's, parsed; None if there is none."""
    return _Walker().walk(_nodes_of(tree), part_of(config))


def _nodes_of(tree: FileTree) -> Node:
    """Arrange a file's datasets and groups by the layers that own them."""
    root = Node()
    # By length first, since HDF5 lists "10" before "2".
    for path in sorted([*tree.groups, *tree.tensors], key=lambda path: (len(path), path)):
        steps = re.split(r"[/\\]", path)
        is_in_vars = "vars" in steps
        owner = steps[: steps.index("vars")] if is_in_vars else steps[:-1]
        node = root
        for step in owner:
            node = node.children.setdefault(step, Node())
        group = path
        if path in tree.tensors:
            node.variables[path] = tree.tensors[path]
            group = path.rpartition("/")[0]
        if is_in_vars:
            name = tree.attributes.get(group, {}).get("name")
            node.name = name if type(name) is str and name else None
            node.is_list = False
    return root


@dataclass(frozen=True)
class _Position:
    """Where the walk has come to.

    Attributes:
        path: the names of the layers on the way, which its weights' names start with.
        chain: the chain that its weights join.
        trainable: what the config says of that, if anything.
    """

    path: tuple[str, ...]
    chain: list[Unit]
    trainable: bool | None


class _Walker:
    """Walks one model's layers, beside their entries in the config."""

    def __init__(self) -> None:
        self._model = ModelVariables()
        self._namer = Namer()

    def walk(self, root: Node, config: dict[str, Any]) -> ModelVariables:
        self._add_layer(root, config, None, _Position((), self._new_chain(), None))
        return self._model

    def _new_chain(self) -> list[Unit]:
        chain: list[Unit] = []
        self._model.chains.append(chain)
        return chain

    def _add_layer(
        self, node: Node, entry: dict[str, Any], implied_class: str | None, position: _Position
    ) -> None:
        """Add a layer and all within it. Its `entry` is empty if the config doesn't describe it."""
        cls = _class_of(node, entry, implied_class)
        settings = part_of(entry, "config")
        if "trainable" in settings:  # A layer can be thawed within a frozen model.
            position = _Position(position.path, position.chain, bool(settings["trainable"]))
        if node.variables:
            self._add_weights(node, cls, settings, position)
        if position.path and any(node.all_variables()):
            self._model.layers["/".join(position.path)] = cls

        parts = {}
        for key, child in node.children.items():
            if not self._set_aside(key, child, position.path):
                parts[key] = child
        # The sublayers of a built-in layer come first, in the order in which it attaches them.
        for attribute, sublayer in layer_classes.SUBLAYERS.get(cls or "", {}).items():
            for key in (attribute, f"_{attribute}"):
                if key in parts:
                    child, child_entry = parts.pop(key), part_of(settings, sublayer.setting)
                    name = _name_of(child, child_entry) or sublayer.name
                    within = _Position((*position.path, name), position.chain, position.trainable)
                    self._add_layer(child, child_entry, sublayer.cls or class_named(name), within)
        for key, child in parts.items():
            self._add_part(key, child, settings, position)

    def _add_part(self, key: str, node: Node, settings: dict[str, Any], outer: _Position) -> None:
        """Add what a layer with these settings has under an attribute: a layer or a list."""
        trainable = _inherited(outer.trainable)
        if not node.is_list:
            position = _Position((*outer.path, key), self._new_chain(), trainable)
            self._add_layer(node, {}, class_named(node.name or ""), position)
        elif entries := _entries_of_members(node, settings.get(_LISTS.get(key, ""))):
            for member_key, entry in entries.items():
                member = node.children[member_key]
                name = _name_of(member, entry) or member_key
                position = _Position((*outer.path, name), outer.chain, trainable)
                self._add_layer(member, entry, None, position)
        else:
            path = outer.path if key in _LISTS else (*outer.path, key)
            self._add_undescribed_list(node, path, trainable)

    def _add_undescribed_list(
        self, node: Node, path: tuple[str, ...], trainable: bool | None
    ) -> None:
        """Add a list without a config. Its numbers order only the layers of one class."""
        chain_by_class: dict[str, list[Unit]] = defaultdict(self._new_chain)
        for key in sorted(node.children, key=numbered):
            member = node.children[key]
            if self._set_aside(key, member, path):
                continue
            if member.is_list:
                self._add_undescribed_list(member, (*path, key), trainable)
            else:
                stem, _ = numbered(key)
                position = _Position((*path, member.name or key), chain_by_class[stem], trainable)
                self._add_layer(member, {}, class_named(key), position)
        self._add_state(node.variables)

    def _set_aside(self, key: str, node: Node, path: tuple[str, ...]) -> bool:
        """Take an optimizer, a metric or a generator out of the walk, and tell if it was one."""
        if _is_optimizer(key, node):
            self._model.optimizers["/".join((*path, key))] = node
            return True
        if _is_metric(key, node) or _STATE_KEY.fullmatch(key):
            self._add_state(dict(node.all_variables()))
            return True
        return False

    def _add_state(self, variables: dict[str, Tensor]) -> None:
        for dataset, tensor in variables.items():
            self._model.state[dataset] = tensor
            self._model.places[dataset] = ("state", dataset)

    def _add_weights(
        self, node: Node, cls: str | None, settings: dict[str, Any], position: _Position
    ) -> None:
        """Add a layer's own variables, under their names if its class tells them."""
        keys = [dataset.rpartition("/")[2] for dataset in node.variables]
        is_numbered = keys == [str(index) for index in range(len(keys))]
        known = None
        if is_numbered:
            known = layer_classes.identify(cls, settings, list(node.variables.values()))

        parameters = {}
        for index, (dataset, tensor) in enumerate(node.variables.items()):
            variable_name = known[index].name if known else keys[index]
            name = self._namer.claim("/".join((*position.path, variable_name)))
            self._model.weights[name] = tensor
            self._model.places[dataset] = ("weight", name)
            if known:
                self._model.kinds[name] = known[index].kind
            if self._model.kinds.get(name) != "buffer":
                parameters[name] = tensor.shape

        if known and parameters:
            unit = Unit(tuple(parameters), tuple(parameters.values()), position.trainable)
            position.chain.append(unit)
            return
        for name, shape in parameters.items():
            # A layer that names its own variables may store them in any order.
            chain = position.chain if is_numbered else self._new_chain()
            chain.append(Unit((name,), (shape,), _inherited(position.trainable)))


def _inherited(trainable: bool | None) -> bool | None:
    """Return what a layer's setting tells of its unknown parts, any of which it may have frozen."""
    return False if trainable is False else None


def _class_of(node: Node, entry: dict[str, Any], implied: str | None) -> str | None:
    """Return the class that the config states, or else the one that a layer's place implies."""
    stated = entry.get("class_name")
    if isinstance(stated, str):
        module = entry.get("module")
        return stated if is_built_in(module) else f"{module}.{stated}"
    if implied in layer_classes.ATTENTION and not _is_built_in_attention(node):
        return None
    return implied


def _is_built_in_attention(node: Node) -> bool:
    """Tell Keras's attention from the many custom layers that have its name and attributes."""
    sublayers = layer_classes.SUBLAYERS[layer_classes.ATTENTION[0]]
    for key, child in node.children.items():
        sublayer = sublayers.get(key.lstrip("_"))
        kernel = next(iter(child.variables.values()), None)
        if sublayer is None or kernel is None:
            continue
        if kernel.ndim < 3 or child.name not in (None, sublayer.name):
            return False
    return True


def _is_optimizer(key: str, node: Node) -> bool:
    first = next(iter(node.variables.values()), None)
    starts_with_counter = first is not None and not first.ndim and first.dtype.kind == "int"
    return starts_with_counter and ("optimizer" in key or algorithm_named(node.name) is not None)


def _is_metric(key: str, node: Node) -> bool:
    """Tell whether a node is a running mean: a total and a count."""
    shapes = [tensor.shape for tensor in node.variables.values()]
    return shapes == [(), ()] and _METRIC_KEY.search(key) is not None


def _name_of(node: Node, entry: dict[str, Any]) -> str | None:
    """Return a layer's name, by the file or else by the config."""
    if node.name:
        return node.name
    name = part_of(entry, "config").get("name")
    return name if isinstance(name, str) else None


def _entries_of_members(node: Node, listed: Any) -> dict[str, dict[str, Any]]:
    """Return the entry of each member of a list, in order; none if the config doesn't fit it."""
    if node.variables or not isinstance(listed, list):
        return {}
    # The file numbers the members of each class, as dense, dense_1 and so on.
    seen: Counter[str] = Counter()
    entries = {}
    for entry in map(part_of, listed):
        stem = snake_case(str(entry.get("class_name")))
        key = f"{stem}_{seen[stem]}" if seen[stem] else stem
        entries[key] = entry
        seen[stem] += 1
    for key, member in node.children.items():
        stated_name = part_of(entries.get(key), "config").get("name")
        is_described = key in entries and member.name in (None, stated_name)
        if not is_described and any(member.all_variables()):
            return {}
    return {key: entry for key, entry in entries.items() if key in node.children}
