"""Keeping, or warning of, the settings in `param_groups` that a trainer has just loaded over."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from ckptfmt._live.arguments import HyperparameterPolicy
from ckptfmt._live.changed_settings import change, differ, warn_from_callback

Settings = dict[str, Any]

# Groups also hold running values, such as counts, which no user chose.
_CHOSEN = (
    *("lr", "max_lr", "min_lr", "betas", "momentum", "max_momentum", "base_momentum", "eps"),
    *("weight_decay", "dampening", "nesterov", "alpha", "rho", "maximize", "lr_decay"),
)


def chosen(group: Mapping[str, Any]) -> Settings:
    """Return the settings of a group that a user chose. Under a scheduler, "lr" is its base."""
    values = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    cycled = ("betas", "momentum") if "base_momentum" in group else ()
    settings = {key: _plain(values.get(key)) for key in _CHOSEN if key not in cycled}
    return {key: value for key, value in settings.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_plain, value))
    if hasattr(value, "item"):
        return value.item()
    return value if isinstance(value, Real) else None


def settle(
    optimizer: Any,
    schedulers: Iterable[Any],
    wanted: Sequence[Settings],
    policy: HyperparameterPolicy | None,
) -> None:
    """Set each group's wanted settings, or warn of those that differ, as the policy says."""
    changes = []
    members = list(_members(schedulers))
    for index, (group, settings) in enumerate(zip(optimizer.param_groups, wanted, strict=False)):
        loaded = chosen(group)
        for key, value in settings.items():
            if key not in loaded or not differ(value, loaded[key]):
                continue
            changes.append(change(key, value, loaded[key]))
            if policy == "keep" and key == "lr":
                _set_rate(group, index, value, members)
            elif policy == "keep":
                group[key] = value
    if policy is None:
        warn_from_callback("the optimizer", changes)


def _members(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _members(getattr(scheduler, "_schedulers", ()))


def _set_rate(group: Settings, index: int, base: float, schedulers: Sequence[Any]) -> None:
    """Give a group another base rate, at the point that its schedule has reached."""
    rate = base
    if "initial_lr" in group:
        floor = getattr(schedulers[0], "eta_min", 0.0) if schedulers else 0.0
        if span := float(group["initial_lr"]) - floor:
            rate = floor + (float(group["lr"]) - floor) / span * (base - floor)
        group["initial_lr"] = base
    if hasattr(group["lr"], "fill_"):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
    for scheduler in schedulers:
        for name, value in (("base_lrs", base), ("_last_lr", rate)):
            if hasattr(scheduler, name):
                getattr(scheduler, name)[index] = value
