"""Matching a checkpoint to a live run, and changing the run whole or not at all."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from ckptfmt._files import io
from ckptfmt._frameworks.keras.optimizers import RATE
from ckptfmt._live.arguments import optimizers_and_policy
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.restore import HyperparameterPolicy, Restored, opened, restore_policy
from ckptfmt._live.undo import Undo, undone_on_error
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError, warn
from ckptfmt._optimizers.transfer import counterparts
from ckptfmt._reset.plan import plan
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, Policy
from ckptfmt._reset.report import ResetReport, add_notes, excuse, require_success
from ckptfmt._rules.files import RulesLike
from ckptfmt._storage.files import Location
from ckptfmt.keras import _aligning, _building, _loading, _rng
from ckptfmt.keras._optimizers import LiveOptimizer
from ckptfmt.keras._run import Run
from ckptfmt.keras._state import SavedState
from ckptfmt.keras._variables import distinct, write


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
    bind: Literal["position"] | None = None,
    global_rng: bool | None = None,
    verify: bool = True,
    assume: io.Assume = None,
    **objects: Any,
) -> Restored:
    """Put a saved run, in any format, into live objects. After a refusal they are as they were.

    Build and compile the model first. Its optimizer is built here.

    Args:
        source: a path, a binary file object, a Checkpoint, or a Manager for its newest.
        optimizers: an optimizer, or a list or dict of them; by default, those the model holds.
        optimizer: "carry" (the default), "ignore" or "fresh", as for `ckptfmt.reset`. The
            optimizer itself may be passed by this name too, as it is to `save`.
        extra, missing, map, rules: as for `ckptfmt.reset`.
        hyperparameters: "keep" leaves the live learning rate and the like alone.
        bind: for a Keras file that doesn't tell whose slots it holds: "position" pairs them with
            the live ones in order, as Keras does.
        global_rng: whether to restore the global generators; by default, only with "carry".
    """
    optimizers, optimizer = optimizers_and_policy(optimizers, optimizer)
    if bind not in (None, "position"):
        raise UsageError(f"bind is {bind!r}, not 'position' or None")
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
    run = Run(model, optimizers, objects)
    with opened(source, verify=verify, assume=assume) as (saved, notes), undone_on_error() as undo:
        change = _Change(run, saved, notes, policy, undo, by_position=bind is not None)
        state = SavedState(run, saved, policy, global_rng, change.report)
        require_success(change.report)
        state.load(undo)
        change.apply(undo)
    for message in change.report.warnings:
        warn(message)
    return Restored(saved.step, saved.epoch, state.rest, change.report)


def reset_model(model: Any, source: Checkpoint, notes: list[str], policy: Policy) -> ResetReport:
    """For `reset_weights`: a restore that moves no state."""
    with undone_on_error() as undo:
        change = _Change(Run(model, None, {}), source, notes, policy, undo, by_position=False)
        require_success(change.report)
        change.apply(undo)
    return change.report


class _Change:
    """What becomes of a run's weights and optimizers."""

    def __init__(
        self,
        run: Run,
        saved: Checkpoint,
        notes: list[str],
        policy: Policy,
        undo: Undo,
        *,
        by_position: bool,
    ) -> None:
        self._run, notes = run, list(notes)
        undo.append(partial(_rng.set_global_generators, _rng.global_generators()))
        if not (policy.rules.rules or policy.map):  # They speak of the names as the file has them.
            classes = {name for model in run.models.values() for name in model.classes}
            saved = _aligning.renumbered(saved, run.checkpoint({}), classes, notes)
        self._twins = [
            (own, _building.unbuilt_twin(name, own))
            for name, own in run.optimizers.items()
            if policy.optimizer == "fresh" and own.built
        ]
        if policy.optimizer == "carry":
            _build_optimizers(run, saved, undo)
        live = {} if policy.optimizer == "fresh" else run.open_optimizers()
        current = run.checkpoint(live)
        if policy.optimizer == "carry":
            saved = _bound(saved, current, live, by_position)
        result, self.report = plan(current, saved, policy)
        add_notes(self.report, notes)
        _excuse_rates(self.report, current, saved)
        self._loadings = [
            _loading.Loading(own, result.optimizers[name], policy.keep_hyperparameters, self.report)
            for name, own in live.items()
            if result.optimizers[name] is not own.view
        ]
        self._writes = [
            (tensor, run.weights[name])
            for name, tensor in result.weights.items()
            if tensor is not current.weights[name]
        ]

    def apply(self, undo: Undo) -> None:
        for loading in self._loadings:
            loading.set_attributes(undo)
        write([*self._writes, *(pair for loading in self._loadings for pair in loading.writes)])
        for optimizer, twin in self._twins:
            write(_building.initial_values(optimizer, twin))
        for model in self._run.models.values():
            model.refresh(has_new_settings=any(loading.settings for loading in self._loadings))


def _build_optimizers(run: Run, saved: Checkpoint, undo: Undo) -> None:
    """Keras makes the slots at the first step, and until then has nowhere to put them."""
    unbuilt = {name: own for name, own in run.optimizers.items() if not own.built}
    sources = counterparts(run.checkpoint(run.open_optimizers()), saved) if unbuilt else {}
    models = [model.live for model in run.models.values()]
    for name, optimizer in unbuilt.items():
        theirs = saved.optimizers.get(sources.get(name, ""))
        if theirs is not None and not theirs.parameters and not theirs.step:
            continue  # It was saved before it was built.
        compiled = [model for model in models if getattr(model, "optimizer", None) is optimizer]
        named = theirs.parameters if theirs is not None else []
        if compiled:
            parameters = compiled[0].trainable_variables
        elif len(run.optimizers) == 1:
            # A model's own order is the one that a training loop will use.
            listed = [*(v for m in models for v in m.trainable_variables), *run.weights.values()]
            parameters = distinct(variable for variable in listed if variable.trainable)
        elif theirs is None or (named and all(parameter in run.weights for parameter in named)):
            parameters = [run.weights[parameter] for parameter in named]
        else:
            raise RefusedError(
                f"it is not known which weights optimizer {name!r} trains; call its "
                "build(variables) first"
            )
        _building.build(optimizer, parameters, undo)


def _bound(
    saved: Checkpoint, current: Checkpoint, live: Mapping[str, LiveOptimizer], by_position: bool
) -> Checkpoint:
    optimizers = dict(saved.optimizers)
    for name, source in counterparts(current, saved).items():
        theirs = optimizers[source]
        if theirs.variant.get("framework") != "keras" or theirs.binding != "unbound":
            continue
        if not by_position:
            raise RefusedError(
                f"the file doesn't tell which weight each slot of optimizer {source!r} belongs to. "
                'If the model is built as it was then, restore(..., bind="position") pairs them '
                'in order, as Keras does; optimizer="fresh" takes the weights alone'
            )
        optimizers[source] = _aligning.bound_by_position(theirs, live[name])
    return replace(saved, optimizers=optimizers)


def _excuse_rates(report: ResetReport, current: Checkpoint, saved: Checkpoint) -> None:
    """A rate is a variable only where it is no schedule, so it is judged as a hyperparameter."""
    rates = {f"optimizers/{n}/shared/{RATE}" for n in (*current.optimizers, *saved.optimizers)}
    excuse(report, extra=rates.__contains__, missing=rates.__contains__)
