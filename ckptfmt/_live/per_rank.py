"""One checkpoint from the views of several ranks, and each rank's view of it again.

The checkpoint is the first rank's, with whatever weights and slots only others have. The state
records how each rank differs from that, so every format keeps it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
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
# How a rank differs at one "place": its "value" unless it has none there and, for a weight or a
# slot, the digest of the common tensor that it has this "instead_of".
Change = dict[str, Any]


def merged(views: Iterable[Checkpoint], digest_of: Callable[[Tensor], str | None]) -> Checkpoint:
    """Merge the ranks' views, given in the order of the ranks.

    No tensor is read, so those with equal values must share their blob.
    """
    merger = _Merger(digest_of)
    for view in views:
        merger.add(view)
    return merger.checkpoint()


def is_same(a: Any, b: Any) -> bool:
    """Tell whether two values of the views are equal. Tensors are compared by their blobs."""
    if type(a) is Tensor and type(b) is Tensor:
        return a._blob is b._blob
    if a is ABSENT or b is ABSENT:
        return a is b

    def marked(value: Any) -> Any:
        return ("tensor", id(value._blob)) if type(value) is Tensor else value

    return same(rebuild(a, (), marked), rebuild(b, (), marked))


@dataclass
class _MergedOptimizer:
    """What the ranks so far have of one optimizer.

    Attributes:
        first: the first rank's that has it.
        settings, slots: by parameter, from the first rank that has the parameter.
    """

    first: Optimizer
    roles: dict[str, str] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    settings: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    slots: dict[str, Mapping[str, Any]] = field(default_factory=dict)

    def agrees_with(self, group: Group) -> bool:
        """Tell whether the group's parameters that are known had its settings before."""
        known = [self.settings[name] for name in group.parameters if name in self.settings]
        distinct = {id(settings): settings for settings in known}
        return all(is_same(settings, group.hyperparameters) for settings in distinct.values())

    def add_group(self, index: int, group: Group) -> None:
        """Add a rank's nth group: to the nth one here if their settings are equal."""
        settings = group.hyperparameters
        new = [name for name in group.parameters if name not in self.settings]
        self.settings |= dict.fromkeys(new, settings)
        if index >= len(self.groups):
            self.groups.append(Group(new, settings))
        elif new and is_same(self.groups[index].hyperparameters, settings):
            self.groups[index] = Group([*self.groups[index].parameters, *new], settings)
        elif new:
            self.groups.append(Group(new, settings))

    def optimizer(self) -> Optimizer:
        slots = {name: values for name, values in self.slots.items() if values}
        return replace(self.first, roles=self.roles, groups=self.groups, slots=slots)


class _Merger:
    """The common checkpoint of the ranks so far, and how each of them differs from it."""

    def __init__(self, digest_of: Callable[[Tensor], str | None]) -> None:
        self._digest_of = digest_of
        self._first = Checkpoint()
        self._weights: dict[str, Tensor] = {}
        self._kinds: dict[str, str] = {}
        self._optimizers: dict[str, _MergedOptimizer] = {}
        self._changes: list[list[Change]] = []

    def add(self, view: Checkpoint) -> None:
        """Add the next rank's view."""
        if KEY in view.state:
            raise UsageError(f"the name {KEY!r} is taken; choose another")
        if not self._changes:
            self._first = view
        self._changes.append([])
        if view.step != self._first.step:
            raise self._refusal("the step")
        if view.epoch != self._first.epoch:
            raise self._refusal("the epoch")
        self._record_differences(("state",), self._first.state, view.state)
        self._kinds |= view.kinds
        for name, tensor in view.weights.items():
            common = self._weights.setdefault(name, tensor)
            if is_same(common, tensor):
                continue
            if view.kinds.get(name) == "parameter":
                raise self._refusal(f"the parameter {name!r}")
            self._record(("weights", name), common, tensor)
        for name, optimizer in view.optimizers.items():
            self._add_optimizer(name, optimizer)

    def checkpoint(self) -> Checkpoint:
        state = dict(self._first.state)
        if len(self._changes) > 1:
            state[KEY] = self._changes
        return replace(
            self._first,
            weights=self._weights,
            kinds=self._kinds,
            optimizers={name: common.optimizer() for name, common in self._optimizers.items()},
            state=state,
        )

    def _add_optimizer(self, name: str, local: Optimizer) -> None:
        common = self._optimizers.setdefault(name, _MergedOptimizer(local))
        if local.algorithm != common.first.algorithm:
            raise self._refusal(f"the algorithm of optimizer {name!r}")
        if local.roles.keys() - common.roles.keys():
            common.roles = {**local.roles, **common.roles}
        if not is_same(common.first.shared, local.shared):
            self._record(("shared", name), common.first.shared, local.shared)
        for index, group in enumerate(local.groups):
            if not common.agrees_with(group):
                raise self._refusal(f"a hyperparameter of optimizer {name!r}")
            common.add_group(index, group)
        for parameter in local.parameters:
            local_slots = local.slots.get(parameter, {})
            common_slots = common.slots.setdefault(parameter, local_slots)
            self._record_differences(("slots", name, parameter), common_slots, local_slots)

    def _record_differences(
        self, root: Place, common: Mapping[Any, Any], local: Mapping[Any, Any]
    ) -> None:
        for key in {**common, **local}:
            common_value, local_value = common.get(key, ABSENT), local.get(key, ABSENT)
            if not is_same(common_value, local_value):
                self._record((*root, key), common_value, local_value)

    def _record(self, place: Place, common: Any, local: Any) -> None:
        """Record that the latest rank has its `local` value in place of the common one."""
        change: Change = {"place": place}
        if local is not ABSENT:
            change["value"] = local
        if place[0] != "state" and type(common) is Tensor:
            change["instead_of"] = self._digest_of(common)
        self._changes[-1].append(change)

    def _refusal(self, what: str) -> RefusedError:
        return RefusedError(
            f"{what} differs on rank {len(self._changes) - 1}, though only a DTensor may be "
            "split over the ranks. Nothing was saved."
        )


