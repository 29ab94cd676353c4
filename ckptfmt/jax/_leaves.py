"""Choosing the new value of each leaf of a template."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckptfmt._checks.inspect import brief
from ckptfmt._frameworks.flax.paths import node_at
from ckptfmt._frameworks.flax.skeleton import fill, holds
from ckptfmt._live.arguments import RestoreOptions
from ckptfmt._live.changed_settings import change, differ, put_back
from ckptfmt._live.state import absent_state
from ckptfmt._model.findings import Conflict, Finding, Unfilled
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tree import Path, path_text
from ckptfmt._reset.target import Plan
from ckptfmt.jax import _arrays
from ckptfmt.jax._arrays import NUMPY, WEAK, is_key_tag
from ckptfmt.jax._template import Template


@dataclass(frozen=True)
class NewLeaves:
    """The leaves of a template that change. No large array has been read yet.

    Attributes:
        values: a leaf's path → its value, and the tag that says what kind of array it becomes.
        taken: the paths in the saved state that they come from.
    """

    values: dict[Path, tuple[Any, str | None]] = field(default_factory=dict)
    taken: set[Path] = field(default_factory=set)

    def read(self, templates: Mapping[Path, Any]) -> dict[Path, Any]:
        """Read each value into an array like its template."""
        leaves = {}
        for path, (value, tag) in self.values.items():
            template = templates[path]
            if type(value) is not Tensor and _arrays.is_array(template):
                value = Tensor(np.array(value, _arrays.dtype_of(template).numpy()))
            leaves[path] = (
                _arrays.to_array(value, tag, template) if type(value) is Tensor else value
            )
        return leaves


def expects_state(template: Template, options: RestoreOptions) -> bool:
    """Tell whether the source should have the template's state, as in a resume within JAX."""
    return template.saved_tree.is_jax and options.carries


def choose_leaves(
    template: Template, plan: Plan, options: RestoreOptions
) -> tuple[NewLeaves, list[Finding]]:
    """Return the new value of each leaf that gets one, and what was found."""
    run, saved_tree = template.run, template.saved_tree
    result_tree = fill(plan.result, template.skeleton).tree
    keeps_settings = options.policy.keep_hyperparameters or not options.carries
    leaves, absent, changes = NewLeaves(), [], []
    objections: list[Finding] = []
    for path, leaf in run.leaves.items():
        old, place, kind = run.values[path], saved_tree.find(path), template.reference(path)[0]
        value = None
        if path in template.counted and place is not None:
            leaves.taken.add(place)  # The saved tree may have it as state.
            value = old
        elif kind == "state" and place is None:
            absent.append(path_text(path))
        elif kind == "state" and place is not None:
            leaves.taken.add(place)
            value = saved_tree.value(place)
        elif kind == "setting" and keeps_settings:
            is_assumed = _arrays.is_abstract(leaf) and path not in template.valueless
            value = old if is_assumed else None
        elif (paired := node_at(result_tree, path)) is None:
            objections.append(Unfilled(path_text(path), "optimizer state", is_optimizer_state=True))
        elif not _is_same(paired, old):
            value = paired
            if kind == "setting" and _is_chosen(template, path) and differ(old, paired):
                changes.append(change(template.reference(path)[3], old, paired))
        if value is None:
            continue
        tag = _tag(template, place, leaf, value)
        leaves.values[path] = value, tag
        if _arrays.is_array(leaf) and (why := _misfit(leaf, old, value, tag)):
            objections.append(Conflict(f"{path_text(path)!r} {why}"))
    if any(isinstance(finding, Conflict) for finding in plan.findings):
        objections = []  # They would only repeat it.
    # A hand-over from another framework has a report of its own.
    tells_of_changes = options.tells_of_changes and saved_tree.is_jax
    return leaves, [
        *objections,
        *put_back("the optimizer", changes if tells_of_changes else []),
        *absent_state(absent, is_expected=expects_state(template, options)),
    ]


def _is_chosen(template: Template, path: Path) -> bool:
    """Tell whether the template has a value for a hyperparameter, and no schedule computes it."""
    if path in template.valueless:
        return False
    depth = len(path) - 1 - path[::-1].index("hyperparams")
    schedule = (*path[:depth], "hyperparams_states", path[depth + 1])
    return all(other[: len(schedule)] != schedule for other in template.run.leaves)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) is Tensor and new._blob is old._blob)


def _tag(template: Template, place: Path | None, leaf: Any, value: Any) -> str | None:
    """Choose a new leaf's kind of array.

    The template says what is a key or NumPy's, and the saved run what is weakly typed.
    """
    template_tag = _arrays.tag_of(leaf) if _arrays.is_array(leaf) else WEAK
    saved_tag = template_tag if place is None else template.saved_tree.tag(place, template_tag)
    if not _arrays.is_array(leaf):
        return saved_tag
    if is_key_tag(template_tag):
        return saved_tag if is_key_tag(saved_tag) else template_tag
    if template_tag == NUMPY or (template_tag == WEAK and type(value) is not Tensor):
        return template_tag
    return WEAK if saved_tag == WEAK else None


def _misfit(leaf: Any, old: Any, value: Any, tag: str | None) -> str | None:
    """Say why a value can't take the place of a template's array; None if it can."""
    if not isinstance(value, Tensor | int | float | complex | np.generic | np.ndarray):
        return f"is an array in the template, but a {type(value).__name__} in the source"
    target, source = _as_tensor(old), _as_tensor(value)
    if target.shape != source.shape or (is_key_tag(tag) and target.dtype != source.dtype):
        return f"is {describe(target)} in the template, but {describe(source)} in the source"
    if is_key_tag(tag) and tag != _arrays.tag_of(leaf):
        return f"is a {_arrays.tag_of(leaf)} in the template, but a {tag} in the source"
    if type(value) is Tensor and tag != NUMPY and _arrays.is_narrowed(value.dtype.numpy()):
        return f"is {value.dtype} in the source, which JAX holds only with jax_enable_x64"
    if type(value) is not Tensor and not holds(dtype := _arrays.dtype_of(leaf), value):
        return f"is {dtype} in the template, which can't hold the source's {brief(value)}"
    return None


def _as_tensor(value: Any) -> Tensor:
    return value if type(value) is Tensor else Tensor(value)
