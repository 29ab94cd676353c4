"""Pairing the tensors of a source with those of a target, and accounting for all of both."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, Literal

from ckptfmt._frameworks.torch.layers import is_batch_counter
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import (
    Assignment,
    Caution,
    Conflict,
    Finding,
    Misfit,
    Remedy,
    Unfilled,
    Unplaced,
)
from ckptfmt._model.flat import Entry
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import Spelling, command, option
from ckptfmt._model.roles import AVERAGING, Role, role_of
from ckptfmt._model.tensor import Tensor, describe, same_bits
from ckptfmt._model.tree import rebuild
from ckptfmt._optimizers.binding import binding_after
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._optimizers.initial_state import initial_state
from ckptfmt._optimizers.tensor_index import TensorIndex
from ckptfmt._optimizers.transfer import PairedWeights, transfer, without_counterpart
from ckptfmt._reset.kept_layers import names_kept
from ckptfmt._reset.name_map import Mapped, resolve_map
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.widening import widened


def pair(
    target: Checkpoint, source: Checkpoint, policy: Policy, shapeless: Set[str] = frozenset()
) -> tuple[Checkpoint, list[Finding]]:
    """Return the target with the source's values, and what becomes of every tensor.

    A weight that keeps its value is the very same Tensor in the result.

    Args:
        shapeless: the target's weights that take any shape.
    """
    target_index, source_index = TensorIndex(target), TensorIndex(source)
    mapped = resolve_map(policy.map, target_index, source_index)
    kept = names_kept(policy.keep or (), target.weights.keys() | source.weights.keys())
    wide, findings = widened(target, source, _feeds(target, source, mapped, kept))
    if wide is not source:
        source, source_index = wide, TensorIndex(wide)
        mapped = resolve_map(policy.map, target_index, source_index)
    weights, feeders, weight_findings = _pair_weights(target_index, source_index, mapped, kept)
    findings += [finding for finding in weight_findings if not _takes_shape(finding, shapeless)]
    sides = PairedWeights(
        target_index,
        source_index,
        feeders,
        mapped_sources={entry.source.name for entry in mapped},
        mapped_targets={entry.target.name for entry in mapped},
    )
    optimizers, optimizer_findings = _pair_optimizers(sides, weights, policy)
    optimizers, slot_findings = _with_mapped_slots(optimizers, source, mapped)
    findings += [*optimizer_findings, *slot_findings]
    findings += _unplaced(source_index, findings)
    if kept:
        findings = [_harmless_if_kept(finding, kept, target) for finding in findings]
    step, step_findings = _counter("step", target, source, policy)
    epoch, epoch_findings = _counter("epoch", target, source, policy)
    state = _state_with(weights, target)
    result = replace(
        target, weights=weights, optimizers=optimizers, step=step, epoch=epoch, state=state
    )
    return result, [*findings, *step_findings, *epoch_findings]


def _feeds(
    target: Checkpoint, source: Checkpoint, mapped: Sequence[Mapped], kept: Set[str]
) -> dict[str, str]:
    """Return the name of each of the source's weights that has a place → that of the place."""
    feeds = {name: name for name in source.weights if name in target.weights and name not in kept}
    for value, place in mapped:
        if value.part == place.part == "weight":
            feeds[value.name] = place.name
    return feeds


def _takes_shape(finding: Finding, shapeless: Set[str]) -> bool:
    return isinstance(finding, Misfit) and finding.dtype_fits and finding.name in shapeless


def _harmless_if_kept(finding: Finding, kept: Set[str], target: Checkpoint) -> Finding:
    """Excuse what belongs to a kept weight. A warm start of a model alone needs no slots at all."""
    if not isinstance(finding, Unplaced | Unfilled):
        return finding
    is_unwanted = finding.is_optimizer_state and not target.optimizers
    if is_unwanted or {finding.name, finding.parameter} & kept:
        return replace(finding, is_harmless=True)
    return finding


