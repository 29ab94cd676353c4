"""Carrying out one Move. All its matches are read before any is written, so names can swap."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptfmt._model.errors import RefusedError
from ckptfmt._model.flat import slot_name
from ckptfmt._model.report import Change
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.draft import Draft, DraftOptimizer, Membership, SlotKey, SortKey
from ckptfmt._rules.rules import Move
from ckptfmt._rules.slot_transforms import CannotFollow, follow
from ckptfmt._rules.steps import only_casts, run, step_names

_UNBOUND = "the optimizer is unbound, so its slots can't follow; bind it first"


class Job(NamedTuple):
    """The names in one match of a rule."""

    sources: list[str]
    targets: list[str]


class Stranded(NamedTuple):
    """A slot that could not follow its weight: that weight's name, and why."""

    parameter: str
    reason: str


@dataclass
class Moved:
    """What one Move did. The attributes are those of an `Outcome`."""

    changes: list[Change] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    stranded: dict[str, Stranded] = field(default_factory=dict)
    spent: set[object] = field(default_factory=set)


class _Training(NamedTuple):
    """What one optimizer is to have for a new weight."""

    membership: Membership
    slots: dict[str, Any]


@dataclass(frozen=True)
class _Result:
    """A tensor that is about to be put under its name, with what it inherits from its sources.

    Attributes:
        source: the name of the first of its sources.
        source_slot: that one's key, if it is a slot.
        kind, role: that one's, as a weight and as a slot.
        training: by the names of the optimizers that train its sources.
    """

    name: str
    tensor: Tensor
    source: str
    source_slot: SlotKey | None
    sort_key: SortKey
    kind: str | None
    role: str | None
    training: dict[str, _Training]


def move(rule: Move, jobs: list[Job], draft: Draft) -> Moved:
    """Carry out a rule's jobs on a draft, and say what that did."""
    return _Mover(rule, draft).run(jobs)


