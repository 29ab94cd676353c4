"""The values that are passed by keyword, alone or in lists and dicts, and their states."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptfmt._live import generators
from ckptfmt._live.generators import Accessors
from ckptfmt._model.compare import same
from ckptfmt._model.tree import ATOMS


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class ObjectKinds:
    """Tells objects that have a state from plain values. Each adapter adds its framework's."""

    def accessors(self, value: Any) -> Accessors | None:
        """Return the accessors of an object that has a state; None for a plain value."""
        if has_state_dict(value):
            return value.state_dict, value.load_state_dict
        return generators.accessors(value)

    def is_array(self, value: Any) -> bool:
        """Tell whether a value is an array that can be overwritten in place."""
        return isinstance(value, np.ndarray)

    def same_values(self, first: Any, second: Any) -> bool:
        """Tell whether two plain values agree in every bit."""
        return same(first, second)

    def can_fill(self, value: Any) -> bool:
        """Tell whether a restore can change a value in place."""
        is_container = isinstance(value, dict | list | deque)
        return is_container or self.is_array(value) or bool(self.stateful_in(value))

    def stateful_in(self, value: Any) -> list[Any]:
        """Return the objects with a state that a value is, or holds in lists and dicts."""
        stateful, seen, pending = [], set(), [value]
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if self.accessors(value):
                stateful.append(value)
            elif isinstance(value, dict):
                pending += value.values()
            elif isinstance(value, list | tuple):
                pending += value
        return stateful

    def state_of(self, value: Any) -> Any:
        """Return a value with each object's state in the object's place."""
        if accessors := self.accessors(value):
            get_state, _ = accessors
            return get_state()
        if not self.stateful_in(value):
            return value
        if isinstance(value, dict):
            return {key: self.state_of(item) for key, item in value.items()}
        states = [self.state_of(item) for item in value]
        return tuple(states) if isinstance(value, tuple) else states

    def adapted(self, value: Any, state: Any, change: Callable[[Any, Any], Any]) -> Any:
        """Return a value's saved state, after `change` has seen each object and its part of it."""
        if self.accessors(value):
            return change(value, state)
        if not self.stateful_in(value):
            return state
        if isinstance(value, dict) and isinstance(state, dict):
            return {key: self.adapted(value.get(key), part, change) for key, part in state.items()}
        are_sequences = isinstance(value, list | tuple) and type(state) in (list, tuple)
        if are_sequences and len(value) == len(state):
            pairs = zip(value, state, strict=True)
            return type(state)(self.adapted(item, part, change) for item, part in pairs)
        return state
