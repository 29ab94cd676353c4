"""Pairing a checkpoint's state with a live torch run: its objects, modules and gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ckptfmt._frameworks.registry import framework_of
from ckptfmt._live import configs
from ckptfmt._live.arguments import RestoreOptions
from ckptfmt._live.changed_settings import BUILT_WITH, listed, put_back
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.state import absent_state, check_fillable, share_out
from ckptfmt._model.checkpoint import layout_of
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Assignment, Caution, Conflict, Finding, Remedy, Unfilled
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._reset.target import Plan
from ckptfmt.torch import _gradients, _plateaus, _schedulers, _settings, _tensors, _wrappers
from ckptfmt.torch._capture import ORIGIN
from ckptfmt.torch._loader import is_loader
from ckptfmt.torch._objects import KINDS
from ckptfmt.torch._run import Run
from ckptfmt.torch._saved_names import spellings

# How many models an AveragedModel has averaged.
_COUNT = "n_averaged"


@dataclass(frozen=True)
class NewState:
    """What a restore sets besides weights and optimizers, as torch's own values.

    Attributes:
        objects: keyword → the object's state.
        module_entries: keyword → the entries of a module's state dict that are no weights.
        gradients: weight name → its gradient or None, for those that no optimizer sets.
        generators: the state of the global generators, if they are to be set.
        advances: schedulers that keep their settings, each with the steps that it is behind.
        rates: optimizers that keep their settings, each with the rates that plateaus have led to.
        built_with: optimizers that take the saved settings, each with the saved run's first ones.
        rest: what goes back to the caller.
    """

    objects: Mapping[str, Any] = field(default_factory=dict)
    module_entries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    gradients: Mapping[str, Any] = field(default_factory=dict)
    generators: Mapping[str, Any] | None = None
    advances: Sequence[tuple[Any, int]] = ()
    rates: Sequence[tuple[Any, Sequence[float]]] = ()
    built_with: Sequence[tuple[Any, Mapping[str, Any]]] = ()
    rest: dict[Any, Any] = field(default_factory=dict)


def pair_state(
    run: Run, plan: Plan, options: RestoreOptions, *, trains: bool, keeps_loaders: bool
) -> tuple[NewState, list[Finding]]:
    """Return the state that a run is to get, and what was found.

    Args:
        trains: whether the run has an optimizer.
        keeps_loaders: whether data loaders keep their position, as the saved one means nothing.
    """
    return _StatePairing(run, plan, options, keeps_loaders).result(trains)


class _StatePairing:
    """Hands out each entry of the saved state once, and gathers the findings."""

    def __init__(self, run: Run, plan: Plan, options: RestoreOptions, keeps_loaders: bool) -> None:
        self._run, self._plan, self._options = run, plan, options
        self._keeps_loaders = keeps_loaders
        self._saved = plan.view.source.state
        self._device = next((weight.device for weight in run.weights.values()), torch.device("cpu"))
        self._source_names = {
            finding.target: finding.source
            for finding in plan.findings
            if isinstance(finding, Assignment)
        }
        self._unclaimed: dict[Any, Any] = {}
        self._advances: list[tuple[Any, int]] = []
        self._rates: list[tuple[Any, Sequence[float]]] = []
        self._built_with: list[tuple[Any, Mapping[str, Any]]] = []
        self._findings: list[Finding] = []

    def result(self, trains: bool) -> tuple[NewState, list[Finding]]:
        run = self._run
        constants = [keyword for keyword in run.objects if self._is_saved_constant(keyword)]
        check_fillable({k: v for k, v in run.objects.items() if k not in constants}, KINDS)
        shares = share_out(
            self._plan.view.source,
            self._restored_keywords(),
            self._options,
            origin=ORIGIN,
            trains=trains,
            spellings=spellings,
        )
        self._findings += shares.findings
        self._unclaimed = {key: self._saved[key] for key in shares.unclaimed}
        objects: dict[str, Any] = {}
        for keyword, key in shares.keys.items():
            live = run.objects[keyword]
            if keyword in constants or self._holds_settings(keyword):
                objects |= self._settings(keyword, key)
            else:
                adapt = partial(self._adapted, keyword)
                objects[keyword] = KINDS.adapted(live, self._read(key), adapt)
        if self._options.tells_of_changes and self._options.carries:
            self._findings += self._changed_optimizers()
        module_entries = {keyword: self._module_entries(keyword) for keyword in run.modules}
        gradients = self._gradients()
        generators = self._read(GLOBAL_RNG) if shares.sets_generators else None
        rest = _tensors.from_tree(self._unclaimed, ("state",), self._device, keep_records=True)
        state = NewState(
            objects,
            module_entries,
            gradients,
            generators,
            self._advances,
            self._rates,
            self._built_with,
            rest,
        )
        return state, self._findings

    def _is_saved_constant(self, keyword: str) -> bool:
        """Tell whether a value that can't be changed may be passed all the same, as to `save`."""
        live = self._run.objects[keyword]
        if KINDS.can_fill(live) or keyword not in self._saved:
            return False
        return configs.is_config(live) or not _settings.of_config(live, self._read_config(keyword))

    def _holds_settings(self, keyword: str) -> bool:
        live = self._run.objects[keyword]
        return configs.holds_settings(keyword, live) and not KINDS.stateful_in(live)

    def _read_config(self, key: str) -> Any:
        return _tensors.from_tree(self._saved[key], ("state", key), self._device, keep_records=True)

    def _settings(self, keyword: str, key: str) -> dict[str, Any]:
        """Return the state that a config is to take, if any, and tell how the two differ."""
        live, saved = self._run.objects[keyword], self._read_config(key)
        keeps = self._options.policy.keep_hyperparameters
        if keeps or type(live) is not dict:
            self._unclaimed[key] = self._saved[key]
        changes = _settings.of_config(live, saved)
        if keeps or not changes:
            return {}
        if not KINDS.can_fill(live):
            reason = f"{keyword} can't be changed, and stays: {listed(changes)}"
            self._findings.append(Caution(reason))
            return {}
        if self._options.tells_of_changes:
            self._findings += put_back(keyword, changes)
        return {keyword: saved}

    def _changed_optimizers(self) -> list[Finding]:
        """Warn of the optimizers' settings that were changed, and are put back."""
        target, source = self._plan.view.target, self._plan.source
        built_with = layout_of(self._plan.view.source, ORIGIN).get(BUILT_WITH, {})
        schedulers = KINDS.stateful_in(self._run.objects)
        findings = []
        for name, source_name in counterparts(target, source).items():
            # A hand-over from another framework has a report of its own.
            if name not in self._run.optimizers or framework_of(
                source.optimizers[source_name]
            ) is not framework_of(target.optimizers[name]):
                continue
            live = self._run.optimizers[name].live
            at_first = dict(built_with.get(source_name, {}))
            if at_first:  # Or the next resume would take the changed settings for the first.
                self._built_with.append((live, dict(at_first)))
            new = self._plan.result.optimizers[name]
            rates = [_settings.number(group.hyperparameters.get("lr")) for group in new.groups]
            for scheduler in filter(_schedulers.follows_metric, schedulers):
                plateau, first = _schedulers.unwrapped(scheduler), live.param_groups[0].get("lr")
                if _schedulers.drives(plateau, live) and _plateaus.leads(plateau, first, rates[0]):
                    at_first.setdefault("lr", first)
            changes = _settings.of_optimizer(target.optimizers[name], new, at_first)
            findings += put_back(f"optimizer {name!r}", changes)
        return findings

    def _read(self, key: str) -> Any:
        return _tensors.from_tree(self._saved[key], ("state", key), self._device)

    def _claim(self, key: str) -> Any:
        del self._unclaimed[key]
        return self._read(key)

    def _restored_keywords(self) -> list[str]:
        """Return the objects to restore. An optimizer among them goes by the optimizer policy."""
        keywords = []
        for keyword, value in self._run.objects.items():
            if self._options.carries or not _wrappers.is_optimizer(value):
                keywords.append(keyword)
                continue
            self._findings.append(Unfilled(f"state/{keyword}", "state", is_harmless=True))
            has_state = any(layer.state for layer in _wrappers.layers(value))
            if has_state and self._options.policy.optimizer == "fresh":
                reason = f"The initial state of {keyword} is not known"
                self._findings.append(Conflict(reason, (Remedy("build it after the restore"),)))
        return keywords

    def _module_entries(self, keyword: str) -> dict[str, Any]:
        """Return the saved values of a module's entries that are no dense tensors."""
        module, _ = self._run.modules[keyword]
        wanted = module.others
        if keyword in self._run.averages and self._options.policy.optimizer == "fresh":
            return {_COUNT: torch.zeros_like(wanted[_COUNT])} if _COUNT in wanted else {}
        if not wanted:
            return {}
        key = next((key for key in spellings(keyword) if key in self._unclaimed), None)
        if key is not None and isinstance(self._saved[key], dict):
            saved = self._claim(key)
        else:  # The file is a bare state dict.
            saved = {name: self._claim(name) for name in wanted if name in self._unclaimed}
        self._findings += absent_state([f"{keyword}/{n}" for n in wanted if n not in saved])
        return {name: saved[name] for name in wanted if name in saved}

    def _gradients(self) -> dict[str, Any]:
        saved = self._unclaimed.pop(_gradients.KEY, {})
        if not self._options.carries:
            return {}
        source_names = {
            name: self._source_names[name]
            for name in self._run.weights
            if name in self._source_names
        }
        if unplaced := sorted(saved.keys() - source_names.values()):
            self._findings.append(
                Caution(f"the saved gradients of {quote_names(unplaced)} have no place")
            )
        cleared = {name: None for name in self._run.loose_parameters() if name in source_names}
        return cleared | {name: saved[old] for name, old in source_names.items() if old in saved}

    def _adapted(self, keyword: str, value: Any, state: Any) -> Any:
        """Fit the saved state of a loader or a scheduler to the run as it is now."""
        if self._keeps_loaders and is_loader(value):
            return KINDS.state_of(value)
        driven = [
            name
            for name, optimizer in self._run.optimizers.items()
            if _schedulers.drives(value, optimizer.live)
        ]
        keeps = self._options.policy.keep_hyperparameters
        if keeps and driven and _schedulers.follows_metric(value):
            return self._after_plateaus(keyword, value, state, driven[0])
        if keeps and driven and (steps := _schedulers.steps_behind(value, state)) is not None:
            self._advances.append((value, steps))
            return value.state_dict()
        if keeps and (driven or _wrappers.is_optimizer(value)):
            self._findings.append(
                Caution(
                    f"{keyword} has its saved learning rates, and may overwrite those that were "
                    "kept"
                )
            )
        if not driven or not isinstance(state, dict):
            return state
        state = self._for_live_groups(keyword, value, state, driven[0])
        if self._options.tells_of_changes:
            changes = _settings.of_scheduler(value, value.state_dict(), state)
            self._findings += put_back(keyword, changes)
        return state

    def _after_plateaus(
        self, keyword: str, scheduler: Any, state: dict[Any, Any], optimizer: str
    ) -> dict[Any, Any]:
        """Return a kept ReduceLROnPlateau's state, and lower the kept rates as the saved were."""
        progress = _schedulers.at_saved_progress(scheduler, state)
        source = self._plan.source
        source_name = counterparts(self._plan.view.target, source).get(optimizer)
        if source_name is None or not self._options.carries:
            return progress
        plateau, groups = _schedulers.unwrapped(scheduler), source.optimizers[source_name].groups
        order = self._group_order(optimizer, source_name)
        saved = [_settings.number(group.hyperparameters.get("lr")) for group in groups]
        known = [rate for n in order if n < len(saved) and (rate := saved[n]) is not None]
        built_with = layout_of(self._plan.view.source, ORIGIN).get(BUILT_WITH, {})
        at_first = _settings.number(built_with.get(source_name, {}).get("lr"))
        is_whole = len(known) == len(order)
        rates = _plateaus.lowered_rates(plateau, known, at_first) if is_whole else None
        if rates is None:
            reason = (
                f"how far {keyword} had lowered the learning rates is not known, so they stay as "
                f"they are here; the saved ones are {known}"
            )
            self._findings.append(Caution(reason))
            return progress
        self._rates.append((plateau.optimizer, rates))
        return {**progress, "_last_lr": rates}

    def _for_live_groups(
        self, keyword: str, scheduler: Any, state: dict[Any, Any], optimizer: str
    ) -> dict[Any, Any]:
        """Put a scheduler's saved rates into the order of the live optimizer's groups."""
        target, source = self._plan.view.target, self._plan.source
        source_name = counterparts(target, source).get(optimizer)
        if source_name is None:
            return state
        order = self._group_order(optimizer, source_name)
        saved_groups = len(source.optimizers[source_name].groups)
        state, findings = _schedulers.for_groups(keyword, scheduler, state, order, saved_groups)
        self._findings += findings
        return state

    def _group_order(self, optimizer: str, source_name: str) -> list[int]:
        """Return the number that each of a live optimizer's groups had in the saved one."""
        target, saved_groups = (
            self._plan.view.target,
            self._plan.source.optimizers[source_name].groups,
        )
        group_of = {
            parameter: index
            for index, group in enumerate(saved_groups)
            for parameter in group.parameters
        }
        order = []
        for index, group in enumerate(target.optimizers[optimizer].groups):
            owners = map(self._source_names.get, group.parameters)
            order.append(next((group_of[name] for name in owners if name in group_of), index))
        return order
