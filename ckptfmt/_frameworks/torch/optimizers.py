"""An optimizer's state dict, to and from the model."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch import algorithms, owners
from ckptfmt._frameworks.torch.containers import emptied, refilled
from ckptfmt._frameworks.torch.owners import Models
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.optimizer import Group, Optimizer, is_name, position_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor

_UNSAID = "the file doesn't say which weight each optimizer tensor belongs to"
BY_ORDER = f"{_UNSAID}; they were paired by shape, taking the optimizer to keep the model's order"
BY_SHAPE = f"{_UNSAID}; each was paired with the only weight of its shape"


class ParsedOptimizer(NamedTuple):
    """An optimizer, the layout that gives its state dict back, and how it was bound."""

    optimizer: Optimizer
    layout: dict[str, Any]
    binding_notes: tuple[str, ...]


def to_optimizer(
    saved: dict[Any, Any],
    models: Models,
    *,
    strays: Sequence[Shape] = (),
    parameters: Sequence[Tensor] = (),
) -> ParsedOptimizer:
    notes: list[str] = []
    optimizer, layout = from_state_dict(saved, models, strays, notes.append, parameters)
    return ParsedOptimizer(optimizer, layout, tuple(notes))


def is_optimizer(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("state"), dict):
        return False
    state = value["state"]
    if "param_groups" not in value:
        numbered = all(re.fullmatch(r"\d{1,18}", str(key)) for key in state if _is_id(key))
        slots = list(state.values())
        return (
            numbered
            and all(map(_is_id, state))
            and all(map(_is_slots, slots))
            and any(type(slot) is Tensor for own in slots for slot in own.values())
        )
    groups = value["param_groups"]
    if type(groups) is not list or not all(map(_is_group, groups)):
        return False
    ids = [id for group in groups for id in group["params"]]
    return len(set(ids)) == len(ids)


def _is_id(key: Any) -> bool:
    return (type(key) is int and key.bit_length() <= 64) or (type(key) is str and is_name(key))


def _is_group(group: Any) -> bool:
    ids = group.get("params") if isinstance(group, dict) else None
    return type(ids) is list and all(map(_is_id, ids))


def _is_slots(slots: Any) -> bool:
    return isinstance(slots, dict) and all(map(is_name, slots))


def from_state_dict(
    saved: dict[Any, Any],
    models: Models,
    strays: Sequence[Shape],
    note: Callable[[str], None],
    parameters: Sequence[Tensor] = (),
) -> tuple[Optimizer, dict[str, Any]]:
    """The optimizer, and the layout that gives this state dict back.

    `strays` are the shapes of tensors outside the models that it may be training as well.
    `parameters` are the very tensors that it trains, where the file has them.
    """
    groups, state = saved.get("param_groups", []), saved["state"]
    grouped_ids = [group["params"] for group in groups] or [sorted(state, key=int)]
    ids = [id for group in grouped_ids for id in group]
    slots = {id: state[id] for id in ids if _is_slots(state.get(id))}
    spellings = _recorded_names(groups, ids)
    found = owners.by_identity(parameters, models)
    is_recorded = any(found) or spellings is not None
    if any(found):
        # Two parameters may be one view of one storage, but one name cannot stand for both.
        uses = Counter(found)
        found = [name if uses[name] == 1 else None for name in found]
    elif spellings is not None:
        found = owners.by_name(spellings, [slots.get(id, {}) for id in ids], models)
    else:
        grouped_slots = [[slots.get(id, {}) for id in group] for group in grouped_ids]
        found = owners.by_shape(grouped_slots, models, strays)
    named = {id: name for id, name in zip(ids, found, strict=True) if name is not None}
    # Parameters without state may stay nameless: they have nothing to misplace.
    bound = (named or not ids) and all(id in named for id in slots if slots[id])
    names = {
        id: named[id] if bound and id in named else position_name(position)
        for position, id in enumerate(ids)
    }
    if bound and not is_recorded:
        note(BY_ORDER)

    listed = ("params", "param_names") if spellings and "param_names" in groups[0] else ("params",)
    settings = [{k: v for k, v in group.items() if k not in listed} for group in groups]
    slot_names = {name for own in slots.values() for name in own}
    algorithm = algorithms.identify(settings, slot_names)
    shared = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    if unowned := {key: value for key, value in state.items() if key not in slots}:
        shared["state"] = unowned
    steps = [own["step"] for own in slots.values() if "step" in own]
    optimizer = Optimizer(
        algorithm=algorithm,
        variant=algorithms.variant(algorithm, settings),
        groups=[
            Group([names[id] for id in group["params"]], own)
            for group, own in zip(groups, settings, strict=True)
        ],
        step=shared_counter(map(as_counter, steps)),
        slots={names[id]: slots[id] for id in (state if groups else ids) if id in slots},
        roles={
            s: r for s, r in algorithms.ROLES.get(algorithm or "", {}).items() if s in slot_names
        },
        shared=shared,
        binding="unbound" if not bound else "recorded" if is_recorded else "inferred",
    )
    layout = {
        "ids": None if ids == list(range(len(ids))) else ids,
        "spellings": spellings and dict(zip(names.values(), spellings, strict=True)),
        "outer": emptied(saved),
        "keys": list(saved),
        "state": emptied(state),
        "state_keys": list(state) if unowned or not groups else [],
        "slots": emptied(next(iter(slots.values()), {})),
        "groups": [(emptied(group), list(group)) for group in groups],
    }
    return optimizer, layout


def to_state_dict(
    optimizer: Optimizer,
    layout: Mapping[str, Any],
    slots: Mapping[str, Mapping[str, Any]] | None = None,
) -> Any:
    """`layout` may be empty, or have been made for the optimizer before it was edited.

    `slots` picks some of the optimizer's. A changed copy of the optimizer won't do: its slots
    are tensors of their own, which would be stored a second time.
    """
    slots = optimizer.slots if slots is None else slots
    parameters, spellings = optimizer.parameters, layout.get("spellings") or {}
    listed = layout.get("ids") or []
    if spellings and listed == list(spellings.values()):
        listed = [spellings.get(name, name) for name in parameters]
    ids = dict(
        zip(
            parameters,
            listed if len(listed) == len(parameters) else range(len(parameters)),
            strict=True,
        )
    )
    own_groups = list(optimizer.groups) or [Group(parameters)] * (not layout)
    shapes = layout.get("groups") or [({}, [])]
    # Without a layout, nothing says that the positions follow module order.
    has_names = not layout and optimizer.binding != "unbound"
    groups = []
    for index, group in enumerate(own_groups):
        shell, keys = shapes[min(index, len(shapes) - 1)]
        items = {**group.hyperparameters, "params": [ids[name] for name in group.parameters]}
        if has_names or (spellings and "param_names" in keys):
            items["param_names"] = [spellings.get(name, name) for name in group.parameters]
        groups.append(_in_order(shell, keys, items))
    shell = layout.get("slots", {})
    state = {ids[name]: refilled(shell, own.items()) for name, own in slots.items()}
    shared = dict(optimizer.shared)
    unowned = shared.pop("state") if isinstance(shared.get("state"), dict) else {}
    state = _in_order(layout.get("state", {}), layout.get("state_keys", []), unowned | state)
    items = {"state": state}
    if groups or "param_groups" in layout.get("keys", ()):
        items["param_groups"] = groups
    others = {key: value for key, value in shared.items() if key not in items}
    return _in_order(layout.get("outer", {}), layout.get("keys", []), items | others)


def _in_order(shell: Any, keys: list[Any], items: dict[Any, Any]) -> Any:
    ordered = {key: items[key] for key in keys if key in items} | items
    return refilled(shell, ordered.items())


def _recorded_names(groups: list[dict[Any, Any]], ids: list[Any]) -> list[str] | None:
    listed = [group.get("param_names") for group in groups]
    lengths = [len(group["params"]) for group in groups]
    if groups and [type(names) is list and len(names) for names in listed] == lengths:
        names = [name for own in listed for name in own or []]
    else:
        names = [id for id in ids if type(id) is str and not id.isdigit()]
    return names if ids and len(names) == len(ids) and all(map(is_name, names)) else None
