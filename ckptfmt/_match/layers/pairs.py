"""Which layer of the source is which of the target."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers import branches, norms
from ckptfmt._match.layers.networks import ARRAY, Module, Network, is_norm, modules, segments, words
from ckptfmt._match.layers.transfers import Translator
from ckptfmt._match.report import IN_ORDER, assuming
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.options import option

_Words = tuple[str, ...]
# A module → the numbers of the pairs that have a layer within it.
_Contents = Mapping[Module, set[int]]


class Clue(Enum):
    """What shows two layers to be a pair."""

    ASSUMED = "as assumed"
    NAME = "by name"
    LEADER = "by the layer that it follows"
    SHAPE = "by shape"
    ORDER = "by order"


class Pair(NamedTuple):
    """A layer of the target, and the source's that it is made from."""

    target: Layer
    source: Layer
    clue: Clue


@dataclass(frozen=True)
class Pairing:
    """The pairs that were found. Any other layer of the target has a question, or only ties.

    Attributes:
        questions: a target's layer → what would settle it.
        has_rivals: whether any of those is about which of several layers is which.
    """

    pairs: list[Pair]
    questions: dict[Layer, str]
    has_rivals: bool


class _Rivals(NamedTuple):
    """Layers of the target, and those of the source that they could be.

    Attributes:
        share_a_module: whether they are all that is left in two modules which are a pair.
    """

    targets: list[Layer]
    sources: list[Layer]
    share_a_module: bool = False

    @property
    def are_arrays(self) -> bool:
        """Whether nothing is known of their layout, so that only names can pair them."""
        return ARRAY in self.targets[0].kinds

    def without(self, layers: Collection[Layer]) -> "_Rivals":
        return self._replace(
            targets=[layer for layer in self.targets if layer not in layers],
            sources=[layer for layer in self.sources if layer not in layers],
        )


_Clues = list[tuple[Clue, Callable[[_Rivals], dict[Layer, Layer]]]]


def pair_layers(
    translator: Translator, given: Mapping[Layer, Layer], is_same_order: bool
) -> Pairing:
    """Pair the layers that the user named, then those that are alike, and the norms last.

    Args:
        is_same_order: whether the user says that both models make such layers in one order.
    """
    pairer = _Pairer(translator, _given_pairs(translator, given), is_same_order)
    groups = _find_rivals(translator, taken={*given, *given.values()})
    of_norms = [rivals for rivals in groups if is_norm(rivals.targets[0])]
    unsettled = pairer.settle([rivals for rivals in groups if rivals not in of_norms])
    unsettled = pairer.settle([*unsettled, *of_norms])
    questions: dict[Layer, str] = {}
    for rivals in unsettled:
        questions |= dict.fromkeys(rivals.targets, _question(translator, rivals))
    return Pairing(pairer.pairs, questions, any(len(rivals.sources) > 1 for rivals in unsettled))


