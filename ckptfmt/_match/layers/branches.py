"""Pairing layers in order, unless they may lie on branches that the two models make differently."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, permutations

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import ARRAY, Module, Network, is_norm, modules
from ckptfmt._match.layers.order import Evidence, evidence, sequence
from ckptfmt._match.layers.transfers import Translator


def in_order(
    translator: Translator,
    targets: Sequence[Layer],
    sources: Sequence[Layer],
    partners: Mapping[Layer, Layer],
) -> dict[Layer, Layer]:
    """Pair rivals in order, if both sides give one and either shows them to be a sequence.

    Args:
        partners: a target's layer → the source's, for the pairs so far that are no norms.
    """
    target, source = translator.target, translator.source
    targets, in_target = sequence(target, targets)
    sources, in_source = sequence(source, sources)
    if not min(in_target, in_source) or max(in_target, in_source) is Evidence.COUNTED:
        return {}
    found = dict(zip(targets, sources, strict=True))
    if _crosses(translator, found, partners):
        return {}
    if Evidence.WIRED in (in_target, in_source):
        return found
    if is_norm(targets[0]):
        is_sure = _keep_order(target, source, found, partners)
        is_sure = is_sure and _keep_order(source, target, _inverse(found), _inverse(partners))
        return found if is_sure else {}
    parallel = _side_by_side(target, targets) | _side_by_side(source, sources)
    return dict(pair for pair in found.items() if parallel.isdisjoint(pair))


def _crosses(
    translator: Translator, found: Mapping[Layer, Layer], partners: Mapping[Layer, Layer]
) -> bool:
    """Tell whether the two sides put a new pair and an old one in opposite orders."""
    return any(
        evidence(translator.target, first[0], second[0])
        and evidence(translator.source, second[1], first[1])
        for new in found.items()
        for old in partners.items()
        for first, second in ((new, old), (old, new))
    )


def _keep_order(
    network: Network, other: Network, norms: Mapping[Layer, Layer], partners: Mapping[Layer, Layer]
) -> bool:
    """Tell whether the layers that some norms may go with have one order on both sides."""
    width, module = network.widths(next(iter(norms)))[0], _common_module(norms)
    # The norms may be in a list of their own.
    while module and not any(module in modules(layer) for layer in _main(network)):
        module = module[:-1]
    nearby = [
        layer
        for layer in _main(network)
        if module in modules(layer) and (width == 1 or width in network.widths(layer))
    ]
    if not partners.keys() >= set(nearby):
        return False
    for first, second in permutations(nearby, 2):
        counterparts = partners[first], partners[second]
        is_ordered = evidence(network, first, second)
        if is_ordered and evidence(other, *counterparts[::-1]):
            return False
        if evidence(other, *counterparts) or evidence(other, *counterparts[::-1]):
            continue
        # Layers that start two branches are as a rule of one kind, and have the same widths.
        may_swap = network.widths(first) == network.widths(second)
        may_swap &= first.kinds == second.kinds and counterparts[0].kinds == counterparts[1].kinds
        if (
            may_swap
            and _are_beside(counterparts, norms.values())
            and _are_beside((first, second), norms)
        ):
            return False
    return True


def _are_beside(layers: Collection[Layer], norms: Collection[Layer]) -> bool:
    """Tell whether the smallest module that holds some layers holds any of the norms too."""
    holder = _common_module(layers)
    return any(holder in modules(norm) for norm in norms)


def _common_module(layers: Collection[Layer]) -> Module:
    inside_out = modules(next(iter(layers)))
    return next(each for each in inside_out if all(each in modules(layer) for layer in layers))


def _side_by_side(network: Network, rivals: Sequence[Layer]) -> set[Layer]:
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


def _main(network: Network) -> list[Layer]:
    return [layer for layer in network.layers if not is_norm(layer) and ARRAY not in layer.kinds]


def _inverse(pairs: Mapping[Layer, Layer]) -> dict[Layer, Layer]:
    return {other: layer for layer, other in pairs.items()}
