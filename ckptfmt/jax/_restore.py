"""`restore` and `resume`, for JAX trees."""

from dataclasses import dataclass
from typing import Any

from ckptfmt._files import io
from ckptfmt._live.arguments import (
    HyperparameterPolicy,
    Keep,
    passed_adapter,
    passed_optimizers,
    restore_options,
)
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.restore import Restored as _Restored
from ckptfmt._live.restore import has_saves, restore_into
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._optimizers.order import ORDER
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap
from ckptfmt._rules.files import RulesLike
from ckptfmt._storage.files import Location
from ckptfmt.jax._run import Run
from ckptfmt.jax.target import JaxTarget


@dataclass(frozen=True)
class Restored(_Restored):
    """What `restore` found.

    Attributes:
        model, optimizer: new trees like their templates.
        state: the same for each keyword, and whatever else was saved.
    """

    model: Any
    optimizer: Any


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
    assume: io.Assume = None,
    global_rng: bool | None = None,
    verify: bool = True,
    **keywords: Any,
) -> Restored:
    """Read a saved run, in any format, into new trees. The templates are not changed.

    Pass templates as the trees were passed to `save`. They may be shapes only, and each new
    array gets its template's sharding. Generators and objects with a `state_dict` are set in place.

    Args:
        source: a path, a URL, a binary file object, a Checkpoint or a Manager.
        optimizers: an optax state, a dict of them, or an nnx optimizer.
        step: the Manager's save to go back to; by default, the one that was made last.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        adapter: a LoRA to merge into the source. A live object of this name is restored as usual.
        keep: the layers that stay as they are, whatever the source has for them: a new head.
        hyperparameters: "keep" leaves those of `optax.inject_hyperparams` as the template has them,
            and "restore" takes the saved ones. By default it restores, and warns of each change.
        assume: the template's algorithm and settings, as for `save`, and the source's "order".
        global_rng: whether to restore the global generators; by default, only with "carry".
    """
    adapter, keywords = passed_adapter(adapter, keywords)
    # A template's parameters have names, so an order can only be the source's.
    of_template = dict(assume or {})
    of_source = {key: of_template.pop(key) for key in assume or {} if key.split(".")[0] == ORDER}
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
        assume=of_source,
    )
    run = Run(model, passed_optimizers(optimizers, optimizer), keywords)
    target = JaxTarget(run, options, of_template)
    restored = restore_into(target, source)
    return Restored(**vars(restored), model=target.model, optimizer=target.optimizer)


def resume(
    manager: Manager, model: Any, optimizers: Any = None, **keywords: Any
) -> Restored | None:
    """Restore from a Manager if it has any save; otherwise change nothing, and return None.

    The arguments are those of `restore`.
    """
    if not has_saves(manager):
        return None
    return restore(manager, model, optimizers, **keywords)
