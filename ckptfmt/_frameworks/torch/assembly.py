"""From a checkpoint to the object that torch.load is to return. `layout` defines the layouts."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch import flat_slots, mmengine, quantized
from ckptfmt._frameworks.torch.containers import attributes_of, refilled, value_at
from ckptfmt._frameworks.torch.conventions import CONVENTIONS
from ckptfmt._frameworks.torch.layout import BARE_VALUE, Node
from ckptfmt._frameworks.torch.optimizers import to_state_dict
from ckptfmt._frameworks.torch.pickled_objects import as_objects, without_references
from ckptfmt._frameworks.torch.placeholders import MisfitError
from ckptfmt._frameworks.torch.survey import longest_prefix
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.counters import counter_like
from ckptfmt._model.dtypes import DType
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.records import Record
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import rebuild
from ckptfmt._storage.source import parsing

# The value of a node whose part the checkpoint no longer has.
_ABSENT = object()

# A parameter's name → a slot's name → its value.
_Slots = dict[str, dict[str, Any]]


def assemble(checkpoint: Checkpoint, *, objects: bool = False) -> Any:
    """Return a checkpoint as a saved object, in the layout that it came in if all of it fits.

    What was read from pickled objects is given as dicts, unless `objects` are asked for and it
    still fits them.
    """
    for convention in CONVENTIONS:
        if layout := layout_of(checkpoint, convention.name):
            with parsing("the torch layout that the checkpoint records"):
                assembler = _Assembler(checkpoint, layout)
                if assembler.has_room():
                    return assembler.assemble(objects=objects)
    return _in_default_layout(checkpoint)


def _in_default_layout(checkpoint: Checkpoint) -> Any:
    """Return {"model": ..., "optimizer": ..., ...}, or a bare state dict of nothing but weights."""
    optimizers = {}
    gradients = {}
    for name, optimizer in checkpoint.optimizers.items():
        # torch would take a pending gradient for one of the optimizer's slots.
        lasting, pending = _lasting_and_pending(optimizer)
        optimizers[name] = to_state_dict(optimizer, {}, slots=lasting)
        if pending:
            gradients[name] = pending

    saved: dict[Any, Any] = {"model": OrderedDict(checkpoint.weights)}
    if optimizers.keys() == {"main"}:
        saved["optimizer"] = optimizers["main"]
    elif optimizers:
        saved["optimizers"] = optimizers
    if gradients:
        saved["gradients"] = gradients
    if checkpoint.step is not None:
        saved["step"] = checkpoint.step
    if checkpoint.epoch is not None:
        saved["epoch"] = checkpoint.epoch
    if checkpoint.state.keys() & saved.keys():
        saved["state"] = dict(checkpoint.state)
    else:
        saved.update(checkpoint.state)
    return saved if len(saved) > 1 else saved["model"]


def _lasting_and_pending(optimizer: Optimizer) -> tuple[_Slots, _Slots]:
    """Divide an optimizer's slots into those that outlast an update, and pending gradients."""
    lasting: _Slots = {}
    pending: _Slots = {}
    for parameter, slots in optimizer.slots.items():
        for slot, value in slots.items():
            part = pending if role_of(optimizer, slot) in PENDING else lasting
            part.setdefault(parameter, {})[slot] = value
    return lasting, pending


