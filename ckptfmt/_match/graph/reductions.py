"""Which weights that have a place of their own may also have been reduced to a folded number.

A round number proves nothing: untrained weights sum to one, and any weights can be counted, as in
`(w > 0).sum()`. So a number that an optimizer computed is constant only if the graph explains it.
"""

import math
import re

from ckptfmt._frameworks.torch.layers import module_of
from ckptfmt._match.graph.recipes import Weights
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.regularity import first_element, has_round_values, reduces_to

_REDUCTION = re.compile(
    r"reduce\w+|global\w+pool|sum|mean|prod|a?m(ax|in)|logsumexp|linalg_vector_norm"
)
# What these give doesn't depend on the values of any tensor.
_FILLING = {"zeros", "ones", "zeros_like", "ones_like"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal"}
# How the legacy exporter's graphs end a formula such as `x.size(-1) ** -0.5`.
_OF_A_LENGTH = {"cast", "div", "pow", "reciprocal"}
_POWERS_OF_A_LENGTH = (1, -1, 0.5, -0.5)


def may_be_of_any_weight(fold: Place, graph: Graph) -> bool:
    """Tell whether an optimizer may have reduced a weight to this tensor, unrecorded."""
    if fold.folded_from or _FILLING.issuperset(fold.operations):
        return False
    if any(map(_REDUCTION.fullmatch, fold.operations)):
        return True
    return fold.tensor.size == 1 and not _follows_from_shapes(fold, graph)


def _follows_from_shapes(scalar: Place, graph: Graph) -> bool:
    """Tell whether a number is attention's scale, or a power of the length of an axis."""
    if graph.exporter != "legacy":  # The other knows shapes as plain numbers.
        return False
    if scalar.operations == ("sqrt",):  # Attention gives its root to both queries and keys.
        return all(use.op == "Mul" for use in scalar.uses) or _is_of_a_length(scalar, graph)
    return _OF_A_LENGTH.issuperset(scalar.operations) and _is_of_a_length(scalar, graph)


def _is_of_a_length(scalar: Place, graph: Graph) -> bool:
    number = first_element(scalar.tensor)
    return any(
        math.isclose(number, length**power, rel_tol=1e-6)
        for length in graph.lengths
        for power in _POWERS_OF_A_LENGTH
        if length > 1
    )


def reduced_into(
    fold: Place, graph: Graph, homes: dict[str, list[Place]], weights: Weights
) -> list[str]:
    """Return the weights that may have gone into a fill which a tool computed without a record.

    These are round, as untrained ones are. Where the fill is known to come of arithmetic, those of
    any module count. Otherwise a gate of the same module does, and a weight further down that gives
    this very number.

    Args:
        homes: the name of a weight → the places that it is known to make.
    """
    value, size = first_element(fold.tensor), fold.tensor.size
    if size == 1:
        # The legacy exporter gives a fold no function's name, and makes a node of a mere constant.
        is_computed = graph.exporter == "legacy" and not fold.operations
    else:
        is_computed = not _ARITHMETIC.isdisjoint(fold.operations)
    is_nameless_scalar = size == 1 and graph.exporter is not None
    if not is_computed and not (graph.is_optimized and (fold.operations or is_nameless_scalar)):
        return []
    scopes = {use.scope for use in fold.uses}
    prefixes = tuple(f"{scope}." if scope else "" for scope in scopes)

    def may_be_reduced(name: str) -> bool:
        weight = weights[name]
        uses = (use for place in homes[name] for use in place.uses)
        if is_computed or any(use.is_gate and use.scope in scopes for use in uses):
            return (size == 1 or size in weight.shape) and has_round_values(weight)
        is_below = size == 1 and module_of(name).startswith(prefixes)
        return is_below and has_round_values(weight) and reduces_to(weight, value)

    return list(filter(may_be_reduced, homes))
