"""One checkpoint from the views of several ranks, and each rank's view of it again.

The checkpoint is the first rank's, with whatever weights and slots only others have. The state
records how each rank differs from that, so every format keeps it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import ABSENT, same
from ckptfmt._model.errors import RefusedError, UsageError, quote_names
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text, rebuild
from ckptfmt._storage.checksums import tensor_digest
from ckptfmt._storage.source import parsing

KEY = "per_rank"

# ("state", key), ("weights", name), ("shared", optimizer) or ("slots", optimizer, parameter, slot).
Place = tuple[Any, ...]


def merged(views: Iterable[Checkpoint], digest_of: Callable[[Tensor], str | None]) -> Checkpoint:
    """Tensors with equal values must share their blob, for none is read."""
    merger = _Merger(digest_of)
    for view in views:
        merger.add(view)
    return merger.checkpoint()


class _Merger:
    def __init__(self, digest_of: Callable[[Tensor], str | None]) -> None:
        self._digest_of = digest_of
        self._first = Checkpoint()
        self._weights: dict[str, Tensor] = {}
        self._kinds: dict[str, str] = {}
        self._optimizers: dict[str, Optimizer] = {}
        # By optimizer: the groups, and each parameter's settings and slots.
        self._groups: dict[str, list[Group]] = {}
        self._settings: dict[str, dict[str, Mapping[str, Any]]] = {}
        self._slots: dict[str, dict[str, Mapping[str, Any]]] = {}
        self._changes: list[list[dict[str, Any]]] = []

    def add(self, view: Checkpoint) -> None:
        if KEY in view.state:
            raise UsageError(f"the name {KEY!r} is taken; choose another")
        if not self._changes:
            self._first = view
        self._changes.append([])
        for counter in ("step", "epoch"):
            self._require(getattr(self._first, counter) == getattr(view, counter), f"the {counter}")
        self._compare(("state",), self._first.state, view.state)
        self._kinds |= view.kinds
        for name, tensor in view.weights.items():
            if not is_same(common := self._weights.setdefault(name, tensor), tensor):
                self._require(view.kinds.get(name) != "parameter", f"the parameter {name!r}")
                self._note(("weights", name), common, tensor)
        for name, optimizer in view.optimizers.items():
            self._add_optimizer(name, optimizer)

    def checkpoint(self) -> Checkpoint:
        optimizers = {
            name: replace(
                own,
                groups=self._groups[name],
                slots={parameter: slots for parameter, slots in self._slots[name].items() if slots},
            )
            for name, own in self._optimizers.items()
        }
        return replace(
            self._first,
            weights=self._weights,
            kinds=self._kinds,
            optimizers=optimizers,
            state={**self._first.state, **({KEY: self._changes} if len(self._changes) > 1 else {})},
        )

    def _add_optimizer(self, name: str, own: Optimizer) -> None:
        common = self._optimizers.setdefault(name, own)
        self._require(common.algorithm == own.algorithm, f"the algorithm of optimizer {name!r}")
        if own.roles.keys() - common.roles.keys():
            self._optimizers[name] = replace(common, roles={**own.roles, **common.roles})
        if not is_same(common.shared, own.shared):
            self._note(("shared", name), common.shared, own.shared)
        groups, settings = self._groups.setdefault(name, []), self._settings.setdefault(name, {})
        for index, group in enumerate(own.groups):
            known = {id(settings[p]): settings[p] for p in group.parameters if p in settings}
            for other in known.values():
                what = f"a hyperparameter of optimizer {name!r}"
                self._require(is_same(other, group.hyperparameters), what)
            new = [p for p in group.parameters if p not in settings]
            settings |= dict.fromkeys(new, group.hyperparameters)
            if index < len(groups) and is_same(
                groups[index].hyperparameters, group.hyperparameters
            ):
                if new:
                    groups[index] = Group([*groups[index].parameters, *new], group.hyperparameters)
            elif new or index >= len(groups):
                groups.append(Group(new, group.hyperparameters))
        slots = self._slots.setdefault(name, {})
        for parameter in own.parameters:
            values = own.slots.get(parameter, {})
            self._compare(("slots", name, parameter), slots.setdefault(parameter, values), values)

    def _compare(self, root: Place, common: Mapping[Any, Any], own: Mapping[Any, Any]) -> None:
        for key in {**common, **own}:
            if not is_same(theirs := common.get(key, ABSENT), ours := own.get(key, ABSENT)):
                self._note((*root, key), theirs, ours)

    def _note(self, place: Place, common: Any, own: Any) -> None:
        change = {"place": place} | ({} if own is ABSENT else {"value": own})
        if place[0] != "state" and type(common) is Tensor:
            change["instead_of"] = self._digest_of(common)
        self._changes[-1].append(change)

    def _require(self, is_common: bool, what: str) -> None:
        if not is_common:
            raise RefusedError(
                f"{what} differs on rank {len(self._changes) - 1}, though only a DTensor may be "
                "split over the ranks. Nothing was saved."
            )


def is_same(a: Any, b: Any) -> bool:
    if type(a) is Tensor and type(b) is Tensor:
        return a._blob is b._blob
    if a is ABSENT or b is ABSENT:
        return a is b

    def marked(value: Any) -> Any:
        return ("tensor", id(value._blob)) if type(value) is Tensor else value

    return same(rebuild(a, (), marked), rebuild(b, (), marked))


@dataclass(frozen=True)
class RankView:
    """A checkpoint as one rank is to get it.

    Attributes:
        saved_size: how many ranks saved it.
        differing: the names of all that differed between those.
        stale: the names whose own values were not used, since the common ones have changed.
    """

    checkpoint: Checkpoint
    saved_size: int
    differing: list[str]
    stale: list[str]

    def caveats(self, size: int) -> list[str]:
        """Why a resume on this many ranks can't be exact."""
        found = []
        if size != self.saved_size and self.differing:
            found.append(
                f"{self.saved_size} ranks saved this run and {size} resume it, so it can't be "
                f"exact: each rank had its own {quote_names(self.differing)}"
            )
        if self.stale:
            found.append(
                f"{quote_names(self.stale)} changed after the save, so this rank's own values for them "
                "were not used"
            )
        return found


