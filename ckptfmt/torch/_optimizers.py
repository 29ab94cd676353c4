"""A live optimizer, to and from a checkpoint's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptfmt._frameworks.torch import algorithms, memory_order
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _gradients, _tensors, _wrappers
from ckptfmt.torch._sharding import is_sharded
from ckptfmt.torch._tensors import Writes

_STEP = "step"
# The entries of a parameter group that are no hyperparameters.
_PARAMETER_LISTS = ("params", "param_names")
# What a checkpoint has as slots, and torch keeps outside the optimizer's state.
_OUTSIDE_SLOTS = {
    Role.MASTER: "master",
    Role.GRADIENT: "grad",
    Role.MASTER_GRADIENT: "master_grad",
}


@dataclass
class Parameter:
    """A weight that an optimizer trains. `optimized` is the weight itself, or its master copy."""

    name: str
    weight: torch.Tensor
    optimized: torch.Tensor

    @property
    def has_master(self) -> bool:
        return self.optimized is not self.weight

    def outside_slots(self, *, gradients: bool) -> dict[Role, torch.Tensor]:
        """Return its master copy and its gradients, as far as it has any."""
        tensors = {}
        if gradients and self.weight.grad is not None:
            tensors[Role.GRADIENT] = self.weight.grad
        if self.has_master:
            tensors[Role.MASTER] = self.optimized
            if gradients and self.optimized.grad is not None:
                tensors[Role.MASTER_GRADIENT] = self.optimized.grad
        return tensors

    def tags_of(self, live: torch.Tensor) -> list[str]:
        """Return the tags that place a tensor of its state, which may be nested in a slot."""
        tags = _tensors.placement_tags(live)
        if live.is_cpu and not self.optimized.is_cpu:
            tags.append(_tensors.ON_HOST)
        return tags

    def slot_tags(self, slot: torch.Tensor) -> list[str]:
        """Return the tags of a slot that is one tensor. Without any, it follows the parameter."""
        tags = self.tags_of(slot)
        if is_sharded(self.optimized):
            if slot.ndim and not is_sharded(slot):
                tags.append(_tensors.UNSHARDED)
        elif slot.shape == self.optimized.shape:
            tags = [tag for tag in tags if not memory_order.is_order_tag(tag)]
            order = _tensors.order_in_memory(slot)
            if order != _tensors.order_in_memory(self.optimized):
                tags.append(memory_order.order_tag(order))
        return tags


class LiveOptimizer:
    """An optimizer whose state dict has torch's usual form, with the names of its parameters.

    Attributes:
        live: the optimizer.
        groups: the parameters of each of its groups.
    """

    def __init__(self, name: str, live: Any, parameters: Mapping[int, Parameter]) -> None:
        """Wrap an optimizer. `parameters` is keyed by the id() of each tensor that is optimized."""
        self.live = live
        self.groups = [[parameters[id(p)] for p in group["params"]] for group in live.param_groups]
        self._path = ("optimizers", name)

    def _by_key(self, state_dict: Mapping[str, Any]) -> dict[Any, Parameter]:
        """Return the parameters under the keys that the state dict has for them."""
        parameters: dict[Any, Parameter] = {}
        for listed, group in zip(state_dict["param_groups"], self.groups, strict=True):
            parameters.update(zip(listed["params"], group, strict=True))
        return parameters

    def capture(self, *, gradients: bool) -> Optimizer:
        """Return the optimizer's state by parameter name, as views of the live tensors."""
        state_dict = self.live.state_dict()
        parameters, state = self._by_key(state_dict), state_dict["state"]
        slots = {p.name: dict(state[key]) for key, p in parameters.items() if key in state}
        slot_names = {slot for values in slots.values() for slot in values}
        settings = [
            {key: value for key, value in group.items() if key not in _PARAMETER_LISTS}
            for group in state_dict["param_groups"]
        ]
        algorithm = algorithms.identify(settings, slot_names) or self._algorithm_by_class()
        known_roles = algorithms.ROLES.get(algorithm or "", {})
        roles = {slot: role for slot, role in known_roles.items() if slot in slot_names}

        namer = Namer(slot_names)
        outside_names = {role: namer.claim(slot) for role, slot in _OUTSIDE_SLOTS.items()}
        for parameter in parameters.values():
            for role, tensor in parameter.outside_slots(gradients=gradients).items():
                slots.setdefault(parameter.name, {})[outside_names[role]] = tensor
                roles[outside_names[role]] = role
        by_name = {parameter.name: parameter for parameter in parameters.values()}
        slots = {name: self._stored_slots(by_name[name], values) for name, values in slots.items()}

        shared = {key: v for key, v in state_dict.items() if key not in ("state", "param_groups")}
        if ownerless := {key: value for key, value in state.items() if key not in parameters}:
            shared["state"] = ownerless
        settings, shared = _tensors.to_tree((settings, shared), self._path)
        return Optimizer(
            algorithm=algorithm,
            variant=algorithms.variant(algorithm, settings),
            groups=[
                Group([parameter.name for parameter in group], hyperparameters)
                for group, hyperparameters in zip(self.groups, settings, strict=True)
            ],
            step=shared_counter(as_counter(s[_STEP]) for s in slots.values() if _STEP in s),
            slots=slots,
            roles=roles,
            shared=shared,
        )

    def _stored_slots(self, parameter: Parameter, slots: Mapping[str, Any]) -> dict[str, Any]:
        """Return one parameter's slots as a checkpoint holds them."""
        stored = {}
        for slot, value in slots.items():
            if _tensors.is_dense(value):
                tensor, tags = _tensors.lazy(value, parameter.name), parameter.slot_tags(value)
                stored[slot] = tensor._tagged(tags) if tags else tensor
            else:
                path = (*self._path, parameter.name, slot)
                stored[slot] = _tensors.to_tree(value, path, parameter.tags_of)
        return stored

    def _algorithm_by_class(self) -> str | None:
        """Return the algorithm's name if the optimizer is one of torch's."""
        cls = type(self.live)
        return cls.__name__.lower() if cls.__module__.startswith("torch.optim.") else None

    def load(self, new: Optimizer, writes: Writes, undo: Undo) -> None:
        """Install a state. What goes into tensors that exist already is added to `writes`."""
        live, current = self.live, self.live.state_dict()
        parameters = self._by_key(current)
        # A custom `load_state_dict` may read what it is given, so it gets no tensor still to fill.
        is_custom = type(live).load_state_dict is not torch.optim.Optimizer.load_state_dict
        state = {}
        new_slots: Writes = []
        for key, parameter in parameters.items():
            slots = self._load_outside_slots(parameter, new, writes, undo)
            if slots:
                reusable = {} if is_custom else live.state.get(parameter.optimized, {})
                state[key] = self._live_slots(
                    parameter, slots, new.roles, reusable, writes, new_slots
                )
        _tensors.fill_new(new_slots)

        # torch's loading casts and moves tensors, and garbles strings. So it gets only the simple
        # slots, and what it has changed or not seen is put in afterwards.
        offered = {
            key: {slot: value for slot, value in slots.items() if is_custom or _is_simple(value)}
            for key, slots in state.items()
        }
        shared = self._live_value(new.shared)
        ownerless = shared.pop("state", {})
        groups = [
            {**listed, **self._live_value(group.hyperparameters)}
            for listed, group in zip(current["param_groups"], new.groups, strict=True)
        ]
        with _wrappers.keeping_identity(live, undo):
            if is_custom:
                undo.append(lambda: live.load_state_dict(current))
            live.load_state_dict(
                {**current, **shared, "state": ownerless | offered, "param_groups": groups}
            )
        unfilled = {id(tensor) for _, tensor in writes}
        listed_state, layers = live.state_dict()["state"], _wrappers.layers(live)
        for key, slots in state.items():
            loaded = _slots_in(layers, parameters[key].optimized, listed_state.get(key))
            if loaded is None:
                continue
            for slot, value in slots.items():
                is_unset = slot not in offered[key] or id(value) in unfilled
                if is_unset or _was_altered(slot, value, loaded):
                    loaded[slot] = value

    def _load_outside_slots(
        self, parameter: Parameter, new: Optimizer, writes: Writes, undo: Undo
    ) -> dict[str, Any]:
        """Set a parameter's master copy and gradients, and return its other slots."""
        outside, others = {}, {}
        for slot, value in new.slots.get(parameter.name, {}).items():
            if new.roles.get(slot) in _OUTSIDE_SLOTS:
                outside[new.roles[slot]] = value
            else:
                others[slot] = value
        if Role.MASTER in outside:
            writes.append((outside[Role.MASTER], parameter.optimized))
        if parameter.has_master:
            _gradients.load(parameter.optimized, outside.get(Role.MASTER_GRADIENT), writes, undo)
        _gradients.load(parameter.weight, outside.get(Role.GRADIENT), writes, undo)
        return others

    def _live_slots(
        self,
        parameter: Parameter,
        slots: Mapping[str, Any],
        roles: Mapping[str, str],
        reusable: Mapping[str, Any],
        writes: Writes,
        new_slots: Writes,
    ) -> dict[str, Any]:
        """Return saved slots as live values, whose tensors are still to be filled.

        A `reusable` tensor is added to `writes`, and one that is made here to `new_slots`.
        """
        optimized, live_slots = parameter.optimized, {}
        for slot, value in slots.items():
            if type(value) is not Tensor:
                live_slots[slot] = self._nested_slot(value, optimized.device, slots)
            elif slot == _STEP:  # torch moves it if the optimizer is fused or capturable.
                live_slots[slot] = _tensors.read(value)
            elif _can_reuse(reusable.get(slot), value, optimized):
                writes.append((value, reusable[slot]))
                live_slots[slot] = reusable[slot]
            else:
                stays_on_host = self._stays_on_host(value, roles.get(slot))
                device = _tensors.CPU if stays_on_host else optimized.device
                live_slots[slot] = _tensors.allocate_like(value, optimized, device)
                new_slots.append((value, live_slots[slot]))
        return live_slots

    def _stays_on_host(self, slot: Tensor, role: str | None) -> bool:
        """Tell whether a slot goes into CPU memory, wherever its parameter is."""
        # An offloading optimizer may have saved moments that torch's need beside the weight.
        is_built_in = self._algorithm_by_class() is not None
        if is_built_in and role is not None and slot.ndim:
            return False
        return _tensors.ON_HOST in slot._tags

    def _nested_slot(self, value: Any, device: torch.device, slots: Mapping[str, Any]) -> Any:
        """Return a slot that is no bare tensor, such as SOAP's list of matrices."""
        # A state from a device tags what was there. Any other follows the weight, as in torch.
        follows_weight = device.type != "cpu" and not _was_on_device(slots)
        default_device = device if follows_weight else _tensors.CPU
        return _tensors.from_tree(value, self._path, device, default_device=default_device)

    def _live_value(self, tree: Any) -> Any:
        """Return a value that belongs to no one parameter."""
        devices = (parameter.optimized.device for group in self.groups for parameter in group)
        return _tensors.from_tree(tree, self._path, next(devices, _tensors.CPU))


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, torch.Tensor | int | float)


