"""Matching a checkpoint to a live run."""

from typing import Any

from ckptfmt._files import io
from ckptfmt._live.arguments import named_optimizers, optimizers_and_policy
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.restore import (
    NO_RANDOM_STATE,
    HyperparameterPolicy,
    Restored,
    opened,
    restore_policy,
)
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import warn
from ckptfmt._reset.plan import plan
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap
from ckptfmt._reset.report import add_notes, require_success
from ckptfmt._rules.files import RulesLike
from ckptfmt._storage.files import Location
from ckptfmt.torch import _old_files, _sharding
from ckptfmt.torch._apply import apply
from ckptfmt.torch._distributed.group import ranks_of
from ckptfmt.torch._distributed.resizing import excuse_others_tensors, share_of
from ckptfmt.torch._fresh import with_initial_slots
from ckptfmt.torch._run import Run
from ckptfmt.torch._state import SavedState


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
    hyperparameters: HyperparameterPolicy = "restore",
    bind: _old_files.Bind | None = None,
    global_rng: bool | None = None,
    verify: bool = True,
    assume: io.Assume = None,
    process_group: Any = None,
    **objects: Any,
) -> Restored:
    """Put a saved run, in any format, into live objects. After a refusal they are as they were.

    Build every object first, and pass them all as they were passed to `save`.

    Args:
        source: a path, a URL, a binary file object, a Checkpoint, or a Manager for its newest.
        optimizers: an optimizer, or a list or dict of them.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        hyperparameters: "keep" leaves the live learning rate and the like alone.
        bind: for a file without parameter names: "position" pairs slots with the live
            parameters in order, as torch does; "inferred" trusts the names worked out by shape.
        global_rng: whether to restore the global generators; by default, only with "carry".
        process_group: as for `save`. Each rank reads its own part, and all succeed or none.
    """
    optimizers, optimizer = optimizers_and_policy(optimizers, optimizer)
    ranks = ranks_of([model, *objects.values()], optimizers, process_group)
    with ranks.together():
        policy = restore_policy(
            optimizer=optimizer,
            extra=extra,
            missing=missing,
            map=map,
            rules=rules,
            hyperparameters=hyperparameters,
        )
    if global_rng is None:
        global_rng = policy.optimizer == "carry"
    with (
        opened(source, verify=verify, assume=assume, ranks=ranks) as (saved, notes),
        ranks.together() as agree,
    ):
        share = share_of(saved, objects, ranks)
        saved, global_rng = share.checkpoint, global_rng and not share.keeps_rng
        run = Run(model, optimizers, share.objects, None if policy.optimizer == "ignore" else saved)
        current = run.checkpoint()
        if not policy.rules.rules:  # Rules speak of the names as the file has them.
            saved = _old_files.without_wrappers(saved, current)
        if policy.optimizer == "carry":
            saved = _old_files.bound(saved, current, bind)
        result, report = plan(current, saved, policy)
        add_notes(report, notes)
        resumes = policy.optimizer == "carry" and (run.optimizers or objects)
        (report.warnings if resumes else report.notes).extend(share.warnings)
        if policy.optimizer == "fresh":
            result = with_initial_slots(run, current, result, report)
        state = SavedState(run, current, saved, policy, report, keeps_loaders=share.is_resized)
        states, gradients = state.by_keyword(), state.gradients()
        excuse_others_tensors(report, agree({item.name for item in report.extra}))
        require_success(report)
        generators = state.take(GLOBAL_RNG) if GLOBAL_RNG in saved.state else None
        if generators is None and global_rng:
            report.notes.append(NO_RANDOM_STATE)
        rest = state.rest()
        apply(run, current, result, states, gradients, generators if global_rng else None, agree)
    for live in named_optimizers(optimizers).values():
        _sharding.share_settings(live)
    for module, _ in run.modules.values() if policy.optimizer != "ignore" else ():
        _sharding.drop_hidden_gradients(module.live)
    for message in report.warnings:
        warn(message)
    return Restored(saved.step, saved.epoch, rest, report)
