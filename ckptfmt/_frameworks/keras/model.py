"""Walking the layers of a Keras 3 file, beside their config if there is one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.keras import layer_classes
from ckptfmt._frameworks.keras.algorithms import algorithm_named
from ckptfmt._frameworks.keras.layer_classes import class_named, is_built_in, numbered, snake_case
from ckptfmt._frameworks.keras.layout import Place, part_of
from ckptfmt._frameworks.keras.parameter_order import Unit
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor
from ckptfmt.converters.hdf5.contents import Contents

# A list in the file → the key under which a config lists the same layers.
_LISTS = {"layers": "layers", "_layer_checkpoint_dependencies": "layers", "cells": "cells"}
_OWN_STATE = re.compile(r"_?(compile_)?metrics|_?seed_generators?")
_METRIC = re.compile("metric|tracker")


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
        yield from self.variables.items()
        for child in self.children.values():
            yield from child.all_variables()


def tree_of(contents: Contents) -> Node:
    root = Node()
    # HDF5 lists "10" before "2".
    for path in sorted([*contents.groups, *contents.tensors], key=lambda path: (len(path), path)):
        node, steps = root, re.split(r"[/\\]", path)
        for step in steps[: steps.index("vars")] if "vars" in steps else steps[:-1]:
            node = node.children.setdefault(step, Node())
        group = path
        if path in contents.tensors:
            node.variables[path], group = contents.tensors[path], path.rpartition("/")[0]
        if "vars" in steps:
            name = contents.attributes.get(group, {}).get("name")
            node.is_list, node.name = False, name if type(name) is str and name else None
    return root


class Model:
    """What the layers of a file hold.

    Attributes:
        optimizers: the path of each optimizer → its node, which is left unread.
        layers: the path of each layer with weights → its class.
        chains: the weights that may be trained, in runs whose order is known.
    """

    def __init__(self, root: Node, config: Any) -> None:
        self.weights: dict[str, Tensor] = {}
        self.kinds: dict[str, str] = {}
        self.state: dict[str, Tensor] = {}
        self.places: dict[str, Place] = {}
        self.optimizers: dict[str, Node] = {}
        self.layers: dict[str, str | None] = {}
        self.chains: list[list[Unit]] = []
        self._namer = Namer()
        self._layer(root, part_of(config), None, (), self._chain(), None)

    def _chain(self) -> list[Unit]:
        self.chains.append([])
        return self.chains[-1]

    def _layer(
        self,
        node: Node,
        entry: dict[str, Any],
        cls: str | None,
        path: tuple[str, ...],
        chain: list[Unit],
        trainable: bool | None,
    ) -> None:
        """`entry` is the layer's class and config, and `cls` the class that its place implies."""
        settings, stated = part_of(entry, "config"), entry.get("class_name")
        if isinstance(stated, str):
            module = entry.get("module")
            cls = stated if is_built_in(module) else f"{module}.{stated}"
        elif cls in layer_classes.ATTENTION and not _is_built_in_attention(node):
            cls = None
        if "trainable" in settings:  # A layer can be thawed within a frozen model.
            trainable = bool(settings["trainable"])
        if node.variables:
            self._own(node, cls, settings, path, chain, trainable)
        if path and any(node.all_variables()):
            self.layers["/".join(path)] = cls
        # A config doesn't tell whether a custom layer has frozen its parts.
        within = False if trainable is False else None
        children = {key: c for key, c in node.children.items() if not self._set_aside(key, c, path)}
        for attribute, sublayer in layer_classes.SUBLAYERS.get(cls or "", {}).items():
            for key in (attribute, f"_{attribute}"):
                if child := children.pop(key, None):
                    own = part_of(settings, sublayer.setting)
                    name = _name(child, own) or sublayer.name
                    implied = sublayer.cls or class_named(name)
                    self._layer(child, own, implied, (*path, name), chain, trainable)
        for key, child in children.items():
            if not child.is_list:
                implied = class_named(child.name or "")
                self._layer(child, {}, implied, (*path, key), self._chain(), within)
            elif entries := _entries(child, settings.get(_LISTS.get(key, ""))):
                for member, own in entries:
                    name = _name(child.children[member], own) or member
                    self._layer(child.children[member], own, None, (*path, name), chain, within)
            else:
                self._list(child, path if key in _LISTS else (*path, key), within)

    def _list(self, node: Node, path: tuple[str, ...], trainable: bool | None) -> None:
        """Without a config, the numbers tell the order only among the layers of one class."""
        chains: dict[str, list[Unit]] = defaultdict(self._chain)
        for key in sorted(node.children, key=numbered):
            child = node.children[key]
            if self._set_aside(key, child, path):
                continue
            if child.is_list:
                self._list(child, (*path, key), trainable)
            else:
                chain, name = chains[numbered(key)[0]], child.name or key
                self._layer(child, {}, class_named(key), (*path, name), chain, trainable)
        self._keep_as_state(node.variables)

    def _set_aside(self, key: str, node: Node, path: tuple[str, ...]) -> bool:
        """Take what is no layer out of the walk."""
        own = list(node.variables.values())
        counts = bool(own) and not own[0].ndim and own[0].dtype.kind == "int"
        if counts and ("optimizer" in key or algorithm_named(node.name)):
            self.optimizers["/".join((*path, key))] = node
            return True
        is_metric = _METRIC.search(key) and len(own) == 2 and not any(t.ndim for t in own)
        if is_metric or _OWN_STATE.fullmatch(key):
            self._keep_as_state(dict(node.all_variables()))
            return True
        return False

    def _keep_as_state(self, variables: dict[str, Tensor]) -> None:
        self.state |= variables
        self.places |= {dataset: ("state", dataset) for dataset in variables}

    def _own(
        self,
        node: Node,
        cls: str | None,
        settings: dict[str, Any],
        path: tuple[str, ...],
        chain: list[Unit],
        trainable: bool | None,
    ) -> None:
        keys = [dataset.rpartition("/")[2] for dataset in node.variables]
        is_whole = keys == [str(index) for index in range(len(keys))]
        tensors = list(node.variables.values())
        known = layer_classes.identify(cls, settings, tensors) if is_whole else None
        trained = []
        for index, (dataset, tensor) in enumerate(node.variables.items()):
            name = self._namer.claim("/".join((*path, known[index].name if known else keys[index])))
            self.weights[name], self.places[dataset] = tensor, ("weight", name)
            if known:
                self.kinds[name] = known[index].kind
            if self.kinds.get(name) != "buffer":
                trained.append((name, tensor.shape))
        if known and trained:
            names, shapes = zip(*trained, strict=True)
            chain.append(Unit(names, shapes, trainable))
            return
        for name, shape in trained:
            # A layer that names its own variables may store them in any order.
            own = chain if is_whole else self._chain()
            own.append(Unit((name,), (shape,), False if trainable is False else None))


