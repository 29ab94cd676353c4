"""What is to become of the source's weights that no recipe reads."""

from enum import Enum

from ckptfmt._frameworks.torch.layers import is_batch_counter, is_bookkeeping, module_of
from ckptfmt._match.graph.binder import Binding
from ckptfmt._match.graph.recipes import Weights, identities_read
from ckptfmt._match.graph.values import Values
from ckptfmt._match.report import NO_PLACE
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.graph import Graph


class Fate(Enum):
    """What a reset is to make of a weight that has no place. Its value says so to the user."""

    IGNORED = "the graph doesn't use it"
    PINNED = "it may be folded into the graph or deleted from it, so it must not change"
    UNKNOWN = NO_PLACE
    VANISHED = "the graph may have lost it at another value, so a reset will take it for extra"


def fates_of_unused(
    graph: Graph, weights: Weights, values: Values, binding: Binding
) -> dict[str, Fate]:
    """Return the fate of each weight that no recipe reads."""
    read = identities_read((choice.recipe for choice in binding.choices.values()), weights)
    held = {name for origins in binding.held.values() for name in origins}
    mentioned = _mentioned_by_exporter(graph)
    fates = {}
    for name, tensor in weights.items():
        if tensor._identity in read or is_batch_counter(name):
            continue
        if name in held:
            fates[name] = Fate.PINNED
        elif not tensor.dtype.inexact:
            may_be_exported = name in graph.parameters or not graph.parameters
            may_matter = may_be_exported and not is_bookkeeping(name)
            fates[name] = Fate.PINNED if may_matter else Fate.IGNORED
        elif not binding.is_original:
            fates[name] = Fate.UNKNOWN
        elif name in mentioned or values.twins(name):
            fates[name] = Fate.PINNED
        elif _has_vanished(name, graph, weights):
            fates[name] = Fate.VANISHED
        elif is_uniform(tensor) or binding.unmatched:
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
    shared_shapes = (place.tensor.shape for place in graph.places.values() if len(place.uses) > 1)
    return graph.is_optimized and tensor.shape in shared_shapes
