"""A live Keras run as the target of a reset."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

from ckptfmt._frameworks.keras.algorithms import KERAS
from ckptfmt._frameworks.keras.optimizers import RATE
from ckptfmt._live.arguments import RestoreOptions
from ckptfmt._live.filler import Filler, set_state, suiting
from ckptfmt._live.restore import LiveTarget
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.findings import Caution, Finding
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.variant import Variant
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.target import Plan, View
from ckptfmt._reset.undo import Undo
from ckptfmt.keras import _optimizer_build, _positions, _rng, _settings
from ckptfmt.keras._objects import KINDS, variable_accessors
from ckptfmt.keras._optimizer_update import OptimizerUpdate, plan_update
from ckptfmt.keras._optimizers import LiveOptimizer
from ckptfmt.keras._run import Run
from ckptfmt.keras._state import NewState, pair_state
from ckptfmt.keras._variables import Writes, assign, distinct


class KerasTarget(LiveTarget):
    """The arguments of `restore`. All values are read into memory before any is assigned."""

    def __init__(self, run: Run, options: RestoreOptions) -> None:
        super().__init__(options)
        self._run = run
        # The optimizers that are paired; and those that start anew, each with an unbuilt twin.
        self._optimizers: dict[str, LiveOptimizer] = {}
        self._twins: list[tuple[Any, Any]] = []
        self._updates: list[OptimizerUpdate] = []
        self._state = NewState()
        # The optimizers that take the saved settings, each with the source and its name there.
        self._heirs: list[tuple[Any, Checkpoint, str]] = []
        self._values: list[tuple[Any, Array]] = []

    @classmethod
    def of_model(cls, model: Any, policy: Policy) -> Self:
        """Make the target of `reset_weights`."""
        return cls(Run(model, None, {}), RestoreOptions(policy=policy, moves_state=False))

    @property
    def trains(self) -> bool:
        return bool(self._run.optimizers)

    def view(self, source: Checkpoint, undo: Undo) -> View:
        run, policy = self._run, self.options.policy
        undo.append(partial(_rng.set_global_generators, _rng.global_generators()))
        findings: list[Finding] = []
        if not (policy.rules.rules or policy.map):  # They speak of the names as the file has them.
            classes = {name for model in run.models.values() for name in model.classes}
            source, findings = _positions.renumbered(source, run.checkpoint({}), classes)
        if self.options.carries:
            _build_optimizers(run, source, undo)
        if policy.optimizer == "fresh":
            built = {name: live for name, live in run.optimizers.items() if live.built}
            self._twins = [
                (live, _optimizer_build.unbuilt_twin(name, live)) for name, live in built.items()
            ]
        else:
            self._optimizers = run.open_optimizers()
        target = run.checkpoint(self._optimizers)
        if self.options.carries and policy.bind.chosen == "position":
            source = self._with_variables_grouped(source, target)
        # A rate is a variable only where it is no schedule, so it is judged as a hyperparameter.
        names = (*target.optimizers, *source.optimizers)
        rates = {f"optimizers/{name}/shared/{RATE}" for name in names}
        return View(target, source, optional=rates, findings=findings)

    def _with_variables_grouped(self, source: Checkpoint, target: Checkpoint) -> Checkpoint:
        optimizers = dict(source.optimizers)
        for target_name, source_name in counterparts(target, source).items():
            saved, live = optimizers[source_name], self._optimizers[target_name]
            is_of_keras = Variant.of(saved).framework == KERAS.name
            if is_of_keras and _positions.is_variable_list(saved, live):
                optimizers[source_name] = _positions.grouped_like(saved, live)
        return replace(source, optimizers=optimizers)

    def prepare(self, plan: Plan) -> list[Finding]:
        findings: list[Finding] = []
        keep = self.options.policy.keep_hyperparameters
        self._updates = []
        for name, optimizer in self._optimizers.items():
            new = plan.result.optimizers[name]
            if new is not optimizer.view:
                update, update_findings = plan_update(optimizer, new, keep_hyperparameters=keep)
                self._updates.append(update)
                findings += update_findings
        if self.options.tells_of_changes and self.options.carries:
            findings += self._changed_settings(plan)
        if self.options.moves_state:
            self._state, state_findings = pair_state(self._run, plan.view.source, self.options)
            self.rest = self._state.rest
            findings += state_findings
        return findings

    def _changed_settings(self, plan: Plan) -> list[Finding]:
        findings: list[Finding] = []
        source_names = counterparts(plan.view.target, plan.source)
        for update in self._updates:
            name = source_names.get(update.optimizer.name)
            # A hand-over from another framework has a report of its own.
            if name and Variant.of(plan.source.optimizers[name]).framework == KERAS.name:
                findings += _settings.changed(update, plan.view.source, name)
                self._heirs.append((update.optimizer.inner, plan.view.source, name))
        return findings

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        run, state = self._run, self._state
        writes = [(value, run.weights[name]) for name, value in plan.changed_weights().items()]
        writes += [write for update in self._updates for write in update.writes]
        self._values = _read(writes)
        Filler(KINDS, undo).fill_all(run.objects, state.objects)
        with suiting("the model's seeds and metrics"):
            accessors = variable_accessors([variable for variable, _ in state.variables])
            set_state(accessors, [value for _, value in state.variables], undo)
        cautions = [caution for update in self._updates for caution in update.set_attributes(undo)]
        if state.generators is not None:  # Last, since all else may draw from them.
            with suiting("the global generators"):
                _rng.set_global_generators(state.generators)
        return cautions

    def commit(self) -> None:
        _assign_all(self._values)
        for optimizer, twin in self._twins:
            _assign_all(_read(_optimizer_build.initial_values(optimizer, twin)))
        for heir in self._heirs:
            _settings.inherit_first_rate(*heir)
        has_new_settings = any(update.settings for update in self._updates)
        for model in self._run.models.values():
            model.refresh(has_new_settings=has_new_settings)


def _read(writes: Writes) -> list[tuple[Any, Array]]:
    """Read each variable's new value. The source may be damaged, or be these very variables."""
    by_variable = {id(variable): (variable, value) for value, variable in writes}
    return [
        (variable, value.numpy().reshape(variable.shape).astype(variable.dtype, copy=False))
        for variable, value in by_variable.values()
    ]


