"""Taking apart the tensors that a tool may have merged because they were equal."""

from collections.abc import Callable
from dataclasses import replace

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS
from ckptfmt._match.graph.structure import BIAS_INPUT
from ckptfmt._model.graph import Graph, Place, Use


def separated(graph: Graph, has_equals: Callable[[Place], bool]) -> tuple[Graph, dict[str, str]]:
    """Give a place of its own to each use of a tensor that may stand for several.

    The name of such a tensor says nothing about any one use. Each absent bias gets a place too.

    Returns:
        The graph, and for each place that was taken apart, the tensor that it came from.
    """
    origins: dict[str, str] = {}
    places: dict[str, Place] = {}
    may_be_merged = graph.is_optimized or bool(graph.parameters)
    for name, place in graph.places.items():
        if not may_be_merged or name in graph.doubts or not _is_in_doubt(graph, place, has_equals):
            places[name] = place
            continue
        unnamed = place if place.kind == "constant" else replace(place, kind="derived")
        for use in place.uses:
            origins[use.spare or name] = name
            places[use.spare or name] = replace(unnamed, uses=(use,), folded_from=())
    for name, spare in graph.spares.items():
        if any(use.place_at(use.index) == name for use in spare.uses):
            places[name] = spare

    at_input = {(use.node, use.index): name for name in origins for use in places[name].uses}

    def rewired(use: Use) -> Use:
        inputs = (at_input.get((use.node, index), name) for index, name in enumerate(use.inputs))
        return replace(use, inputs=tuple(inputs), bias=None if use.bias in origins else use.bias)

    if origins:
        places = {
            name: replace(place, uses=tuple(map(rewired, place.uses)))
            for name, place in places.items()
        }
    return replace(graph, places=places), origins


def _is_in_doubt(graph: Graph, place: Place, has_equals: Callable[[Place], bool]) -> bool:
    """Tell whether a place may serve another weight than it is named for, or a constant."""
    if not all(use.spare for use in place.uses[1:]):
        return False
    if graph.may_serve_another(place):
        return True
    # No search explains a folded bias, which goes with the weight beside each use.
    is_bias = any(use.op in FUSING_OPERATORS and use.index == BIAS_INPUT for use in place.uses)
    return len(place.uses) > 1 and (is_bias or has_equals(place))
