"""The optimizer's settings that the user asks for. The Trainer loads over them before any hook."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ckptfmt._live.changed_settings import differ
from ckptfmt._live.group_settings import Settings, chosen
from ckptfmt.torch import interop

# An attribute that a scheduler without base rates is given, and saves along with its own.
_FIRST_RATES = "first_lrs"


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


def built_scheduler(args: Any, optimizer: Any, scheduler: Any) -> interop.BuiltSchedulers | None:
    """Return the Trainer's own scheduler as it was built, if its state has its arguments."""
    if args.lr_scheduler_type != "reduce_lr_on_plateau" or type(scheduler) is not ReduceLROnPlateau:
        return None
    twin = ReduceLROnPlateau(optimizer, **(args.lr_scheduler_kwargs or {}))
    return interop.BuiltSchedulers(optimizer, [twin])


def note_first_rates(optimizer: Any, scheduler: Any) -> None:
    """Have a scheduler that keeps no base rates save those that it starts from."""
    groups = getattr(optimizer, "param_groups", [])
    if scheduler is not None and groups and "initial_lr" not in groups[0]:
        setattr(scheduler, _FIRST_RATES, [chosen(group).get("lr") for group in groups])


def without_moved_rates(wanted: list[Settings], optimizer: Any, scheduler: Any) -> list[Settings]:
    """Leave out each rate from which a scheduler that keeps no base has got to the saved one."""
    result = [dict(settings) for settings in wanted]
    first_rates = getattr(scheduler, _FIRST_RATES, [])
    for index, (settings, group) in enumerate(zip(result, optimizer.param_groups, strict=False)):
        if "initial_lr" in group or "lr" not in settings:
            continue
        if index < len(first_rates):
            is_changed = differ(settings["lr"], first_rates[index])
        else:  # The save is a plain Trainer's.
            is_changed = isinstance(scheduler, ReduceLROnPlateau) and not interop.plateaus_lead(
                scheduler, settings["lr"], float(group["lr"])
            )
        if not is_changed:
            del settings["lr"]
    return result