def _assign_all(values: list[tuple[Any, Array]]) -> None:
    """Assign the values, and empty their list on the way, so that no second copy piles up."""
    while values:
        variable, array = values.pop()
        assign(variable, array)


def _build_optimizers(run: Run, source: Checkpoint, undo: Undo) -> None:
    """Have each optimizer make its slots, which Keras does only at the first step."""
    unbuilt = {name: live for name, live in run.optimizers.items() if not live.built}
    if not unbuilt:
        return
    source_names = counterparts(run.checkpoint(run.open_optimizers()), source)
    for name, optimizer in unbuilt.items():
        saved = source.optimizers[source_names[name]] if name in source_names else None
        was_saved_unbuilt = saved is not None and not saved.parameters and not saved.step
        if not was_saved_unbuilt:
            _optimizer_build.build(optimizer, _trained_variables(run, name, saved), undo)


def _trained_variables(run: Run, name: str, saved: Optimizer | None) -> list[Any]:
    """Return the variables that an unbuilt optimizer is going to train."""
    models = [model.live for model in run.models.values()]
    for model in models:
        if getattr(model, "optimizer", None) is run.optimizers[name]:
            return list(model.trainable_variables)
    if len(run.optimizers) == 1:
        # A model's own order is the one that a training loop will use.
        in_order = [variable for model in models for variable in model.trainable_variables]
        variables = [*in_order, *run.weights.values()]
        return distinct(variable for variable in variables if variable.trainable)
    if saved is None:
        return []
    if saved.parameters and all(parameter in run.weights for parameter in saved.parameters):
        return [run.weights[parameter] for parameter in saved.parameters]
    raise RefusedError(
        f"it is not known which weights optimizer {name!r} trains; call its build(variables) first"
    )
