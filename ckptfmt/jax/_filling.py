"""Choosing the new value of each leaf of a template."""

from typing import Any

import numpy as np

from ckptfmt._checks.inspect import brief
from ckptfmt._frameworks.flax.paths import node_at
from ckptfmt._frameworks.flax.skeleton import Refilling, holds
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tree import Path, path_text
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import Item, ResetReport
from ckptfmt.jax import _arrays
from ckptfmt.jax._arrays import NUMPY, WEAK, is_key_tag
from ckptfmt.jax._template import Template


class Filling:
    """Writes what stands in the way into the report, and reads no large array until asked."""

    def __init__(
        self, template: Template, result: Checkpoint, policy: Policy, report: ResetReport
    ) -> None:
        self._template, self._policy, self._report = template, policy, report
        self._run, self._saved = template.run, template.tree
        self._tree = Refilling(result, template.skeleton).tree
        self._carries = policy.optimizer == "carry"
        # After other objections, ours would only repeat them.
        self._was_clear = not (report.missing or report.conflicts)
        self._values: dict[Path, tuple[Any, str | None]] = {}
        self._unsaved: list[str] = []
        for path in self._run.leaves:
            self._choose(path)
        for key in [*self._run.plain, *self._run.objects]:
            if key not in template.saved.state:
                self._lack_state((key,))
        if self._unsaved:
            report.notes.append(
                f"the source has no {quote_names(self._unsaved)}; the template's stay"
            )
        empty = sorted(map(path_text, template.valueless - self._values.keys()))
        if empty and self._was_clear:
            report.warnings.append(
                f"{quote_names(empty)}: not restored, and still shapes without values"
            )

    def _choose(self, path: Path) -> None:
        leaf, old, place = self._run.leaves[path], self._run.values[path], self._saved.find(path)
        if (value := self._new_value(path, place)) is None:
            return
        tag = self._tag(place, leaf, value)
        self._values[path] = value, tag
        if self._was_clear and _arrays.is_array(leaf) and (why := _misfit(leaf, old, value, tag)):
            self._report.conflicts.append(f"{path_text(path)!r} {why}.")

    def _new_value(self, path: Path, place: Path | None) -> Any:
        """None if the leaf stays as it is."""
        leaf, old = self._run.leaves[path], self._run.values[path]
        kind = self._template.reference(path)[0]
        if path in self._template.counted and place is not None:
            self._saved.take(place)  # The saved tree may have it as state.
            return old
        if kind == "state":
            return self._saved_state(path, place)
        if kind == "setting" and (self._policy.keep_hyperparameters or not self._carries):
            is_assumed = _arrays.is_abstract(leaf) and path not in self._template.valueless
            return old if is_assumed else None
        if (value := node_at(self._tree, path)) is None and self._was_clear:
            self._lack(path, "optimizer state")
        is_same = value is old or (type(value) is type(old) is Tensor and value._blob is old._blob)
        return None if is_same else value

    def _saved_state(self, path: Path, place: Path | None) -> Any:
        if place is None:
            self._lack_state(path)
            return None
        return self._saved.take(place)

    def _lack_state(self, path: Path) -> None:
        """Only a resume within JAX can be expected to have it."""
        if self._saved.is_jax and self._carries:
            self._lack(("state", *path), "state")
        else:
            self._unsaved.append(path_text(path))
            self._report.kept.append(Item(path_text(("state", *path)), "state"))

    def _lack(self, path: Path, role: str) -> None:
        listed = self._report.kept if self._policy.missing == "keep" else self._report.missing
        listed.append(Item(path_text(path), role))

    def _tag(self, place: Path | None, leaf: Any, value: Any) -> str | None:
        """The template says what is a key or NumPy's, and the saved run what is weakly typed."""
        ours = _arrays.tag_of(leaf) if _arrays.is_array(leaf) else WEAK
        theirs = ours if place is None else self._saved.tag(place, ours)
        if not _arrays.is_array(leaf):
            return theirs
        if is_key_tag(ours):
            return theirs if is_key_tag(theirs) else ours
        if ours == NUMPY or (ours == WEAK and type(value) is not Tensor):
            return ours
        return WEAK if theirs == WEAK else None

    def leaves(self) -> dict[Path, Any]:
        """The leaves that change."""
        leaves = {}
        for path, (value, tag) in self._values.items():
            leaf = self._run.leaves[path]
            if type(value) is Tensor:
                value = _arrays.to_array(value, tag, leaf)
            elif _arrays.is_array(leaf):
                plain = np.array(value, _arrays.dtype_of(leaf).numpy())
                value = _arrays.to_array(Tensor(plain), tag, leaf)
            leaves[path] = value
        return leaves


def _misfit(leaf: Any, old: Any, value: Any, tag: str | None) -> str | None:
    """Why a value can't take the place of a template's array."""
    if not isinstance(value, Tensor | int | float | complex | np.generic | np.ndarray):
        return f"is an array in the template, but a {type(value).__name__} in the source"
    ours, theirs = (own if type(own) is Tensor else Tensor(own) for own in (old, value))
    if ours.shape != theirs.shape or (is_key_tag(tag) and ours.dtype != theirs.dtype):
        return f"is {describe(ours)} in the template, but {describe(theirs)} in the source"
    if is_key_tag(tag) and tag != _arrays.tag_of(leaf):
        return f"is a {_arrays.tag_of(leaf)} in the template, but a {tag} in the source"
    if type(value) is Tensor and tag != NUMPY and _arrays.is_narrowed(value.dtype.numpy()):
        return f"is {value.dtype} in the source, which JAX holds only with jax_enable_x64"
    if type(value) is not Tensor and not holds(dtype := _arrays.dtype_of(leaf), value):
        return f"is {dtype} in the template, which can't hold the source's {brief(value)}"
    return None