class _Pairer:
    """Settles rivals by the clues that the files give. Each new pair may be a clue to others."""

    def __init__(self, translator: Translator, pairs: list[Pair], is_same_order: bool) -> None:
        self._translator, self.pairs, self._is_same_order = translator, pairs, is_same_order
        self._target, self._source = translator.target, translator.source
        self._leaders = norms.leaders(self._target) | norms.leaders(self._source)

    def settle(self, groups: list[_Rivals]) -> list[_Rivals]:
        """Pair all that can be paired, and return the rivals that are left."""
        while True:
            count = len(self.pairs)
            # Order is tried last, so that all the pairs which could contradict it are known.
            for clues in self._clues():
                rests = [self._without_pairs(rivals, clues) for rivals in groups]
                groups = [rest for rest in rests if rest.targets]
                if len(self.pairs) > count:
                    break
            if len(self.pairs) > count:
                continue
            target_contents = _contents(pair.target for pair in self.pairs)
            source_contents = _contents(pair.source for pair in self.pairs)
            split = [
                neighbours
                for rivals in groups
                for neighbours in _split_by_module(rivals, target_contents, source_contents)
            ]
            if split == groups:
                split = [part for rivals in groups for part in self._split_by_last_segment(rivals)]
            if split == groups:
                return groups
            groups = split

    def _clues(self) -> list[_Clues]:
        """Return the ways to find pairs, from the strongest on, in two rounds."""
        return [
            [
                (Clue.NAME, self._by_chosen_names),
                (Clue.LEADER, self._by_all_leaders),
                (Clue.NAME, self._by_all_names),
                (Clue.SHAPE, self._by_shape),
            ],
            [
                (Clue.ORDER, self._by_order),
                (Clue.LEADER, self._by_counting),
                (Clue.LEADER, self._by_some_leaders),
                (Clue.ASSUMED, self._by_assumed_order),
            ],
        ]

    def _split_by_last_segment(self, rivals: _Rivals) -> list[_Rivals]:
        """Split rivals into those called `conv1`, `conv2` and so on, if both sides split alike."""
        groups: dict[_Words, _Rivals] = defaultdict(lambda: _Rivals([], []))
        for layer in rivals.targets:
            groups[words(segments(layer)[-1])].targets.append(layer)
        for layer in rivals.sources:
            groups[words(segments(layer)[-1])].sources.append(layer)
        are_chosen = not any(map(self._target.has_automatic_name, rivals.targets))
        are_even = all(len(group.targets) == len(group.sources) for group in groups.values())
        return list(groups.values()) if are_chosen and are_even and len(groups) > 1 else [rivals]

    def _without_pairs(self, rivals: _Rivals, clues: _Clues) -> _Rivals:
        """Add the pairs that the strongest of some clues gives, and return the other rivals."""
        for clue, find in clues:
            found = find(rivals)
            if found and all(self._translator.readings(*pair) for pair in found.items()):
                self.pairs += [Pair(target, source, clue) for target, source in found.items()]
                return rivals.without({*found, *found.values()})
        return rivals

    def _by_chosen_names(self, rivals: _Rivals) -> dict[Layer, Layer]:
        """Pair the layers that their authors named alike, though either side may have more."""
        targets = _families(self._target, rivals.targets, rivals.share_a_module)
        sources = _families(self._source, rivals.sources, rivals.share_a_module)
        found: dict[Layer, Layer] = {}
        for stem, family in targets.items():
            others = sources.get(stem, {})
            # Of `fc0, fc1` and `fc1, fc2`, the two that are called fc1 are no pair.
            if family.keys() <= others.keys() or others.keys() <= family.keys():
                found |= {layer: others[name] for name, layer in family.items() if name in others}
        return found

    def _by_all_names(self, rivals: _Rivals) -> dict[Layer, Layer]:
        """Pair rivals that have the very same names on both sides, unless both only count."""
        sides = (self._target, rivals.targets), (self._source, rivals.sources)
        if all(
            network.has_automatic_name(layer) and network.is_counted(*segments(layer))
            for network, layers in sides
            for layer in layers[-1:]
        ):
            return {}
        targets = {words(layer.name): layer for layer in rivals.targets}
        sources = {words(layer.name): layer for layer in rivals.sources}
        are_distinct = len(targets) == len(rivals.targets) == len(rivals.sources)
        if not are_distinct or targets.keys() != sources.keys():
            return {}
        return {layer: sources[name] for name, layer in targets.items()}

    def _by_shape(self, rivals: _Rivals) -> dict[Layer, Layer]:
        if len(rivals.targets) == len(rivals.sources) == 1 and not rivals.are_arrays:
            return {rivals.targets[0]: rivals.sources[0]}
        return {}

    def _by_all_leaders(self, rivals: _Rivals) -> dict[Layer, Layer]:
        found = norms.by_leaders(rivals.targets, rivals.sources, self._leaders, self._partners())
        return found if len(found) == len(rivals.targets) == len(rivals.sources) else {}

    def _by_some_leaders(self, rivals: _Rivals) -> dict[Layer, Layer]:
        """Pair some of the norms through their layers, if they can't stand before those instead."""
        partners = self._partners()
        # Several embeddings are often summed, so which of them a norm follows says little.
        embeddings = {layer for pair in partners.items() if _is_embedding(*pair) for layer in pair}
        leaders = {norm: layer for norm, layer in self._leaders.items() if layer not in embeddings}
        # The layers that each side's norms follow, all as the source's.
        in_target, in_source = (
            {partners.get(leaders[norm], leaders[norm]) for norm in side if norm in leaders}
            for side in (rivals.targets, rivals.sources)
        )
        # A norm can only stand after a layer that changes the width to the norm's.
        in_both = in_target & in_source
        widening = {layer for layer in in_both if len(set(self._source.widths(layer))) == 2}
        if not widening or not (in_target <= in_source or in_source <= in_target):
            return {}
        if in_target != in_source:
            leaders = {norm: it for norm, it in leaders.items() if partners.get(it, it) in widening}
        return norms.by_leaders(rivals.targets, rivals.sources, leaders, partners)

    def _by_order(self, rivals: _Rivals) -> dict[Layer, Layer]:
        if len(rivals.targets) != len(rivals.sources) or rivals.are_arrays:
            return {}
        return branches.in_order(self._translator, rivals.targets, rivals.sources, self._partners())

    def _by_counting(self, rivals: _Rivals) -> dict[Layer, Layer]:
        """Pair norms whose leaders one side shows, where the other only counts its layers."""
        if len(rivals.targets) != len(rivals.sources):
            return {}
        partners = self._partners()
        partners |= {source: target for target, source in partners.items()}

        def norm_of(shown: list[Layer]) -> dict[Layer, Layer]:
            led = [(self._leaders[norm], norm) for norm in shown if norm in self._leaders]
            return {partners[leader]: norm for leader, norm in led if leader in partners}

        found = norms.by_counting(self._source, rivals.sources, norm_of(rivals.targets))
        if found:
            return {target: source for source, target in found.items()}
        return norms.by_counting(self._target, rivals.targets, norm_of(rivals.sources))

    def _by_assumed_order(self, rivals: _Rivals) -> dict[Layer, Layer]:
        return _as_made(self._translator, rivals) if self._is_same_order else {}

    def _partners(self) -> dict[Layer, Layer]:
        """Return the source's layer for each of the target's that is paired, and is no norm."""
        return {pair.target: pair.source for pair in self.pairs if not is_norm(pair.target)}


