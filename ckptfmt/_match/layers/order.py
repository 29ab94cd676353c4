"""What a file shows of the order in which data passes through its layers.

The order in which a model declares its layers shows nothing by itself: they may lie on parallel
branches, or be called in another order. It only confirms or contradicts what their names say.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cmp_to_key
from itertools import pairwise

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import DIRECTION, Network, fork, numbered, segments, words

# Words for the two ends of a model or a block.
_FIRST = {"input", "in", "first", "stem", "init", "initial", "pre", "encoder", "enc"}
_LAST = {"output", "out", "last", "final", "head", "classifier", "logits", "post", "decoder", "dec"}
# Words for things whose numbers tell them apart, and put them in no order.
_PARALLEL = {"branch", "expert", "head", "path", "stream", "tower"}
_PARALLEL_LISTS = {"branches", "experts", "heads", "paths", "streams", "towers"}


class Evidence(IntEnum):
    """What shows that one layer comes before another, from the weakest on."""

    NONE = 0
    COUNTED = 1  # The framework numbered them as they were made, as it does parallel ones too.
    NAMED = 2  # Their author named them as steps of a sequence.
    WIRED = 3  # The file records that data flows from the one to the other.


def evidence(network: Network, first: Layer, second: Layer) -> Evidence:
    """Return what shows that a layer comes before another."""
    if network.is_wired([first, second]):
        return Evidence.WIRED if network.precedes(first, second) else Evidence.NONE
    listed = listed_before(network, first, second)
    if listed and network.wiring.is_chain(first.tensors[0], second.tensors[0]):
        return Evidence.WIRED
    if listed_before(network, second, first):
        return Evidence.NONE
    return _by_names(network, first, second)


def sequence(network: Network, layers: Sequence[Layer]) -> tuple[list[Layer], Evidence]:
    """Return layers in their order, with the weakest evidence for any step of it."""

    def compare(first: Layer, second: Layer) -> int:
        return -1 if evidence(network, first, second) else 1

    ordered = sorted(layers, key=cmp_to_key(compare))
    steps = [evidence(network, *step) for step in pairwise(ordered)]
    return ordered, min(steps, default=Evidence.WIRED)


def listed_before(network: Network, first: Layer, second: Layer) -> bool:
    """Tell whether the file numbers a layer before another in one of its lists."""
    places = [network.wiring.places.get(layer.tensors[0], ()) for layer in (first, second)]
    return (at := fork(*places)) is not None and _is_lower(places[0][at], places[1][at])


def _by_names(network: Network, first: Layer, second: Layer) -> Evidence:
    paths = segments(first), segments(second)
    at = fork(*paths)
    if at is None or network.is_declared_before(second, first):
        return Evidence.NONE
    earlier, later = paths[0][at], paths[1][at]
    if numbered(earlier)[0] != numbered(later)[0]:
        is_named_so = _stage(earlier) < _stage(later) and network.is_declared_before(first, second)
        return Evidence.NAMED if is_named_so else Evidence.NONE
    if not _is_lower(earlier, later):
        return Evidence.NONE
    if _are_parallel(paths[1][: at + 1]):
        return Evidence.NONE
    if network.is_counted(earlier, later) and numbered(earlier)[0] != DIRECTION:
        return Evidence.COUNTED
    # `fc` comes before `fc2`, but beside `fc1` it may as well be the last.
    has_no_number = numbered(earlier)[1] < 0
    return Evidence.NONE if has_no_number and numbered(later)[1] < 2 else Evidence.NAMED


def _is_lower(first: str, second: str) -> bool:
    (first_stem, first_number), (second_stem, second_number) = numbered(first), numbered(second)
    return first_stem == second_stem and first_number < second_number


def _stage(segment: str) -> int:
    """Return -1 for a name such as `stem`, 1 for one such as `head`, and else 0."""
    return (not _LAST.isdisjoint(words(segment))) - (not _FIRST.isdisjoint(words(segment)))


def _are_parallel(path: Sequence[str]) -> bool:
    """Tell whether a path ends in the number of a branch, as `branch2` and `heads.1` do."""
    if stem := words(numbered(path[-1])[0]):
        return stem[-1] in _PARALLEL | _PARALLEL_LISTS
    return len(path) > 1 and not _PARALLEL_LISTS.isdisjoint(words(path[-2])[-1:])