def _pair_weights(
    target: TensorIndex, source: TensorIndex, mapped: Sequence[Mapped], kept: Set[str]
) -> tuple[dict[str, Tensor], dict[str, Entry], list[Finding]]:
    """Return the new weights, the source's tensor that each takes, and the findings."""
    weights = dict(target.checkpoint.weights)
    by_map = {entry.target.name: entry.source for entry in mapped if entry.target.part == "weight"}
    by_name = source.checkpoint.weights.keys() - {entry.source.name for entry in mapped} - kept
    feeders: dict[str, Entry] = {}
    findings: list[Finding] = []
    for names in _tied_names(weights):
        offered = {name: by_map[name] for name in names if name in by_map}
        if not offered:
            offered = {name: source.entries[name] for name in names if name in by_name}
        if not offered:
            findings += [target.leftover(Unfilled, target.entries[name]) for name in names]
            continue
        if not kept.isdisjoint(names) and not kept >= set(names):
            reason = (
                f"The target ties {' and '.join(map(repr, names))}, so keep must name all or none"
            )
            findings.append(Conflict(reason))
        first, *others = offered.values()
        findings += [
            _broken_tie(list(offered), first, other)
            for other in others
            if not same_bits(first.tensor, other.tensor)
        ]
        value = first.tensor._untied()
        for name in names:
            feeders[name] = offered.get(name, first)
            findings += _assign(feeders[name], target.entries[name])
            weights[name] = value._tagged(weights[name]._tags)
    findings += _roundings(target.checkpoint, feeders)
    if not feeders:
        remedy = Remedy("can work out the rules", (command("match"),))
        findings.append(Conflict("It would set no weight at all", (remedy,)))
    return weights, feeders, findings


def _tied_names(weights: Mapping[str, Tensor]) -> list[list[str]]:
    """Group the names that stand for one tensor."""
    ties = defaultdict(list)
    for name, tensor in weights.items():
        ties[tensor._identity].append(name)
    return list(ties.values())


def _broken_tie(names: list[str], first: Entry, other: Entry) -> Conflict:
    return Conflict(
        f"The target ties {' and '.join(map(repr, names))}, but {first.name!r} and "
        f"{other.name!r} differ in the source",
        (Remedy("chooses one", (option("map"),)),),
    )


def _assign(source: Entry, target: Entry) -> list[Finding]:
    """Report that a tensor takes another's value, and object if that doesn't fit."""
    assignment = Assignment(target.name, source.name)
    # A slot keeps the dtype that it was saved in.
    dtype_fits = source.tensor.dtype == target.tensor.dtype or target.part == "slot"
    if dtype_fits and source.tensor.shape == target.tensor.shape:
        return [assignment]
    reason = (
        f"{target.name!r} is {describe(target.tensor)} in the target, but "
        f"{source.name!r} is {describe(source.tensor)} in the source"
    )
    if target.part != "weight" or source.tensor.shape == target.tensor.shape:
        return [assignment, Conflict(reason)]
    return [assignment, Misfit(reason, name=target.name, dtype_fits=dtype_fits)]


def _roundings(target: Checkpoint, feeders: Mapping[str, Entry]) -> list[Conflict]:
    """Name the rule that rounds the source's floats to the target's, once for each dtype."""
    pairs = {(entry.tensor.dtype, target.weights[name].dtype) for name, entry in feeders.items()}
    # Floats of a byte or less are usually codes, which need scales.
    dtypes = {
        new
        for old, new in pairs
        if old != new and old.kind == new.kind == "float" and min(old.bits, new.bits) >= 16
    }
    conflicts = []
    for dtype in sorted(dtypes):
        rule = Spelling(
            f'--rules with the rule from = "*", steps = [{{ cast = "{dtype}" }}]',
            f'rules=[Move("*", steps=[Cast("{dtype}")])], from ckptfmt.rules,',
        )
        remedy = Remedy('rounds every weight, or some with a pattern in place of "*"', (rule,))
        conflicts.append(Conflict(f"{dtype} can't hold all the source's values", (remedy,)))
    return conflicts


def _pair_optimizers(
    sides: PairedWeights, weights: Mapping[str, Tensor], policy: Policy
) -> tuple[dict[str, Optimizer], list[Finding]]:
    """Start each of the target's optimizers anew, leave it alone, or carry the source's over."""
    source_names = counterparts(sides.target.checkpoint, sides.source.checkpoint)
    optimizers = {}
    findings: list[Finding] = []
    for name, old in sides.target.checkpoint.optimizers.items():
        is_carried_average = policy.carry_averages and old.algorithm == AVERAGING
        if policy.optimizer == "fresh":
            new, new_findings = initial_state(name, old, weights)
        elif policy.optimizer == "ignore" and not is_carried_average:
            new, new_findings = old, _left_alone(sides, name, old)
        elif name not in source_names:
            new, new_findings = old, without_counterpart(sides, name)
        else:
            new, new_findings = transfer(
                sides,
                name,
                source_names[name],
                keep_hyperparameters=policy.keep_hyperparameters,
                bind=policy.bind,
            )
        optimizers[name] = new
        findings += new_findings
    return optimizers, findings


