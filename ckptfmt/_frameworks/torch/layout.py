"""Splitting a saved object into a checkpoint, and a layout that says where each part was.

A layout is a tree of nodes, each a dict whose "part" is one of:

- "branch": a container. It has an empty "shell" of its type, and "children" as (position,
  key, node). Its other entries are the weights whose names start with "prefix", or, if
  "averages" names an optimizer, their averages.
- "optimizer", "step", "epoch": that part of the checkpoint.
- "tensor": the only weight, where the saved object was a bare tensor.
- "state": whatever the checkpoint's state has at the same keys.

Beside that "root", it has the paths of nested "counters", and may have the templates of "objects"
and of "quantized" entries, and the key under which the state has the objects' "unsaved" tensors.
Its "position" is the path in the state of the number of batches that the epoch has used.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import flat_slots
from ckptfmt._frameworks.torch import quantized as _quantized
from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._frameworks.torch.containers import children, emptied, item_at
from ckptfmt._frameworks.torch.conventions import convention_of
from ckptfmt._frameworks.torch.optimizers import BY_ORDER, from_state_dict
from ckptfmt._frameworks.torch.pickled_objects import Opened, as_dicts
from ckptfmt._frameworks.torch.survey import survey, value_at, weights_in
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer, tree_name
from ckptfmt._model.optimizer import Optimizer, is_name
from ckptfmt._model.records import Record
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, walk
from ckptfmt._storage.format import ReadResult

Node = dict[str, Any]

# The name of the weight, or of the entry in the state, where the root is not a container.
BARE_TENSOR = "tensor"
BARE_VALUE = "object"
UNSAVED = "not_in_state_dict"


def to_checkpoint(saved: Any) -> ReadResult:
    notes: list[str] = []
    checkpoint = split(saved, notes.append)
    return ReadResult(
        checkpoint,
        notes=tuple(note for note in notes if note != BY_ORDER),
        binding_notes=tuple(note for note in notes if note == BY_ORDER),
    )


def split(root: Any, note: Callable[[str], None]) -> Checkpoint:
    return split_opened(as_dicts(root, note), note)


def split_opened(opened: Opened, note: Callable[[str], None]) -> Checkpoint:
    root, quantized = _quantized.spread(opened.root, note)
    if type(root) is Tensor:
        layout = {"root": {"part": "tensor"}}
        return Checkpoint(weights={BARE_TENSOR: root}, origin=Origin(words.FORMAT_NAME, layout))
    return _Splitter(replace(opened, root=root), note).checkpoint(quantized)


class _Splitter:
    def __init__(self, opened: Opened, note: Callable[[str], None]) -> None:
        self._opened, self._root, self._note = opened, opened.root, note
        self._convention = convention_of(self._root)
        self._found = survey(self._root, self._convention)
        self._models = {
            prefix: {
                f"{prefix}{key}": t for key, t in weights_in(item_at(self._root, path)).items()
            }
            for path, prefix in self._found.models.items()
        }
        self._weights = {name: t for own in self._models.values() for name, t in own.items()}
        self._optimizers: dict[str, Optimizer] = {}
        # What a user may take for weights, though it goes to the state.
        self._passed_over = [*self._found.doubtful, *self._found.strays]
        self._namer = Namer(set(self._found.optimizers.values()))
        self._counters = {p: name for name, p in self._found.counters.items() if len(p) == 1}
        holders = [*self._found.models, *self._found.averages]
        parts = [*holders, *self._found.optimizers, *self._counters]
        self._branches = {(), *holders, *(p[:end] for p in parts for end in range(len(p)))}

    def checkpoint(self, quantized: _quantized.Templates) -> Checkpoint:
        if isinstance(self._root, dict | list | tuple):
            node, state = self._node(self._root, ())
        else:
            node, state = {"part": "state"}, {BARE_VALUE: self._root}
        more: dict[str, Any] = {"objects": self._opened.templates, "quantized": quantized}
        if self._opened.unsaved:
            key = more["unsaved"] = Namer(set(filter(is_name, state))).claim(UNSAVED)
            state[key] = self._opened.unsaved
            self._passed_over += [(key, name) for name in state[key]]
        if not self._weights and _holds_arrays(state):
            self._note("no weights were found, so all of its tensors are in its state")
        elif self._passed_over:
            names = quote_names(map(tree_name, self._passed_over), 20)
            self._note(f"kept as state, and not as weights: {names}")
        counts = {n: as_counter(value_at(self._root, p)) for n, p in self._found.counters.items()}
        own_steps = [own.step for own in self._optimizers.values() if _counts_steps(own)]
        nested = {name: path for name, path in self._found.counters.items() if len(path) > 1}
        more["position"] = self._position(counts.get("step"), counts.get("epoch"))
        layout = {"root": node, "counters": nested} | {k: v for k, v in more.items() if v}
        return Checkpoint(
            weights=self._weights,
            kinds=self._kinds(),
            optimizers=self._optimizers,
            step=counts.get("step", shared_counter(own_steps)),
            epoch=counts.get("epoch"),
            state=state,
            origin=Origin(self._convention.name, layout),
        )

    def _position(self, step: int | None, epoch: int | None) -> Path | None:
        for path in self._convention.position:
            batches = as_counter(value_at(self._root, path))
            if None not in (step, epoch, batches):
                self._note(f"saved at update {step}, after {batches} batches of epoch {epoch}")
                return path
        return None

    def _optimizer(self, saved: Any, path: Path) -> Node:
        name, flat_if = self._found.optimizers[path], self._convention.flat_if
        kind = flat_if and value_at(self._root, flat_if[0])
        if flat_if and type(kind) is str and kind == flat_if[1] and flat_slots.is_flat(saved):
            whole, layout = from_state_dict(saved, {}, (), self._note)
            self._optimizers[name] = flat_slots.split(whole, self._models, self._note)
            layout["flat"] = True
        else:
            strays = [tensor.shape for tensor in self._found.strays.values()]
            self._optimizers[name], layout = from_state_dict(
                saved, self._models, strays, self._note, self._opened.owners.get(path, ())
            )
        return {"part": "optimizer", "name": name, **layout}

    def _node(self, value: Any, path: Path) -> tuple[Node, Any]:
        """The layout of a value, and the state that is left of it."""
        if path in self._found.optimizers:
            return self._optimizer(value, path), {}
        if path in self._counters:
            is_tensor = type(value) is Tensor
            like = {"dtype": value.dtype.value, "shape": value.shape} if is_tensor else value
            return {"part": self._counters[path], "like": like}, {}
        if path not in self._branches:
            return {"part": "state"}, value
        node: Node = {"part": "branch", "shell": emptied(value), "children": []}
        taken = self._take_weights(value, path, node)
        state = {}
        for position, (key, child) in enumerate(children(value)):
            if key in taken:
                if type(child) is Record:
                    node.setdefault("wrappers", {})[str(key)] = replace(child, args=child.args[1:])
                continue
            inner, left = self._node(child, (*path, key))
            node["children"].append((position, key, inner))
            if inner["part"] == "state" or left:
                state[key] = left
            if path in self._found.models and inner["part"] == "state" and _holds_arrays(child):
                self._passed_over.append((*path, key))
        return node, state

    def _take_weights(self, container: Any, path: Path, node: Node) -> set[Any]:
        if path in self._found.models:
            node["prefix"] = self._found.models[path]
            return set(weights_in(container))
        if path not in self._found.averages:
            return set()
        tensors = weights_in(container)
        # torch's AveragedModel keeps its copy as "module".
        readings = [
            (prefix, wrapper, matched)
            for prefix in self._models
            for wrapper in ("", "module.")
            if (matched := self._averaged(tensors, prefix, wrapper))
        ]
        if len(readings) != 1:
            self._passed_over.append(path)
            return set()
        [(node["prefix"], node["key_prefix"], names)] = readings
        node["averages"] = self._namer.claim(tree_name(path).replace("/", "."))
        self._note(f"{tree_name(path)!r} was taken, by its name, for averages of the weights")
        self._optimizers[node["averages"]] = Optimizer(
            algorithm=AVERAGING,
            slots={name: {Role.AVERAGE.value: tensors[key]} for key, name in names.items()},
            roles={Role.AVERAGE.value: Role.AVERAGE},
        )
        return set(names)

    def _averaged(self, tensors: dict[str, Tensor], prefix: str, wrapper: str) -> dict[str, str]:
        """Key → the weight that it averages, if every key but the scalars has one."""
        names = {}
        for key, tensor in tensors.items():
            name = prefix + key.removeprefix(wrapper)
            weight = self._models[prefix].get(name) if key.startswith(wrapper) else None
            if weight is not None and weight.shape == tensor.shape:
                names[key] = name
            elif tensor.ndim:
                return {}
        return names

    def _kinds(self) -> dict[str, str]:
        trained = {
            name
            for optimizer in self._optimizers.values()
            if optimizer.algorithm != AVERAGING
            for name in optimizer.parameters
        }
        tensors = self._weights.items()
        parameters = {t._identity for n, t in tensors if n in trained or words.PARAMETER in t._tags}
        kinds = dict.fromkeys(parameters, "parameter") | self._opened.kinds
        return {name: kinds[t._identity] for name, t in tensors if t._identity in kinds}


def _holds_arrays(tree: Any) -> bool:
    return any(
        type(value) in (Tensor, np.ndarray) or (type(value) is Record and value.cls == words.META)
        for _, value in walk(tree, ())
    )


def _counts_steps(optimizer: Optimizer) -> bool:
    return any("step" in slots for slots in optimizer.slots.values())
