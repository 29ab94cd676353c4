"""Carrying out one Move. All its matches are read before any is written, so names can swap."""

from dataclasses import dataclass, field
from typing import Any

from ckptfmt._model.errors import RefusedError
from ckptfmt._model.flat import slot_name
from ckptfmt._model.report import Change
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.draft import Draft, DraftOptimizer, Member, Rank
from ckptfmt._rules.rules import Move
from ckptfmt._rules.slot_transforms import CannotFollow, follow
from ckptfmt._rules.steps import STEP_NAMES, Cast, run

Job = tuple[list[str], list[str]]


@dataclass
class _Made:
    """One tensor that is about to be put in its place, with what it inherits."""

    name: str
    tensor: Tensor
    source: str
    rank: Rank
    kind: str | None
    is_slot: bool
    role: str | None
    # optimizer → its place there, and its slots
    training: dict[str, tuple[Member, dict[str, Any]]] = field(default_factory=dict)


class Mover:
    def __init__(self, rule: Move, draft: Draft) -> None:
        self._rule, self._draft = rule, draft
        self._results: dict[tuple[object, ...], list[Tensor]] = {}
        self.spent: set[object] = set()
        self.dropped: list[str] = []
        self.stranded: dict[str, str] = {}
        self.stranded_parameters: dict[str, str] = {}

    def run(self, jobs: list[Job]) -> list[Change]:
        if self._rule.to is None:
            jobs = self._with_ties(jobs)
        made = [tensor for job in jobs for tensor in self._make(*job)]
        sources = dict.fromkeys(name for names, _ in jobs for name in names)
        if not self._rule.keep:
            for name in sources:
                self._take_away(name)
        placed: dict[str, str] = {}
        for tensor in made:
            if tensor.name in placed:
                raise RefusedError(
                    f"both {placed[tensor.name]!r} and {tensor.source!r} "
                    f"would become {tensor.name!r}"
                )
            placed[tensor.name] = tensor.source
            self._place(tensor)
        steps = [STEP_NAMES[type(step)] for step in self._rule.steps]
        return [Change(targets, sources, steps) for sources, targets in jobs]

    def _with_ties(self, jobs: list[Job]) -> list[Job]:
        """A weight that changes where it is changes under all its names."""
        if any(len(names) > 1 for names, _ in jobs):
            return jobs
        tied = (self._draft.tied(n) if n in self._draft.weights else [n] for [n], _ in jobs)
        return [([name], [name]) for name in dict.fromkeys(n for names in tied for n in names)]

    def _tensor(self, name: str) -> Tensor:
        key = self._draft.slot_key(name)
        found = self._draft.slot(key) if key else self._draft.weights.get(name)
        if not isinstance(found, Tensor):
            raise RefusedError(f"there is no tensor {name!r}")
        return found

    def _make(self, sources: list[str], targets: list[str]) -> list[_Made]:
        draft, first = self._draft, sources[0]
        inputs = [self._tensor(name) for name in sources]
        # Tied weights that take the same steps stay tied.
        identities = tuple(tensor._identity for tensor in inputs)
        if identities not in self._results:
            self._results[identities] = run(self._rule.steps, inputs, first)
        results = self._results[identities]
        if len(results) not in (1, len(targets)):
            raise RefusedError(f"its steps give {len(results)} tensors, for {len(targets)} names")
        if len(results) < len(targets) or self._rule.keep:
            results = [tensor._untied() for tensor in results * (len(targets) // len(results))]
        self.spent |= set(identities) - {tensor._identity for tensor in results}
        key = draft.slot_key(first)
        made = [
            _Made(
                name,
                tensor._tagged(inputs[0]._tags),
                first,
                (*draft.ranks.get(first, (len(draft.ranks),)), position),
                draft.kinds.get(first),
                key is not None,
                key and draft.optimizers[key[0]].roles.get(key[2]),
            )
            for position, (name, tensor) in enumerate(zip(targets, results, strict=True))
        ]
        if all(name in draft.weights for name in sources):
            for name, optimizer in draft.optimizers.items():
                self._inherit(name, optimizer, sources, made)
        return made

    def _inherit(
        self, name: str, optimizer: DraftOptimizer, sources: list[str], made: list[_Made]
    ) -> None:
        draft = self._draft
        if optimizer.original.binding == "unbound":
            if len(made) != len(sources) or not all(isinstance(s, Cast) for s in self._rule.steps):
                why = "the optimizer is unbound, so its slots can't follow; bind it first"
                self._leave_behind(name, optimizer, list(optimizer.slots), why)
                optimizer.slots.clear()
            return
        owners = [
            next((n for n in draft.tied(own) if n in optimizer.members), None) for own in sources
        ]
        trained = [owner for owner in owners if owner is not None]
        if not trained:
            return
        inputs = [
            (draft.weights[n], optimizer.slots.get(o or n, {}))
            for n, o in zip(sources, owners, strict=True)
        ]
        slots: list[dict[str, Any]] = [{} for _ in made]
        if any(own for _, own in inputs):
            groups = {optimizer.members[owner][0] for owner in trained}
            try:
                if len(groups) > 1 and len(made) < len(sources):
                    raise CannotFollow("the weights that are joined are in different groups")
                settings = optimizer.settings(trained[0])
                slots = follow(optimizer.original, settings, inputs, self._rule.steps, len(made))
            except CannotFollow as error:
                self._leave_behind(name, optimizer, trained, str(error))
        places = [optimizer.members[owner] for owner in trained]
        for position, (tensor, own) in enumerate(zip(made, slots, strict=True)):
            group, rank = places[min(position, len(places) - 1)]
            tensor.training[name] = (group, (*rank, position)), own

    def _leave_behind(
        self, name: str, optimizer: DraftOptimizer, parameters: list[str], why: str
    ) -> None:
        names = {
            slot_name(name, p, slot): p for p in parameters for slot in optimizer.slots.get(p, {})
        }
        if self._rule.slots == "drop":
            self.dropped += names
        elif not self._rule.keep or optimizer.original.binding == "unbound":
            self.stranded |= dict.fromkeys(names, why)
            self.stranded_parameters |= names

    def _take_away(self, name: str) -> None:
        if key := self._draft.slot_key(name):
            self._draft.optimizers[key[0]].slots.get(key[1], {}).pop(key[2], None)
        else:
            self._draft.remove(name)

    def _place(self, made: _Made) -> None:
        draft, key = self._draft, self._draft.slot_key(made.name)
        is_taken = draft.slot(key) is not None if key else made.name in draft.weights
        if is_taken and not self._rule.replace:
            raise RefusedError(
                f"{made.source!r} would become {made.name!r}, which is there already; "
                "drop that first, or say replace = true"
            )
        if is_taken:
            self.dropped.append(f"{made.name} (replaced)")
        if key:
            optimizer = draft.optimizers[key[0]]
            if key[1] not in optimizer.members and key[1] not in draft.weights:
                raise RefusedError(f"{made.name!r} would be a slot of no weight")
            optimizer.members.setdefault(key[1], (None, (len(draft.ranks),)))
            optimizer.slots.setdefault(key[1], {})[key[2]] = made.tensor
            if made.role:
                optimizer.roles.setdefault(key[2], made.role)
            return
        for name in draft.tied(made.name) if is_taken else [made.name]:
            draft.put(name, made.tensor, draft.ranks[name] if is_taken else made.rank)
            # The old slots are those of another weight, unless it gives way to one of them.
            for own, optimizer in draft.optimizers.items() if not made.is_slot else ():
                self.dropped += [slot_name(own, name, s) for s in optimizer.slots.pop(name, ())]
        if made.kind:
            draft.kinds[made.name] = made.kind
        for name, (member, slots) in made.training.items():
            optimizer = draft.optimizers[name]
            # An optimizer has a tied weight once, but an average has it under every name.
            is_there = any(other in optimizer.members for other in draft.tied(made.name)[1:])
            if not is_there or member[0] is None:
                optimizer.members[made.name], optimizer.slots[made.name] = member, slots
