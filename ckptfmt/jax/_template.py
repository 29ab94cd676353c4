"""A template as a checkpoint that can be paired with a saved one.

How a tree is read depends on its counters, and on whether a number is an array. A new template
differs in both from a run that has trained, so it takes them from the saved tree first.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._files import io
from ckptfmt._frameworks.flax.from_tree import SKELETON
from ckptfmt._frameworks.flax.optimizers import FRAMEWORK
from ckptfmt._frameworks.flax.paths import Reference, count_in
from ckptfmt._frameworks.flax.settings import assumed_settings
from ckptfmt._frameworks.flax.skeleton import holds
from ckptfmt._model.checkpoint import Checkpoint, layout_of, rename_parameters
from ckptfmt._model.counters import counter_like
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import Path, path_text
from ckptfmt._model.variant import UNEXPLAINED
from ckptfmt._optimizers.transfer import counterparts
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt.jax._arrays import is_abstract
from ckptfmt.jax._run import ORIGIN, Run, references
from ckptfmt.jax._saved import SavedTree

_COUNTERS = ("step", "epoch", "count", "other count")


class Template:
    """The target of a restore.

    Attributes:
        current, skeleton, references: the template as a checkpoint, and where its leaves are.
        saved: the source, made ready to be paired with it.
        counted: the counters that have their saved value already.
        valueless: the leaves that have no value of their own to keep.
    """

    def __init__(self, run: Run, saved: Checkpoint, assume: io.Assume, *, carries: bool) -> None:
        self.run, self.saved = run, saved
        self.counted: set[Path] = set()
        self.valueless = {path for path, leaf in run.leaves.items() if is_abstract(leaf)}
        self._read(assume)
        self.tree = SavedTree(saved, self.references)
        settings = assumed_settings(Assumptions(assume))
        for path, value in run.values.items():
            if not getattr(value, "ndim", 0):
                self._settle_number(path, settings, carries)
        self._read(assume)
        self._forget_valueless_settings()
        if carries:
            self._settle_optimizers()

    def _read(self, assume: io.Assume) -> None:
        self.current = self.run.checkpoint(assume)
        self.skeleton = layout_of(self.current, ORIGIN)[SKELETON]
        self.references = dict(references(self.skeleton))

    def reference(self, path: Path) -> Reference:
        """Whole subtrees may be state."""
        return self.references.get(path, ("state",))

    def _settle_number(self, path: Path, settings: Mapping[str, Any], carries: bool) -> None:
        values, own = self.run.values, self.reference(path)
        value, place = values[path], self.tree.find(path)
        theirs = None if place is None else self.tree.value(place)
        if own[0] == "setting":
            if path in self.valueless and own[3] in settings:
                values[path] = filled(value.dtype, (), settings[own[3]])
                self.valueless.remove(path)
        elif own[0] in _COUNTERS:
            if carries and (count := count_in(theirs)) is not None:
                if type(value) is Tensor and not holds(value.dtype, count):
                    raise RefusedError(
                        f"{path_text(path)!r} is {value.dtype} in the template, which can't hold "
                        f"the source's {count}"
                    )
                values[path] = counter_like(value, count) if type(value) is Tensor else theirs
                self.counted.add(path)
        elif type(theirs) is Tensor and type(value) in (bool, int, float):
            values[path] = filled(theirs.dtype, (), value)
        elif type(theirs) in (bool, int, float) and type(value) is Tensor:
            values[path] = value.numpy().item()

    def _forget_valueless_settings(self) -> None:
        """They read as zeros, which would pass for values."""
        places = map(self.reference, self.valueless)
        unknown = {(own[1], own[3]) for own in places if own[0] == "setting"}

        def known(name: str, group: Group) -> Group:
            settings = {k: v for k, v in group.hyperparameters.items() if (name, k) not in unknown}
            return Group(group.parameters, settings)

        optimizers = {
            name: replace(own, groups=[known(name, group) for group in own.groups])
            for name, own in self.current.optimizers.items()
        }
        self.current = replace(self.current, optimizers=optimizers)

    def _settle_optimizers(self) -> None:
        ours, theirs = dict(self.current.optimizers), dict(self.saved.optimizers)
        for name, source in counterparts(self.current, self.saved).items():
            if any(o.variant.get("framework") != FRAMEWORK for o in (ours[name], theirs[source])):
                continue
            pair = _explained(ours[name], theirs[source]), _explained(theirs[source], ours[name])
            if all(own.binding == "unbound" for own in pair) and self._has_same_slots(name, source):
                pair = _named_by_position(pair[0]), _named_by_position(pair[1])
            ours[name], theirs[source] = pair
        self.current = replace(self.current, optimizers=ours)
        self.saved = replace(self.saved, optimizers=theirs)

    def _has_same_slots(self, name: str, source: str) -> bool:
        """Whether every position has the same path in both trees."""
        ours, theirs = (
            {p: own[2:4] for p, own in side.items() if own[:2] in (("slot", n), ("pending", n))}
            for side, n in ((self.references, name), (self.tree.references, source))
        )
        return ours == theirs


def _explained(optimizer: Optimizer, other: Optimizer) -> Optimizer:
    """From optax to optax the slots need no meaning, so one side's word serves both."""
    if UNEXPLAINED not in optimizer.variant or UNEXPLAINED in other.variant:
        return optimizer
    variant = {key: fact for key, fact in optimizer.variant.items() if key != UNEXPLAINED}
    roles = {**other.roles, **optimizer.roles}
    return replace(optimizer, algorithm=other.algorithm, variant=variant, roles=roles)


def _named_by_position(optimizer: Optimizer) -> Optimizer:
    names = {name: f"unnamed{name}" for name in optimizer.parameters}
    return replace(rename_parameters(optimizer, names), binding="recorded")
