"""Putting saved state into the values that are passed by keyword, in place."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from ckptfmt._live.undo import Undo
from ckptfmt._model.tensor import Tensor
from ckptfmt.torch import _objects, _tensors, _wrappers
from ckptfmt.torch._loader import ResumableLoader


def can_fill(value: Any) -> bool:
    is_mutable = isinstance(value, dict | list | deque | np.ndarray) or _tensors.is_dense(value)
    return is_mutable or bool(_objects.stateful_in(value))


class Filler:
    """Keeps every object, tensor and container itself, since other code may refer to it.

    One that is met twice, but was saved with two values, is replaced the second time.
    """

    def __init__(self, weights: Iterable[tuple[torch.Tensor, Tensor]], undo: Undo) -> None:
        """`weights` has each live weight with the value that it is about to get."""
        self._undo = undo
        self._tensors: dict[object, Tensor | torch.Tensor] = {
            _tensors.place_in_memory(live): value for live, value in weights
        }
        self._filled: dict[int, object] = {}

    def fill(self, live: Any, state: Any) -> None:
        if self._merged(live, state) is state and not isinstance(live, tuple):
            raise TypeError(f"a {type(state).__name__} was saved that can't go into it")

    def _merged(self, live: Any, state: Any) -> Any:
        """What belongs in `live`'s place: itself, refilled, where that can be done."""
        if accessors := _objects.accessors(live):
            self._load(live, accessors, state)
            return live
        if _tensors.is_dense(live) and _tensors.is_dense(state):
            return self._tensor(live, state)
        if isinstance(live, np.ndarray) and isinstance(state, np.ndarray) and live.flags.writeable:
            return self._array(live, state)
        if isinstance(live, dict) and isinstance(state, dict):
            return self._dict(live, state)
        if isinstance(live, list | deque | tuple) and isinstance(state, list | deque | tuple):
            return self._sequence(live, state)
        if _objects.stateful_in(live):
            raise TypeError(f"a {type(state).__name__} was saved")
        return state

    def _load(self, live: Any, accessors: Any, state: Any) -> None:
        if _wrappers.is_optimizer(live):
            with _wrappers.keeping_identity(live, self._undo):
                _objects.set_state(accessors, state, self._undo)
            _wrappers.warn_of_casts(live, state)
            return
        if isinstance(live, ResumableLoader):  # Its state dict can't hold the running iterator.
            self._undo.append(partial(vars(live).update, dict(vars(live))))
        _objects.set_state(accessors, state, self._undo)

    def _tensor(self, live: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        _check_fit(live, state)
        earlier = self._tensors.setdefault(_tensors.place_in_memory(live), state)
        if earlier is not state:
            earlier = _tensors.read(earlier) if isinstance(earlier, Tensor) else earlier
            return live if _tensors.same_values(earlier, state) else state
        self._undo.append(partial(_tensors.assign, live, live.detach().clone()))
        _tensors.assign(live, state)
        return live

    def _array(self, live: Any, state: Any) -> Any:
        _check_fit(live, state)
        if self._was_filled(live):
            return _shared_if_same(live, state)
        self._undo.append(partial(np.copyto, live, live.copy()))
        np.copyto(live, state)
        return live

    def _dict(self, live: dict[Any, Any], state: dict[Any, Any]) -> Any:
        for key in live.keys() - state.keys():
            if _objects.stateful_in(live[key]):
                raise LookupError(f"no {key!r} was saved")
        if self._was_filled(live):
            return _shared_if_same(live, state)
        return self._refill(live, {k: self._merged(live.get(k), v) for k, v in state.items()})

    def _sequence(self, live: Any, state: Any) -> Any:
        if len(live) != len(state) and _objects.stateful_in(live):
            raise LookupError(f"{len(state)} items were saved, not {len(live)}")
        if not isinstance(live, tuple) and self._was_filled(live):
            return _shared_if_same(live, state)
        items = [*map(self._merged, live, state), *list(state)[len(live) :]]
        return tuple(items) if isinstance(live, tuple) else self._refill(live, items)

    def _was_filled(self, live: object) -> bool:
        was_filled = id(live) in self._filled
        self._filled[id(live)] = live  # Kept alive, so that its id stays its own.
        return was_filled

    def _refill(self, live: Any, contents: Any) -> Any:
        self._undo.append(partial(_set_contents, live, type(contents)(live)))
        _set_contents(live, contents)
        return live


def _shared_if_same(filled: Any, state: Any) -> Any:
    is_same = _objects.stateful_in(filled) or _tensors.same_values(filled, state)
    return filled if is_same else state


def _set_contents(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def _check_fit(live: Any, state: Any) -> None:
    if (live.dtype, live.shape) != (state.dtype, state.shape):
        raise ValueError(
            f"{state.dtype} {list(state.shape)} was saved, not {live.dtype} {list(live.shape)}"
        )
