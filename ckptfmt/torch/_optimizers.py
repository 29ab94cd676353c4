"""A live optimizer, to and from the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptfmt._frameworks.torch import algorithms
from ckptfmt._live.undo import Undo
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt.torch import _gradients, _tensors, _wrappers
from ckptfmt.torch._sharding import is_sharded
from ckptfmt.torch._tensors import Writes

_LISTS = ("params", "param_names")
# The slots that we add. torch keeps these outside the optimizer's state.
_ADDED = {Role.MASTER: "master", Role.GRADIENT: "grad", Role.MASTER_GRADIENT: "master_grad"}


@dataclass
class Parameter:
    """`optimized` is the weight itself, or else its master copy."""

    name: str
    weight: torch.Tensor
    optimized: torch.Tensor

    def added(self, gradients: bool) -> dict[Role, torch.Tensor]:
        found = {Role.GRADIENT: self.weight.grad if gradients else None}
        if self.optimized is not self.weight:
            found[Role.MASTER] = self.optimized
            found[Role.MASTER_GRADIENT] = self.optimized.grad if gradients else None
        return {role: tensor for role, tensor in found.items() if tensor is not None}


class LiveOptimizer:
    def __init__(self, name: str, live: Any, parameters: Mapping[int, Parameter]) -> None:
        """`parameters` is keyed by the id() of each tensor that is optimized."""
        self.live, self._path = live, ("optimizers", name)
        self.groups = [[parameters[id(p)] for p in group["params"]] for group in live.param_groups]

    def capture(self, *, gradients: bool) -> Optimizer:
        saved = self.live.state_dict()
        by_id = self._by_id(saved)
        state = saved["state"]
        slots = {p.name: dict(state[id]) for id, p in by_id.items() if id in state}
        taken = {slot for own in slots.values() for slot in own}
        settings = [{k: v for k, v in g.items() if k not in _LISTS} for g in saved["param_groups"]]
        algorithm = algorithms.identify(settings, taken) or self._algorithm_by_class()
        roles = {s: r for s, r in algorithms.ROLES.get(algorithm or "", {}).items() if s in taken}
        namer = Namer(taken)
        added_names = {role: namer.claim(slot) for role, slot in _ADDED.items()}
        for parameter in by_id.values():
            for role, tensor in parameter.added(gradients).items():
                slots.setdefault(parameter.name, {})[added_names[role]] = tensor
                roles[added_names[role]] = role
        shared = {key: v for key, v in saved.items() if key not in ("state", "param_groups")}
        if strays := {key: value for key, value in state.items() if key not in by_id}:
            shared["state"] = strays
        unsharded = [
            (p.name, slot)
            for p in by_id.values()
            for slot, value in slots.get(p.name, {}).items()
            if is_sharded(p.optimized)
            and _tensors.is_dense(value)
            and value.ndim
            and not is_sharded(value)
        ]
        slots, settings, shared = _tensors.to_tree((slots, settings, shared), self._path)
        for name, slot in unsharded:
            slots[name][slot] = slots[name][slot]._tagged([_tensors.UNSHARDED])
        return Optimizer(
            algorithm=algorithm,
            variant=algorithms.variant(algorithm, settings),
            groups=[
                Group([p.name for p in g], s) for g, s in zip(self.groups, settings, strict=True)
            ],
            step=shared_counter(as_counter(own["step"]) for own in slots.values() if "step" in own),
            slots=slots,
            roles=roles,
            shared=shared,
        )

    def _algorithm_by_class(self) -> str | None:
        cls = type(self.live)
        return cls.__name__.lower() if cls.__module__.startswith("torch.optim.") else None

    def _by_id(self, saved: Mapping[str, Any]) -> dict[Any, Parameter]:
        ids = [group["params"] for group in saved["param_groups"]]
        return {
            id: p
            for own, g in zip(ids, self.groups, strict=True)
            for id, p in zip(own, g, strict=True)
        }

    def load(self, new: Optimizer, writes: Writes, undo: Undo) -> None:
        """Install the state. What goes into tensors that exist already is left to `writes`."""
        live, saved = self.live, self.live.state_dict()
        by_id = self._by_id(saved)
        # torch's own loading casts slots and garbles strings, and keeps the tensors that it is
        # given. So it gets only what it handles well, and the rest is set afterwards.
        is_custom = type(live).load_state_dict is not torch.optim.Optimizer.load_state_dict
        state = {}
        for id, parameter in by_id.items():
            slots = dict(new.slots.get(parameter.name, {}))
            added = {new.roles[s]: slots.pop(s) for s in list(slots) if new.roles.get(s) in _ADDED}
            self._load_added(parameter, added, writes, undo)
            if slots:
                reusable = {} if is_custom else live.state.get(parameter.optimized, {})
                state[id] = {
                    s: self._slot(parameter, s, v, reusable.get(s), writes)
                    for s, v in slots.items()
                }
        shared = self._live_value(new.shared)
        strays = shared.pop("state", {})
        given = {
            id: {slot: v for slot, v in own.items() if is_custom or _is_simple(v)}
            for id, own in state.items()
        }
        groups = [
            {**old, **self._live_value(group.hyperparameters)}
            for old, group in zip(saved["param_groups"], new.groups, strict=True)
        ]
        with _wrappers.keeping_identity(live, undo):
            if is_custom:
                undo.append(lambda: live.load_state_dict(saved))
            live.load_state_dict(
                {**saved, **shared, "state": strays | given, "param_groups": groups}
            )
        listed, layers = live.state_dict()["state"], _wrappers.layers(live)
        for id, own in state.items():
            # A wrapper's state dict may be that of an optimizer within.
            held = [o.state[p] for o in layers if (p := by_id[id].optimized) in o.state]
            for loaded in [slots for slots in held if slots is listed.get(id)][:1] or held[:1]:
                _repair(loaded, own, given[id])

    def _live_value(self, tree: Any) -> Any:
        device = next((p.optimized.device for g in self.groups for p in g), torch.device("cpu"))
        return _tensors.from_tree(tree, self._path, device)

    def _slot(self, parameter: Parameter, slot: str, value: Any, old: Any, writes: Writes) -> Any:
        if type(value) is not Tensor:
            return self._live_value(value)
        if slot == "step":
            return _tensors.read(value)
        if _tensors.can_hold(old, value):
            writes.append((value, old))
            return old
        return _tensors.read_like(value, parameter.optimized)

    def _load_added(
        self,
        parameter: Parameter,
        added: Mapping[str, Any],
        writes: Writes,
        undo: Undo,
    ) -> None:
        if Role.MASTER in added:
            writes.append((added[Role.MASTER], parameter.optimized))
        holders = {id(parameter.optimized): (Role.MASTER_GRADIENT, parameter.optimized)}
        holders[id(parameter.weight)] = (Role.GRADIENT, parameter.weight)
        for role, holder in holders.values():
            _gradients.load(holder, added.get(role), writes, undo)


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, torch.Tensor | int | float)


def _repair(loaded: dict[str, Any], own: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for slot, value in own.items():
        now = loaded.get(slot)
        was_cast = isinstance(now, torch.Tensor) and now.dtype != getattr(value, "dtype", now.dtype)
        if (
            slot not in given
            or (slot in loaded and not _is_simple(value))
            or (was_cast and slot != "step")
        ):
            loaded[slot] = value
