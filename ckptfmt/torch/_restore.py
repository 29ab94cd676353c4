"""`restore` and `resume`, for a live torch run."""

from typing import Any, Literal

from ckptfmt._files import io
from ckptfmt._live.arguments import (
    HyperparameterPolicy,
    Keep,
    passed_adapter,
    passed_optimizers,
    restore_options,
)
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.restore import Restored, has_saves, restore_into
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap
from ckptfmt._rules.files import RulesLike
from ckptfmt._storage.files import Location
from ckptfmt.torch._distributed.group import ranks_of
from ckptfmt.torch.target import TorchTarget


def restore(
    source: Location | Checkpoint | Manager,
    model: Any,
    optimizers: Any = None,
    *,
    step: int | None = None,
    optimizer: Any = None,
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    keep: Keep = (),
    map: NameMap = (),
    rules: RulesLike = None,
    adapter: Any = None,
    hyperparameters: HyperparameterPolicy | None = None,
    bind: Literal["position", "inferred"] | None = None,
    global_rng: bool | None = None,
    verify: bool = True,
    assume: io.Assume = None,
    process_group: Any = None,
    **objects: Any,
) -> Restored:
    """Put a saved run, in any format, into live objects. After a refusal they are as they were.

    Build every object first, and pass them all as they were passed to `save`.

    Args:
        source: a path, a URL, a binary file object, a Checkpoint or a Manager.
        optimizers: an optimizer, or a list or dict of them.
        step: the Manager's save to go back to; by default, the one that was made last.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        adapter: a LoRA to merge into the source. A live object of this name is restored as usual.
        keep: the layers that stay as they are, whatever the source has for them: a new head.
        hyperparameters: "keep" goes on with the live learning rate, schedule and configs, from the
            saved position. "restore" takes the saved ones. So does the default, which warns of
            each one that was changed.
        bind: for a file without parameter names: "position" pairs slots with the live
            parameters in order, as torch does; "inferred" trusts the names worked out by shape.
        global_rng: whether to restore the global generators; by default, only with "carry".
        process_group: as for `save`. Each rank reads its own part, and all succeed or none.
    """
    adapter, objects = passed_adapter(adapter, objects)
    optimizers = passed_optimizers(optimizers, optimizer)
    ranks = ranks_of([model, *objects.values()], optimizers, process_group)
    with ranks.together():
        options = restore_options(
            optimizer=optimizer,
            extra=extra,
            missing=missing,
            keep=keep,
            map=map,
            rules=rules,
            adapter=adapter,
            hyperparameters=hyperparameters,
            step=step,
            global_rng=global_rng,
            verify=verify,
            assume=assume,
            bind=bind,
            bind_choices=("position", "inferred"),
        )
    return restore_into(TorchTarget(model, optimizers, objects, options, ranks), source)


def resume(
    manager: Manager, model: Any, optimizers: Any = None, **keywords: Any
) -> Restored | None:
    """Restore from a Manager if it has any save; otherwise change nothing, and return None.

    The arguments are those of `restore`.
    """
    passed = passed_optimizers(optimizers, keywords.get("optimizer"))
    ranks = ranks_of([model, *keywords.values()], passed, keywords.get("process_group"))
    if not has_saves(manager, ranks):
        return None
    return restore(manager, model, optimizers, **keywords)
