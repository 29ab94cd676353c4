"""An optimizer's state dict, to and from an `Optimizer`.

A state dict knows its parameters by *ids*, which are usually their positions. Its layout, which
files hold, has what an `Optimizer` leaves out:

- "ids": the ids in the groups' order, or None if they are 0, 1, 2 and so on.
- "spellings": a parameter's name → the name that the state dict recorded, or None.
- "outer", "keys": the empty shell of the state dict, and the order of its keys.
- "state", "state_keys": the same for its "state". No order is kept where the groups give it.
- "slots": the empty shell of one parameter's slots.
- "groups": the shell and the order of the keys, for each group.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch import algorithms, owners
from ckptfmt._frameworks.torch.containers import emptied, refilled
from ckptfmt._frameworks.torch.owners import Models
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.optimizer import Binding, Group, Optimizer, is_name, position_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor

_UNSAID = "the file doesn't say which weight each optimizer tensor belongs to"
BY_ORDER = f"{_UNSAID}; they were paired by shape, taking the optimizer to keep the model's order"
BY_SHAPE = f"{_UNSAID}; each was paired with the only weight of its shape"

# A parameter's id → a slot's name → its value.
_SlotsById = dict[Any, dict[str, Any]]


class ParsedOptimizer(NamedTuple):
    """An optimizer, the layout that gives its state dict back, and notes on how it was bound."""

    optimizer: Optimizer
    layout: dict[str, Any]
    binding_notes: tuple[str, ...]


def is_optimizer(value: Any) -> bool:
    """Tell whether a value is an optimizer's state dict, or the "state" of one on its own."""
    if not isinstance(value, dict) or not isinstance(value.get("state"), dict):
        return False
    state = value["state"]
    if "param_groups" not in value:
        if not all(map(_is_number, state)) or not all(map(_is_slots, state.values())):
            return False
        return any(type(slot) is Tensor for slots in state.values() for slot in slots.values())
    groups = value["param_groups"]
    if type(groups) is not list or not all(map(_is_group, groups)):
        return False
    if not groups:  # Only the ids themselves can then give the parameters an order.
        return all(map(_is_number, state))
    ids = [id for group in groups for id in group["params"]]
    return len(set(ids)) == len(ids)


def _is_id(key: Any) -> bool:
    if type(key) is int:
        return key.bit_length() <= 64
    return type(key) is str and is_name(key)


def _is_number(key: Any) -> bool:
    return _is_id(key) and re.fullmatch(r"\d{1,18}", str(key)) is not None


def _is_group(group: Any) -> bool:
    if not isinstance(group, dict):
        return False
    ids = group.get("params")
    return type(ids) is list and all(map(_is_id, ids))


def _is_slots(slots: Any) -> bool:
    return isinstance(slots, dict) and all(map(is_name, slots))


def to_optimizer(
    saved: dict[Any, Any],
    models: Models,
    *,
    strays: Sequence[Shape] = (),
    parameters: Sequence[Tensor] = (),
) -> ParsedOptimizer:
    """Read a state dict that `is_optimizer` accepts, and bind it to the models' weights.

    Args:
        strays: the shapes of tensors outside the models that it may be training as well.
        parameters: the very tensors that it trains, where the file has them.
    """
    saved_groups, state = saved.get("param_groups", []), saved["state"]
    if saved_groups:
        ids_by_group = [group["params"] for group in saved_groups]
    else:
        ids_by_group = [sorted(state, key=int)]
    ids = [id for group_ids in ids_by_group for id in group_ids]
    slots = {id: state[id] for id in ids if _is_slots(state.get(id))}
    recorded_names = _recorded_names(saved_groups, ids)

    slots_by_group = [[slots.get(id, {}) for id in group_ids] for group_ids in ids_by_group]
    weights, is_recorded = _find_owners(slots_by_group, recorded_names, models, strays, parameters)
    names, is_bound = _name_parameters(dict(zip(ids, weights, strict=True)), slots)

    not_settings = {"params"}
    if recorded_names and "param_names" in saved_groups[0]:
        not_settings.add("param_names")
    groups = []
    for group in saved_groups:
        settings = {key: value for key, value in group.items() if key not in not_settings}
        groups.append(Group([names[id] for id in group["params"]], settings))
    all_settings = [group.hyperparameters for group in groups]
    slot_names = {slot for parameter_slots in slots.values() for slot in parameter_slots}
    algorithm = algorithms.identify(all_settings, slot_names)
    roles = algorithms.ROLES[algorithm] if algorithm else {}

    shared = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    unowned_state = {key: value for key, value in state.items() if key not in slots}
    if unowned_state:
        shared["state"] = unowned_state
    slot_order = state if saved_groups else ids
    optimizer = Optimizer(
        algorithm=algorithm,
        variant=algorithms.variant(algorithm, all_settings),
        groups=groups,
        step=_shared_step(slots),
        slots={names[id]: slots[id] for id in slot_order if id in slots},
        roles={slot: role for slot, role in roles.items() if slot in slot_names},
        shared=shared,
        binding=_binding(is_bound=is_bound, is_recorded=is_recorded),
    )

    spellings = None
    if recorded_names is not None:
        spellings = dict(zip(names.values(), recorded_names, strict=True))
    layout = {
        "ids": None if ids == list(range(len(ids))) else ids,
        "spellings": spellings,
        "outer": emptied(saved),
        "keys": list(saved),
        "state": emptied(state),
        "state_keys": list(state) if unowned_state or not saved_groups else [],
        "slots": emptied(next(iter(slots.values()), {})),
        "groups": [(emptied(group), list(group)) for group in saved_groups],
    }
    binding_notes = (BY_ORDER,) if optimizer.binding == "inferred" else ()
    return ParsedOptimizer(optimizer, layout, binding_notes)


