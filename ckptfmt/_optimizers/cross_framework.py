"""Putting a source's optimizers into the terms of the target's, before the two are paired."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Caution, Conflict, Finding, Remedy, Unplaced
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.roles import PENDING, Role, half_present, role_of
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.variant import SESSION_SETTINGS, Variant
from ckptfmt._optimizers import update_rule
from ckptfmt._optimizers.adaptation import Adaptation, adapt
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._optimizers.error_bound import next_step_error
from ckptfmt._optimizers.table import FRAMEWORKS, RATE_KEYS
from ckptfmt._optimizers.update_rule import Impossible, UpdateRule, family_of
from ckptfmt._optimizers.verdict import Handover
from ckptfmt._rules.steps import Add, Scale, Step, run

_WAYS_OUT = (
    Remedy("starts the target's anew", (option("optimizer", "fresh"),)),
    Remedy("takes the weights alone", (option("optimizer", "ignore"),)),
)
# What Keras's optimizer does, and elsewhere the loop or the chain.
_DONE_OUTSIDE = {
    "clip": ("clipnorm", "global_clipnorm", "clipvalue"),
    "accumulate": ("gradient_accumulation_steps",),
}


@dataclass(frozen=True)
class Translated:
    """A source whose optimizers are in the target's terms, with a verdict on each that was not."""

    checkpoint: Checkpoint
    handovers: list[Handover]
    findings: list[Finding]


def translate(target: Checkpoint, source: Checkpoint) -> Translated:
    """Put each optimizer that comes from another framework into the terms of its counterpart."""
    optimizers = {
        name: _training_all(optimizer, source) for name, optimizer in source.optimizers.items()
    }
    handovers: list[Handover] = []
    findings: list[Finding] = []
    for name, source_name in counterparts(target, source).items():
        ours, theirs = target.optimizers[name], optimizers[source_name]
        frameworks = [own.variant.get("framework") for own in (theirs, ours)]
        is_across = frameworks[0] != frameworks[1] and all(own in FRAMEWORKS for own in frameworks)
        if not is_across or "unbound" in (ours.binding, theirs.binding):
            continue
        names: dict[str, Any] = {
            "optimizer": name,
            "source": frameworks[0],
            "target": frameworks[1],
        }
        try:
            translation = _Translation(ours, theirs, source_name, source.step)
            optimizers[source_name] = translation.optimizer()
            handovers.append(Handover(**names, **translation.verdict()))
            findings += translation.findings
        except Impossible as why:
            handovers.append(Handover(**names, verdict="impossible", conditions=[str(why)]))
            findings.append(Conflict(f"The {handovers[-1]}", _WAYS_OUT))
            # So that the pairing finds nothing more to say of it.
            optimizers[source_name] = ours
    return Translated(replace(source, optimizers=optimizers), handovers, findings)


def _training_all(optimizer: Optimizer, checkpoint: Checkpoint) -> Optimizer:
    """Take an optimizer that names no parameter to train every weight.

    Plain SGD has no slots, so a file with fixed slots doesn't tell what it trains.
    """
    if not Variant.of(optimizer).fixed_slots or optimizer.parameters or len(optimizer.groups) != 1:
        return optimizer
    group = replace(optimizer.groups[0], parameters=list(checkpoint.weights))
    return replace(optimizer, groups=[group])


