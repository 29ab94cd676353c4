"""Recipes for the folds of vision transformers, whose weights are known by their names.

Values alone would not prove these. A folded `w * g` may have been `w * g.clamp(0, 1)`, but a layer
scale is never more than a factor.
"""

from collections.abc import Iterator
from itertools import product
from math import isqrt
from typing import get_args

from ckptfmt._frameworks.exported import bias_beside, is_layer_scale, is_position_table
from ckptfmt._match.graph.recipes import Clue, Evidence, Recipe, Weights, reshaping
from ckptfmt._model.graph import Place
from ckptfmt._model.interpolation import Mode
from ckptfmt._model.regularity import is_fill, is_real
from ckptfmt._rules.steps import Interpolate, Multiply

# A class token and a distillation token may come before the grid.
_MOST_TOKENS = 2


def layer_scales(weights: Weights) -> list[str]:
    """Return the trained layer scales. An untrained one can't be told from a constant."""
    return [
        name
        for name, tensor in weights.items()
        if is_layer_scale(name) and is_real(tensor) and tensor.size > 1 and not is_fill(tensor)
    ]


def scaled_bias(kernel: Recipe, weights: Weights) -> Recipe | None:
    """Return the bias that goes with a kernel, if a layer scale was folded into that."""
    if not kernel.steps or not isinstance(kernel.steps[0], Multiply):
        return None
    name, scale = kernel.sources
    bias = bias_beside(name)
    if bias is None or bias not in weights:
        return None
    return Recipe((bias, scale), (Multiply(),), kernel.evidence)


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