@dataclass(frozen=True)
class RankView:
    """A checkpoint as one rank is to get it.

    Attributes:
        saved_size: how many ranks saved it.
        differing: the names of all that differed between those.
        stale: the names whose values for this rank were not used, since the common ones have
            changed.
    """

    checkpoint: Checkpoint
    saved_size: int
    differing: list[str]
    stale: list[str]

    def caveats(self, size: int) -> list[str]:
        """Return the reasons why a resume on this many ranks can't be exact."""
        caveats = []
        if size != self.saved_size and self.differing:
            caveats.append(
                f"{self.saved_size} ranks saved this run and {size} resume it, so it can't be "
                f"exact: each rank had its own {quote_names(self.differing)}"
            )
        if self.stale:
            caveats.append(
                f"{quote_names(self.stale)} changed after the save, so this rank's own values for "
                "them were not used"
            )
        return caveats


def for_rank(checkpoint: Checkpoint, rank: int) -> RankView:
    """Return a rank's view. A rank beyond those that saved the checkpoint gets the first one's."""
    if KEY not in checkpoint.state:
        return RankView(checkpoint, 1, [], [])
    with parsing(f"the state {KEY!r}"):
        by_rank = checkpoint.state[KEY]
        view, stale = _with_changes(checkpoint, by_rank[rank] if rank < len(by_rank) else [])
        differing = dict.fromkeys(_name(change) for changes in by_rank for change in changes)
    return RankView(view, len(by_rank), list(differing), stale)


def _with_changes(checkpoint: Checkpoint, changes: list[Change]) -> tuple[Checkpoint, list[str]]:
    """Apply one rank's changes. Also return the names of those that no longer apply."""
    state = {key: value for key, value in checkpoint.state.items() if key != KEY}
    weights = dict(checkpoint.weights)
    shared, slots = {}, {}
    for name, optimizer in checkpoint.optimizers.items():
        shared[name] = optimizer.shared
        slots[name] = {parameter: dict(values) for parameter, values in optimizer.slots.items()}
    stale = []
    for change in changes:
        part, *path, key = change["place"]
        holder = {"state": state, "weights": weights, "shared": shared}.get(part)
        if holder is None:
            optimizer_name, parameter = path
            if optimizer_name in slots and parameter in weights:
                holder = slots[optimizer_name].setdefault(parameter, {})
        if holder is None or not _still_applies(change, holder.get(key)):
            stale.append(_name(change))
        elif "value" in change:
            holder[key] = change["value"]
        else:
            holder.pop(key, None)
    optimizers = {
        name: replace(optimizer, slots=slots[name], shared=shared[name])
        for name, optimizer in checkpoint.optimizers.items()
    }
    return replace(checkpoint, weights=weights, optimizers=optimizers, state=state), stale


def _still_applies(change: Change, common: Any) -> bool:
    """Tell whether the common value is as it was saved. A reset or a rule may have changed it."""
    if "instead_of" not in change:
        return True
    return type(common) is Tensor and tensor_digest(common) == change["instead_of"]


def _name(change: Change) -> str:
    part, *path = change["place"]
    return slot_name(*path) if part == "slots" else path_text(tuple(path))