class _Assembler:
    """Puts a checkpoint's parts where a layout says. They may have been edited since."""

    def __init__(self, checkpoint: Checkpoint, layout: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._layout = layout
        self._counts = {"step": checkpoint.step, "epoch": checkpoint.epoch}
        self._nodes = list(_all_nodes(layout["root"]))
        prefixes = {
            node["prefix"] for node in self._nodes if "prefix" in node and "averages" not in node
        }
        # A model's prefix → its weights. Those that belong to no model are under None.
        self._models: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in checkpoint.weights.items():
            self._models[longest_prefix(name, prefixes)][name] = tensor

    def has_room(self) -> bool:
        """Tell whether the layout has a place for all that the checkpoint holds."""
        checkpoint = self._checkpoint
        optimizer_names = {node.get("name", node.get("averages")) for node in self._nodes}
        if not checkpoint.optimizers.keys() <= optimizer_names:
            return False
        root_part = self._layout["root"]["part"]
        if root_part == "branch":
            return None not in self._models
        if root_part == "tensor":
            return len(checkpoint.weights) == 1 and not checkpoint.state
        state_keys = set(checkpoint.state)
        if "unsaved" in self._layout:
            state_keys.discard(self._layout["unsaved"])
        expected_keys = {BARE_VALUE} if root_part == "state" else set()
        return not checkpoint.weights and state_keys == expected_keys

    def assemble(self, *, objects: bool) -> Any:
        layout = self._layout
        # A copy, since the counters inside it are brought up to date below.
        state = rebuild(self._checkpoint.state, ("state",))
        unsaved = state.pop(layout["unsaved"], {}) if "unsaved" in layout else {}
        if layout["root"]["part"] == "state":
            state = state[BARE_VALUE]
        saved = self._value(layout["root"], state)

        for counter, path in layout.get("counters", {}).items():
            count, old_value = self._counts[counter], value_at(saved, path)
            if count is not None and old_value is not None:
                holder = attributes_of(value_at(saved, path[:-1]))
                holder[path[-1]] = counter_like(old_value, count)
        if layout.get("exchanged"):
            saved = mmengine.exchanged(saved)
        saved = quantized.gather(saved, layout.get("quantized", []))

        templates = layout.get("objects")
        if not templates:
            return saved
        if objects:
            with suppress(MisfitError):
                return as_objects(saved, templates, unsaved)
        return without_references(saved, templates)

    def _value(self, node: Node, state: Any) -> Any:
        """Return what goes at a node, given what the state has at the same keys."""
        match node["part"]:
            case "state":
                return state
            case "tensor":
                return next(iter(self._checkpoint.weights.values()))
            case "optimizer":
                return self._optimizer(node)
            case "branch":
                return self._branch(node, state)
            case _:
                return self._counter(node)

    def _optimizer(self, node: Node) -> Any:
        optimizer = self._checkpoint.optimizers.get(node["name"])
        if optimizer is None:
            return _ABSENT
        if node.get("flat"):
            optimizer = flat_slots.join(optimizer)
        return to_state_dict(optimizer, node)

    def _counter(self, node: Node) -> Any:
        count, like = self._counts[node["part"]], node["like"]
        if count is None:
            return _ABSENT
        if isinstance(like, dict):
            return filled(DType(like["dtype"]), like["shape"], count)
        return counter_like(like, count)

    def _branch(self, node: Node, state: Any) -> Any:
        """Return a container with its tensors and children in place, and then any new state."""
        unplaced = dict(state) if isinstance(state, dict) else {}
        items = list(self._tensor_items(node))
        for position, key, child in node["children"]:
            if type(key) is Record:  # The state has a copy, which equals only itself.
                key = next((other for other in unplaced if type(other) is Record), key)
            value = self._value(child, unplaced.pop(key, _ABSENT))
            if value is not _ABSENT:
                items.insert(position, (key, value))
        taken_keys = {key for key, _ in items}
        items += [(key, value) for key, value in unplaced.items() if key not in taken_keys]
        return refilled(node["shell"], items)

    def _tensor_items(self, node: Node) -> Iterator[tuple[str, Any]]:
        """Yield a branch's weights or averages, under their keys and in their wrappers."""
        for name, tensor in self._tensors_by_name(node).items():
            key = node.get("key_prefix", "") + name.removeprefix(node["prefix"])
            if wrapper := node.get("wrappers", {}).get(key):
                yield key, replace(wrapper, args=(tensor, *wrapper.args))
            else:
                yield key, tensor

    def _tensors_by_name(self, node: Node) -> dict[str, Tensor]:
        if "averages" in node:
            optimizer = self._checkpoint.optimizers.get(node["averages"])
            if optimizer is None:
                return {}
            return {name: slots[Role.AVERAGE] for name, slots in optimizer.slots.items()}
        if "prefix" in node:
            return self._models[node["prefix"]]
        return {}


def _all_nodes(node: Node) -> Iterator[Node]:
    yield node
    for _, _, child in node.get("children", ()):
        yield from _all_nodes(child)