def _recorded_names(groups: list[dict[Any, Any]], ids: list[Any]) -> list[str] | None:
    """Return a name for each id, from the groups' "param_names" or the ids themselves, or None."""
    names = _param_names(groups)
    if names is None:
        names = [id for id in ids if type(id) is str and not id.isdigit()]
    if ids and len(names) == len(ids) and all(map(is_name, names)):
        return names
    return None


def _param_names(groups: list[dict[Any, Any]]) -> list[Any] | None:
    """Return all the groups' "param_names", or None unless each parameter has one."""
    names = []
    for group in groups:
        listed = group.get("param_names")
        if type(listed) is not list:
            listed = []
        if len(listed) != len(group["params"]):
            return None
        names += listed
    return names


def _find_owners(
    slots_by_group: list[list[dict[str, Any]]],
    recorded_names: list[str] | None,
    models: Models,
    strays: Sequence[Shape],
    parameters: Sequence[Tensor],
) -> tuple[owners.Names, bool]:
    """Return each position's weight by the best evidence, and whether the file recorded it."""
    weights = owners.by_identity(parameters, models)
    if any(weights):
        # Two parameters may be one view of one storage, but one name cannot stand for both.
        uses = Counter(weights)
        return [name if uses[name] == 1 else None for name in weights], True
    if recorded_names is not None:
        slots = [position for group in slots_by_group for position in group]
        return owners.by_name(recorded_names, slots, models), True
    return owners.by_shape(slots_by_group, models, strays), False


def _name_parameters(
    weights: dict[Any, str | None], slots: _SlotsById
) -> tuple[dict[Any, str], bool]:
    """Return id → the parameter's name, and whether those are the names of weights.

    Args:
        weights: id → its weight, if that is known.
    """
    known = {id: name for id, name in weights.items() if name is not None}
    # Parameters without state may stay nameless: they have nothing to misplace.
    is_bound = all(id in known for id in slots if slots[id])
    if weights and not known:
        is_bound = False
    names = {id: position_name(position) for position, id in enumerate(weights)}
    if is_bound:
        names |= known
    return names, is_bound


def _binding(*, is_bound: bool, is_recorded: bool) -> Binding:
    if not is_bound:
        return "unbound"
    return "recorded" if is_recorded else "inferred"


def _shared_step(slots: _SlotsById) -> int | None:
    """Return the number of updates, if all the parameters that count them agree."""
    steps = [values["step"] for values in slots.values() if "step" in values]
    return shared_counter(map(as_counter, steps))


def to_state_dict(
    optimizer: Optimizer,
    layout: Mapping[str, Any],
    slots: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """Return an optimizer as the state dict that torch's `load_state_dict` takes.

    Args:
        layout: may be empty, or have been made for the optimizer before it was edited.
        slots: picks some of the optimizer's. A changed copy of the optimizer won't do: its slots
            are new tensors, which would be stored a second time.
    """
    if slots is None:
        slots = optimizer.slots
    ids = _ids_of(optimizer, layout)

    shared = dict(optimizer.shared)
    state: dict[Any, Any] = {}
    if isinstance(shared.get("state"), dict):
        state |= shared.pop("state")
    for parameter, values in slots.items():
        state[ids[parameter]] = refilled(layout.get("slots", {}), values.items())

    saved = {"state": _in_order(layout.get("state", {}), layout.get("state_keys", []), state)}
    groups = _param_groups(optimizer, layout, ids)
    if groups or "param_groups" in layout.get("keys", ()):
        saved["param_groups"] = groups
    for key, value in shared.items():
        saved.setdefault(key, value)
    return _in_order(layout.get("outer", {}), layout.get("keys", []), saved)


def _ids_of(optimizer: Optimizer, layout: Mapping[str, Any]) -> dict[str, Any]:
    """Return each parameter's id: the one in the layout if those still fit, or its position."""
    parameters = optimizer.parameters
    spellings = layout.get("spellings") or {}
    ids = layout.get("ids") or []
    if spellings and ids == list(spellings.values()):  # The ids were names, so they follow these.
        ids = [spellings.get(name, name) for name in parameters]
    if len(ids) != len(parameters):
        ids = range(len(parameters))
    return dict(zip(parameters, ids, strict=True))


def _param_groups(
    optimizer: Optimizer, layout: Mapping[str, Any], ids: dict[str, Any]
) -> list[Any]:
    groups = list(optimizer.groups)
    if not groups and not layout:
        groups = [Group(optimizer.parameters)]
    spellings = layout.get("spellings") or {}
    group_layouts = layout.get("groups") or [({}, [])]
    # Without a layout, nothing says that the positions follow module order.
    needs_names = not layout and optimizer.binding != "unbound"
    saved_groups = []
    for index, group in enumerate(groups):
        # A group that was added since takes after the last one.
        shell, keys = group_layouts[min(index, len(group_layouts) - 1)]
        items = {**group.hyperparameters, "params": [ids[name] for name in group.parameters]}
        if needs_names or (spellings and "param_names" in keys):
            items["param_names"] = [spellings.get(name, name) for name in group.parameters]
        saved_groups.append(_in_order(shell, keys, items))
    return saved_groups


def _in_order(shell: Any, keys: list[Any], items: dict[Any, Any]) -> Any:
    """Return a shell filled with the items: first those of `keys`, in that order."""
    ordered = {key: items[key] for key in keys if key in items} | items
    return refilled(shell, ordered.items())
