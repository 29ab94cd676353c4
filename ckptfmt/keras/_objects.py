"""What is passed by keyword, alone or in lists and dicts."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from ckptfmt._live import generators
from ckptfmt._live.generators import Accessors
from ckptfmt._live.undo import Undo
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import rebuild
from ckptfmt.keras._variables import read


def accessors(value: Any) -> Accessors | None:
    """For an object with a state; None for a plain value."""
    if isinstance(value, keras.Variable):
        return partial(read, value), value.assign
    if isinstance(value, keras.random.SeedGenerator):
        return accessors(value.state)
    if isinstance(value, keras.Metric):
        return variable_accessors(value.variables)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    return generators.accessors(value)


def variable_accessors(variables: Sequence[Any]) -> Accessors:
    def put(arrays: Sequence[Any]) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(np.asarray(array).astype(variable.dtype))

    return lambda: list(map(read, variables)), put


def holds_objects(value: Any) -> bool:
    if isinstance(value, dict | list | tuple) and not accessors(value):
        return any(map(holds_objects, value.values() if isinstance(value, dict) else value))
    return accessors(value) is not None


def can_fill(value: Any) -> bool:
    return isinstance(value, dict | list | np.ndarray) or holds_objects(value)


def state_of(value: Any, key: str) -> Any:
    """The value, with each object's state in the object's place."""

    def change(item: Any) -> Any:
        if found := accessors(item):
            return change(found[0]())
        is_foreign = keras.ops.is_tensor(item) and not isinstance(item, np.ndarray | np.generic)
        return np.asarray(keras.ops.convert_to_numpy(item)) if is_foreign else item

    return rebuild(value, ("state", key), change)


def in_memory(state: Any) -> Any:
    """A copy that needs no open file."""

    def change(value: Any) -> Any:
        return np.array(value) if type(value) in (Tensor, np.ndarray) else value

    return rebuild(state, ("state",), change)


def set_state(accessors: Accessors, state: Any, undo: Undo) -> None:
    get, put = accessors
    undo.append(partial(put, copy.deepcopy(get())))
    put(state)


def fill(value: Any, state: Any, undo: Undo) -> Any:
    """Returns the value, changed in place, or else the state that is to replace it."""
    if found := accessors(value):
        set_state(found, state, undo)
    elif isinstance(value, np.ndarray):
        if (value.shape, value.dtype) != (np.shape(state), getattr(state, "dtype", None)):
            raise ValueError(f"an array of {value.dtype}{list(value.shape)} was saved otherwise")
        set_state((value.copy, partial(np.copyto, value)), state, undo)
    elif isinstance(value, dict | list | tuple):
        return _fill_container(value, state, undo)
    else:
        return state
    return value


def _fill_container(value: Any, state: Any, undo: Undo) -> Any:
    is_dict = isinstance(value, dict)
    if not isinstance(state, dict if is_dict else list | tuple):
        raise ValueError(f"a {type(value).__name__} was saved as a {type(state).__name__}")
    old, saved = (dict(own if is_dict else enumerate(own)) for own in (value, state))
    if lacking := [key for key in old if key not in saved and holds_objects(old[key])]:
        raise ValueError(f"nothing was saved under {lacking[0]!r}")
    new = {
        key: fill(old[key], own, undo) if can_fill(old.get(key)) else own
        for key, own in saved.items()
    }
    if isinstance(value, tuple):
        return value if holds_objects(value) else state
    undo.append(partial(_replace, value, old))
    _replace(value, new)
    return value


def _replace(container: Any, members: Mapping[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(members)
    else:
        container.extend(members.values())
