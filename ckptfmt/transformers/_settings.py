"""The optimizer's settings that the user asks for. The Trainer loads over them before any hook."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ckptfmt._live.group_settings import Settings, chosen


def of_arguments(args: Any, optimizer: Any) -> list[Settings]:
    """Return each group's settings, as far as the optimizer's defaults and the arguments tell."""
    groups = [chosen(group) for group in optimizer.param_groups]
    defaults = chosen(getattr(optimizer, "defaults", {}))
    defaults.pop("weight_decay", None)
    # Where the groups differ among themselves, they were not made from the defaults.
    shared = {
        key: value
        for key, value in defaults.items()
        if all(group.get(key) == groups[0].get(key) for group in groups)
    }
    wanted = [dict(shared) for _ in groups]
    # The Trainer makes one group that decays, and one that doesn't.
    if [group.get("weight_decay") for group in groups[1:]] == [0]:
        wanted[0]["weight_decay"] = args.weight_decay
    return wanted


def without_moved_rates(wanted: list[Settings], optimizer: Any, scheduler: Any) -> list[Settings]:
    """Leave out each rate from which a scheduler that keeps no base may have got to the saved."""
    result = []
    for settings, group in zip(wanted, optimizer.param_groups, strict=False):
        only_lowers = isinstance(scheduler, ReduceLROnPlateau)
        is_known = "initial_lr" in group or (only_lowers and settings.get("lr", 0) < group["lr"])
        result.append({key: value for key, value in settings.items() if key != "lr" or is_known})
    return result
