"""Putting a checkpoint together as the object that torch.load is to return."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch import flat_slots, quantized
from ckptfmt._frameworks.torch.containers import refilled
from ckptfmt._frameworks.torch.conventions import CONVENTIONS
from ckptfmt._frameworks.torch.layout import BARE_VALUE, Node
from ckptfmt._frameworks.torch.optimizers import to_state_dict
from ckptfmt._frameworks.torch.pickled_objects import as_objects, without_references
from ckptfmt._frameworks.torch.placeholders import MisfitError
from ckptfmt._frameworks.torch.survey import fields, longest_prefix, value_at
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.counters import counter_like
from ckptfmt._model.dtypes import DType
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import rebuild
from ckptfmt._storage.source import parsing

_ABSENT = object()


def assemble(checkpoint: Checkpoint, *, objects: bool = False) -> Any:
    """In the layout that it came in, if that has a place for all of it.

    What was read from pickled objects is given as dicts, unless `objects` are asked for and it
    still fits them.
    """
    for layout in filter(None, (layout_of(checkpoint, own.name) for own in CONVENTIONS)):
        with parsing("the torch layout that the checkpoint records"):
            assembler = _Assembler(checkpoint, layout)
            if assembler.has_room():
                return assembler.assemble(objects)
    return _in_default_layout(checkpoint)


def _in_default_layout(checkpoint: Checkpoint) -> Any:
    weights = OrderedDict(checkpoint.weights)
    optimizers = {}
    gradients: dict[str, Any] = {}
    for name, own in checkpoint.optimizers.items():
        # torch would take a pending gradient for one of the optimizer's own slots.
        lasting, pending = (_with_slots(own, is_pending) for is_pending in (False, True))
        optimizers[name] = to_state_dict(own, {}, slots=lasting)
        gradients |= {name: pending} if pending else {}
    parts: dict[Any, Any] = {"model": weights}
    if optimizers.keys() == {"main"}:
        parts["optimizer"] = optimizers["main"]
    elif optimizers:
        parts["optimizers"] = optimizers
    parts |= {"gradients": gradients} if gradients else {}
    counters = {"step": checkpoint.step, "epoch": checkpoint.epoch}
    parts |= {name: count for name, count in counters.items() if count is not None}
    state = dict(checkpoint.state)
    parts |= {"state": state} if state.keys() & parts.keys() else state
    return parts if len(parts) > 1 else weights


def _with_slots(optimizer: Optimizer, is_pending: bool) -> dict[str, dict[str, Any]]:
    chosen = {
        parameter: {
            s: v for s, v in slots.items() if (role_of(optimizer, s) in PENDING) == is_pending
        }
        for parameter, slots in optimizer.slots.items()
    }
    return {parameter: slots for parameter, slots in chosen.items() if slots}


class _Assembler:
    def __init__(self, checkpoint: Checkpoint, layout: Mapping[str, Any]) -> None:
        self._checkpoint, self._layout = checkpoint, layout
        self._nodes = list(_all_nodes(layout["root"]))
        prefixes = {n["prefix"] for n in self._nodes if "prefix" in n and "averages" not in n}
        self._models: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in checkpoint.weights.items():
            self._models[longest_prefix(name, prefixes)][name] = tensor

    def has_room(self) -> bool:
        checkpoint, root = self._checkpoint, self._layout["root"]
        places = {node.get("name", node.get("averages")) for node in self._nodes}
        if not checkpoint.optimizers.keys() <= places:
            return False
        if root["part"] == "tensor":
            return len(checkpoint.weights) == 1 and not checkpoint.state
        if root["part"] == "branch":
            return None not in self._models
        state_keys = {BARE_VALUE} if root["part"] == "state" else set()
        own_keys = checkpoint.state.keys() - filter(None, [self._layout.get("unsaved")])
        return not checkpoint.weights and own_keys == state_keys

    def assemble(self, objects: bool) -> Any:
        state, root = rebuild(self._checkpoint.state, ("state",)), self._layout["root"]
        unsaved = state.pop(self._layout["unsaved"], {}) if "unsaved" in self._layout else {}
        saved = self._value(root, state[BARE_VALUE] if root["part"] == "state" else state)
        for counter, path in self._layout.get("counters", {}).items():
            count, old = self._count(counter), value_at(saved, path)
            if count is not None and old is not None:
                fields(value_at(saved, path[:-1]))[path[-1]] = counter_like(old, count)
        saved = quantized.gather(saved, self._layout.get("quantized", []))
        if not (templates := self._layout.get("objects")):
            return saved
        if objects:
            with suppress(MisfitError):
                return as_objects(saved, templates, unsaved)
        return without_references(saved, templates)

    def _count(self, counter: str) -> int | None:
        return {"step": self._checkpoint.step, "epoch": self._checkpoint.epoch}[counter]

    def _value(self, node: Node, state: Any) -> Any:
        match node["part"]:
            case "state":
                return state
            case "tensor":
                return next(iter(self._checkpoint.weights.values()))
            case "optimizer":
                optimizer = self._checkpoint.optimizers.get(node["name"])
                if optimizer is None:
                    return _ABSENT
                is_flat = node.get("flat")
                return to_state_dict(flat_slots.join(optimizer) if is_flat else optimizer, node)
            case "branch":
                return self._branch(node, dict(state) if isinstance(state, dict) else {})
        count, like = self._count(node["part"]), node["like"]
        if count is None:
            return _ABSENT
        if isinstance(like, dict):
            return filled(DType(like["dtype"]), like["shape"], count)
        return counter_like(like, count)

    def _branch(self, node: Node, state: dict[Any, Any]) -> Any:
        items = list(self._tensors(node))
        for position, key, child in node["children"]:
            value = self._value(child, state.pop(key, _ABSENT))
            if value is not _ABSENT:
                items.insert(position, (key, value))
        taken = {key for key, _ in items}
        items += [(key, value) for key, value in state.items() if key not in taken]
        return refilled(node["shell"], items)

    def _tensors(self, node: Node) -> Iterator[tuple[Any, Any]]:
        if "averages" in node:
            optimizer = self._checkpoint.optimizers.get(node["averages"])
            slots = optimizer.slots if optimizer else {}
            tensors = {name: own[Role.AVERAGE] for name, own in slots.items()}
        else:
            tensors = self._models[node["prefix"]] if "prefix" in node else {}
        for name, tensor in tensors.items():
            key = node.get("key_prefix", "") + name.removeprefix(node["prefix"])
            wrapper = node.get("wrappers", {}).get(key)
            yield key, replace(wrapper, args=(tensor, *wrapper.args)) if wrapper else tensor


def _all_nodes(node: Node) -> Iterator[Node]:
    yield node
    for _, _, child in node.get("children", ()):
        yield from _all_nodes(child)
