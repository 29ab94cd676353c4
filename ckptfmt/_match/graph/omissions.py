"""Weights that the chosen recipes leave out, and whether that matters."""

from collections.abc import Iterable, Mapping

from ckptfmt._match.graph.recipes import FOLDED_BIAS
from ckptfmt._match.graph.structure import takes_packed_gates
from ckptfmt._match.graph.verdicts import Choice
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.regularity import is_fill, is_neutral


def initial_states(graph: Graph, place: Place) -> set[str]:
    """Return the weights that a recurrent node starts from. Its gates take only their shape."""
    states = (
        use.place_at(index) for use in place.uses if takes_packed_gates(use) for index in (5, 6)
    )
    return {
        name
        for state in states
        if state is not None and state in graph.places
        for name in graph.places[state].folded_from or (state,)
    }


def gates_beside_folds(graph: Graph, choices: Mapping[str, Choice]) -> list[str]:
    """Return the gates at 0 or 1 whose module also computed a weight, by an unknown formula."""
    if graph.parameters:
        return []
    places = {name: graph.places[name] for name in choices}
    folding = {
        use.scope
        for place in places.values()
        if place.kind == "derived" and not is_fill(place.tensor)
        for use in place.uses
        if use.is_learnt and use.scope is not None
    }
    return [
        choices[name].recipe.sources[0]
        for name, place in places.items()
        for use in place.uses
        if use.is_gate and use.scope in folding
        if is_neutral(place.tensor)
    ]


def placeless_shifts(choices: Iterable[Choice]) -> list[str]:
    """Return the vectors of each folded BatchNorm whose scale has a place, and whose shift none."""
    folds = [recipe for choice in choices for recipe in choice.recipes if recipe.fold]
    shifted = {recipe.sources[-1] for recipe in folds if recipe.result == FOLDED_BIAS}
    return [
        name for recipe in folds if recipe.sources[-1] not in shifted for name in recipe.sources[1:]
    ]
