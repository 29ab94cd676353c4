"""One optimizer's hand-over: its slots and settings in another framework's terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptfmt._frameworks.algorithms import half_present
from ckptfmt._frameworks.forms import Impossible, UpdateRule
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Caution, Finding, Unplaced
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.variant import Variant
from ckptfmt._optimizers.adaptation import adapt
from ckptfmt._optimizers.error_bound import next_step_error
from ckptfmt._optimizers.update_rule import Implementation
from ckptfmt._optimizers.verdict import Handover
from ckptfmt._rules.steps import Add, Scale, Step, run

# A slot that was worked out over many updates may be off by this many roundings.
_ROUNDINGS = 8


@dataclass(frozen=True)
class HandedOver:
    """The source's optimizer in the target's terms, the verdict on it, and all else to report."""

    optimizer: Optimizer
    verdict: Handover
    findings: list[Finding]


def hand_over(
    target: Optimizer, source: Optimizer, name: str, source_name: str, step: int | None
) -> HandedOver:
    """Translate the source's optimizer for the target's, or raise Impossible.

    `name` is the target's, and `step` serves if the source's optimizer doesn't count updates.
    """
    translation = _Translation(target, source, step)
    findings = [*translation.slots_left(source_name), *translation.cautions()]
    return HandedOver(translation.optimizer(source_name), translation.verdict(name), findings)


class _Translation:
    """Two optimizers, the rule that the source follows, and the target's nearest to it."""

    def __init__(self, target: Optimizer, source: Optimizer, step: int | None) -> None:
        self._target, self._source = target, source
        self._source_kind = Implementation.of(source)
        self._target_kind = Implementation.of(target)
        self._algorithm = self._source_kind.algorithm
        if self._algorithm is not self._target_kind.algorithm:
            raise Impossible(f"it is {source.algorithm}, and the target's is {target.algorithm}")
        known_step = step if source.step is None else source.step
        self._is_step_known = known_step is not None
        self._step = 0 if known_step is None else known_step
        self._check_state()
        self._source_rule, self._undecayed = self._one_rule()
        for group in target.groups:
            self._target_kind.check(group.hyperparameters)
        declared = target.groups[0].hyperparameters if target.groups else {}
        self._adapted = adapt(
            self._source_rule, self._source_kind, self._target_kind, declared, self._step
        )
        self._likely_rule = self._target_kind.without_guesses(self._adapted.rule, declared)
        self._check_implied_slots()

    def _source_slots(self) -> Iterator[tuple[str, str, str | None, Any]]:
        """Yield the parameter, name, role and value of each of the source's slots."""
        for parameter, slots in self._source.slots.items():
            for slot, value in slots.items():
                yield parameter, slot, role_of(self._source, slot), value

    def _check_state(self) -> None:
        """Refuse a source that is not between two updates, or at no one known update."""
        source = self._source
        pending_key = self._source_kind.framework.pending_batches_key
        if half_present(source) or (pending_key is not None and source.shared.get(pending_key)):
            raise Impossible("it was saved with half of some state, or in the middle of an update")
        has_counts = any(role == Role.STEP for _, _, role, _ in self._source_slots())
        counts_differ = has_counts and source.step is None
        if self._algorithm.needs_count and (counts_differ or not self._is_step_known):
            raise Impossible(
                "its parameters have no one count of updates, which the bias correction needs"
            )

    def _one_rule(self) -> tuple[UpdateRule, list[str]]:
        """Return the rule of all the source's groups, and the parameters that it doesn't decay."""
        groups = [group for group in self._source.groups if group.parameters]
        if not groups:
            groups = [self._source.groups[0] if self._source.groups else Group(())]
        rules = [self._source_kind.read(self._source, group.hyperparameters) for group in groups]
        rule = max(rules, key=lambda rule: rule.weight_decay)
        undecayed: list[str] = []
        for group, group_rule in zip(groups, rules, strict=True):
            if group_rule == rule:
                continue
            if group_rule != replace(rule, weight_decay=0.0, decay=group_rule.decay):
                raise Impossible("its groups differ in more than whether they have weight decay")
            if rule.weight_decay:
                undecayed += group.parameters
        return rule, undecayed

    def _check_implied_slots(self) -> None:
        """Refuse a slot that the target does without, unless it goes by the same value."""
        for role, implied in self._algorithm.implied_slots.items():
            if role in self._target_kind.form.slots:
                continue
            expected = implied(self._likely_rule, self._step)
            for _, _, slot_role, value in self._source_slots():
                if slot_role == role and not _is_rounding_of(value, expected):
                    raise Impossible(
                        f"{self._target_kind} keeps no {role}, and goes by {expected:.3g}, "
                        "which is not the source's"
                    )

    def optimizer(self, source_name: str) -> Optimizer:
        """Return the source's optimizer, with the target's names, groups and shared state."""
        slots = {}
        for parameter in self._source.slots:
            if translated := self._translated_slots(source_name, parameter):
                slots[parameter] = translated
        shared = dict(self._target.shared)
        rate, rate_key = self._adapted.rule.rate, self._target_kind.framework.rate_key
        if rate is not None and isinstance(variable := shared.get(rate_key), Tensor):
            shared[rate_key] = filled(variable.dtype, variable.shape, rate)
        return replace(
            self._target,
            groups=self._groups(),
            step=self._step,
            slots=slots,
            roles=self._target_kind.form.roles(slot for names in slots.values() for slot in names),
            shared=shared,
            binding=self._source.binding,
        )

    def _by_role(self, parameter: str) -> dict[Role, Tensor]:
        """Return those of a parameter's tensors for which the target has a slot."""
        tensors = {}
        for slot, value in self._source.slots[parameter].items():
            role = role_of(self._source, slot)
            if role is not None and self._is_carried(role, value):
                tensors[Role(role)] = value
        return tensors

    def _is_carried(self, role: str | None, value: Any) -> bool:
        return role in self._target_kind.form.slots and isinstance(value, Tensor)

    def _translated_slots(self, source_name: str, parameter: str) -> dict[str, Tensor]:
        """Return a parameter's slots as the target has them; none if it was never updated."""
        form, tensors = self._target_kind.form, self._by_role(parameter)
        if not tensors:
            return {}
        slots = {}
        if form.count_slot is not None:
            slots[form.count_slot] = Tensor(np.array(self._step, np.float32))
        for role, tensor in tensors.items():
            steps: list[Step] = []
            if self._adapted.scales.get(role, 1) != 1:
                steps.append(Scale(self._adapted.scales[role]))
            if role in self._adapted.shifts:
                steps.append(Add(self._adapted.shifts[role]))
            flat_name = slot_name(
                source_name, parameter, self._source_kind.form.slots.get(role, role)
            )
            [slots[form.slots[role]]] = run(steps, [tensor], flat_name)
        is_double = any(tensor.dtype == DType.FLOAT64 for tensor in tensors.values())
        for role, implied in self._algorithm.implied_slots.items():
            if role in tensors or role not in form.slots:
                continue
            if role in self._source_kind.form.slots:
                raise Impossible(f"{parameter!r} has no tensor for its {role}")
            value = implied(self._likely_rule, self._step)
            slots[form.slots[role]] = Tensor(np.array(value, "f8" if is_double else "f4"))
        return slots

    def slots_left(self, source_name: str) -> Iterator[Finding]:
        """Yield what is to be said of the source's slots that mean nothing to the target."""
        accounted_for = {Role.STEP, *self._algorithm.implied_slots}
        has_gradients = False
        for parameter, slot, role, value in self._source_slots():
            if self._is_carried(role, value) or role in accounted_for or value is None:
                continue
            flat_name = slot_name(source_name, parameter, slot)
            if role in PENDING:
                has_gradients = True
                yield Unplaced(flat_name, "gradient", parameter, is_harmless=True)
            else:
                kind = "accumulator" if role is None else role
                yield Unplaced(flat_name, kind, parameter, is_optimizer_state=True)
        if has_gradients:
            yield Caution(
                "the source's gradients stay behind, which matters if it was saved mid-update"
            )

    def _groups(self) -> list[Group]:
        """Return a group for each of the target's, and one for the parameters that those lack."""
        trained = set(self._source.parameters)
        keeps_settings = Variant.of(self._target).session_settings
        groups = []
        for group in self._target.groups:
            settings = dict(group.hyperparameters)
            if not keeps_settings:
                wanted = self._wanted_settings(group)
                settings |= {key: value for key, value in wanted.items() if key in settings}
            groups.append(Group([name for name in group.parameters if name in trained], settings))
        ungrouped = trained.difference(*(group.parameters for group in groups))
        return [*groups, Group(sorted(ungrouped), groups[0].hyperparameters if groups else {})]

    def _wanted_settings(self, group: Group) -> dict[str, Any]:
        """Return the hyperparameters that one of the target's groups is to take."""
        kind, built_with = self._target_kind, group.hyperparameters
        wanted = kind.arguments(kind.without_guesses(self._adapted.rule, built_with))
        # Not every framework saves what it exempted from decay, so an exempt group stays so.
        others_decay = any(g.hyperparameters.get("weight_decay") for g in self._target.groups)
        if not built_with.get("weight_decay") and (others_decay or not wanted.get("weight_decay")):
            wanted.pop("weight_decay", None)
        if kind.has_schedule(built_with):
            wanted.pop(kind.framework.rate_key, None)
        return wanted

    def cautions(self) -> list[Caution]:
        """Point out the settings with which the target was built, where they are not right."""
        texts = []
        for group in self._target.groups:
            built_with = group.hyperparameters
            differing = [
                f"{key}={_shown(built_with[key])}, not {_shown(value)}"
                for key, value in self._wanted_settings(group).items()
                if key in built_with and not _is_near(built_with[key], value)
            ]
            if differing:
                texts.append(f"the target's optimizer was built with {'; '.join(differing)}")
        return [Caution(text) for text in dict.fromkeys(texts)]

    def verdict(self, name: str) -> Handover:
        """Say how well the target, which has this name, continues the source."""
        conditions = self._conditions()
        verdict = Handover(
            optimizer=name,
            source=self._source_kind.framework.name,
            target=self._target_kind.framework.name,
            verdict="conditional" if conditions else "exact",
            conditions=conditions,
            settings=self._target_kind.arguments(self._adapted.rule),
            steps=self._adapted.steps,
        )
        if self._adapted.is_exact:
            return verdict
        return replace(verdict, verdict="approximate", error=self._error())

    def _conditions(self) -> list[str]:
        conditions = list(self._adapted.conditions)
        if self._undecayed:
            exempt = quote_names(self._undecayed)
            conditions.append(f"the target exempts {exempt} from weight decay")
        treatments = _gradient_treatments(self._source, self._source_kind)
        treatments += _gradient_treatments(self._target, self._target_kind)
        for verb in dict.fromkeys(treatments):
            conditions.append(f"both sides {verb} their gradients alike")
        if self._source_rule.is_scheduled and not self._is_step_known:
            conditions.append(
                "the schedule goes on from the right update, which the source doesn't record"
            )
        return conditions

    def _error(self) -> float:
        """Return the most by which any weight can differ after the next step."""
        rules = self._source_rule, self._adapted.rule
        worst = 0.0
        for parameter in self._source.slots:
            if slots := self._by_role(parameter):
                worst = max(worst, next_step_error(self._algorithm, *rules, slots, self._step))
        return worst if self._source_rule.rate is None else worst * self._source_rule.rate


def _gradient_treatments(optimizer: Optimizer, kind: Implementation) -> list[str]:
    """Return what an optimizer does to its gradients before it updates, such as "clip"."""
    return [
        verb
        for verb, keys in kind.framework.gradient_settings.items()
        if any(group.hyperparameters.get(key) for group in optimizer.groups for key in keys)
    ]


def _is_rounding_of(slot: Any, expected: float) -> bool:
    """Tell whether a scalar slot, of magnitude 1 at most, has this value but for rounding."""
    value = np.asarray(slot)
    precision = np.finfo(np.float64 if value.dtype == np.float64 else np.float32).eps
    return bool(np.all(np.abs(value.astype(float) - expected) <= _ROUNDINGS * precision))


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def _is_near(built_with: Any, wanted: Any) -> bool:
    """Tell whether two settings agree in single precision, in which some frameworks keep them."""
    try:
        return bool(np.allclose(_as_floats(built_with), _as_floats(wanted), rtol=1e-6, atol=0))
    except (TypeError, ValueError):
        return False


def _as_floats(setting: Any) -> Any:
    return np.asarray(0 if setting is None else setting, float)
