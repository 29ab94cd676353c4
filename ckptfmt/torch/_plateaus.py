"""The rates that a ReduceLROnPlateau has reached, for an optimizer that keeps its settings."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ckptfmt._reset.undo import Undo


def lowered_rates(
    plateau: Any, saved: Sequence[float], at_first: float | None
) -> list[float] | None:
    """Return the live rates, lowered as far as the saved ones were; None if that is not known.

    No group records the rate that it began with, so this goes by one that has the default rate.

    Args:
        saved: the saved rate of each live group.
        at_first: the saved optimizer's default rate.
    """
    groups, floors = plateau.optimizer.param_groups, plateau.min_lrs
    rates = [float(group["lr"]) for group in groups]
    default = float(plateau.optimizer.defaults.get("lr", math.nan))
    if all(map(math.isclose, rates, saved)) and at_first in (None, default):
        return rates
    has_other_schedule = any("initial_lr" in group for group in groups)
    if not at_first or has_other_schedule or default not in rates or len(floors) != len(rates):
        return None
    anchor = rates.index(default)
    if len({old for old, rate in zip(saved, rates, strict=True) if rate == default}) > 1:
        return None
    share = saved[anchor] / at_first
    # A rate that has stopped at its floor doesn't tell how far other rates have fallen.
    if share > 1 or (saved[anchor] <= floors[anchor] and len(set(rates)) > 1):
        return None
    scaled = [max(rate * share, min(rate, low)) for rate, low in zip(rates, floors, strict=True)]
    # One that the user has not changed comes back to the last bit.
    return [old if math.isclose(old, new) else new for old, new in zip(saved, scaled, strict=True)]


def leads(plateau: Any, first: float, rate: float | None) -> bool:
    """Tell whether some number of plateaus take a first rate to this one."""
    if rate is None or not 0 < rate <= first or plateau.factor <= 0:
        return False
    count = math.log(rate / float(first), plateau.factor)
    return rate in plateau.min_lrs or math.isclose(count, round(count), abs_tol=1e-4)


def set_rates(optimizer: Any, rates: Sequence[float], undo: Undo) -> None:
    """Give each of an optimizer's groups a learning rate."""
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if torch.is_tensor(present := group["lr"]):
            undo.append(partial(present.copy_, present.clone()))
            present.fill_(rate)
        else:
            undo.append(partial(group.update, lr=present))
            group["lr"] = rate
