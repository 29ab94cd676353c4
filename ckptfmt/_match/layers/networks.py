"""One side of a match between frameworks: its layers, and what is known of their order."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise

from ckptfmt._frameworks.layers import (
    CONVOLUTIONS,
    GATES,
    RECURRENT_CELLS,
    Layer,
    LayerConventions,
    Template,
)
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor

# The kind of a weight that belongs to no layer of a known kind.
ARRAY = "array"

# The stem of the names of a recurrent layer's two directions.
DIRECTION = "direction"

# The segments of a module's name.
Module = tuple[str, ...]

_REQUIRED_PARTS = ("kernel", "recurrent", "output")
_DIRECTIONS = {"forward": 0, "backward": 1}


class Network:
    """A checkpoint's weights as layers, by the names that its framework gives them.

    Args:
        joins_attention: whether the dense layers that make up an attention count as one layer.

    Attributes:
        layers: in the file's order. Every floating-point weight is in one of them.
    """

    def __init__(
        self, checkpoint: Checkpoint, conventions: LayerConventions, joins_attention: bool = False
    ) -> None:
        if joins_attention:
            templates = [*conventions.dense_attention, *conventions.templates]
            conventions = replace(conventions, templates=templates)
        self.conventions = conventions
        self.weights, self.aliases = checkpoint.weights, checkpoint.aliases
        self.wiring = conventions.read_wiring(checkpoint)
        self.layers = _find_layers(self.weights, conventions, self.wiring.classes)
        self._positions = {layer: position for position, layer in enumerate(self.layers)}
        self._is_in_order = conventions.saves_in_order and not _is_sorted(self.weights)
        self._ancestors = cache(self.wiring.ancestors)

    def shape(self, layer: Layer, part: str = "kernel") -> tuple[int, ...]:
        """Return the shape of a part's first tensor; without that part, of the layer's first."""
        return self.weights[layer.parts.get(part, layer.tensors)[0]].shape

    def widths(self, layer: Layer) -> tuple[int, int]:
        """Return the numbers of features that a layer takes and gives, as its likeliest kind."""
        part = "output" if "output" in layer.parts else "kernel"
        shape = self.shape(layer, part) or (1,)
        if len(shape) == 1 or is_norm(layer):
            return shape[-1], shape[-1]
        is_output_first = self.conventions.flattens_by_channel
        inputs, outputs = shape[1::-1] if is_output_first else shape[-2:]
        # A transposed convolution may have its channels the other way round.
        if "bias" in layer.parts and self.shape(layer, "bias") == (inputs,):
            return outputs, inputs
        return inputs, outputs

    def has_automatic_name(self, layer: Layer) -> bool:
        """Tell whether a layer's name only says how many of its class were made before it."""
        return re.fullmatch(self.conventions.automatic_name, segments(layer)[-1]) is not None

    def is_counted(self, *segments: str) -> bool:
        """Tell whether the framework may have numbered any of these segments of names."""
        pattern = self.conventions.counted_name
        return pattern is not None and any(re.fullmatch(pattern, each) for each in segments)

    def is_wired(self, layers: Sequence[Layer]) -> bool:
        """Tell whether the file shows how data flows among these layers."""
        nodes = {self.wiring.enclosing(layer.name) for layer in layers}
        return None not in nodes and len(nodes) == len(layers)

    def obstacle(self, layer: Layer) -> str | None:
        """Return why no other framework's layer can take this one's place, if the file says so."""
        path = self.wiring.enclosing(layer.name)
        return None if path is None else self.wiring.nodes[path].obstacle

    def is_declared_before(self, first: Layer, second: Layer) -> bool:
        """Tell whether the file keeps the order of the model's code, and has a layer first."""
        return self._is_in_order and self._positions[first] < self._positions[second]

    def in_order(self, layers: Sequence[Layer]) -> list[Layer] | None:
        """Return layers in the order of `precedes`; None unless it holds for every two."""
        if self._is_in_order:
            return sorted(layers, key=lambda layer: self._positions[layer])

        def count_earlier(layer: Layer) -> int:
            return sum(self.precedes(other, layer) for other in layers)

        ordered = sorted(layers, key=count_earlier)
        return ordered if all(self.precedes(*pair) for pair in pairwise(ordered)) else None

    def precedes(self, first: Layer, second: Layer) -> bool:
        """Tell whether the file's order, the flow of data or their names put a layer first."""
        if self._is_in_order:
            return self.is_declared_before(first, second)
        first_node = self.wiring.enclosing(first.name)
        second_node = self.wiring.enclosing(second.name)
        if first_node and second_node and first_node != second_node:
            flows_forward = first_node in self._ancestors(second_node)
            return flows_forward and second_node not in self._ancestors(first_node)
        paths = segments(first), segments(second)
        at = fork(*paths)
        if at is None:
            return False
        (first_stem, first_number), (stem, number) = (numbered(path[at]) for path in paths)
        return first_stem == stem and first_number < number


def fork(first: Sequence[str], second: Sequence[str]) -> int | None:
    """Return the first position at which two paths differ, if there is one."""
    steps = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in steps if one != other), None)


def segments(layer: Layer) -> list[str]:
    """Return the segments of a layer's name."""
    return re.split(r"[./]", layer.name)