def _as_made(translator: Translator, rivals: _Rivals) -> dict[Layer, Layer]:
    """Pair rivals in the order in which the models make them, if both files show it."""
    targets = translator.target.in_order(rivals.targets)
    sources = translator.source.in_order(rivals.sources)
    if targets is None or sources is None or len(targets) != len(sources) or rivals.are_arrays:
        return {}
    return dict(zip(targets, sources, strict=True))


def _is_embedding(*pair: Layer) -> bool:
    return any(layer.kinds == ("embedding",) for layer in pair)


def _families(
    network: Network, layers: list[Layer], by_last_segment: bool
) -> dict[_Words, dict[_Words, Layer]]:
    """Index the layers whose names were chosen and are distinct: by words, then with numbers."""
    named = defaultdict(list)
    for layer in layers:
        if not network.has_automatic_name(layer):
            named[words(segments(layer)[-1] if by_last_segment else layer.name)].append(layer)
    families: dict[_Words, dict[_Words, Layer]] = defaultdict(dict)
    for name, namesakes in named.items():
        if len(namesakes) == 1:
            families[tuple(word for word in name if not word.isdecimal())][name] = namesakes[0]
    return families


def _given_pairs(translator: Translator, given: Mapping[Layer, Layer]) -> list[Pair]:
    """Return the user's pairs, refusing any that can't be."""
    pairs: list[Pair] = []
    for target, source in given.items():
        if not translator.readings(target, source):
            raise UsageError(
                f"{option('assume')} pairs: {target.name!r} and {source.name!r} differ in kind, "
                "shape or parts"
            )
        if any(pair.source is source for pair in pairs):
            raise UsageError(f"{option('assume')} pairs has {source.name!r} twice")
        pairs.append(Pair(target, source, Clue.ASSUMED))
    return pairs


