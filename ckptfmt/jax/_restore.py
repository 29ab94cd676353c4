"""From a checkpoint and a template to a live run."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptfmt._files import io
from ckptfmt._live import generators
from ckptfmt._live import restore as restoring
from ckptfmt._live.arguments import optimizers_and_policy
from ckptfmt._live.generators import GLOBAL_RNG, Accessors
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.undo import refusing, undone_on_error
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names, warn
from ckptfmt._reset.plan import plan
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap
from ckptfmt._reset.report import add_notes, require_success
from ckptfmt._rules.files import RulesLike
from ckptfmt._storage.files import Location
from ckptfmt.jax._filling import Filling
from ckptfmt.jax._run import Run
from ckptfmt.jax._template import Template


@dataclass(frozen=True)
class Restored(restoring.Restored):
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
    optimizer: Any = None,
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    rules: RulesLike = None,
    hyperparameters: restoring.HyperparameterPolicy = "restore",
    assume: io.Assume = None,
    global_rng: bool | None = None,
    verify: bool = True,
    **keywords: Any,
) -> Restored:
    """Read a saved run, in any format, into new trees. The templates are not changed.

    Pass templates as the trees were passed to `save`. They may be shapes only, and each new
    array gets its template's sharding. Generators and objects with a `state_dict` are set in place.

    Args:
        source: a path, a binary file object, a Checkpoint, or a Manager for its newest.
        optimizers: an optax state, a dict of them, or an nnx optimizer.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        hyperparameters: "keep" leaves those of `optax.inject_hyperparams` as the template has them.
        assume: the template's algorithm and settings, as for `save`.
        global_rng: whether to restore the global generators; by default, only with "carry".
    """
    optimizers, optimizer = optimizers_and_policy(optimizers, optimizer)
    policy = restoring.restore_policy(
        optimizer=optimizer,
        extra=extra,
        missing=missing,
        map=map,
        rules=rules,
        hyperparameters=hyperparameters,
    )
    carries = policy.optimizer == "carry"
    if global_rng is None:
        global_rng = carries
    run = Run(model, optimizers, keywords)
    with restoring.opened(source, verify=verify, assume=None) as (saved, notes):
        template = Template(run, saved, assume, carries=carries)
        result, report = plan(template.current, template.saved, policy)
        add_notes(report, notes)
        filling = Filling(template, result, policy, report)
        require_success(report)
        new_model, new_optimizer, trees = run.rebuilt(filling.leaves())
        state = run.plain | template.tree.rest()
    if unplaced := [key for key in trees if key in state]:
        report.warnings.append(f"{quote_names(unplaced)}: more was saved than the template has")
    objects = dict(run.objects)
    if global_rng:
        objects[GLOBAL_RNG] = generators.global_state, generators.set_global_state
    _set_in_place(objects, state)
    state.pop(GLOBAL_RNG, None)
    for message in report.warnings:
        warn(message)
    return Restored(saved.step, saved.epoch, state | trees, report, new_model, new_optimizer)


def _set_in_place(objects: Mapping[str, Accessors], state: dict[Any, Any]) -> None:
    """All of them or none. What they take leaves the state."""
    with undone_on_error() as undo:
        for key, (get, put) in objects.items():
            if key in state:
                undo.append(partial(put, copy.deepcopy(get())))
                with refusing(f"the saved state doesn't suit {key}"):
                    put(state.pop(key))
