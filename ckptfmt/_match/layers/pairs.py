"""Which layer of the source is which of the target."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import ARRAY, Network, segments
from ckptfmt._match.layers.transfers import Translator
from ckptfmt._match.report import assuming
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.options import option

_Module = tuple[str, ...]
# A module → the numbers of the pairs that have a layer within it.
_Contents = Mapping[_Module, set[int]]


class Clue(Enum):
    """What shows two layers to be a pair."""

    ASSUMED = "as assumed"
    NAME = "by name"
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
    """

    pairs: list[Pair]
    questions: dict[Layer, str]


class _Rivals(NamedTuple):
    """Layers of the target, and those of the source that they could be."""

    targets: list[Layer]
    sources: list[Layer]


def pair_layers(translator: Translator, given: Mapping[Layer, Layer]) -> Pairing:
    """Pair the layers that the user named, then those that are alike, then those within modules."""
    pairs = _given_pairs(translator, given)
    unsettled = []
    for rivals in _find_rivals(translator, taken={*given, *given.values()}):
        if settled := _settle(translator, rivals):
            pairs += settled
        else:
            unsettled.append(rivals)

    target_contents = _contents(pair.target for pair in pairs)
    source_contents = _contents(pair.source for pair in pairs)
    questions: dict[Layer, str] = {}
    for rivals in unsettled:
        for neighbours in _split_by_module(rivals, target_contents, source_contents):
            if settled := _settle(translator, neighbours):
                pairs += settled
            else:
                questions |= dict.fromkeys(neighbours.targets, _question(neighbours))
    return Pairing(pairs, questions)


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


def _settle(translator: Translator, rivals: _Rivals) -> list[Pair]:
    """Return a pair for each of these rivals, if the files show them all; otherwise none."""
    pairs = _propose(translator, rivals)
    if all(translator.readings(pair.target, pair.source) for pair in pairs):
        return pairs
    return []


def _propose(translator: Translator, rivals: _Rivals) -> list[Pair]:
    """Pair rivals by their names, by being alone, or by their order; or not at all."""
    targets, sources = rivals
    if len(targets) != len(sources):
        return []
    by_words = {_words(layer): layer for layer in sources}
    if len(by_words) == len(targets) and by_words.keys() == set(map(_words, targets)):
        return [Pair(layer, by_words[_words(layer)], Clue.NAME) for layer in targets]
    if ARRAY in targets[0].kinds:  # Nothing is known of its layout.
        return []
    if len(targets) == 1:
        return [Pair(targets[0], sources[0], Clue.SHAPE)]
    ordered_targets = translator.target.in_order(targets)
    ordered_sources = translator.source.in_order(sources)
    if ordered_targets is None or ordered_sources is None:
        return []
    return [
        Pair(target, source, Clue.ORDER)
        for target, source in zip(ordered_targets, ordered_sources, strict=True)
    ]


def _words(layer: Layer) -> tuple[str, ...]:
    """Return the words and numbers of a name, which `blocks.0.fc` and `blocks_0/fc` share."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", layer.name.lower()))


def _modules(layer: Layer) -> list[_Module]:
    """Return the modules that a layer is within, from the inside out."""
    path = segments(layer)
    return [tuple(path[:length]) for length in reversed(range(len(path)))]


def _contents(paired: Iterable[Layer]) -> _Contents:
    """Return which pairs each module of one side holds, given that side's layer of each pair."""
    contents = defaultdict(set)
    for number, layer in enumerate(paired):
        for module in _modules(layer):
            contents[module].add(number)
    return contents


def _nearest_pairs(layer: Layer, contents: _Contents) -> frozenset[int]:
    """Return the pairs within the innermost of a layer's modules that has any."""
    for module in _modules(layer):
        if module in contents:
            return frozenset(contents[module])
    return frozenset()


def _split_by_module(
    rivals: _Rivals, target_contents: _Contents, source_contents: _Contents
) -> list[_Rivals]:
    """Split rivals by the pairs that they share a module with, if both sides split alike."""
    groups: dict[frozenset[int], _Rivals] = defaultdict(lambda: _Rivals([], []))
    for layer in rivals.targets:
        groups[_nearest_pairs(layer, target_contents)].targets.append(layer)
    for layer in rivals.sources:
        groups[_nearest_pairs(layer, source_contents)].sources.append(layer)
    if all(len(group.targets) == len(group.sources) for group in groups.values()):
        return list(groups.values())
    return [rivals]


def _question(rivals: _Rivals) -> str:
    """Say what the user can do about rivals that the files don't settle."""
    if not rivals.sources:
        return (
            "the source has no layer of this kind with these shapes and parts; give it a rule, "
            "or put it in keep_missing"
        )
    targets = quote_names([layer.name for layer in rivals.targets])
    sources = quote_names([layer.name for layer in rivals.sources])
    answer = assuming("pairs", "TARGET:SOURCE,...")
    if ARRAY in rivals.targets[0].kinds:
        return (
            f"its layout is unknown; if it is a plain copy of {sources}, say {answer}; "
            "else give it a rule"
        )
    return (
        f"the files don't show which of {targets} is which of the source's {sources}; say {answer}"
    )