def _was_on_device(slots: Mapping[str, Any]) -> bool:
    tensors = (leaf for _, leaf in walk(dict(slots), ()) if type(leaf) is Tensor)
    return any(_tensors.ON_ACCELERATOR in tensor._tags for tensor in tensors)


def _can_reuse(live: Any, tensor: Tensor, parameter: torch.Tensor) -> bool:
    """Tell whether a live slot can stay, as a captured CUDA graph needs, and take a saved value."""
    if not _tensors.can_hold(live, tensor):
        return False
    if is_sharded(live):
        return True
    return _tensors.order_in_memory(live) == _tensors.slot_order(tensor, parameter)


def _slots_in(layers: list[Any], optimized: torch.Tensor, listed: Any) -> dict[str, Any] | None:
    """Return the dict in which a parameter's slots were loaded, if any optimizer has one.

    A wrapper's state dict may be that of an optimizer within it; `listed` is what it shows.
    """
    held: list[dict[str, Any]] = [o.state[optimized] for o in layers if optimized in o.state]
    shown = [slots for slots in held if slots is listed]
    return next(iter(shown or held), None)


def _was_altered(slot: str, value: Any, loaded: Mapping[str, Any]) -> bool:
    """Tell whether `load_state_dict` has rebuilt a slot, cast it, or moved it off the CPU."""
    if slot not in loaded:
        return False
    if not _is_simple(value):
        return True
    result = loaded[slot]
    if slot == _STEP or not (torch.is_tensor(value) and torch.is_tensor(result)):
        return False
    return result.dtype != value.dtype or (value.is_cpu and not result.is_cpu)
