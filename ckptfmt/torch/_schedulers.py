"""A scheduler's state, for an optimizer whose groups are in another order."""

from collections.abc import Sequence
from typing import Any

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


def drives(value: Any, optimizer: Any) -> bool:
    """Whether an object of any class is a scheduler of this optimizer."""
    if _wrappers.is_optimizer(value):
        return False
    held = set(map(id, getattr(value, "__dict__", {}).values()))
    return any(held & {id(o), id(o.param_groups)} for o in _wrappers.layers(optimizer))


def reordered(
    state: dict[Any, Any], live: Any, order: Sequence[int], saved_groups: int, doubts: list[str]
) -> dict[Any, Any]:
    """The state for an optimizer whose nth group was group `order[n]`.

    Whether an unknown list goes by group shows in `live`, the scheduler's present state. Where it
    doesn't, the list stays as it is, and its name is added to `doubts`.
    """
    live, state = live if isinstance(live, dict) else {}, dict(state)
    for key, value in state.items():
        now = live.get(key)
        if type(value) is dict:
            state[key] = reordered(value, now, order, saved_groups, doubts)
        elif key == "_schedulers":
            state[key] = [
                reordered(own, now[n] if now and n < len(now) else {}, order, saved_groups, doubts)
                for n, own in enumerate(value)
            ]
        elif type(value) in (list, tuple) and len(value) == saved_groups:
            moved = type(value)(value[index] for index in order)
            if key in _PER_GROUP or same_values(moved, now):
                state[key] = moved
            elif not same_values(value, now) and not same_values(value, moved):
                doubts.append(str(key))
    return state
