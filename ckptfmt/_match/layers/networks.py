"""One side of a match between frameworks: its layers, and what is known of their order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from ckptfmt._frameworks.keras.graph import KerasGraph
from ckptfmt._match.layers.layers import Layer, layers_of
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._rules.layouts import TORCH


class Network:
    def __init__(self, checkpoint: Checkpoint, framework: str) -> None:
        self.framework = framework
        self.weights, self.aliases = checkpoint.weights, checkpoint.aliases
        self.graph = KerasGraph(checkpoint)
        self.layers = layers_of(self.weights, framework, self.graph.classes)
        self._position = {layer: at for at, layer in enumerate(self.layers)}
        self._is_in_order = framework == TORCH and not self._is_sorted()

    def _is_sorted(self) -> bool:
        """As safetensors leaves the names of each dtype."""
        names = defaultdict(list)
        for name, tensor in self.weights.items():
            names[tensor.dtype].append(name)
        return all(own == sorted(own) for own in names.values())

    def shape(self, layer: Layer, part: str = "kernel") -> tuple[int, ...]:
        return self.weights[layer.parts.get(part, layer.tensors)[0]].shape

    def in_order(self, layers: Sequence[Layer]) -> list[Layer] | None:
        """None unless the file shows which of every two comes first."""
        if self._is_in_order:
            return sorted(layers, key=self._position.__getitem__)
        ordered = sorted(layers, key=lambda b: sum(self._precedes(a, b) for a in layers))
        return ordered if all(self._precedes(a, b) for a, b in pairwise(ordered)) else None

    def _precedes(self, a: Layer, b: Layer) -> bool:
        first, second = self.graph.node(a.name), self.graph.node(b.name)
        if first and second and first != second:
            ancestors = self.graph.ancestors
            return first in ancestors(second) and second not in ancestors(first)
        for ours, theirs in zip(segments(a.name), segments(b.name), strict=False):
            if ours != theirs:
                (stem, number), (other, later) = _numbered(ours), _numbered(theirs)
                return stem == other and number < later
        return False


def segments(name: str) -> list[str]:
    return re.split(r"[./]", name)


def _numbered(segment: str) -> tuple[str, int]:
    """Frameworks number layers as they are made: Dense_0, dense_1, or 2 in a list."""
    if segment.startswith(("forward_", "backward_")):
        return "direction", segment.startswith("backward_")
    found = re.fullmatch(r"(?:(.+)_)?([0-9]{1,9})", segment)
    return (found[1] or "", int(found[2])) if found else (segment, -1)
