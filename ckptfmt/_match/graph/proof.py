"""What it shows, and what it doesn't, that a recipe rebuilds one checkpoint's values."""

import re
from dataclasses import replace

import numpy as np

from ckptfmt._match.graph.recipes import Recipe, Weights, identities_read, rounding_of
from ckptfmt._model.arithmetic import widened
from ckptfmt._model.dtypes import Array
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.regularity import has_round_values, is_fill, is_real
from ckptfmt._rules.folds import FoldWeightNorm
from ckptfmt._rules.steps import Activate, Exp, Interpolate, Multiply, Scale, Take

# The epsilons that BatchNorms are given, the most usual first.
COMMON_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 2e-5, 1e-2, 1e-7, 1e-8)

# These torch functions move elements, make constants or are affine: what they do to one value,
# they do to all.
_REGULAR_OPERATION = re.compile(
    r"_?(t|numpy_[tT]|m[tT]|transpose|permute|(unsafe_)?view(_as)?|reshape|(un)?flatten|(un)?squeeze"
    r"|expand(_as)?|repeat\w*|tile|slice|select|narrow|getitem|(split|chunk|unbind)\w*|cat|concat"
    r"|stack|flip|roll|embedding|index(_select)?|gather|clone|contiguous|detach|alias|to(_copy)?"
    r"|type_as|convert_element_type\w*|(zeros|ones|full)(_like)?|arange"
    r"|cast|identity|add|r?sub|mul|div|neg|matmul|mm)"
)
# These neither select elements nor combine them.
_SCALING_OPERATION = re.compile(
    r"_?(t|numpy_[tT]|transpose|permute|view|reshape|to(_copy)?|mul|div)"
)
_MAKING_ZEROS = {"zeros", "zeros_like", "new_zeros"}
# What a recurrent layer does with its first state.
_FIRST_STEP = {*_MAKING_ZEROS, "linear", "getitem", "unbind", "select", "squeeze", "unsqueeze"}
# A step → the other torch functions that it repeats.
_OPERATIONS_OF_STEP: dict[type, tuple[str, ...]] = {
    Exp: ("exp",),
    Interpolate: ("upsample_bicubic2d", "upsample_bilinear2d"),
    # A mask over looked-up scores that hid none, as T5's is for a full batch, hides none later.
    Take: ("where", "masked_fill"),
    FoldWeightNorm: ("linalg_vector_norm", "norm", "_weight_norm", "div"),
}


def irregular_operations(place: Place) -> list[str]:
    """Return what the exporter applied to a place that may treat other values otherwise."""
    return [
        name
        for name in place.operations
        # Where the divisor is unknown, it may be a norm that was 1.
        if not _REGULAR_OPERATION.fullmatch(name) or (name == "div" and not place.folded_from)
    ]


def omitted_operations(recipe: Recipe, place: Place, weights: Weights) -> list[str]:
    """Return what the exporter applied and the recipe doesn't, such as a clamp not yet reached."""
    if recipe.fold or _is_bias_on_zeros(recipe, place, weights):
        return []
    repeated = {name for step in recipe.steps for name in _OPERATIONS_OF_STEP.get(type(step), ())}
    repeated |= {step.function for step in recipe.steps if isinstance(step, Activate)}
    return [name for name in irregular_operations(place) if name not in repeated]


def omitted_sources(recipe: Recipe, place: Place, weights: Weights) -> list[str]:
    """Return the weights that the exporter computed the place from, and the recipe doesn't read."""
    if _is_bias_on_zeros(recipe, place, weights):
        return []
    read = identities_read([recipe], weights)
    return [
        name
        for name in place.folded_from
        if name in weights and weights[name]._identity not in read
    ]


def is_input_mean(recipe: Recipe, name: str, graph: Graph, weights: Weights) -> bool:
    """Tell whether a place that is named as a folded mean is the buffer that is called `mean`.

    An idle buffer could have a fold's values. So the graph must use the buffer's partner too, and
    no other weight may average to the same.
    """
    place = graph.places[name]
    if name != "mean" or recipe.sources != (name,) or place.folded_from or is_fill(place.tensor):
        return False
    if not any(partner in graph.places and partner in weights for partner in ("std", "var")):
        return False
    values = widened(place.tensor.numpy())
    margin = 32 * rounding_of(place.tensor.dtype) * np.abs(values).mean()
    return not any(
        abs(widened(tensor.numpy()).mean(dtype=float) - values.mean(dtype=float)) <= margin
        for other, tensor in weights.items()
        if other != name and is_real(tensor)
    )