def _is_built_in_attention(node: Node) -> bool:
    """Many a custom layer has this class's name and attributes, perhaps in another order."""
    sublayers = layer_classes.SUBLAYERS[layer_classes.ATTENTION[0]]
    for key, child in node.children.items():
        kernel = next(iter(child.variables.values()), None)
        own = sublayers.get(key.lstrip("_"))
        if own and kernel and (kernel.ndim < 3 or child.name not in (None, own.name)):
            return False
    return True


def _name(node: Node, entry: dict[str, Any]) -> str | None:
    name = part_of(entry, "config").get("name")
    return node.name or (name if isinstance(name, str) else None)


def _entries(node: Node, listed: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each member of a list with its config, in order; none if the config doesn't describe it."""
    seen: Counter[str] = Counter()
    entries = {}
    for entry in map(part_of, listed if isinstance(listed, list) else ()):
        stem = snake_case(str(entry.get("class_name")))
        entries[f"{stem}_{seen[stem]}" if seen[stem] else stem] = entry
        seen[stem] += 1
    for key, child in node.children.items():
        stated = part_of(entries.get(key), "config").get("name")
        disagrees = key not in entries or child.name not in (None, stated)
        if disagrees and any(child.all_variables()):
            return []
    found = [(key, entry) for key, entry in entries.items() if key in node.children]
    return [] if node.variables else found