def for_rank(checkpoint: Checkpoint, rank: int) -> RankView:
    """A rank beyond those that saved it gets the first one's view."""
    if KEY not in checkpoint.state:
        return RankView(checkpoint, 1, [], [])
    with parsing(f"the state {KEY!r}"):
        state, stale = dict(checkpoint.state), []
        changes, weights = state.pop(KEY), dict(checkpoint.weights)
        slots = {
            n: {p: dict(s) for p, s in o.slots.items()} for n, o in checkpoint.optimizers.items()
        }
        shared = {name: own.shared for name, own in checkpoint.optimizers.items()}
        for change in changes[rank] if rank < len(changes) else ():
            part, *path, key = change["place"]
            holder = {"state": state, "weights": weights, "shared": shared}.get(part)
            if holder is None and path[1] in weights and path[0] in slots:
                holder = slots[path[0]].setdefault(path[1], {})
            if holder is None or not _still_holds(holder, key, change):
                stale.append(_name(change["place"]))
            elif "value" in change:
                holder[key] = change["value"]
            else:
                holder.pop(key, None)
        optimizers = {
            name: replace(own, slots=slots[name], shared=shared[name])
            for name, own in checkpoint.optimizers.items()
        }
        differing = dict.fromkeys(_name(change["place"]) for own in changes for change in own)
        view = replace(checkpoint, weights=weights, optimizers=optimizers, state=state)
    return RankView(view, len(changes), list(differing), stale)


def _still_holds(holder: Mapping[Any, Any], key: Any, change: Mapping[str, Any]) -> bool:
    """A reset or a rule changes the common value, and knows nothing of the ranks' own."""
    if "instead_of" not in change:
        return True
    common = holder.get(key)
    return type(common) is Tensor and tensor_digest(common) == change["instead_of"]


def _name(place: Place) -> str:
    return slot_name(*place[1:]) if place[0] == "slots" else path_text(place[1:])
