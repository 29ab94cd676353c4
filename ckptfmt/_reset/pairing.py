"""Pairing a source with a target, and settling what is extra and what is missing."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import Entry
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tensor import Tensor, describe, same_bits
from ckptfmt._model.tree import rebuild
from ckptfmt._optimizers.initial_state import freshened
from ckptfmt._optimizers.transfer import Carry, counterparts
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import Assignment, ResetReport
from ckptfmt._reset.tensor_index import Side, resolve_map


def pair(target: Checkpoint, source: Checkpoint, policy: Policy, report: ResetReport) -> Checkpoint:
    """The target as it would be, which is of use only if the report shows nothing in the way.

    A weight that keeps its value is the very same Tensor in the result.
    """
    return _Pairing(Side(target), Side(source), policy, report).run()


def _stale(optimizer: Optimizer) -> str:
    if Role.MASTER in optimizer.roles.values():
        return "master copies of the old weights, which its next step will put back"
    return "slots that were gathered for the old weights"


class _Pairing:
    def __init__(self, target: Side, source: Side, policy: Policy, report: ResetReport) -> None:
        self._target, self._source, self._policy = target, source, policy
        self._report = report
        self._map = resolve_map(policy.map, source, target)
        self._mapped_away = {old.name for old, _ in self._map}
        # The name of a target's weight → the source's tensor that it takes.
        self._feeders: dict[str, Entry] = {}

    def run(self) -> Checkpoint:
        target = self._target.checkpoint
        weights = self._weights()
        if not self._feeders:
            self._report.conflicts.append(
                "It would set no weight at all. `ckptfmt match` can work out the rules."
            )
        optimizers = self._with_mapped_slots(self._optimizers(weights))
        self._settle_source()
        if self._policy.missing == "keep":
            self._report.kept.extend(self._report.missing)
            self._report.missing.clear()
        replaced = {old._identity: weights[name] for name, old in target.weights.items()}

        def follow(value: Any) -> Any:
            # Where the state holds a weight itself, it goes on doing so.
            new = replaced.get(value._identity) if type(value) is Tensor else None
            return value if new is None else new._tagged(value._tags)

        return replace(
            target,
            weights=weights,
            optimizers=optimizers,
            step=self._counter("step"),
            epoch=self._counter("epoch"),
            state=rebuild(target.state, ("state",), follow),
        )

    def _weights(self) -> dict[str, Tensor]:
        weights = dict(self._target.checkpoint.weights)
        ties = defaultdict(list)
        for name, tensor in weights.items():
            ties[tensor._identity].append(name)
        mapped = {new.name: old for old, new in self._map if new.part == "weight"}
        for names in ties.values():
            offered = {n: mapped[n] for n in names if n in mapped} or self._by_name(names)
            if not offered:
                self._report.missing.extend(
                    self._target.item(self._target.entries[n]) for n in names
                )
                continue
            first, *others = offered.values()
            for other in others:
                if not same_bits(first.tensor, other.tensor):
                    self._report.conflicts.append(
                        f"The target ties {' and '.join(map(repr, offered))}, but {first.name!r} "
                        f"and {other.name!r} differ in the source; choose one with --map."
                    )
            value = first.tensor._untied()
            for name in names:
                self._feeders[name] = offered.get(name, first)
                self._assign(self._feeders[name], self._target.entries[name])
                weights[name] = value._tagged(weights[name]._tags)
        return weights

    def _by_name(self, names: list[str]) -> dict[str, Entry]:
        available = self._source.checkpoint.weights
        return {
            n: self._source.entries[n]
            for n in names
            if n in available and n not in self._mapped_away
        }

    def _assign(self, old: Entry, new: Entry) -> None:
        self._report.assigned.append(Assignment(new.name, old.name))
        # A slot keeps the dtype that it was saved in.
        fits = old.tensor.dtype == new.tensor.dtype or new.part == "slot"
        if not fits or old.tensor.shape != new.tensor.shape:
            self._report.conflicts.append(
                f"{new.name!r} is {describe(new.tensor)} in the target, but {old.name!r} is "
                f"{describe(old.tensor)} in the source."
            )

    def _optimizers(self, weights: dict[str, Tensor]) -> dict[str, Optimizer]:
        optimizers, report = self._target.checkpoint.optimizers, self._report
        if self._policy.optimizer == "fresh":
            return {n: freshened(n, own, weights, report) for n, own in optimizers.items()}
        kept = {
            name: own
            for name, own in optimizers.items()
            if self._policy.optimizer == "ignore"
            and not (self._policy.carry_averages and own.algorithm == AVERAGING)
        }
        report.kept.extend(
            self._target.item(e) for e in self._target.entries.values() if e.optimizer in kept
        )
        report.warnings.extend(
            f"optimizer {name!r} keeps {_stale(optimizer)}; --optimizer fresh starts it anew"
            for name, optimizer in kept.items()
            if any(optimizer.slots.values())
        )
        mapped_in = {new.name for _, new in self._map}
        carry = Carry(
            self._target, self._source, self._feeders, self._mapped_away, mapped_in, report
        )
        sources = counterparts(self._target.checkpoint, self._source.checkpoint)
        keep = self._policy.keep_hyperparameters
        return {
            name: kept[name] if name in kept else carry.optimizer(name, sources.get(name), keep)
            for name in optimizers
        }

    def _with_mapped_slots(self, optimizers: dict[str, Optimizer]) -> dict[str, Optimizer]:
        changed: dict[str, dict[str, Any]] = {}
        for old, new in self._map:
            if new.part == "slot":
                self._assign(old, new)
                slots = changed.setdefault(new.optimizer, dict(optimizers[new.optimizer].slots))
                slots[new.parameter] = {**slots.get(new.parameter, {}), new.slot: old.tensor}
        if changed:
            assigned = {self._target.item(new).name for _, new in self._map}
            self._report.kept[:] = [item for item in self._report.kept if item.name not in assigned]
        return optimizers | {n: replace(optimizers[n], slots=slots) for n, slots in changed.items()}

    def _settle_source(self) -> None:
        source, policy = self._source, self._policy
        names = {assignment.source for assignment in self._report.assigned}
        used = {source.entries[name].tensor._identity for name in names}
        for entry in source.entries.values():
            if entry.name not in names:
                is_excused = (
                    policy.extra == "ignore"
                    or (entry.part != "weight" and policy.optimizer != "carry")
                    or entry.tensor._identity in used
                    or source.is_counter(entry)
                )
                listed = self._report.ignored if is_excused else self._report.extra
                listed.append(source.item(entry))

    def _counter(self, name: str) -> int | None:
        """A counter is replaced only if the target has one, or has an optimizer to count for."""
        target = self._target.checkpoint
        own: int | None = getattr(target, name)
        if self._policy.optimizer == "ignore" or (own is None and not target.optimizers):
            return own
        if self._policy.optimizer == "fresh":
            return None if own is None else 0
        theirs: int | None = getattr(self._source.checkpoint, name)
        if theirs is None and own:
            self._report.warnings.append(f"the source has no {name}, so the target's stays {own}")
        return own if theirs is None else theirs
