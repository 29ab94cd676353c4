"""`restore` and `resume`, for a live Keras run."""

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
from ckptfmt.keras._run import Run
from ckptfmt.keras._settings import note_first_rates
from ckptfmt.keras.target import KerasTarget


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
    bind: Literal["position"] | None = None,
    global_rng: bool | None = None,
    verify: bool = True,
    assume: io.Assume = None,
    **objects: Any,
) -> Restored:
    """Put a saved run, in any format, into live objects. After a refusal they are as they were.

    Build and compile the model first. Its optimizer is built here.

    Args:
        source: a path, a URL, a binary file object, a Checkpoint or a Manager.
        optimizers: an optimizer, or a list or dict of them; by default, those the model holds.
        step: the Manager's save to go back to; by default, the one that was made last.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        adapter: a LoRA to merge into the source. A live object of this name is restored as usual.
        keep: the layers that stay as they are, whatever the source has for them: a new head.
        hyperparameters: "keep" leaves the live learning rate and the like alone, and "restore"
            sets the saved ones. By default it sets them, and warns of each that you changed.
        bind: for a Keras file that doesn't tell whose slots it holds: "position" pairs them with
            the live ones in order, as Keras does.
        global_rng: whether to restore the global generators; by default, only with "carry".
    """
    adapter, objects = passed_adapter(adapter, objects)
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
        bind_choices=("position",),
    )
    run = Run(model, passed_optimizers(optimizers, optimizer), objects)
    note_first_rates(model, run.optimizers)
    return restore_into(KerasTarget(run, options), source)


def resume(
    manager: Manager, model: Any, optimizers: Any = None, **keywords: Any
) -> Restored | None:
    """Restore from a Manager if it has any save; otherwise change nothing, and return None.

    The arguments are those of `restore`.
    """
    note_first_rates(model, optimizers, keywords.get("optimizer"))
    if not has_saves(manager):
        return None
    return restore(manager, model, optimizers, **keywords)
