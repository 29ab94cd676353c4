"""What it shows, and what it doesn't, that a recipe rebuilds one checkpoint's values."""

import re
from dataclasses import replace

import numpy as np

from ckptfmt._match.graph.structure import ASSUMED
from ckptfmt._match.graph.values import EPSILONS
from ckptfmt._match.recipes import Recipe, Weights
from ckptfmt._model.arithmetic import widened
from ckptfmt._model.graph import Place
from ckptfmt._rules.steps import Exp, FoldBatchNorm, FoldWeightNorm

# These move elements, make constants or are affine: what they do to one value, they do to all.
_REGULAR = re.compile(
    r"_?(t|numpy_[tT]|m[tT]|transpose|permute|(unsafe_)?view(_as)?|reshape|(un)?flatten|(un)?squeeze"
    r"|expand(_as)?|repeat\w*|tile|slice|select|narrow|getitem|(split|chunk|unbind)\w*|cat|concat"
    r"|stack|flip|roll|embedding|index(_select)?|gather|clone|contiguous|detach|alias|to(_copy)?"
    r"|type_as|convert_element_type\w*|(zeros|ones|full)(_like)?|arange"
    r"|add|r?sub|mul|div|neg|matmul|mm)"
)
_REPEATED_BY: dict[type, tuple[str, ...]] = {
    Exp: ("exp",),
    FoldWeightNorm: ("linalg_vector_norm", "norm", "_weight_norm"),
}


def is_fold(recipe: Recipe) -> bool:
    return bool(recipe.steps) and isinstance(recipe.steps[0], FoldBatchNorm)


def omitted_operations(recipe: Recipe, place: Place) -> list[str]:
    """Those that the exporter applied and the recipe doesn't, such as a clamp not yet reached."""
    if is_fold(recipe):
        return []
    repeated = {name for step in recipe.steps for name in _REPEATED_BY.get(type(step), ())}
    return [n for n in place.operations if n not in repeated and not _REGULAR.fullmatch(n)]


def omitted_sources(recipe: Recipe, place: Place, weights: Weights) -> list[str]:
    """The weights that the exporter computed the place from, and the recipe doesn't read."""
    read = {weights[name]._identity for name in recipe.sources}
    return [n for n in place.folded_from if n in weights and weights[n]._identity not in read]


def with_best_eps(recipe: Recipe, place: Place, weights: Weights) -> Recipe:
    """For a fold that passes. Its eps is still called assumed if rounding hides the difference."""
    fold, *rest = recipe.steps
    assert isinstance(fold, FoldBatchNorm)
    tried = {
        eps: replace(recipe, steps=(replace(fold, eps=eps), *rest)) for eps in (fold.eps, *EPSILONS)
    }
    misses = {
        eps: own.error(weights, place.tensor, np.mean)
        for eps, own in tried.items()
        if own.error(weights, place.tensor) <= 1
    }
    best = next(eps for eps, miss in misses.items() if miss <= 2 * min(misses.values()))
    note = f"{ASSUMED}{best}" * (len(misses) > 1)
    return replace(tried[best], evidence=recipe.evidence.partition(ASSUMED)[0] + note)


def looks_trained_on(recipe: Recipe, place: Place, weights: Weights) -> bool:
    """Whether a matrix differs as by training: a mask leaves zeros, and most formulas the order."""
    if place.tensor.ndim != 2 or not place.tensor.size or is_fold(recipe):
        return False
    ours, theirs = widened(recipe.make(weights).numpy()), widened(place.tensor.numpy())
    lines = [(ours[0], theirs[0]), (ours[:, 0], theirs[:, 0])]
    keeps_order = any(a.size > 1 and (np.diff(b[a.argsort()]) >= 0).all() for a, b in lines)
    return not keeps_order and np.mean((theirs == 0) & (ours != 0)) < 0.01
