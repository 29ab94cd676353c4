"""What is to become of the source's weights that no recipe reads."""

from collections import defaultdict
from dataclasses import replace
from enum import Enum

from ckptfmt._frameworks.exported import (
    is_for_pretraining,
    is_norm_layer,
    is_obsolete_buffer,
    layer_of,
)
from ckptfmt._frameworks.torch.layers import is_batch_counter, is_bookkeeping, module_of
from ckptfmt._match.graph.binder import Binding
from ckptfmt._match.graph.recipes import Weights, identities_read
from ckptfmt._match.graph.values import Values
from ckptfmt._match.graph.verdicts import Choice
from ckptfmt._match.report import NO_PLACE
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.graph import Graph
from ckptfmt._model.regularity import first_element, is_fill
from ckptfmt._model.tensor import same_bits


class Fate(Enum):
    """What a reset is to make of a weight that has no place. Its value says so to the user."""

    IGNORED = "the graph doesn't use it"
    PINNED = "it may be folded into the graph or deleted from it, so it must not change"
    UNKNOWN = NO_PLACE
    VANISHED = "the graph may have lost it at another value, so a reset will take it for extra"


def with_equals(binding: Binding, weights: Weights, values: Values) -> Binding:
    """Add a recipe for each unread weight that is tied or equal to one that is read.

    The graph may compute with the one in the place of both.
    """
    recipes = [recipe for choice in binding.choices.values() for recipe in choice.recipes]
    named = {name for recipe in recipes for name in recipe.sources}
    tied = defaultdict(list)
    for name in named:
        tied[weights[name]._identity].append(name)
    equals = defaultdict(list)
    for name, tensor in weights.items():
        if name in named or is_batch_counter(name):
            continue
        if tensor._identity in tied:
            originals = tied[tensor._identity] if binding.graph.digest else []
        elif binding.is_original and tensor.dtype.inexact and not is_fill(tensor):
            twins = (twin for twin in values.twins(name) if same_bits(weights[twin], tensor))
            originals = [each for twin in twins for each in tied.get(weights[twin]._identity, ())]
        else:
            continue
        for original in originals:
            equals[original].append(name)

    def widened(choice: Choice) -> Choice:
        sources = choice.recipe.sources
        added = (
            replace(choice.recipe, sources=(*sources[:index], equal, *sources[index + 1 :]))
            for index, source in enumerate(sources)
            for equal in equals.get(source, ())
        )
        return replace(choice, others=(*choice.others, *added))

    return replace(binding, choices={name: widened(each) for name, each in binding.choices.items()})


def fates_of_unused(weights: Weights, values: Values, binding: Binding) -> dict[str, Fate]:
    """Return the fate of each weight that no recipe reads."""
    graph = binding.graph
    recipes = (recipe for choice in binding.choices.values() for recipe in choice.recipes)
    read = identities_read(recipes, weights)
    held = set(binding.omitted)
    mentioned = _mentioned_by_exporter(graph)
    # Another weight of such a layer may have gone in with no effect, as a pruning mask can.
    folded_layers = {
        layer_of(choice.recipe.sources[0])
        for name, choice in binding.choices.items()
        if not graph.places[name].folded_from
        and (graph.is_optimized or graph.places[name].kind != "weight")
    }
    accounted = {name for name in weights if weights[name]._identity in read} | held | mentioned
    may_have_lost_norms = graph.is_optimized or graph.exporter is None or bool(binding.unmatched)
    widths_of_zeros = _widths_of_zeros(binding)
    fates = {}
    for name, tensor in weights.items():
        if tensor._identity in read or is_batch_counter(name):
            continue
        may_be_folded = layer_of(name) in folded_layers or tensor.size in widths_of_zeros
        if name in held:
            fates[name] = Fate.PINNED
        elif (is_obsolete_buffer(name) and name not in graph.parameters) or (
            is_for_pretraining(name) and name not in mentioned and not binding.unmatched
        ):
            fates[name] = Fate.IGNORED
        elif not tensor.dtype.inexact:
            may_be_exported = name in graph.parameters or not graph.parameters
            may_matter = may_be_exported and not is_bookkeeping(name)
            fates[name] = Fate.PINNED if may_matter else Fate.IGNORED
        elif not binding.is_original:
            fates[name] = Fate.UNKNOWN
        elif _is_idle_norm(name, weights, accounted) and not may_have_lost_norms:
            fates[name] = Fate.IGNORED
        elif name in mentioned or values.twins(name) or values.holders(name):
            fates[name] = Fate.PINNED
        elif _has_vanished(name, graph, weights):
            fates[name] = Fate.VANISHED
        elif is_uniform(tensor) or binding.unmatched or may_be_folded:
            fates[name] = Fate.PINNED
        else:
            # An exporter deletes what has no effect, merges what is equal, and folds a scalar
            # without a trace. Anything else would have left a tensor that nothing explains.
            fates[name] = Fate.IGNORED
    # A layer whose weight is surely not there was never run, so its bias isn't there either.
    for name in fates:
        if name.endswith(".bias") and fates.get(f"{module_of(name)}weight") is Fate.IGNORED:
            fates[name] = Fate.IGNORED
    return fates


def _widths_of_zeros(binding: Binding) -> set[int]:
    """Return the sizes of the factors that may have been folded into zeros, without a record."""
    graph = binding.graph
    places = (graph.places[name] for name in binding.choices if not graph.parameters)
    return {
        length
        for place in places
        if graph.is_optimized or place.kind == "derived"
        if place.tensor.ndim > 1 and is_fill(place.tensor) and first_element(place.tensor) == 0
        for length in (*place.tensor.shape, place.tensor.size)
    }


def _is_idle_norm(name: str, weights: Weights, accounted: set[str]) -> bool:
    """Tell whether a weight is of a norm that left no trace, which no exporter would delete."""
    layer = module_of(name)
    parts = {f"{layer}weight", f"{layer}bias"}
    is_whole = name in parts and parts <= weights.keys() and parts.isdisjoint(accounted)
    is_foldable = f"{layer}running_var" in weights or weights[name].size == 1
    return is_whole and is_norm_layer(layer) and not is_foldable


def _mentioned_by_exporter(graph: Graph) -> set[str]:
    """Return the parameters that the exporter says went into a place, or a node that has one."""
    names: set[str] = set()
    for place in graph.places.values():
        names.update(place.folded_from)
        for use in place.uses:
            names.update(use.parameters)
    return names


def _has_vanished(name: str, graph: Graph, weights: Weights) -> bool:
    """Tell whether a weight could have been deleted or merged, but not at its present values."""
    tensor = weights[name]
    may_be_inlined = tensor.size == 1 and bool(graph.scalars) and not graph.parameters
    if not (name in graph.parameters or graph.is_optimized or may_be_inlined):
        return False
    if tensor.size and is_uniform(tensor):
        return tensor.numpy().item(0) not in {0, 1, *graph.scalars}
    return False
