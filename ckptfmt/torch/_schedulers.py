"""A scheduler's saved state, for an optimizer with other groups or for another schedule."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Caution, Conflict, Finding, Remedy
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _wrappers
from ckptfmt.torch._tensors import same_values

# The lists of torch's schedulers that have an entry for each parameter group.
_PER_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)
# What ReduceLROnPlateau has seen, as opposed to what it was told.
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


def unwrapped(scheduler: Any) -> Any:
    """Return the scheduler within Accelerate's wrapper, or any other as it is."""
    inner = getattr(scheduler, "scheduler", None)
    return inner if isinstance(inner, LRScheduler) else scheduler


def follows_metric(scheduler: Any) -> bool:
    return isinstance(unwrapped(scheduler), ReduceLROnPlateau)


def follows_steps(scheduler: Any) -> bool:
    return isinstance(unwrapped(scheduler), LRScheduler) and not follows_metric(scheduler)


def at_saved_progress(plateau: Any, saved: dict[Any, Any]) -> dict[Any, Any]:
    """Return the state of a ReduceLROnPlateau that has its own settings, and the saved history."""
    return {**plateau.state_dict(), **{k: saved[k] for k in _PLATEAU_PROGRESS if k in saved}}


def steps_behind(scheduler: Any, saved: Any) -> int | None:
    """Return how many steps take a scheduler to the saved position; None if that is not known."""
    if not isinstance(unwrapped(scheduler), LRScheduler):
        return None
    return steps_between(scheduler.state_dict(), saved)


def steps_between(earlier: Any, later: Any) -> int | None:
    """Return how many steps lead from one state of a scheduler to another; None if not known."""
    start, end = _position(earlier), _position(later)
    return None if start is None or end is None or end < start else end - start


def _position(state: Any) -> int | None:
    if not isinstance(state, dict):
        return None
    if "last_epoch" not in state and state.get("_schedulers"):  # They are chained.
        return _position(state["_schedulers"][0])
    position = state.get("last_epoch")
    return position if type(position) is int else None


def advance(scheduler: Any, steps: int, undo: Undo) -> None:
    """Step a scheduler on. Most compute each rate from the last, so there is no short cut."""
    for group in unwrapped(scheduler).optimizer.param_groups:
        undo.append(partial(group.update, dict(group)))
        if torch.is_tensor(rate := group["lr"]):  # It is filled in place.
            undo.append(partial(rate.copy_, rate.clone()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
        for _ in range(steps):
            unwrapped(scheduler).step()


def drives(value: Any, optimizer: Any) -> bool:
    """Tell whether an object of any class is a scheduler of this optimizer."""
    if _wrappers.is_optimizer(value):
        return False
    held = set(map(id, getattr(unwrapped(value), "__dict__", {}).values()))
    return any(held & {id(layer), id(layer.param_groups)} for layer in _wrappers.layers(optimizer))


def for_groups(
    keyword: str, scheduler: Any, state: dict[Any, Any], order: Sequence[int], saved_groups: int
) -> tuple[dict[Any, Any], list[Finding]]:
    """Return a scheduler's saved state for an optimizer whose nth group was group `order[n]`."""
    if list(order) == list(range(saved_groups)):
        return state, []
    if max(order, default=0) >= saved_groups:
        reason = f"The saved {keyword} lacks a rate for a new group"
        return state, [Conflict(reason, (Remedy("leave it out"),))]
    state, doubts = _reordered(state, scheduler.state_dict(), order, saved_groups)
    if not doubts:
        return state, []
    reason = (
        f"the optimizer's groups have changed places, but {quote_names(doubts)} of {keyword} "
        "may still go by the old order"
    )
    return state, [Caution(reason)]


def _reordered(
    saved: dict[Any, Any], live: Any, order: Sequence[int], saved_groups: int
) -> tuple[dict[Any, Any], list[str]]:
    """Reorder the lists that go by group, and name those of which that can't be told.

    Whether an unknown list goes by group shows in `live`, the scheduler's present state.
    """
    state, doubts = dict(saved), []
    for key, value in saved.items():
        present = live.get(key) if isinstance(live, dict) else None
        if type(value) is dict:
            state[key], inner_doubts = _reordered(value, present, order, saved_groups)
            doubts += inner_doubts
        elif key == "_schedulers":
            state[key] = []
            for index, member in enumerate(value):
                live_member = present[index] if present and index < len(present) else {}
                reordered, inner_doubts = _reordered(member, live_member, order, saved_groups)
                state[key].append(reordered)
                doubts += inner_doubts
        elif type(value) in (list, tuple) and len(value) == saved_groups:
            moved = type(value)(value[index] for index in order)
            if key in _PER_GROUP or same_values(moved, present):
                state[key] = moved
            elif not same_values(value, present) and not same_values(value, moved):
                doubts.append(str(key))
    return state, doubts
