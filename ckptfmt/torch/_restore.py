"""Matching a checkpoint to a live run."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, cast

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, warn
from ckptfmt._ops import io
from ckptfmt._ops.manager.folder import Manager
from ckptfmt._ops.reset.account import ResetReport, require_success
from ckptfmt._ops.reset.planning import plan
from ckptfmt._ops.reset.policy import ExtraPolicy, MissingPolicy, NameMap, Policy
from ckptfmt._ops.rules.files import RulesLike, as_rules
from ckptfmt._storage.files import Location
from ckptfmt.torch import _old_files
from ckptfmt.torch._apply import apply
from ckptfmt.torch._capture import GLOBAL_RNG
from ckptfmt.torch._fresh import with_initial_slots
from ckptfmt.torch._run import Run
from ckptfmt.torch._state import SavedState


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
    rules: RulesLike = None,
    hyperparameters: Literal["restore", "keep"] = "restore",
    bind: _old_files.Bind | None = None,
    global_rng: bool | None = None,
    verify: bool = True,
    assume: io.Assume = None,
    **objects: Any,
) -> Restored:
    """Put a saved run, in any format, into live objects. After a refusal they are as they were.

    Build every object first, and pass them all as they were passed to `save`.

    Args:
        source: a path, a binary file object, a Checkpoint, or a Manager for its newest.
        optimizers: an optimizer, or a list or dict of them.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        hyperparameters: "keep" leaves the live learning rate and the like alone.
        bind: for a file without parameter names: "position" pairs slots with the live
            parameters in order, as torch does; "inferred" trusts the names worked out by shape.
        global_rng: whether to restore the global generators; by default, only with "carry".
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
        rules=as_rules(rules),
        keep_hyperparameters=hyperparameters == "keep",
        carry_averages=True,
    )
    if global_rng is None:
        global_rng = policy.optimizer == "carry"
    with ExitStack() as stack:
        if isinstance(source, Manager):
            source = stack.enter_context(source.load())
        saved, notes = stack.enter_context(io.opened(source, verify=verify, assume=assume))
        run = Run(model, optimizers, objects, None if policy.optimizer == "ignore" else saved)
        current = run.checkpoint()
        if not policy.rules.rules:  # Rules speak of the names as the file has them.
            saved = _old_files.without_wrappers(saved, current)
        if policy.optimizer == "carry":
            saved = _old_files.bound(saved, current, bind)
        result, report = plan(current, saved, policy)
        report.notes.extend(notes)
        if policy.optimizer == "fresh":
            result = with_initial_slots(run, current, result, report)
        state = SavedState(run, current, saved, policy, report)
        states, gradients = state.by_keyword(), state.gradients()
        require_success(report)
        generators = state.take(GLOBAL_RNG) if GLOBAL_RNG in saved.state else None
        if generators is None and global_rng:
            report.notes.append("the file holds no random state, so a resume can't be exact")
        rest = state.rest()
        apply(run, current, result, states, gradients, generators if global_rng else None)
    for message in report.warnings:
        warn(message)
    return Restored(saved.step, saved.epoch, rest, report)
