"""The layer that each norm follows, its *leader*, through which norms of one shape are told apart.

Only a Keras config shows the flow of data. Elsewhere a norm that is made or named along with a
layer may as well stand before it, so leaders count only where both sides agree on who they are.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import ARRAY, Module, Network, is_norm, modules, segments, words

# What a name says of its layer's kind. The rest is what `conv1` and `bn1` have in common.
_KIND = re.compile(
    r"(?<![a-z])(conv(olution|transpose)?(\dd)?|fc|linear|dense|[bgl]n"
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


def _by_wiring(network: Network, layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """Find the leaders that are the last layer with weights through which a norm's input passes."""
    within = defaultdict(list)
    for layer in layers:
        if node := network.wiring.enclosing(layer.name):
            within[node].append(layer)
    found = {}
    for norm in filter(is_norm, layers):
        nodes = network.wiring.nearest(norm.name, within)
        nearest = [layer for node in nodes for layer in within[node]]
        if len(nearest) == 1 and not is_norm(nearest[0]):
            found[norm] = nearest[0]
    return found


def _by_order(network: Network, layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """Find the leaders that are alone in a module with their norm, or come right before it."""
    members: dict[Module, list[Layer]] = defaultdict(list)
    for layer in layers:
        # Attention that is built from dense layers may have its output in a module with the norm.
        last = Layer(layer.tensors[-1], layer.kinds, layer.parts)
        for module in {*modules(layer), *modules(last)[1:]}:
            members[module].append(layer)
    found = {}
    for module in {modules(norm)[0] for norm in layers if is_norm(norm)}:
        ordered = network.in_order(members[module])
        if ordered is None:
            ordered = sorted(members[module], key=is_norm) if len(members[module]) == 2 else []
        for position, norm in enumerate(ordered[1:], 1):
            if not is_norm(norm) or modules(norm)[0] != module:
                continue
            # Norms that are made in a row belong to layers further back.
            is_in_a_row = any(map(is_norm, ordered[position + 1 : position + 2]))
            if not is_in_a_row and _may_follow(network, norm, ordered[position - 1]):
                found[norm] = ordered[position - 1]
    return found


def _by_name(network: Network, layers: Sequence[Layer]) -> dict[Layer, Layer]:
    """Find the leaders that are named like their norm, as `conv1` and `bn1` are."""
    namesakes = defaultdict(list)
    for layer in layers:
        namesakes[words(_KIND.sub("", layer.name.lower()))].append(layer)
    counts = Counter(_class_in_module(layer) for layer in layers)

    def is_counted_alike(norm: Layer, layer: Layer) -> bool:
        # A framework's numbers stay in step only if every layer of the class has such a norm.
        is_in_step = counts[_class_in_module(norm)] == counts[_class_in_module(layer)]
        return is_in_step or not network.has_automatic_name(norm)

    found = {}
    for group in namesakes.values():
        for norm in filter(is_norm, group):
            candidates = [
                layer
                for layer in group
                if _may_follow(network, norm, layer) and is_counted_alike(norm, layer)
            ]
            if len(candidates) == 1:
                found[norm] = candidates[0]
    return found


def _class_in_module(layer: Layer) -> tuple[Module, str]:
    return modules(layer)[0], re.sub(r"_\d+$", "", segments(layer)[-1])


def _may_follow(network: Network, norm: Layer, layer: Layer) -> bool:
    if is_norm(layer) or network.precedes(norm, layer):
        return False
    return network.widths(layer)[1] == network.widths(norm)[0]