def _is_bias_on_zeros(recipe: Recipe, place: Place, weights: Weights) -> bool:
    """Tell whether a place is a linear layer's result for zeros, which its kernel can't affect.

    The exporter must name the zeros, and no weight but the layer's two. If neither of these has
    zeros or round values, then nothing else could have left the bias as it was.
    """
    operations, bias = set(place.operations), recipe.sources[0]
    is_first_step = {"linear"} < operations <= _FIRST_STEP and operations & _MAKING_ZEROS
    layer = {bias, "weight".join(bias.rsplit("bias", 1))}
    if not is_first_step or len(recipe.sources) > 1 or len(layer) < 2:
        return False
    return layer == set(place.folded_from) and all(
        name in weights and not has_round_values(weights[name]) and weights[name].numpy().all()
        for name in layer
    )


def is_about_a_copy(recipe: Recipe, place: Place, weights: Weights) -> bool:
    """Tell whether a formula's effect is lost in rounding, as tanh's is on small half floats."""
    if not recipe.steps or not isinstance(recipe.steps[0], Activate | Multiply | Interpolate):
        return False
    copy = replace(recipe, sources=recipe.sources[:1], steps=(Scale(1.0), *recipe.steps[1:]))
    fitted = copy.cast_for(weights, place.tensor)
    return fitted is not None and fitted.rebuilds(weights, place.tensor)


def with_best_eps(recipe: Recipe, place: Place, weights: Weights) -> Recipe:
    """Return a fold that rebuilds its place, with the eps that does so best.

    That eps still counts as assumed if rounding lets another pass too.
    """
    assert recipe.fold is not None
    candidates = {
        eps: replace(recipe, steps=(replace(recipe.fold, eps=eps), *recipe.steps[1:]))
        for eps in (recipe.fold.eps, *COMMON_EPSILONS)
    }
    errors = {
        eps: candidate.error(weights, place.tensor, np.mean)
        for eps, candidate in candidates.items()
        if candidate.rebuilds(weights, place.tensor)
    }
    # A more usual eps is preferred to one that is only a little nearer.
    best = next(eps for eps, error in errors.items() if error <= 2 * min(errors.values()))
    evidence = replace(recipe.evidence, assumed_eps=best if len(errors) > 1 else None)
    return replace(candidates[best], evidence=evidence)


def scaled_to(recipe: Recipe, place: Place, weights: Weights) -> Recipe | None:
    """Return the recipe times the number that makes it rebuild a place, if one does."""
    actual, expected = widened(recipe.make(weights).numpy()), widened(place.tensor.numpy())
    largest = np.abs(actual).argmax()
    with np.errstate(all="ignore"):
        factor = float(expected.flat[largest] / actual.flat[largest])

    def times(factor: float) -> tuple[float, Recipe | None]:
        scaled = replace(recipe, steps=(*recipe.steps, Scale(factor))).cast_for(
            weights, place.tensor
        )
        return np.inf if scaled is None else scaled.error(weights, place.tensor), scaled

    # In half precision, a little training is within rounding too, but no factor explains it.
    error, scaled = times(float(f"{factor:.7g}"))
    return scaled if error <= 1 and times(1.0)[0] > max(1, 4 * error) else None


def has_a_fixed_factor(recipe: Recipe, place: Place) -> bool:
    """Tell whether, by the exporter's account, a weight was multiplied by nothing but constants."""
    is_only_scaled = all(map(_SCALING_OPERATION.fullmatch, place.operations))
    is_exact = place.tensor.dtype.bits >= 32
    return is_only_scaled and is_exact and place.folded_from == recipe.sources


def is_rescaled(recipe: Recipe, place: Place, weights: Weights) -> bool:
    """Tell whether each filter of a kernel is a multiple of what a recipe makes of it."""
    if recipe.fold or place.tensor.ndim < 2 or not place.tensor.size:
        return False
    actual, expected = widened(recipe.make(weights).numpy()), widened(place.tensor.numpy())
    with np.errstate(all="ignore"):
        ratios = expected / actual
    for axis in (0, 1):
        filters = np.moveaxis(ratios, axis, 0).reshape(ratios.shape[axis], -1)
        if filters.shape[1] > 2 and np.allclose(filters, filters[:, :1], rtol=1e-5, atol=0):
            return not np.allclose(filters, filters[0, 0], rtol=1e-5, atol=0)
    return False


def looks_trained_on(recipe: Recipe, place: Place, weights: Weights) -> bool:
    """Tell whether a matrix differs from a recipe's result as it would after more training.

    If the recipe were wrong instead, a mask would have left zeros, and most formulas would have
    kept the elements in their order.
    """
    if place.tensor.ndim != 2 or not place.tensor.size or recipe.fold:
        return False
    actual, expected = widened(recipe.make(weights).numpy()), widened(place.tensor.numpy())
    if _same_order(actual[0], expected[0]) or _same_order(actual[:, 0], expected[:, 0]):
        return False
    return bool(np.mean((expected == 0) & (actual != 0)) < 0.01)


def _same_order(first: Array, second: Array) -> bool:
    """Tell whether sorting one vector would sort the other."""
    return first.size > 1 and bool((np.diff(second[first.argsort()]) >= 0).all())