def _left_alone(sides: PairedWeights, name: str, optimizer: Optimizer) -> list[Finding]:
    """Report an optimizer that keeps its state on request, though the weights change."""
    findings: list[Finding] = [
        sides.target.leftover(Unfilled, entry, is_harmless=True)
        for entry in sides.target.of_optimizer(name)
        if entry.name not in sides.mapped_targets
    ]
    if any(optimizer.slots.values()):
        stale = "slots that were gathered for the old weights"
        if Role.MASTER in optimizer.roles.values():
            stale = "master copies of the old weights, which its next step will put back"
        remedy = Remedy("starts it anew", (option("optimizer", "fresh"),))
        findings.append(Caution(f"optimizer {name!r} keeps {stale}", (remedy,)))
    return findings


def _with_mapped_slots(
    optimizers: Mapping[str, Optimizer], source: Checkpoint, mapped: Sequence[Mapped]
) -> tuple[dict[str, Optimizer], list[Finding]]:
    """Put the tensors that the user mapped to slots into their optimizers."""
    slots: dict[str, dict[str, Any]] = {}
    bindings = {name: optimizer.binding for name, optimizer in optimizers.items()}
    findings: list[Finding] = []
    for value, place in mapped:
        if place.part != "slot":
            continue
        findings += _assign(value, place)
        name = place.optimizer
        if name not in slots:
            slots[name] = dict(optimizers[name].slots)
        old = slots[name].get(place.parameter, {})
        slots[name][place.parameter] = {**old, place.slot: value.tensor}
        if value.part == "slot" and bindings[name] == "recorded":
            bindings[name] = binding_after(optimizers[name], source.optimizers[value.optimizer])
    changed = {
        name: replace(optimizers[name], slots=slots[name], binding=bindings[name]) for name in slots
    }
    return {**optimizers, **changed}, findings


def _unplaced(source: TensorIndex, findings: Sequence[Finding]) -> list[Unplaced]:
    """Report each tensor of the source that nothing takes."""
    taken = {finding.source for finding in findings if isinstance(finding, Assignment)}
    taken_identities = {source.entries[name].tensor._identity for name in taken}
    return [
        source.leftover(
            Unplaced,
            entry,
            is_harmless=entry.tensor._identity in taken_identities
            or _is_counter(entry, source.checkpoint),
        )
        for entry in source.entries.values()
        if entry.name not in taken
    ]


def _is_counter(entry: Entry, checkpoint: Checkpoint) -> bool:
    if entry.part == "slot":
        return role_of(checkpoint.optimizers[entry.optimizer], entry.slot) == Role.STEP
    return entry.part == "weight" and is_batch_counter(entry.name)


def _counter(
    name: Literal["step", "epoch"], target: Checkpoint, source: Checkpoint, policy: Policy
) -> tuple[int | None, list[Finding]]:
    """Return a counter's new value. It changes only if the target has one, or an optimizer."""
    old, new = getattr(target, name), getattr(source, name)
    if policy.optimizer == "ignore" or (old is None and not target.optimizers):
        return old, []
    if policy.optimizer == "fresh":
        return (None if old is None else 0), []
    if new is not None:
        return new, []
    if not old:
        return old, []
    return old, [Caution(f"the source has no {name}, so the target's stays {old}")]


def _state_with(weights: Mapping[str, Tensor], target: Checkpoint) -> Any:
    """Return the target's state. Where that holds a weight itself, it goes on doing so."""
    replaced = {old._identity: weights[name] for name, old in target.weights.items()}

    def follow(value: Any) -> Any:
        if type(value) is Tensor and value._identity in replaced:
            return replaced[value._identity]._tagged(value._tags)
        return value

    return rebuild(target.state, ("state",), follow)