class _Translation:
    def __init__(self, ours: Optimizer, theirs: Optimizer, name: str, step: int | None) -> None:
        self._ours, self._theirs, self._name = ours, theirs, name
        self.findings: list[Finding] = []
        if family_of(theirs) != family_of(ours):
            raise Impossible(f"it is {theirs.algorithm}, and the target's is {ours.algorithm}")
        if half_present(theirs) or theirs.shared.get("accumulated_batches"):
            raise Impossible("it was saved with half of some state, or in the middle of an update")
        self._step = step if theirs.step is None else theirs.step
        counts = any(
            role_of(theirs, slot) == Role.STEP for own in theirs.slots.values() for slot in own
        )
        if family_of(theirs) in ("adam", "adamax") and (
            self._step is None or (counts and theirs.step is None)
        ):
            raise Impossible(
                "its parameters have no one count of updates, which the bias correction needs"
            )
        self._rule, self._undecayed = self._one_rule()
        self._declared = ours.groups[0].hyperparameters if ours.groups else {}
        framework = ours.variant["framework"]
        for group in ours.groups:
            update_rule.refuse_peculiar(framework, group.hyperparameters)
        self._adapted: Adaptation = adapt(
            self._rule, framework, ours.algorithm or "", self._declared
        )
        self._settings = update_rule.written(self._adapted.rule)

    def _one_rule(self) -> tuple[UpdateRule, list[str]]:
        """The rule of all the groups, and the parameters that it is not to decay."""
        groups = [group for group in self._theirs.groups if group.parameters] or [Group(())]
        rules = [update_rule.read(self._theirs, group.hyperparameters) for group in groups]
        rule = max(rules, key=lambda own: own.weight_decay)
        if any(
            own != replace(rule, weight_decay=own.weight_decay and rule.weight_decay)
            for own in rules
        ):
            raise Impossible("its groups differ in more than whether they have weight decay")
        exempt = [group for group, own in zip(groups, rules, strict=True) if own != rule]
        return rule, [name for group in exempt for name in group.parameters]

    def optimizer(self) -> Optimizer:
        ours, rule = self._ours, self._adapted.rule
        slots = {name: self._slots(name, own) for name, own in self._theirs.slots.items()}
        shared = dict(ours.shared)
        if rule.rate is not None and isinstance(rate := shared.get("learning_rate"), Tensor):
            shared["learning_rate"] = filled(rate.dtype, rate.shape, rule.rate)
        used = {slot for own in slots.values() for slot in own}
        return replace(
            ours,
            groups=self._groups(),
            step=self._step or 0,
            slots={name: own for name, own in slots.items() if own},
            roles={slot: role for role, slot in rule.form.slots.items() if slot in used},
            shared=shared,
            binding=self._theirs.binding,
        )

    def _slots(self, parameter: str, slots: Mapping[str, Any]) -> dict[str, Any]:
        adapted, translated = self._adapted, {}
        for slot, value in slots.items():
            role, flat = role_of(self._theirs, slot) or "", slot_name(self._name, parameter, slot)
            if role in adapted.rule.form.slots and isinstance(value, Tensor):
                scale = adapted.scales.get(role, 1)
                steps: list[Step] = [Scale(scale)] if scale != 1 else []
                steps += [Add(adapted.shifts[role])] if role in adapted.shifts else []
                translated[adapted.rule.form.slots[Role(role)]] = run(steps, [value], flat)[0]
            elif role in PENDING:
                self.findings.append(Unplaced(flat, "gradient", parameter, is_harmless=True))
                self._warn(
                    "the source's gradients stay behind, which matters if it was saved mid-update"
                )
            elif role != Role.STEP and value is not None:
                self.findings.append(
                    Unplaced(flat, role or "accumulator", parameter, is_optimizer_state=True)
                )
        if translated and adapted.rule.framework == "torch" and adapted.rule.algorithm != "sgd":
            translated = {"step": Tensor(np.array(self._step or 0, np.float32)), **translated}
        return translated

    def _groups(self) -> list[Group]:
        """One for each of the target's, with all else that it has."""
        trained, groups = set(self._theirs.parameters), []
        decays = any(group.hyperparameters.get("weight_decay") for group in self._ours.groups)
        for group in self._ours.groups:
            old = group.hyperparameters
            new = update_rule.written(update_rule.without_guesses(self._adapted.rule, old))
            # Keras and optax don't save what they exempted, so an exempt group stays so.
            if not old.get("weight_decay") and (decays or not new.get("weight_decay")):
                new.pop("weight_decay", None)
            if isinstance(old.get(rate := RATE_KEYS[self._adapted.rule.framework]), dict):
                new.pop(rate, None)
            self._point_out(old, new)
            settings = (
                old
                if self._ours.variant.get(SESSION_SETTINGS)
                else {k: new.get(k, v) for k, v in old.items()}
            )
            groups.append(Group([name for name in group.parameters if name in trained], settings))
        others = trained.difference(*(group.parameters for group in groups))
        return [*groups, Group(sorted(others), groups[0].hyperparameters if groups else {})]

    def _point_out(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        differing = [
            f"{key}={_shown(old[key])}, not {_shown(value)}"
            for key, value in new.items()
            if key in old and not _is_near(old[key], value)
        ]
        if differing:
            self._warn(f"the target's optimizer was built with {'; '.join(differing)}")

    def _warn(self, text: str) -> None:
        self.findings.append(Caution(text))

    def verdict(self) -> dict[str, Any]:
        adapted, conditions = self._adapted, list(self._adapted.conditions)
        if self._undecayed:
            conditions.append(
                f"the target exempts {quote_names(self._undecayed)} from weight decay"
            )
        groups = [*self._theirs.groups, *self._ours.groups]
        for verb, keys in _DONE_OUTSIDE.items():
            if any(group.hyperparameters.get(key) for group in groups for key in keys):
                conditions.append(f"both sides {verb} their gradients alike")
        if self._step is None and self._rule.is_scheduled:
            conditions.append(
                "the schedule goes on from the right update, which the source doesn't record"
            )
        error = None if adapted.is_exact else self._error()
        exactness = "conditional" if conditions else "exact"
        return {
            "verdict": exactness if error is None else "approximate",
            "conditions": conditions,
            "error": error,
            "settings": self._settings,
            "steps": adapted.steps,
        }

    def _error(self) -> float:
        errors = [0.0]
        for slots in self._theirs.slots.values():
            by_role = {self._theirs.roles.get(slot, ""): value for slot, value in slots.items()}
            own = {str(role): by_role[role] for role in self._rule.form.slots if role in by_role}
            if own:
                errors.append(next_step_error(self._rule, self._adapted.rule, own, self._step or 0))
        return max(errors) * (1 if self._rule.rate is None else self._rule.rate)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def _is_near(old: Any, new: Any) -> bool:
    """Keras and optax keep their settings in single precision."""
    try:
        return bool(
            np.allclose(np.asarray(old or 0, float), np.asarray(new or 0, float), rtol=1e-6, atol=0)
        )
    except (TypeError, ValueError):
        return False
