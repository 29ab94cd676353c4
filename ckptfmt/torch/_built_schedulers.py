"""Keeping, or warning of, the schedulers' arguments that a trainer has just loaded over."""

from collections.abc import Sequence
from typing import Any

from ckptfmt._live.arguments import HyperparameterPolicy
from ckptfmt._live.changed_settings import warn_from_callback
from ckptfmt.torch import _schedulers, _settings


class BuiltSchedulers:
    """The schedulers of one optimizer, as they were before the trainer loaded their states."""

    def __init__(self, optimizer: Any, schedulers: Sequence[Any]) -> None:
        self._states = [dict(scheduler.state_dict()) for scheduler in schedulers]
        self._groups = [
            {key: group[key] for key in _settings.CHOSEN if key in group}
            for group in optimizer.param_groups
        ]

    def settle(
        self, optimizer: Any, schedulers: Sequence[Any], policy: HyperparameterPolicy | None
    ) -> None:
        """Give the loaded schedulers their arguments back, or warn, as the policy says."""
        if len(schedulers) != len(self._states):
            return  # A callback has replaced them, as that for weight averaging does.
        pairs = list(zip(schedulers, self._states, strict=True))
        changes = [
            change
            for scheduler, built in pairs
            for change in _settings.of_scheduler(scheduler, built, scheduler.state_dict())
        ]
        if policy is None:
            warn_from_callback("the scheduler", changes)
        if policy != "keep" or not changes:
            return
        steps = [_schedulers.steps_between(built, live.state_dict()) for live, built in pairs]
        if None in steps or not all(map(_schedulers.follows_steps, schedulers)):
            for scheduler, built in pairs:  # The rates stay where training has taken them.
                keys = built.keys() & _settings.arguments(scheduler)
                scheduler.load_state_dict(scheduler.state_dict() | {k: built[k] for k in keys})
            return
        for group, settings in zip(optimizer.param_groups, self._groups, strict=False):
            group.update(settings)
        for (scheduler, built), count in zip(pairs, steps, strict=True):
            scheduler.load_state_dict(built)
            _schedulers.advance(scheduler, count or 0, undo=[])
