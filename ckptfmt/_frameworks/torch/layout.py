"""From a saved object to a checkpoint, whose origin has a layout that says where each part was.

Files hold layouts, so their keys never change. A layout is a dict with:

- "root": a tree of nodes, described below.
- "counters": "step" or "epoch" → its path, for a counter that lies deeper than the top level.
- "objects", "quantized": templates, if there were pickled objects or quantized tensors.
- "exchanged": True if mmengine had put the averages and the weights in each other's places.
- "unsaved": the key under which the state has the tensors that the objects' state dicts lack.
- "position": the path in the state of the number of batches that the epoch has used.

Each node is a dict whose "part" is one of:

- "branch": a container. It has an empty "shell" of its type, and "children" as (position,
  key, node). Its other entries are the weights whose names start with "prefix", or, if
  "averages" names an optimizer, their averages, whose keys start with "key_prefix". "wrappers"
  has the records that some of them were wrapped in.
- "optimizer": the optimizer of that "name". `optimizers` defines the node's other entries.
- "step", "epoch": that counter, held as its "like" is.
- "tensor": the only weight, where the saved object was a bare tensor.
- "state": whatever the checkpoint's state has at the same keys.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import flat_slots, mmengine, quantized, vocabulary
from ckptfmt._frameworks.torch.containers import children, emptied, item_at, value_at
from ckptfmt._frameworks.torch.conventions import convention_of
from ckptfmt._frameworks.torch.optimizers import to_optimizer
from ckptfmt._frameworks.torch.pickled_objects import PlainTree, as_dicts
from ckptfmt._frameworks.torch.survey import survey, weights_in
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer, tree_name
from ckptfmt._model.optimizer import Optimizer, is_name
from ckptfmt._model.records import Record
from ckptfmt._model.roles import AVERAGING, Role, is_average_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, walk
from ckptfmt._storage.format import ReadResult

Node = dict[str, Any]

# The name of the weight, or of the entry in the state, where the root is not a container.
_BARE_TENSOR = "tensor"
BARE_VALUE = "object"
_UNSAVED = "not_in_state_dict"


def to_checkpoint(saved: Any) -> ReadResult:
    """Return the checkpoint in a saved object, with notes on what was assumed about it."""
    return plain_tree_to_checkpoint(as_dicts(saved))


def plain_tree_to_checkpoint(tree: PlainTree) -> ReadResult:
    """Return the checkpoint in a saved object whose modules and optimizers are dicts already."""
    spread = quantized.spread(tree.root)
    if type(spread.root) is Tensor:
        origin = Origin(vocabulary.FORMAT_NAME, {"root": {"part": "tensor"}})
        return ReadResult(Checkpoint(weights={_BARE_TENSOR: spread.root}, origin=origin))
    tree = replace(tree, root=spread.root, notes=(*tree.notes, *spread.notes))
    return _Splitter(tree, spread.templates).split()


class _Splitter:
    """One walk over a surveyed tree, which sorts its values into the parts of a checkpoint."""

    def __init__(self, tree: PlainTree, quantized_templates: quantized.Templates) -> None:
        self._tree = tree
        self._is_exchanged = mmengine.has_averages(tree.root)
        self._root = mmengine.exchanged(tree.root) if self._is_exchanged else tree.root
        self._quantized_templates = quantized_templates
        self._convention = convention_of(self._root)
        self._survey = survey(self._root, self._convention)

        # A model's prefix → its weights, under their full names.
        self._models: dict[str, dict[str, Tensor]] = {}
        self._weights: dict[str, Tensor] = {}
        for path, prefix in self._survey.models.items():
            tensors = weights_in(item_at(self._root, path))
            self._models[prefix] = {f"{prefix}{key}": tensor for key, tensor in tensors.items()}
            self._weights |= self._models[prefix]

        # A deeper counter stays in the state too, since its trainer keeps other things beside it.
        self._top_counters = {
            path: counter for counter, path in self._survey.counters.items() if len(path) == 1
        }
        # The containers that are taken apart, because a part of the checkpoint is in them.
        holders = [*self._survey.models, *self._survey.averages]
        self._branches = {(), *holders}
        for path in (*holders, *self._survey.optimizers, *self._top_counters):
            self._branches.update(path[:end] for end in range(len(path)))

        self._optimizers: dict[str, Optimizer] = {}
        self._optimizer_names = Namer(set(self._survey.optimizers.values()))
        # What a user may take for weights, though it goes to the state.
        self._passed_over = [*self._survey.doubtful, *self._survey.strays]
        self._notes = list(tree.notes)
        self._binding_notes: list[str] = []

    def split(self) -> ReadResult:
        if isinstance(self._root, dict | list | tuple):
            root_node, state = self._visit(self._root, ())
        else:
            root_node, state = {"part": "state"}, {BARE_VALUE: self._root}

        counters = self._survey.counters
        layout: dict[str, Any] = {
            "root": root_node,
            "counters": {counter: path for counter, path in counters.items() if len(path) > 1},
        }
        if self._tree.templates:
            layout["objects"] = self._tree.templates
        if self._quantized_templates:
            layout["quantized"] = self._quantized_templates
        if self._is_exchanged:
            layout["exchanged"] = True
            self._notes.append(mmengine.NOTE)
        if self._tree.unsaved:
            key = Namer(set(filter(is_name, state))).claim(_UNSAVED)
            layout["unsaved"] = key
            state[key] = self._tree.unsaved
            self._passed_over += [(key, name) for name in self._tree.unsaved]
        self._note_tensors_in_state(state)

        counts = {name: as_counter(value_at(self._root, path)) for name, path in counters.items()}
        if position := self._find_position(counts.get("step"), counts.get("epoch")):
            layout["position"] = position
        checkpoint = Checkpoint(
            weights=self._weights,
            kinds=self._kinds(),
            optimizers=self._optimizers,
            step=counts.get("step", self._step_of_optimizers()),
            epoch=counts.get("epoch"),
            state=state,
            origin=Origin(self._convention.name, layout),
        )
        return ReadResult(
            checkpoint,
            notes=tuple(dict.fromkeys(self._notes)),
            binding_notes=tuple(dict.fromkeys(self._binding_notes)),
        )

    def _visit(self, value: Any, path: Path) -> tuple[Node, Any]:
        """Return a value's node in the layout, and what is left of it for the state."""
        if path in self._survey.optimizers:
            return self._take_optimizer(value, path), {}
        if path in self._top_counters:
            like = value
            if type(value) is Tensor:
                like = {"dtype": value.dtype.value, "shape": value.shape}
            return {"part": self._top_counters[path], "like": like}, {}
        if path in self._branches:
            return self._visit_branch(value, path)
        return {"part": "state"}, value

    def _visit_branch(self, container: Any, path: Path) -> tuple[Node, Any]:
        is_model = path in self._survey.models
        node: Node = {"part": "branch", "shell": emptied(container), "children": []}
        taken_keys: set[Any] = set()
        if is_model:
            node["prefix"] = self._survey.models[path]
            taken_keys = set(weights_in(container))
        elif path in self._survey.averages:
            entries, taken_keys = self._take_averages(container, path)
            node |= entries

        state = {}
        for position, (key, child) in enumerate(children(container)):
            if key in taken_keys:
                if type(child) is Record:  # Its first argument is the tensor that was taken.
                    wrappers = node.setdefault("wrappers", {})
                    wrappers[str(key)] = replace(child, args=child.args[1:])
                continue
            child_node, child_state = self._visit(child, (*path, key))
            node["children"].append((position, key, child_node))
            is_state = child_node["part"] == "state"
            if is_state or child_state:
                state[key] = child_state
            if is_model and is_state and _holds_arrays(child):
                self._passed_over.append((*path, key))
        return node, state

    def _take_optimizer(self, saved: dict[Any, Any], path: Path) -> Node:
        """Add an optimizer to the checkpoint, and return its node."""
        name = self._survey.optimizers[path]
        if self._expects_flat_optimizer() and flat_slots.is_flat(saved):
            flat, layout, binding_notes = to_optimizer(saved, {})
            optimizer, note = flat_slots.split(flat, self._models)
            self._notes.append(note)
            layout = {**layout, "flat": True}
        else:
            optimizer, layout, binding_notes = to_optimizer(
                saved,
                self._models,
                strays=[tensor.shape for tensor in self._survey.strays.values()],
                parameters=self._tree.parameters.get(path, ()),
            )
        self._optimizers[name] = optimizer
        self._binding_notes += binding_notes
        return {"part": "optimizer", "name": name, **layout}

    def _expects_flat_optimizer(self) -> bool:
        if self._convention.flat_if is None:
            return False
        path, expected = self._convention.flat_if
        actual = value_at(self._root, path)
        return type(actual) is str and actual == expected

    def _take_averages(self, container: Any, path: Path) -> tuple[Node, set[Any]]:
        """Add a copy of a model as an averaging optimizer, if it fits exactly one model.

        Returns:
            The entries for the container's node, and the keys of the tensors that were taken.
        """
        tensors = weights_in(container)
        readings = []
        for prefix in self._models:
            for key_prefix in ("", "module."):  # torch's AveragedModel keeps its copy as "module".
                if weight_names := self._averaged_weights(tensors, prefix, key_prefix):
                    readings.append((prefix, key_prefix, weight_names))
        if len(readings) != 1:
            self._passed_over.append(path)
            return {}, set()

        [(prefix, key_prefix, weight_names)] = readings
        place = tree_name(path)
        name = self._optimizer_names.claim(
            place.replace("/", ".") if is_average_name(place) else AVERAGING
        )
        slot = Role.AVERAGE.value
        self._optimizers[name] = Optimizer(
            algorithm=AVERAGING,
            slots={weight: {slot: tensors[key]} for key, weight in weight_names.items()},
            roles={slot: Role.AVERAGE},
        )
        if not self._is_exchanged:
            self._notes.append(f"{place!r} was taken, by its name, for averages of the weights")
        return {"prefix": prefix, "key_prefix": key_prefix, "averages": name}, set(weight_names)

    def _averaged_weights(
        self, tensors: dict[str, Tensor], prefix: str, key_prefix: str
    ) -> dict[str, str]:
        """Return key → the weight that it averages; empty unless all but the scalars have one."""
        weight_names = {}
        for key, tensor in tensors.items():
            name = prefix + key.removeprefix(key_prefix)
            weight = self._models[prefix].get(name)
            if key.startswith(key_prefix) and weight is not None and weight.shape == tensor.shape:
                weight_names[key] = name
            elif tensor.ndim:
                return {}
        return weight_names

    def _note_tensors_in_state(self, state: dict[Any, Any]) -> None:
        if not self._weights and _holds_arrays(state):
            self._notes.append("no weights were found, so all of its tensors are in its state")
        elif self._passed_over:
            names = quote_names(map(tree_name, self._passed_over), 20)
            self._notes.append(f"kept as state, and not as weights: {names}")

    def _find_position(self, step: int | None, epoch: int | None) -> Path | None:
        """Return the path of the number of batches that the epoch has used, and note it."""
        if step is None or epoch is None:
            return None
        for path in self._convention.position:
            batches = as_counter(value_at(self._root, path))
            if batches is not None:
                self._notes.append(
                    f"saved at update {step}, after {batches} batches of epoch {epoch}"
                )
                return path
        return None

    def _step_of_optimizers(self) -> int | None:
        """Return the step on which all the optimizers that count agree, if there is one."""
        steps = [
            optimizer.step
            for optimizer in self._optimizers.values()
            if any("step" in slots for slots in optimizer.slots.values())
        ]
        return shared_counter(steps)

    def _kinds(self) -> dict[str, str]:
        """Return "parameter" or "buffer" for each weight of which the file tells that."""
        trained = set()
        for optimizer in self._optimizers.values():
            if optimizer.algorithm != AVERAGING:
                trained.update(optimizer.parameters)
        # By identity, so that tied weights are of one kind.
        kinds = {
            tensor._identity: "parameter"
            for name, tensor in self._weights.items()
            if name in trained or vocabulary.PARAMETER in tensor._tags
        }
        kinds |= self._tree.kinds
        return {
            name: kinds[tensor._identity]
            for name, tensor in self._weights.items()
            if tensor._identity in kinds
        }


def _holds_arrays(tree: Any) -> bool:
    """Tell whether a tree has a tensor, a NumPy array or a meta tensor anywhere in it."""
    for _, value in walk(tree, ()):
        if type(value) in (Tensor, np.ndarray):
            return True
        if type(value) is Record and value.cls == vocabulary.META:
            return True
    return False
