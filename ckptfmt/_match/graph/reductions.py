"""Which weights that have a place of their own may also have been reduced to a folded number."""

import re

from ckptfmt._frameworks.torch.layers import module_of
from ckptfmt._match.graph.recipes import Weights
from ckptfmt._model.graph import Place
from ckptfmt._model.regularity import first_element, has_round_values, reduces_to

_REDUCTION = re.compile(
    r"reduce\w+|global\w+pool|sum|mean|prod|a?m(ax|in)|logsumexp|linalg_vector_norm"
)


def is_reduction(place: Place) -> bool:
    """Tell whether an optimizer reduced a tensor to this one, and didn't say which."""
    return not place.folded_from and any(map(_REDUCTION.fullmatch, place.operations))


def reduced_into(fold: Place, homes: dict[str, list[Place]], weights: Weights) -> list[str]:
    """Return the weights that may have gone into a fill which an optimizer computed.

    Only round weights reduce to a round number. A gate of the same module may have done so by any
    formula, and a weight further down counts if it gives this very number.

    Args:
        homes: the name of a weight → the places that it is known to make.
    """
    scopes = {use.scope for use in fold.uses}
    prefixes = tuple(f"{scope}." if scope else "" for scope in scopes)
    value, size = first_element(fold.tensor), fold.tensor.size

    def may_be_reduced(name: str) -> bool:
        weight = weights[name]
        uses = (use for place in homes[name] for use in place.uses)
        if any(use.is_gate and use.scope in scopes for use in uses):
            return (size == 1 or size in weight.shape) and has_round_values(weight)
        is_below = size == 1 and module_of(name).startswith(prefixes)
        return is_below and has_round_values(weight) and reduces_to(weight, value)

    return list(filter(may_be_reduced, homes))
