"""Signs that layers lie on parallel branches, which two models need not make in the same order."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, permutations

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import ARRAY, Network, is_norm, modules
from ckptfmt._match.layers.transfers import Translator


def side_by_side(network: Network, rivals: Sequence[Layer]) -> set[Layer]:
    """Return those of some ordered layers that adjoin one which can't feed them, nor they it."""
    parallel: set[Layer] = set()
    for first, second in pairwise(rivals):
        inputs, outputs = network.widths(second)
        # A depthwise kernel has one input, whatever the number of channels.
        if inputs in (1, outputs) or {"dense", "conv"}.isdisjoint(second.kinds):
            continue
        if not any(_may_lie_between(network, first, layer, second) for layer in _main(network)):
            parallel |= {first, second}
    return parallel


def _may_lie_between(network: Network, first: Layer, layer: Layer, second: Layer) -> bool:
    if layer in (first, second) or network.precedes(layer, first):
        return False
    if network.precedes(second, layer):
        return False
    is_between = network.precedes(first, layer) and network.precedes(layer, second)
    return is_between or network.widths(layer)[1] == network.widths(second)[0]


def norms_keep_order(
    translator: Translator,
    norms: Mapping[Layer, Layer],
    partners: Mapping[Layer, Layer],
    leaders: Mapping[Layer, Layer],
) -> bool:
    """Tell whether norms may be paired in order: nothing shows branches that could have swapped.

    Args:
        norms, partners: a target's layer → the source's, for those norms and for the other pairs.
        leaders: a norm of either side → the layer that it follows.
    """
    target, source = translator.target, translator.source
    if _strays(target, norms, partners) or _strays(source, _inverse(norms), _inverse(partners)):
        return False
    # Where the flow of data gave the order, these norms are on one path.
    if target.is_wired(list(norms)):
        return not _comes_late(target, source, norms, partners)
    if source.is_wired(list(norms.values())):
        return not _comes_late(source, target, _inverse(norms), _inverse(partners))
    for network, side in ((target, norms.keys()), (source, norms.values())):
        if any(_starts_a_branch(network, leaders[norm]) for norm in side if norm in leaders):
            return False
    if any(leaders[norm] not in partners for norm in norms if norm in leaders):
        return False
    width = target.widths(next(iter(norms)))[0]
    followed = [layer for layer in partners if target.widths(layer)[1] == width]
    return not any(
        target.precedes(first, second) and source.precedes(partners[second], partners[first])
        for first, second in permutations(followed, 2)
    )


def _strays(
    network: Network, norms: Mapping[Layer, Layer], partners: Mapping[Layer, Layer]
) -> bool:
    """Tell whether a norm lies away from the layers with which its partner shares a module."""
    for norm, other in norms.items():
        inside = _in_module_of(other, partners)
        for layer in partners.keys() - inside if inside else ():
            if network.precedes(norm, layer) and all(network.precedes(layer, x) for x in inside):
                return True
            if network.precedes(layer, norm) and all(network.precedes(x, layer) for x in inside):
                return True
    return False


def _comes_late(
    wired: Network, other: Network, norms: Mapping[Layer, Layer], partners: Mapping[Layer, Layer]
) -> bool:
    """Tell whether a norm that is made first in its module would be the last that data reaches."""
    for norm, partner in norms.items():
        inside = _in_module_of(partner, partners)
        is_made_first = all(other.precedes(partner, partners[layer]) for layer in inside)
        if inside and is_made_first and all(wired.precedes(layer, norm) for layer in inside):
            return True
    return False


def _in_module_of(norm: Layer, partners: Mapping[Layer, Layer]) -> list[Layer]:
    """Return the layers whose partners are within the module of a norm of the other side."""
    module = modules(norm)[0]
    return [layer for layer, partner in partners.items() if module in modules(partner)]


def _starts_a_branch(network: Network, layer: Layer) -> bool:
    """Tell whether a convolution can't take what the one that was made before it gives."""
    if "conv" not in layer.kinds:
        return False
    earlier = [
        other
        for other in _main(network)
        if "conv" in other.kinds and network.precedes(other, layer)
    ]
    ordered = network.in_order(earlier)
    return bool(ordered and network.widths(layer)[0] not in (1, network.widths(ordered[-1])[1]))


def _main(network: Network) -> list[Layer]:
    return [layer for layer in network.layers if not is_norm(layer) and ARRAY not in layer.kinds]


def _inverse(pairs: Mapping[Layer, Layer]) -> dict[Layer, Layer]:
    return {other: layer for layer, other in pairs.items()}