def _find_rivals(translator: Translator, taken: Collection[Layer]) -> list[_Rivals]:
    """Group the layers that aren't taken, so that each could pair only within its group."""
    source_groups = _alike(translator.source, taken)
    groups: list[_Rivals] = []
    for targets in _alike(translator.target, taken):
        sources = [
            layer
            for group in source_groups
            if translator.readings(targets[0], group[0])
            for layer in group
        ]
        rivals = _Rivals(targets, sources)
        # A matrix whose kind its file doesn't name can be wanted as dense and as an embedding.
        for overlapping in [group for group in groups if set(group.sources) & set(sources)]:
            groups.remove(overlapping)
            rivals = _Rivals(
                overlapping.targets + rivals.targets,
                list(dict.fromkeys(overlapping.sources + rivals.sources)),
            )
        groups.append(rivals)
    return groups


def _alike(network: Network, taken: Collection[Layer]) -> list[list[Layer]]:
    """Group the layers that have the same kinds, parts and shapes, but for the taken and tied."""
    groups = defaultdict(list)
    for layer in network.layers:
        is_tied = all(name in network.aliases for name in layer.tensors)
        if layer not in taken and not is_tied:
            shapes = tuple(network.weights[name].shape for name in layer.tensors)
            groups[layer.kinds, tuple(layer.parts), shapes].append(layer)
    return list(groups.values())


def _contents(paired: Iterable[Layer]) -> _Contents:
    """Return which pairs each module of one side holds, given that side's layer of each pair."""
    contents = defaultdict(set)
    for number, layer in enumerate(paired):
        for module in modules(layer):
            contents[module].add(number)
    return contents


def _within(layers: list[Layer], contents: _Contents) -> dict[frozenset[int], set[Layer]]:
    """Index some layers by each module that they are within, which its pairs stand for."""
    within = defaultdict(set)
    for layer in layers:
        for module in modules(layer):
            if module in contents and contents[module] != contents[()]:
                within[frozenset(contents[module])].add(layer)
    return within


def _split_by_module(
    rivals: _Rivals, target_contents: _Contents, source_contents: _Contents
) -> list[_Rivals]:
    """Set apart, from the inside out, the modules that have the same pairs and as many rivals."""
    in_target = _within(rivals.targets, target_contents)
    in_source = _within(rivals.sources, source_contents)
    groups = []
    for module in sorted((module for module in in_target if module in in_source), key=len):
        targets = [layer for layer in rivals.targets if layer in in_target[module]]
        sources = [layer for layer in rivals.sources if layer in in_source[module]]
        if targets and len(targets) == len(sources):
            groups.append(_Rivals(targets, sources, share_a_module=True))
            rivals = rivals.without({*targets, *sources})
    return [*groups, rivals] if rivals.targets else groups


def _question(translator: Translator, rivals: _Rivals) -> str:
    """Say what the user can do about rivals that the files don't settle."""
    if not rivals.sources and "prelu" in rivals.targets[0].kinds[:1]:
        return (
            "the source has no PReLU with as many slopes; build both with one slope, or with one "
            "for each channel (num_parameters in torch, shared_axes in Keras)"
        )
    if not rivals.sources:
        return (
            "the source has no layer of this kind with these shapes and parts; give it a rule, "
            "or put it in keep_missing"
        )
    targets = quote_names([layer.name for layer in rivals.targets], 4)
    sources = quote_names([layer.name for layer in rivals.sources], 4)
    answer = f"{assuming('pairs', 'TARGET:SOURCE,...')}"
    if rivals.are_arrays:
        return (
            f"its layout is unknown; if it is a plain copy of {sources}, say {answer}; "
            "else give it a rule"
        )
    if _as_made(translator, rivals):
        answer += f", or {assuming('pairs', IN_ORDER)} if both models make them in one order"
    return (
        f"the files don't show which of {targets} is which of the source's {sources}; say {answer}"
    )