def words(name: str) -> tuple[str, ...]:
    """Return the words and numbers of a name, which `blocks.0.fc` and `blocks_0/fc` share."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", name.lower()))


def modules(layer: Layer) -> list[Module]:
    """Return the modules that a layer is within, from the inside out."""
    path = segments(layer)
    return [tuple(path[:length]) for length in reversed(range(len(path)))]


def is_norm(layer: Layer) -> bool:
    """Tell whether a layer is a norm or a PReLU. Both have one value for each of another's outputs.

    No layer that may be one of these may be anything else.
    """
    return "norm" in layer.kinds or "prelu" in layer.kinds


@lru_cache(4096)
def numbered(segment: str) -> tuple[str, float]:
    """Split a segment such as Dense_0, fc1 or 2 into a stem and a number; -1 if it has none.

    A recurrent layer's backward direction counts as coming right after its forward one.
    """
    word, underscore, _ = segment.partition("_")
    if underscore and word in _DIRECTIONS:
        return DIRECTION, _DIRECTIONS[word]
    found = re.fullmatch(r"(.*?)_?([0-9]{1,9})(_reverse)?", segment)
    if found is None:
        return segment, -1
    stem, number, is_reverse = found.groups()
    return stem, int(number) + (0.5 if is_reverse else 0)


def _is_sorted(weights: Mapping[str, Tensor]) -> bool:
    """Tell whether the names of each dtype are sorted, as safetensors leaves them."""
    by_dtype = defaultdict(list)
    for name, tensor in weights.items():
        by_dtype[tensor.dtype].append(name)
    return all(names == sorted(names) for names in by_dtype.values())


def _find_layers(
    weights: Mapping[str, Tensor], conventions: LayerConventions, classes: Mapping[str, str]
) -> list[Layer]:
    """Return the layers that the floating-point weights make up, in the file's order."""
    floating = [name for name, tensor in weights.items() if tensor.dtype.inexact]
    layers = []
    for layer in _named_layers(floating, weights, conventions):
        class_name = classes.get(layer.name, segments(layer)[-1])
        if kinds := _possible_kinds(layer, weights, conventions, class_name):
            layers.append(replace(layer, kinds=kinds))
    layers = conventions.without_lookalikes(layers, weights)
    taken = {name for layer in layers for name in layer.tensors}
    layers += [Layer(name, (ARRAY,), {"kernel": (name,)}) for name in floating if name not in taken]
    positions = {name: position for position, name in enumerate(weights)}
    return sorted(layers, key=lambda layer: positions[layer.tensors[0]])


def _named_layers(
    names: Sequence[str], weights: Mapping[str, Tensor], conventions: LayerConventions
) -> Iterator[Layer]:
    """Yield the layers whose names fit the framework's templates. No weight is in two."""
    # A name as the templates have it → the weight's real name.
    free = {conventions.respell(name): name for name in names}
    for template in conventions.templates:
        for prefix in _prefixes(template, list(free), conventions.separator):
            present = {}
            for part, endings in template.parts.items():
                spelt = [prefix + ending for ending in endings.split()]
                if all(name in free for name in spelt):
                    present[part] = spelt
            if any(part in template.parts and part not in present for part in _REQUIRED_PARTS):
                continue
            if template.rank and weights[free[present["kernel"][0]]].ndim != template.rank:
                continue
            parts = {part: tuple(map(free.pop, spelt)) for part, spelt in present.items()}
            if template.is_half:
                yield Layer(parts["kernel"][0], template.kinds, parts)
            else:
                yield Layer(prefix.removesuffix(conventions.separator), template.kinds, parts)


def _prefixes(template: Template, names: list[str], separator: str) -> list[str]:
    """Return what stands before the template's first tensor, in each name that ends in that."""
    ending = next(iter(template.parts.values())).split()[0]
    return [
        name.removesuffix(ending)
        for name in names
        if name == ending or name.endswith(separator + ending)
    ]


def _possible_kinds(
    layer: Layer, weights: Mapping[str, Tensor], conventions: LayerConventions, class_name: str
) -> tuple[str, ...]:
    """Return those of a layer's kinds that its shapes and its class allow."""
    if len(layer.kinds) == 1:
        return layer.kinds
    if layer.kinds == RECURRENT_CELLS:
        return _cell_kinds(weights[layer.parts["recurrent"][0]].shape)
    rank = weights[layer.tensors[0]].ndim
    if rank == 1:
        allowed = {"norm", "prelu"} if len(layer.tensors) == 1 else {"norm"}
    elif rank == 2:
        allowed = {"dense"} if "bias" in layer.parts else {"dense", "embedding"}
    else:
        allowed = set(CONVOLUTIONS)
    for pattern, kinds in conventions.class_kinds.items():
        if re.fullmatch(pattern, class_name):
            allowed &= set(kinds)
    return tuple(kind for kind in layer.kinds if kind in allowed)


def _cell_kinds(recurrent_shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return the kind of a recurrent cell, whose kernel is a square for each gate; or none."""
    if len(recurrent_shape) != 2 or 0 in recurrent_shape:
        return ()
    gates = max(recurrent_shape) // min(recurrent_shape)
    return tuple(kind for kind, count in GATES.items() if count == gates)
