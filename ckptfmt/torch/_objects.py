"""The objects that are passed by keyword, alone or in lists and dicts, and their states."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from ckptfmt._live.generators import Accessors
from ckptfmt._live.undo import Undo
from ckptfmt._model.tree import ATOMS
from ckptfmt.torch import _rng
from ckptfmt.torch._pipeline import generator_states, set_generator_states
from ckptfmt.torch._tensors import sharded_like


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def accessors(value: Any) -> Accessors | None:
    """For an object with a state; None for a plain value."""
    if isinstance(value, DataLoader):
        return _loader_accessors(value)
    if has_state_dict(value):
        return value.state_dict, value.load_state_dict
    return _rng.accessors(value)


def stateful_in(value: Any) -> list[Any]:
    """The objects with a state that a value is, or holds in lists and dicts."""
    found, seen, pending = [], set(), [value]
    while pending:
        if type(value := pending.pop()) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if accessors(value):
            found.append(value)
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    return found


def state_of(value: Any) -> Any:
    """The value, with each object's state in the object's place."""
    if found := accessors(value):
        return found[0]()
    if not stateful_in(value):
        return value
    if isinstance(value, dict):
        return {key: state_of(item) for key, item in value.items()}
    return (tuple if isinstance(value, tuple) else list)(map(state_of, value))


def adapted(value: Any, state: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A saved state, in which `change` has been given each object and its own part."""
    if accessors(value):
        return change(value, state)
    if not stateful_in(value):
        return state
    if isinstance(value, dict) and isinstance(state, dict):
        return {key: adapted(value.get(key), own, change) for key, own in state.items()}
    if (
        isinstance(value, list | tuple)
        and type(state) in (list, tuple)
        and len(value) == len(state)
    ):
        return type(state)(adapted(*pair, change) for pair in zip(value, state, strict=True))
    return state


def set_state(accessors: Accessors, state: Any, undo: Undo) -> None:
    get, put = accessors
    before = _detached_copy(get())
    undo.append(partial(put, before))
    put(sharded_like(before, state))


def _detached_copy(state: Any) -> Any:
    """A state dict may hold the very tensors and lists that loading overwrites."""
    try:
        return copy.deepcopy(state)
    except (TypeError, RuntimeError):
        return state


def _loader_accessors(loader: Any) -> Accessors:
    def get() -> dict[str, Any]:
        own = loader.state_dict() if has_state_dict(loader) else {}
        return {**own, **generator_states(loader)}

    def put(state: dict[str, Any]) -> None:
        if has_state_dict(loader):
            loader.load_state_dict(state)
            # This makes torchdata build its iterator now, and draw the seed for it before the
            # generators are restored, not after.
            loader.state_dict()
        set_generator_states(loader, state)

    return get, put
