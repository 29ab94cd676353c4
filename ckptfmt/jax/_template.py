"""A template as a checkpoint that can be paired with a saved one.

How a tree is read depends on its counters, and on whether a number is an array. A new template
differs in both from a run that has trained, so it takes them from the saved tree first.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._files import io
from ckptfmt._frameworks.flax.algorithms import OPTAX
from ckptfmt._frameworks.flax.optimizers import assumed_settings
from ckptfmt._frameworks.flax.paths import Reference, count_in
from ckptfmt._frameworks.flax.skeleton import SKELETON, holds, references, tree_layout
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._model.counters import counter_like
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import Path, path_text
from ckptfmt._model.variant import UNEXPLAINED, Variant
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt.jax._arrays import is_abstract
from ckptfmt.jax._run import Run
from ckptfmt.jax._saved import SavedTree

_COUNTERS = ("step", "epoch", "count", "other count")
_NUMBERS = (bool, int, float)


class Template:
    """The trees that were passed to `restore`, fitted to a source.

    Attributes:
        target, skeleton, references: the template as a checkpoint, and where its leaves are.
        source: the source, made ready to be paired with it.
        saved_tree: the tree that the source came from.
        counted: the counters that have their saved value already.
        valueless: the leaves that have no value of their own to keep.
    """

    def __init__(self, run: Run, source: Checkpoint, assume: io.Assume, *, carries: bool) -> None:
        self.run, self.source = run, source
        self.counted: set[Path] = set()
        self.valueless = {path for path, leaf in run.leaves.items() if is_abstract(leaf)}
        self._read(assume)
        self.saved_tree = SavedTree(source, self.references)
        settings = assumed_settings(Assumptions(assume))
        for path, value in run.values.items():
            if not getattr(value, "ndim", 0):
                self._settle_number(path, settings, carries)
        self._read(assume)
        self._forget_valueless_settings()
        if carries:
            self._settle_optimizers()

    def _read(self, assume: io.Assume) -> None:
        self.target = self.run.checkpoint(assume)
        self.skeleton = tree_layout(self.target)[SKELETON]
        self.references = references(self.skeleton)

    def reference(self, path: Path) -> Reference:
        """Return where in the checkpoint a leaf is. Whole subtrees may be state."""
        return self.references.get(path, ("state",))

    def _settle_number(self, path: Path, settings: Mapping[str, Any], carries: bool) -> None:
        """Give a scalar leaf its assumed value, its saved count, or its saved form."""
        values, reference = self.run.values, self.reference(path)
        value, place = values[path], self.saved_tree.find(path)
        saved = None if place is None else self.saved_tree.value(place)
        if reference[0] == "setting":
            key = reference[3]
            if path in self.valueless and key in settings:
                values[path] = filled(value.dtype, (), settings[key])
                self.valueless.remove(path)
        elif reference[0] in _COUNTERS:
            if carries and (count := count_in(saved)) is not None:
                values[path] = _counter(path, value, count) if type(value) is Tensor else saved
                self.counted.add(path)
        elif type(saved) is Tensor and type(value) in _NUMBERS:
            values[path] = filled(saved.dtype, (), value)
        elif type(saved) in _NUMBERS and type(value) is Tensor:
            values[path] = value.numpy().item()

    def _forget_valueless_settings(self) -> None:
        """Drop the hyperparameters that are shapes only: they read as zeros, like real values."""
        unknown = set()
        for path in self.valueless:
            match self.reference(path):
                case ("setting", optimizer, _, key, *_):
                    unknown.add((optimizer, key))

        def known(name: str, group: Group) -> Group:
            settings = {
                key: value
                for key, value in group.hyperparameters.items()
                if (name, key) not in unknown
            }
            return Group(group.parameters, settings)

        optimizers = {
            name: replace(optimizer, groups=[known(name, group) for group in optimizer.groups])
            for name, optimizer in self.target.optimizers.items()
        }
        self.target = replace(self.target, optimizers=optimizers)

    def _settle_optimizers(self) -> None:
        """Let optax states go to their likes, though neither their meaning nor names are known."""
        targets, sources = dict(self.target.optimizers), dict(self.source.optimizers)
        for target_name, source_name in counterparts(self.target, self.source).items():
            target, source = targets[target_name], sources[source_name]
            if not Variant.of(target).framework == Variant.of(source).framework == OPTAX.name:
                continue
            target, source = _explained(target, source), _explained(source, target)
            are_alike = _slot_paths(self.references, target_name) == _slot_paths(
                self.saved_tree.references, source_name
            )
            if target.binding == source.binding == "unbound" and are_alike:
                target, source = _named_by_position(target), _named_by_position(source)
            targets[target_name], sources[source_name] = target, source
        self.target = replace(self.target, optimizers=targets)
        self.source = replace(self.source, optimizers=sources)


def _counter(path: Path, like: Tensor, count: int) -> Any:
    if not holds(like.dtype, count):
        raise RefusedError(
            f"{path_text(path)!r} is {like.dtype} in the template, which can't hold the source's "
            f"{count}"
        )
    return counter_like(like, count)


def _slot_paths(by_path: Mapping[Path, Reference], optimizer: str) -> dict[Path, Reference]:
    """Map the path of each of an optimizer's slots to its parameter and its name."""
    return {
        path: reference[2:4]
        for path, reference in by_path.items()
        if reference[:2] in (("slot", optimizer), ("pending", optimizer))
    }


def _explained(optimizer: Optimizer, other: Optimizer) -> Optimizer:
    """Take the other side's word for an optimizer's algorithm, if only that side has one."""
    if not Variant.of(optimizer).unexplained or Variant.of(other).unexplained:
        return optimizer
    variant = {key: fact for key, fact in optimizer.variant.items() if key != UNEXPLAINED}
    roles = {**other.roles, **optimizer.roles}
    return replace(optimizer, algorithm=other.algorithm, variant=variant, roles=roles)


def _named_by_position(optimizer: Optimizer) -> Optimizer:
    names = {name: f"unnamed{name}" for name in optimizer.parameters}
    return replace(rename_parameters(optimizer, names), binding="recorded")
