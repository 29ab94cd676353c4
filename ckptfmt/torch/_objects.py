"""Reading and setting the state of the objects that are passed by keyword."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ckptfmt.torch import _rng
from ckptfmt.torch._loader import generator_states, set_generator_states

# A scheduler's lists that have an entry for each parameter group.
_PER_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_stateful(value: Any) -> bool:
    """Whether it is an object with a state, as opposed to a plain value."""
    return has_state_dict(value) or isinstance(value, DataLoader) or bool(_rng.accessors(value))


def accessors(value: Any) -> _rng.Accessors | None:
    """None for a value that cannot be changed in place, such as a number."""
    if isinstance(value, DataLoader):
        return _loader_accessors(value)
    if has_state_dict(value):
        return value.state_dict, value.load_state_dict
    if isinstance(value, dict | list):
        return value.copy, lambda state: _refill(value, state)
    if isinstance(value, torch.Tensor):
        return value.detach().clone, lambda state: value.detach().copy_(state.reshape(value.shape))
    if isinstance(value, np.ndarray):
        return value.copy, lambda state: np.copyto(value, state.reshape(value.shape), "no")
    return _rng.accessors(value)


def _refill(container: Any, state: Any) -> None:
    if isinstance(container, dict) != isinstance(state, dict) or not isinstance(state, dict | list):
        raise TypeError(f"a {type(state).__name__} was saved")
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(state)


def _loader_accessors(loader: Any) -> _rng.Accessors:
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


def is_scheduler(value: Any) -> bool:
    return isinstance(value, LRScheduler | torch.optim.lr_scheduler.ReduceLROnPlateau)


def with_groups_reordered(state: Any, order: Sequence[int], saved_groups: int) -> Any:
    """A scheduler's state for an optimizer whose nth group was group `order[n]`."""
    state = dict(state)
    for key in _PER_GROUP:
        if isinstance(state.get(key), list) and len(state[key]) == saved_groups:
            state[key] = [state[key][index] for index in order]
    if "_schedulers" in state:
        state["_schedulers"] = [
            with_groups_reordered(s, order, saved_groups) for s in state["_schedulers"]
        ]
    return state