class _Mover:
    """One Move at work on a draft."""

    def __init__(self, rule: Move, draft: Draft) -> None:
        self._rule, self._draft = rule, draft
        self._moved = Moved()
        # By the identities of the inputs, so that tied weights which take the steps stay tied.
        self._computed: dict[tuple[object, ...], list[Tensor]] = {}

    def run(self, jobs: list[Job]) -> Moved:
        """Make every job's results, take the sources away, and put the results in place."""
        if self._rule.to is None:
            jobs = self._with_aliases(jobs)
        results = [result for job in jobs for result in self._make(job)]
        if not self._rule.keep:
            for name in dict.fromkeys(name for job in jobs for name in job.sources):
                self._take_away(name)
        source_of: dict[str, str] = {}
        for result in results:
            if result.name in source_of:
                raise RefusedError(
                    f"both {source_of[result.name]!r} and {result.source!r} "
                    f"would become {result.name!r}"
                )
            source_of[result.name] = result.source
            self._put(result)
        steps = step_names(self._rule.steps)
        self._moved.changes = [Change(job.targets, job.sources, steps) for job in jobs]
        return self._moved

    def _with_aliases(self, jobs: list[Job]) -> list[Job]:
        """Add jobs so that a tied weight which keeps its name changes under all its names."""
        if any(len(job.sources) > 1 for job in jobs):
            return jobs
        names = []
        for job in jobs:
            [name] = job.sources
            names.append(name)
            if name in self._draft.weights:
                names += self._draft.aliases(name)
        return [Job([name], [name]) for name in dict.fromkeys(names)]

    def _make(self, job: Job) -> list[_Result]:
        """Return a job's results, without changing the draft's weights."""
        draft, first = self._draft, job.sources[0]
        tensors = self._compute(job)
        training: dict[str, list[_Training]] = {}
        if all(name in draft.weights for name in job.sources):
            for name in draft.optimizers:
                if inherited := self._inherit(name, job):
                    training[name] = inherited
        key = draft.slot_key(first)
        return [
            _Result(
                name=name,
                tensor=tensor,
                source=first,
                source_slot=key,
                sort_key=(*draft.sort_keys.get(first, draft.last_sort_key), position),
                kind=draft.kinds.get(first),
                role=draft.optimizers[key.optimizer].roles.get(key.slot) if key else None,
                training={optimizer: each[position] for optimizer, each in training.items()},
            )
            for position, (name, tensor) in enumerate(zip(job.targets, tensors, strict=True))
        ]

    def _compute(self, job: Job) -> list[Tensor]:
        """Run the rule's steps, and return one tensor for each of the job's targets."""
        inputs = [self._tensor(name) for name in job.sources]
        identities = tuple(tensor._identity for tensor in inputs)
        if identities not in self._computed:
            self._computed[identities] = run(self._rule.steps, inputs, job.sources[0])
        outputs, count = self._computed[identities], len(job.targets)
        if len(outputs) not in (1, count):
            raise RefusedError(f"its steps give {len(outputs)} tensors, for {count} names")
        # Copies are not ties: they may be trained apart.
        if len(outputs) < count:
            outputs = [outputs[0]._untied() for _ in job.targets]
        elif self._rule.keep:
            outputs = [tensor._untied() for tensor in outputs]
        self._moved.spent |= set(identities) - {tensor._identity for tensor in outputs}
        return [tensor._tagged(inputs[0]._tags) for tensor in outputs]

    def _tensor(self, name: str) -> Tensor:
        """Return the weight or the slot of this name."""
        key = self._draft.slot_key(name)
        value = self._draft.slot(key) if key else self._draft.weights.get(name)
        if not isinstance(value, Tensor):
            raise RefusedError(f"there is no tensor {name!r}")
        return value

    def _inherit(self, optimizer_name: str, job: Job) -> list[_Training]:
        """Return what an optimizer has for each of a job's targets; nothing if it trains none."""
        optimizer = self._draft.optimizers[optimizer_name]
        if optimizer.original.binding == "unbound":
            # Its slots go by position, which only a renaming or a cast leaves meaningful.
            if len(job.targets) != len(job.sources) or not only_casts(self._rule.steps):
                self._leave_behind(optimizer_name, optimizer.slots, _UNBOUND)
                optimizer.slots.clear()
            return []
        parameters = [self._name_in(optimizer, name) for name in job.sources]
        trained = [name for name in parameters if name in optimizer.members]
        if not trained:
            return []
        try:
            slots = self._following_slots(optimizer, parameters, len(job.targets))
        except CannotFollow as error:
            self._leave_behind(optimizer_name, trained, str(error))
            slots = [{} for _ in job.targets]
        inherited = []
        for position, target_slots in enumerate(slots):
            # Each target stands where its source did, and any further ones after the last.
            group, sort_key = optimizer.members[trained[min(position, len(trained) - 1)]]
            inherited.append(_Training(Membership(group, (*sort_key, position)), target_slots))
        return inherited

    def _name_in(self, optimizer: DraftOptimizer, weight: str) -> str:
        """Return the name by which an optimizer knows a tied weight, or else the name given."""
        for name in (weight, *self._draft.aliases(weight)):
            if name in optimizer.members:
                return name
        return weight

    def _following_slots(
        self, optimizer: DraftOptimizer, parameters: Sequence[str], count: int
    ) -> list[dict[str, Any]]:
        """Return the slots of the `count` weights that the steps make of these parameters."""
        sources = [
            (self._draft.weights[name], optimizer.slots.get(name, {})) for name in parameters
        ]
        if not any(slots for _, slots in sources):
            return [{} for _ in range(count)]
        trained = [name for name in parameters if name in optimizer.members]
        groups = {optimizer.members[name].group for name in trained}
        if len(groups) > 1 and count < len(parameters):
            raise CannotFollow("the weights that are joined are in different groups")
        hyperparameters = optimizer.hyperparameters(trained[0])
        return follow(optimizer.original, hyperparameters, sources, self._rule.steps, count)

    def _leave_behind(self, optimizer_name: str, parameters: Iterable[str], reason: str) -> None:
        """Account for the slots of these parameters, which can't follow."""
        optimizer = self._draft.optimizers[optimizer_name]
        stay_in_place = self._rule.keep and optimizer.original.binding != "unbound"
        for parameter in dict.fromkeys(parameters):
            for slot in optimizer.slots.get(parameter, {}):
                flat_name = slot_name(optimizer_name, parameter, slot)
                if self._rule.slots == "drop":
                    self._moved.dropped.append(flat_name)
                elif not stay_in_place:
                    self._moved.stranded[flat_name] = Stranded(parameter, reason)

    def _take_away(self, name: str) -> None:
        if key := self._draft.slot_key(name):
            self._draft.remove_slot(key)
        else:
            self._draft.remove(name)

    def _put(self, result: _Result) -> None:
        """Put a result under its name, displacing what is there only if the rule says so."""
        key = self._draft.slot_key(result.name)
        is_taken = self._draft.slot(key) is not None if key else result.name in self._draft.weights
        if is_taken:
            if not self._rule.replace:
                raise RefusedError(
                    f"{result.source!r} would become {result.name!r}, which is there already; "
                    "drop that first, or say replace = true"
                )
            self._moved.dropped.append(f"{result.name} (replaced)")
        if key:
            self._put_slot(result, key)
        else:
            self._put_weight(result)

    def _put_slot(self, result: _Result, key: SlotKey) -> None:
        optimizer = self._draft.optimizers[key.optimizer]
        if key.parameter not in optimizer.members and key.parameter not in self._draft.weights:
            raise RefusedError(f"{result.name!r} would be a slot of no weight")
        optimizer.members.setdefault(key.parameter, Membership(None, self._draft.last_sort_key))
        self._draft.put_slots(key.optimizer, key.parameter, {key.slot: result.tensor})
        if result.role:
            optimizer.roles.setdefault(key.slot, result.role)

    def _put_weight(self, result: _Result) -> None:
        draft = self._draft
        if result.name in draft.weights:
            names = [result.name, *draft.aliases(result.name)]
            sort_keys = {name: draft.sort_keys[name] for name in names}
        else:
            sort_keys = {result.name: result.sort_key}
        for name, sort_key in sort_keys.items():
            draft.put(name, result.tensor, sort_key)
            # The old slots are those of another weight, unless it gives way to one of them.
            if result.source_slot is None:
                self._drop_slots(name)
        if result.kind:
            draft.kinds[result.name] = result.kind
        for optimizer_name, training in result.training.items():
            optimizer = draft.optimizers[optimizer_name]
            # An optimizer has a tied weight once, but an average has it under every name.
            has_it = any(alias in optimizer.members for alias in draft.aliases(result.name))
            if not has_it or training.membership.group is None:
                optimizer.members[result.name] = training.membership
                optimizer.slots.pop(result.name, None)
                draft.put_slots(optimizer_name, result.name, training.slots)

    def _drop_slots(self, parameter: str) -> None:
        for optimizer_name, optimizer in self._draft.optimizers.items():
            slots = optimizer.slots.pop(parameter, {})
            self._moved.dropped += [slot_name(optimizer_name, parameter, slot) for slot in slots]
