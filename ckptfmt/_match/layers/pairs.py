"""Which layer of the source is which of the target."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ckptfmt._match.layers.layers import ARRAY, Layer
from ckptfmt._match.layers.networks import Network, segments
from ckptfmt._match.layers.recipes import Translator
from ckptfmt._model.errors import UsageError, quote_names

BY_ORDER = "by order"
# Layers of the target, and those of the source that they could be.
_Rivals = tuple[list[Layer], list[Layer]]


class Pairs:
    """Every layer of the target is `found` or `asked` about, or has only tied weights.

    Attributes:
        found: a target's layer → the source's, and what shows it.
        asked: a target's layer → what would settle it.
    """

    def __init__(self, translator: Translator, given: Mapping[str, str]) -> None:
        self._translator = translator
        self._target, self._source = translator.target, translator.source
        self.found: dict[Layer, tuple[Layer, str]] = {}
        self.asked: dict[Layer, str] = {}
        for ours, theirs in given.items():
            self._accept(named(self._target, ours), named(self._source, theirs))
        waiting = [rivals for rivals in self._rivals() if not self._settle(*rivals)]
        blocks = self._blocks()
        for rivals in waiting:
            for part in self._by_block(rivals, blocks):
                if not self._settle(*part):
                    self.asked |= dict.fromkeys(part[0], _question(*part))

    def _accept(self, ours: Layer, theirs: Layer) -> None:
        if not self._translator.readings(ours, theirs):
            raise UsageError(
                f"--assume pairs: {ours.name!r} and {theirs.name!r} differ in kind, shape or parts"
            )
        if any(theirs is other for other, _ in self.found.values()):
            raise UsageError(f"--assume pairs has {theirs.name!r} twice")
        self.found[ours] = theirs, "as assumed"

    def _rivals(self) -> list[_Rivals]:
        taken = {*self.found, *(layer for layer, _ in self.found.values())}
        targets, sources = (_alike(side, taken) for side in (self._target, self._source))
        joined: list[_Rivals] = []
        for ours in targets:
            ours = list(ours)
            fitting = (own for own in sources if self._translator.readings(ours[0], own[0]))
            theirs = dict.fromkeys(layer for own in fitting for layer in own)
            # A torch matrix can be wanted both as a dense layer and as an embedding.
            for other in [rivals for rivals in joined if not theirs.keys().isdisjoint(rivals[1])]:
                joined.remove(other)
                ours, theirs = other[0] + ours, dict.fromkeys(other[1]) | theirs
            joined.append((ours, list(theirs)))
        return joined

    def _settle(self, ours: list[Layer], theirs: list[Layer]) -> bool:
        for pairs, why in self._proposals(ours, theirs):
            if all(self._translator.readings(*pair) for pair in pairs):
                self.found |= {layer: (other, why) for layer, other in pairs}
                return True
        return False

    def _proposals(
        self, ours: list[Layer], theirs: list[Layer]
    ) -> Iterator[tuple[list[tuple[Layer, Layer]], str]]:
        if len(ours) != len(theirs):
            return
        by_name = {_words(layer): layer for layer in theirs}
        if len(by_name) == len(ours) and by_name.keys() == set(map(_words, ours)):
            yield [(layer, by_name[_words(layer)]) for layer in ours], "by name"
        elif ARRAY in ours[0].kinds:  # Nothing is known of its layout.
            return
        elif len(ours) == 1:
            yield [(ours[0], theirs[0])], "by shape"
        elif (a := self._target.in_order(ours)) and (b := self._source.in_order(theirs)):
            yield list(zip(a, b, strict=True)), BY_ORDER

    def _blocks(self) -> tuple[dict[tuple[str, ...], set[int]], ...]:
        """For each side, a module → the numbers of the pairs that were found within it."""
        blocks: tuple[dict[tuple[str, ...], set[int]], ...] = defaultdict(set), defaultdict(set)
        for number, (ours, (theirs, _)) in enumerate(self.found.items()):
            for own, layer in zip(blocks, (ours, theirs), strict=True):
                for module in _modules(layer):
                    own[module].add(number)
        return blocks

    def _by_block(
        self, rivals: _Rivals, blocks: Sequence[Mapping[tuple[str, ...], set[int]]]
    ) -> list[_Rivals]:
        """Layers that share a module with the same paired layers are rivals only of each other."""
        parts: dict[frozenset[int], _Rivals] = defaultdict(lambda: ([], []))
        for side, own in enumerate(blocks):
            for layer in rivals[side]:
                nearest = next((own[module] for module in _modules(layer) if module in own), ())
                parts[frozenset(nearest)][side].append(layer)
        is_even = all(len(ours) == len(theirs) for ours, theirs in parts.values())
        return list(parts.values()) if is_even else [rivals]


def named(network: Network, name: str) -> Layer:
    for layer in network.layers:
        if layer.name == name:
            return layer
    names = quote_names([layer.name for layer in network.layers], 20)
    raise UsageError(f"--assume names {name!r}, but the {network.framework} layers are {names}")


def _alike(network: Network, taken: set[Layer]) -> list[list[Layer]]:
    groups = defaultdict(list)
    for layer in network.layers:
        if layer not in taken and not all(name in network.aliases for name in layer.tensors):
            shapes = tuple(network.weights[name].shape for name in layer.tensors)
            groups[layer.kinds, tuple(layer.parts), shapes].append(layer)
    return list(groups.values())


def _words(layer: Layer) -> tuple[str, ...]:
    """`blocks.0.fc` is `blocks_0/fc`."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", layer.name.lower()))


def _modules(layer: Layer) -> list[tuple[str, ...]]:
    """Those that it is within, from the inside out."""
    path = segments(layer.name)
    return [tuple(path[:length]) for length in reversed(range(len(path)))]


def _question(ours: list[Layer], theirs: list[Layer]) -> str:
    if not theirs:
        return (
            "the source has no layer of this kind with these shapes and parts; give it a rule, "
            "or put it in keep_missing"
        )
    names = quote_names([layer.name for layer in theirs])
    if ARRAY in ours[0].kinds:
        return (
            f"its layout is unknown; if it is a plain copy of {names}, say --assume "
            "pairs=TARGET:SOURCE,...; else give it a rule"
        )
    return (
        f"the files don't show which of {quote_names([layer.name for layer in ours])} is which of the "
        f"source's {names}; say --assume pairs=TARGET:SOURCE,..."
    )
