"""Recipes for the folds of vision transformers, whose weights are known by their names.

Values alone would not prove these. A folded `w * g` may have been `w * g.clamp(0, 1)`, but a layer
scale is never more than a factor.
"""

from collections.abc import Iterator
from itertools import product
from math import isqrt
from typing import get_args

import numpy as np

from ckptfmt._frameworks.exported import (
    bias_beside,
    is_class_token,
    is_layer_scale,
    is_position_table,
    is_query_or_key,
)
from ckptfmt._match.graph.recipes import Clue, Evidence, Recipe, Weights, reshaping
from ckptfmt._model.dtypes import Array
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.interpolation import Mode
from ckptfmt._model.regularity import MASKED, first_element, is_fill, is_real
from ckptfmt._model.tensor import same_bits
from ckptfmt._rules.steps import Add, Concatenate, Interpolate, Multiply, Pad, Reorder, Scale, Step

# A class token and a distillation token may come before the grid.
_MOST_TOKENS = 2
# Any score that is added to such a mask is lost in rounding.
_SWALLOWING = -6e4


def layer_scales(weights: Weights) -> list[str]:
    """Return the trained layer scales. An untrained one can't be told from a constant."""
    return [
        name
        for name, tensor in weights.items()
        if is_layer_scale(name) and is_real(tensor) and not is_fill(tensor)
    ]


def scaled_bias(kernel: Recipe, weights: Weights) -> Recipe | None:
    """Return the bias that goes with a kernel, if a factor on their result was folded into it."""
    name, *scales = kernel.sources
    bias = bias_beside(name)
    if not kernel.steps or bias is None or bias not in weights:
        return None
    if isinstance(kernel.steps[0], Multiply) or kernel.evidence.clue is Clue.ATTENTION_SCALE:
        return Recipe((bias, *scales), kernel.steps[:1], kernel.evidence)
    return None


def with_attention_scale(recipe: Recipe, place: Place, graph: Graph) -> Recipe | None:
    """Propose folding the root of attention's scale into the weight of its queries or keys.

    The exporter multiplies both by that root. If just one such product is left, it has the number.
    """
    scope = place.uses[0].scope if len(place.uses) == 1 else None
    if scope is None or not is_query_or_key(recipe.sources[0]):
        return None
    roots = [
        first_element(other.tensor)
        for other in graph.places.values()
        if other.tensor.size == 1 and is_real(other.tensor)
        if other.kind == "constant" or other.operations == ("sqrt",)
        for use in other.uses
        if use.op == "Mul" and use.scope == scope.rpartition(".")[0]
    ]
    if len(roots) != 1 or not 0 < roots[0] < 1:
        return None
    return Recipe(recipe.sources, (Scale(roots[0]), *recipe.steps), Evidence(Clue.ATTENTION_SCALE))


def is_leading_token(recipe: Recipe, place: Place, graph: Graph) -> bool:
    """Tell whether a recipe reads a class token, for the one place where such a token would be.

    That is expanded to the batch, and put before the patches.
    """
    uses, token = [(use.op, use.index) for use in place.uses], recipe.sources[0]
    is_leading = uses == [("Concat", 0)] and place.operations == ("expand",)
    if not is_leading or not is_class_token(token) or token in graph.places:
        return False
    return sum(same_bits(other.tensor, place.tensor) for other in graph.places.values()) == 1


def attention_biases(place: Place, weights: Weights) -> Iterator[Recipe]:
    """Propose joining the biases of queries, keys and values. BEiT has zeros for the keys'."""
    size = place.tensor.size
    for name, tensor in weights.items():
        if not name.endswith("q_bias") or tensor.shape != (size / 3,):
            continue
        queries, keys, values = (f"{name.removesuffix('q_bias')}{part}_bias" for part in "qkv")
        sources: tuple[str, ...] = (queries, keys, values)
        steps: tuple[Step, ...] = (Concatenate(),)
        if keys not in weights:
            sources, steps = (queries, values), (*steps, Pad(size), Reorder((0, 2, 1)))
        steps += reshaping((size,), place.tensor.shape)
        yield Recipe(sources, steps, Evidence(Clue.VALUES))


def unmaskings(scores: Array) -> Iterator[tuple[Array, Add]]:
    """Yield what attention's scores may have been without a mask, and the step that adds it."""
    is_masked = scores < MASKED / 2
    if not is_masked.any():
        return
    edges = np.flatnonzero(np.diff(is_masked.ravel(), prepend=False, append=False))
    ranges = [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
    # Swin repeats the scores for each window, and some window shows each.
    for axis in range(scores.ndim - 2):
        if not is_masked.all(axis).any():
            unmasked = scores.max(axis, keepdims=True)
            yield unmasked, Add(float((scores - unmasked)[is_masked].mean().round()), ranges)
    # A causal mask hides some everywhere. If it swallows any score, the first will do for them.
    hidden, first = np.unique(scores[is_masked]), scores[..., :1, :1]
    if hidden.size == 1 and hidden[0] <= _SWALLOWING and not is_masked[..., 0, 0].any():
        yield np.where(is_masked, first, scores), Add(float(hidden[0]), ranges)


def interpolations(place: Place, weights: Weights) -> Iterator[Recipe]:
    """Propose resizing each table of positions to each grid that would fill a place."""
    shape = place.tensor.shape
    if len(shape) != 3 or shape[0] != 1:
        return
    _, positions, channels = shape
    for name in filter(is_position_table, weights):
        table = weights[name]
        if table.ndim < 2 or table.shape[-1] != channels:
            continue
        for skip, mode in product(range(_MOST_TOKENS + 1), get_args(Mode)):
            old, new = table.shape[-2] - skip, positions - skip
            if old < 1 or isqrt(old) ** 2 != old:
                continue
            for height in (each for each in range(1, new + 1) if new % each == 0):
                step = Interpolate((height, new // height), mode, skip)
                steps = (step, *reshaping((*table.shape[:-2], positions, channels), shape))
                yield Recipe((name,), steps, Evidence(Clue.VALUES))
