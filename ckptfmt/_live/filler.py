"""Putting saved state into the values that are passed by keyword, in place."""

import copy
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from ckptfmt._live import configs, omega
from ckptfmt._live.classes import set_attributes
from ckptfmt._live.generators import Accessors
from ckptfmt._live.objects import ObjectKinds
from ckptfmt._model.tree import ATOMS
from ckptfmt._reset.undo import Undo, refusing


def suiting(what: str) -> AbstractContextManager[None]:
    """Refuse the restore if an object fails to take its saved state."""
    return refusing(f"the saved state doesn't suit {what}")


def set_state(accessors: Accessors, state: Any, undo: Undo) -> None:
    """Set an object's state, in a way that can be undone."""
    get_state, put_state = accessors
    undo.append(partial(put_state, detached_copy(get_state())))
    put_state(state)


def detached_copy(state: Any) -> Any:
    """Copy a state dict, which may hold the very tensors and lists that loading overwrites."""
    try:
        return copy.deepcopy(state)
    except (TypeError, RuntimeError):
        return state


class Filler:
    """Refills objects, arrays and containers, and keeps each, since other code may refer to it.

    One that is met twice, but was saved with two values, is replaced the second time. An adapter
    overrides `load` and `merged` for its framework's objects and tensors.
    """

    def __init__(self, kinds: ObjectKinds, undo: Undo) -> None:
        self.kinds, self.undo = kinds, undo
        # By id. Each value is kept alive, so that no other gets its id.
        self._filled: dict[int, object] = {}

    def fill_all(self, objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
        """Refill each object that has a state under its keyword."""
        for keyword, state in states.items():
            live = objects[keyword]
            with suiting(keyword):
                if self.merged(live, state) is not live and not isinstance(live, tuple):
                    raise TypeError(f"a {type(state).__name__} was saved that can't go into it")

    def merged(self, live: Any, state: Any) -> Any:
        """Return what belongs in a live value's place: itself, refilled, where that can be done."""
        if accessors := self.kinds.accessors(live):
            self.load(live, accessors, state)
            return live
        if isinstance(live, np.ndarray) and isinstance(state, np.ndarray) and live.flags.writeable:
            return self._array(live, state)
        if isinstance(live, dict) and isinstance(state, dict):
            return self._dict(live, state)
        if isinstance(live, list | deque | tuple) and isinstance(state, list | deque | tuple):
            return self._sequence(live, state)
        if configs.is_refillable(live) and type(state) not in ATOMS:
            return self._config(live, state)
        if self.kinds.stateful_in(live):
            raise TypeError(f"a {type(state).__name__} was saved")
        return state

    def load(self, live: Any, accessors: Accessors, state: Any) -> None:
        """Set the state of one object."""
        set_state(accessors, state, self.undo)

    def _array(self, live: Any, state: Any) -> Any:
        check_fit(live, state)
        if self._is_met_again(live):
            return self._shared_if_same(live, state)
        self.undo.append(partial(np.copyto, live, live.copy()))
        np.copyto(live, state)
        return live

    def _dict(self, live: dict[Any, Any], state: dict[Any, Any]) -> Any:
        for key in live.keys() - state.keys():
            if self.kinds.stateful_in(live[key]):
                raise LookupError(f"no {key!r} was saved")
        if self._is_met_again(live):
            return self._shared_if_same(live, state)
        contents = {key: self.merged(live.get(key), part) for key, part in state.items()}
        return self._refill(live, contents)

    def _config(self, live: Any, state: Any) -> Any:
        """Refill a config. A field that was added since the save keeps its value."""
        if omega.is_config(live):
            omega.refill(live, state, self.undo)
            return live
        present = configs.fields_of(live)
        saved = state if isinstance(state, dict) else configs.fields_of(state)
        self.undo.append(partial(set_attributes, live, present))
        set_attributes(live, {name: self.merged(present.get(name), saved[name]) for name in saved})
        return live

    def _sequence(self, live: Any, state: Any) -> Any:
        if len(live) != len(state) and self.kinds.stateful_in(live):
            raise LookupError(f"{len(state)} items were saved, not {len(live)}")
        if not isinstance(live, tuple) and self._is_met_again(live):
            return self._shared_if_same(live, state)
        items = [*map(self.merged, live, state), *list(state)[len(live) :]]
        return tuple(items) if isinstance(live, tuple) else self._refill(live, items)

    def _is_met_again(self, live: object) -> bool:
        """Tell whether a value has been filled, and note that it now is."""
        was_filled = id(live) in self._filled
        self._filled[id(live)] = live
        return was_filled

    def _shared_if_same(self, filled: Any, state: Any) -> Any:
        is_same = self.kinds.stateful_in(filled) or self.kinds.same_values(filled, state)
        return filled if is_same else state

    def _refill(self, live: Any, contents: Any) -> Any:
        self.undo.append(partial(_set_contents, live, type(contents)(live)))
        _set_contents(live, contents)
        return live


def _set_contents(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)


def check_fit(live: Any, state: Any) -> None:
    """Raise unless a saved array has the dtype and shape of a live one."""
    if (live.dtype, live.shape) != (state.dtype, state.shape):
        raise ValueError(
            f"{state.dtype} {list(state.shape)} was saved, not {live.dtype} {list(live.shape)}"
        )
