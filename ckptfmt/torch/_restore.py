"""Matching a checkpoint to a live run."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import UsageError, some, warn
from ckptfmt._ops import io
from ckptfmt._ops.manager.folder import Manager
from ckptfmt._ops.reset.account import Item, ResetReport, require_success
from ckptfmt._ops.reset.carry import counterparts
from ckptfmt._ops.reset.pairing import pair
from ckptfmt._ops.reset.policy import ExtraPolicy, MissingPolicy, NameMap, Policy
from ckptfmt._storage.files import Location
from ckptfmt.torch import _objects, _old_files, _tensors
from ckptfmt.torch._apply import apply
from ckptfmt.torch._capture import GLOBAL_RNG, ORIGIN
from ckptfmt.torch._run import Run


@dataclass(frozen=True)
class Restored:
    """What `restore` found.

    Attributes:
        state: the saved values that no object took, such as numbers passed to `save`.
        report: what became of every tensor.
    """

    step: int | None
    epoch: int | None
    state: dict[Any, Any]
    report: ResetReport


def restore(
    source: Location | Checkpoint | Manager,
    model: Any,
    optimizers: Any = None,
    *,
    optimizer: Any = None,
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    hyperparameters: Literal["restore", "keep"] = "restore",
    bind: _old_files.Bind | None = None,
    global_rng: bool = True,
    verify: bool = True,
    **objects: Any,
) -> Restored:
    """Put a saved run, in any format, into live objects. After a refusal they are as they were.

    Build every object first, and pass them all as they were passed to `save`.

    Args:
        source: a path, a binary file object, a Checkpoint, or a Manager for its newest.
        optimizers: an optimizer, or a list or dict of them.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map: as for `ckptfmt.reset`.
        hyperparameters: "keep" leaves the live learning rate and the like alone.
        bind: for a file without parameter names: "position" pairs slots with the live
            parameters in order, as torch does; "inferred" trusts the names worked out by shape.
        global_rng: whether to restore the global generators.
    """
    if not isinstance(optimizer, str | None):
        if optimizers is not None:
            raise UsageError("the optimizer was passed twice")
        optimizers, optimizer = optimizer, None
    if hyperparameters not in ("restore", "keep"):
        raise UsageError(f"hyperparameters is {hyperparameters!r}, not 'restore' or 'keep'")
    policy = Policy(
        optimizer=cast(Any, optimizer or "carry"),
        extra=extra,
        missing=missing,
        map=map,
        keep_hyperparameters=hyperparameters == "keep",
    )
    run = Run(model, optimizers, objects)
    current = run.checkpoint()
    with ExitStack() as stack:
        if isinstance(source, Manager):
            source = stack.enter_context(source.load())
        saved, notes = stack.enter_context(io.opened(source, verify=verify))
        saved = _old_files.without_wrappers(saved, current)
        if policy.optimizer == "carry":
            saved = _old_files.bound(saved, current, bind)
        result, report = pair(current, saved, policy)
        report.notes.extend(notes)
        state = _State(run, current, saved, policy, report)
        states = state.by_keyword()
        require_success(report)
        generators = state.take(GLOBAL_RNG) if GLOBAL_RNG in saved.state else None
        if generators is None:
            report.notes.append("the file holds no random state, so a resume can't be exact")
        rest = state.rest()
        apply(run, current, result, states, generators if global_rng else None)
    for message in report.warnings:
        warn(message)
    return Restored(saved.step, saved.epoch, rest, report)


class _State:
    """Shares the saved state out among the live objects."""

    def __init__(
        self, run: Run, current: Checkpoint, saved: Checkpoint, policy: Policy, report: ResetReport
    ) -> None:
        self._run, self._current, self._saved = run, current, saved
        self._policy, self._report = policy, report
        self._left = dict(saved.state)
        self._device = next((t.device for t in run.weights.values()), torch.device("cpu"))

    def take(self, key: str) -> Any:
        return _tensors.from_tree(self._left.pop(key), ("state", key), self._device)

    def by_keyword(self) -> dict[str, Any]:
        states = {}
        for keyword, (module, _) in self._run.modules.items():
            if module.others:
                states[keyword] = self._module_entries(keyword, module.others)
        for keyword, value in self._run.objects.items():
            if _objects.accessors(value) is None:
                raise UsageError(
                    f"{keyword} is a {type(value).__name__}, which cannot be changed in place; "
                    f"leave it out, and read restore(...).state[{keyword!r}]"
                )
            key = _old_files.state_key(self._left, keyword)
            if key is None:
                self._lack(keyword)
            else:
                states[keyword] = self.take(key)
                if _objects.is_scheduler(value):
                    states[keyword] = self._for_scheduler(keyword, value, states[keyword])
        return states

    def rest(self) -> dict[Any, Any]:
        objects = layout_of(self._saved, ORIGIN).get("objects", ())
        forgotten = [key for key in self._left if key in objects]
        if forgotten and self._run.optimizers and self._policy.optimizer == "carry":
            self._report.warnings.append(f"{some(forgotten)}: saved, but not passed to restore")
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

    def _for_scheduler(self, keyword: str, scheduler: Any, state: Any) -> Any:
        if self._policy.keep_hyperparameters:
            self._report.warnings.append(
                f"{keyword} has its saved learning rates, and may overwrite those that were kept"
            )
        names = [n for n, own in self._run.optimizers.items() if own.live is scheduler.optimizer]
        theirs = counterparts(self._current, self._saved).get(names[0]) if names else None
        if theirs is None or not isinstance(state, dict):
            return state
        groups = self._saved.optimizers[theirs].groups
        group_of = {name: index for index, group in enumerate(groups) for name in group.parameters}
        order = [
            next((group_of[name] for name in group.parameters if name in group_of), index)
            for index, group in enumerate(self._current.optimizers[names[0]].groups)
        ]
        if max(order, default=0) >= len(groups):
            self._report.conflicts.append(
                f"The saved {keyword} lacks a rate for a new group; leave it out."
            )
            return state
        return _objects.with_groups_reordered(state, order, len(groups))
