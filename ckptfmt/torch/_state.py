"""Sharing a checkpoint's state out among the live objects."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._optimizers.transfer import counterparts
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import Item, ResetReport
from ckptfmt._rules import engine
from ckptfmt.torch import _gradients, _objects, _old_files, _schedulers, _tensors, _wrappers
from ckptfmt.torch._capture import ORIGIN
from ckptfmt.torch._filling import can_fill
from ckptfmt.torch._loader import is_loader
from ckptfmt.torch._run import Run

# How many models an AveragedModel has averaged.
_COUNT = "n_averaged"


class SavedState:
    """Hands out each entry once, and writes what is lacking into the report."""

    def __init__(
        self,
        run: Run,
        current: Checkpoint,
        saved: Checkpoint,
        policy: Policy,
        report: ResetReport,
        *,
        keeps_loaders: bool,
    ) -> None:
        self._keeps_loaders = keeps_loaders
        self._run, self._current, self._saved = run, current, saved
        self._policy, self._report = policy, report
        self._left = dict(saved.state)
        self._device = next((t.device for t in run.weights.values()), torch.device("cpu"))
        self._source_of = {assigned.target: assigned.source for assigned in report.assigned}

    def take(self, key: str) -> Any:
        return _tensors.from_tree(self._left.pop(key), ("state", key), self._device)

    def by_keyword(self) -> dict[str, Any]:
        states = {}
        for keyword, (module, _) in self._run.modules.items():
            if keyword in self._run.averages and self._policy.optimizer == "fresh":
                if _COUNT in module.others:
                    states[keyword] = {_COUNT: torch.zeros_like(module.others[_COUNT])}
            elif module.others:
                states[keyword] = self._module_entries(keyword, module.others)
        for keyword, value in self._run.objects.items():
            if not can_fill(value):
                raise UsageError(
                    f"{keyword} is a {type(value).__name__}, which cannot be changed in place; "
                    f"leave it out, and read restore(...).state[{keyword!r}]"
                )
            if _wrappers.is_optimizer(value) and self._policy.optimizer != "carry":
                self._leave_optimizer(keyword, value)
            elif (key := _old_files.state_key(self._left, keyword)) is None:
                self._lack(keyword)
            else:
                adapt = partial(self._adapted, keyword)
                states[keyword] = _objects.adapted(value, self.take(key), adapt)
        return states

    def gradients(self) -> dict[str, Any]:
        """Weight name → its saved gradient or None, for those that no optimizer sets."""
        saved = self._left.pop(_gradients.KEY, {})
        if self._policy.optimizer != "carry":
            return {}
        sources = {n: self._source_of[n] for n in self._run.weights if n in self._source_of}
        if unplaced := sorted(saved.keys() - sources.values()):
            self._report.warnings.append(
                f"the saved gradients of {quote_names(unplaced)} have no place"
            )
        cleared = {name: None for name in self._run.loose_parameters() if name in sources}
        return cleared | {name: saved[old] for name, old in sources.items() if old in saved}

    def rest(self) -> dict[Any, Any]:
        objects = layout_of(self._saved, ORIGIN).get("objects", ())
        forgotten = [key for key in self._left if key in objects]
        trains = self._run.optimizers or any(
            map(_wrappers.is_optimizer, self._run.objects.values())
        )
        if forgotten and trains and self._policy.optimizer == "carry":
            self._report.warnings.append(
                f"{quote_names(forgotten)}: saved, but not passed to restore"
            )
        rest: dict[Any, Any] = _tensors.from_tree(
            self._left, ("state",), self._device, keep_records=True
        )
        return rest

    def _module_entries(self, keyword: str, wanted: Mapping[str, Any]) -> dict[str, Any]:
        key = _old_files.state_key(self._left, keyword)
        if key is not None and isinstance(self._left[key], dict):
            found = self.take(key)
        else:  # The file is a bare state dict.
            found = {name: self.take(name) for name in wanted if name in self._left}
        for name in wanted.keys() - found.keys():
            self._lack(f"{keyword}/{name}")
        return {name: found[name] for name in wanted if name in found}

    def _lack(self, name: str) -> None:
        listed = self._report.kept if self._policy.missing == "keep" else self._report.missing
        listed.append(Item(f"state/{name}", "state"))

    def _leave_optimizer(self, keyword: str, opaque: Any) -> None:
        self._report.kept.append(Item(f"state/{keyword}", "state"))
        if self._policy.optimizer == "fresh" and any(o.state for o in _wrappers.layers(opaque)):
            self._report.conflicts.append(
                f"The initial state of {keyword} is not known; build it after the restore."
            )

    def _adapted(self, keyword: str, value: Any, state: Any) -> Any:
        if self._keeps_loaders and is_loader(value):
            return _objects.state_of(value)
        optimizers = self._run.optimizers
        name = next((n for n in optimizers if _schedulers.drives(value, optimizers[n].live)), None)
        if self._policy.keep_hyperparameters and (name or _wrappers.is_optimizer(value)):
            self._report.warnings.append(
                f"{keyword} has its saved learning rates, and may overwrite those that were kept"
            )
        if name is None or not isinstance(state, dict):
            return state
        return self._for_groups(keyword, name, value, state)

    def _for_groups(self, keyword: str, name: str, scheduler: Any, state: dict[Any, Any]) -> Any:
        theirs = counterparts(self._current, self._renamed).get(name)
        if theirs is None:
            return state
        groups = self._renamed.optimizers[theirs].groups
        group_of = {p: index for index, group in enumerate(groups) for p in group.parameters}
        order = [
            next(
                (group_of[p] for p in map(self._source_of.get, group.parameters) if p in group_of),
                n,
            )
            for n, group in enumerate(self._current.optimizers[name].groups)
        ]
        if order == list(range(len(groups))):
            return state
        if max(order, default=0) >= len(groups):
            self._report.conflicts.append(
                f"The saved {keyword} lacks a rate for a new group; leave it out."
            )
            return state
        doubts: list[str] = []
        state = _schedulers.reordered(state, scheduler.state_dict(), order, len(groups), doubts)
        if doubts:
            self._report.warnings.append(
                f"the optimizer's groups have changed places, but {quote_names(doubts)} of {keyword} "
                "may still go by the old order"
            )
        return state

    @cached_property
    def _renamed(self) -> Checkpoint:
        """The saved run under the names that the report has for it."""
        return engine.apply(self._saved, self._policy.rules).checkpoint
