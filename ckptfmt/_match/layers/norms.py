"""The layer that each norm follows, its *leader*, through which norms of one shape are told apart.

Only a Keras config shows the flow of data. Elsewhere a norm that is listed or named along with a
layer may as well stand before it, so leaders count only where both sides agree on who they are.
A PReLU goes for a norm here.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import (
    ARRAY,
    Module,
    Network,
    is_norm,
    modules,
    numbered,
    segments,
    words,
)
from ckptfmt._match.layers.order import Evidence, evidence, listed_before

# What a name says of its layer's kind. The rest is what `conv1` and `bn1` have in common.
_KIND = re.compile(
    r"(?<![a-z])(conv(olution|transpose)?(\dd)?|fc|linear|dense|[bgl]n|p?relu|act(ivation)?"
    r"|((batch|layer|group|rms)_?)?norm(alization)?)s?(?![a-z])"
)


def leaders(network: Network) -> dict[Layer, Layer]:
    """Return the layer that each norm follows, for the norms of which the file shows that."""
    layers = [layer for layer in network.layers if ARRAY not in layer.kinds]
    if not any(map(is_norm, layers)):
        return {}
    by_order, by_name = _by_order(network, layers), _by_name(network, layers)
    found = {
        norm: leader
        for norm, leader in (by_order | by_name).items()
        if by_order.get(norm, leader) is leader and norm.name not in network.wiring.nodes
    }
    return found | _by_wiring(network, layers)


def by_leaders(
    targets: Sequence[Layer],
    sources: Sequence[Layer],
    leaders: Mapping[Layer, Layer],
    partners: Mapping[Layer, Layer],
) -> dict[Layer, Layer]:
    """Pair the norms whose leaders are a pair; none unless both sides have the same leaders.

    Args:
        partners: a target's layer → the source's that it is paired with.
    """
    led_targets = [(partners.get(leaders[norm]), norm) for norm in targets if norm in leaders]
    led_sources = [(leaders[norm], norm) for norm in sources if norm in leaders]
    target_of, source_of = dict(led_targets), dict(led_sources)
    are_distinct = len(led_targets) == len(target_of) == len(led_sources)
    if not are_distinct or target_of.keys() != source_of.keys():
        return {}
    return {target_of[leader]: norm for leader, norm in source_of.items()}


def by_counting(
    network: Network, norms: Sequence[Layer], norm_of: Mapping[Layer, Layer]
) -> dict[Layer, Layer]:
    """Pair norms that their framework numbered, which it did in the order of their leaders.

    So the other side can show who the leaders are, though the two kinds' numbers are out of step.

    Args:
        norm_of: a layer of this side → the other side's norm that follows its partner.
    """
    ordered, layers = network.in_order(norms), network.in_order(list(norm_of))
    if ordered is None or layers is None or len(ordered) != len(layers):
        return {}
    if any(network.is_wired([norm]) for norm in ordered):
        return {}
    if not all(network.has_automatic_name(each) for each in (*ordered, *layers)):
        return {}
    # Where the file also lists them in the order of their use, that must give the same pairs.
    for of_norms, of_layers in zip(combinations(ordered, 2), combinations(layers, 2), strict=True):
        if listed_before(network, *of_norms) != listed_before(network, *of_layers):
            return {}
        if not network.is_counted(*_differing(*of_norms)):
            return {}
    return {norm: norm_of[layer] for norm, layer in zip(ordered, layers, strict=True)}


def _differing(first: Layer, second: Layer) -> set[str]:
    return set(segments(first)) ^ set(segments(second))


def _by_wiring(network: Network, layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """Find the leaders that are the last layer with weights through which a norm's input passes."""
    found = {}
    for norm in filter(is_norm, layers):
        within = defaultdict(list)
        for layer in _in_view_of(norm, layers):
            if node := network.wiring.enclosing(layer.name):
                within[node].append(layer)
        nodes = network.wiring.nearest(norm.name, within)
        nearest = [layer for node in nodes for layer in within[node]]
        if len(nearest) == 1 and not is_norm(nearest[0]):
            found[norm] = nearest[0]
    return found


def _by_order(network: Network, layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """Find the leaders that are alone in a module with their norm, or right before it in a list."""
    members: dict[Module, list[Layer]] = defaultdict(list)
    for layer in layers:
        # Attention that is built from dense layers may have its output in a module with the norm.
        last = Layer(layer.tensors[-1], layer.kinds, layer.parts)
        for module in {*modules(layer), *modules(last)[1:]}:
            members[module].append(layer)
    found = {}
    for norm in filter(is_norm, layers):
        others = _in_view_of(norm, members[modules(norm)[0]])
        leader = others[0] if len(others) == 1 else _right_before(network, norm, others)
        if leader is not None and _may_follow(network, norm, leader):
            found[norm] = leader
    return found


def _right_before(network: Network, norm: Layer, others: Sequence[Layer]) -> Layer | None:
    """Return the last layer before a norm, if the names put every layer before or after that."""
    last = None
    for layer in others:
        if evidence(network, layer, norm) >= Evidence.NAMED:
            last = layer if last is None or evidence(network, last, layer) else last
        elif not evidence(network, norm, layer):
            return None
    earlier = [layer for layer in others if layer is not last and evidence(network, layer, norm)]
    return last if last and all(evidence(network, layer, last) for layer in earlier) else None


def _by_name(network: Network, layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """Find the leaders that their author named like their norm, as `conv1` and `bn1` are."""
    namesakes = defaultdict(list)
    for layer in layers:
        # A framework counts each class by itself, so equal numbers say nothing.
        if not (network.has_automatic_name(layer) and network.conventions.counted_name):
            namesakes[words(_KIND.sub("", layer.name.lower()))].append(layer)
    found = {}
    for group in namesakes.values():
        for norm in filter(is_norm, group):
            candidates = [layer for layer in group if _may_follow(network, norm, layer)]
            if len(candidates) == 1:
                found[norm] = candidates[0]
    # If `bn1` doesn't go with `conv1`, the norms are counted apart, and `bn3` fits only by chance.
    strays = [norm for norm in layers if is_norm(norm) and norm not in found]
    return {
        norm: leader
        for norm, leader in found.items()
        if not any(_has_lower_number(stray, norm) for stray in strays)
    }


def _has_lower_number(first: Layer, second: Layer) -> bool:
    """Tell whether two layers of a module differ only in their numbers, the first's being lower."""
    (first_stem, first_number), (stem, number) = (
        numbered(segments(layer)[-1]) for layer in (first, second)
    )
    is_sibling = modules(first)[0] == modules(second)[0] and first_stem == stem != ""
    return is_sibling and 0 <= first_number < number


def _in_view_of(norm: Layer, layers: Sequence[Layer]) -> list[Layer]:
    """Return the other layers, less the PReLUs for a norm, and the norms for a PReLU."""
    is_prelu = "prelu" in norm.kinds
    return [
        layer
        for layer in layers
        if layer is not norm and not (is_norm(layer) and ("prelu" in layer.kinds) != is_prelu)
    ]


def _may_follow(network: Network, norm: Layer, layer: Layer) -> bool:
    if is_norm(layer) or network.precedes(norm, layer):
        return False
    return network.widths(norm)[0] in (1, network.widths(layer)[1])
