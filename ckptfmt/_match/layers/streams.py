"""What a file's wiring shows of flattened feature maps.

A stream is a set of results whose features have one order, because only such things as activations,
norms and sums lie between them. If any of it is a flattened map, then all of it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ckptfmt._frameworks.layers import Effect, Wiring
from ckptfmt._match.layers.links import NO_MAP, End, Link

_RESHAPING = (Effect.FLATTENS, Effect.RESHAPES)


@dataclass
class Stream:
    """Results whose features have one order.

    Attributes:
        ends: of the layers that take or give it.
        channels: what the nodes that flatten or unflatten it say of them; None for a doubt.
        open_ends: INPUT if it comes from a node of unknown effect, and OUTPUT if it goes to one.
        is_merged: whether it has several origins, as a residual connection does.
    """

    ends: list[tuple[Link, End]] = field(default_factory=list)
    channels: set[int | None] = field(default_factory=set)
    open_ends: set[End] = field(default_factory=set)
    is_merged: bool = False


class Streams:
    """The streams of the side that flattens by position."""

    def __init__(self, wiring: Wiring, links: Sequence[Link]) -> None:
        self._wiring, self._nodes = wiring, wiring.nodes
        self._has_convolutions = any(link.axes for link in links)
        self._within: dict[str, list[Link]] = defaultdict(list)
        for link in links:
            if path := wiring.enclosing(link.by_position.name):
                self._within[path].append(link)
        # The nodes that are one layer, as opposed to a block whose inside is unknown.
        self._layers: Mapping[str, list[Link]] = {
            path: within
            for path, within in self._within.items()
            if all(link.by_channel in within[0].directions for link in within)
        }
        self._takers: dict[str, list[str]] = defaultdict(list)
        for path in self._nodes:
            for earlier in self._inputs(path):
                self._takers[earlier].append(path)
        self._found: dict[tuple[str, int], Stream] = {}

    def at(self, link: Link, end: End) -> list[Stream]:
        """Return the streams at one end of a layer; none if the wiring doesn't show them."""
        path = self._wiring.enclosing(link.by_position.name)
        if path is None or path not in self._layers:
            return []
        streams = {}
        for start in self._inputs(path) if end is End.INPUT else [path]:
            if (start, link.width(end)) not in self._found:
                self._explore(start, link.width(end))
            stream = self._found[start, link.width(end)]
            streams[id(stream)] = stream
        return list(streams.values())

    def _inputs(self, path: str) -> list[str]:
        return [each for each in dict.fromkeys(self._nodes[path].inputs) if each in self._nodes]

    def _explore(self, start: str, width: int) -> None:
        stream, waiting, origins = Stream(), [start], 0
        while waiting:
            path = waiting.pop()
            if (path, width) in self._found:
                continue
            self._found[path, width] = stream
            if self._passes(path, width):
                waiting += self._inputs(path)
            else:
                origins += 1
                self._add_origin(stream, path, width)
            for taker in self._takers[path]:
                stream.ends += self._ends(taker, End.INPUT, width)
                if self._passes(taker, width) and self._output_width(taker) in (width, 0):
                    waiting.append(taker)
                else:
                    self._add_taker(stream, taker, width)
        stream.is_merged = origins > 1

    def _ends(self, path: str, end: End, width: int) -> list[tuple[Link, End]]:
        return [(link, end) for link in self._layers.get(path, ()) if link.width(end) == width]

    def _passes(self, path: str, width: int) -> bool:
        """Tell whether a node that gives so many features takes them in the same order."""
        node = self._nodes[path]
        if node.effect in _RESHAPING:
            is_kept = self._output_width(path) in (width, None)
            return is_kept and self._input_shape(path)[-1:] == [width]
        is_single = len(self._inputs(path)) == 1
        return node.effect is Effect.MERGES or (node.effect is Effect.KEEPS and is_single)

    def _output_width(self, path: str) -> int | None:
        """Return the last axis that a node reshapes to, if it is known; 0 if it doesn't reshape."""
        node = self._nodes[path]
        return [None, *node.output_shape][-1] if node.effect in _RESHAPING else 0

    def _origins(self, path: str, *through: Effect) -> Iterator[str]:
        """Yield the nodes that last made or rearranged a node's inputs."""
        seen, waiting = set(), self._inputs(path)
        while waiting:
            if (earlier := waiting.pop()) in seen:
                continue
            seen.add(earlier)
            effect, inputs = self._nodes[earlier].effect, self._inputs(earlier)
            if inputs and effect in (Effect.KEEPS, Effect.MERGES, *through):
                waiting += inputs
            else:
                yield earlier

    def _last_layers(self, path: str) -> list[Link]:
        """Return the layers with weights that come last before a node, other than norms."""
        main = {
            each: links
            for each, within in self._within.items()
            if (links := [link for link in within if not link.is_norm])
        }
        return [main[each][-1] for each in self._wiring.nearest(path, main)]

    def _input_shape(self, path: str) -> list[int | None]:
        """Return a node's input shape as the file gives it, or else as its one origin implies."""
        if shape := self._nodes[path].input_shape:
            return list(shape)
        match list(self._origins(path)):
            case [origin] if origin in self._within:
                link = self._within[origin][-1]
                return [*[None] * (link.axes + 1), link.width(End.OUTPUT)]
            case [origin]:
                return list(self._nodes[origin].output_shape)
        return []

    def _is_plain(self, path: str) -> bool:
        """Tell whether a node makes features of its own, or is the model's input."""
        node = self._nodes[path]
        return node.effect is Effect.MAKES_FEATURES or path in self._layers or not node.inputs

    def _add_origin(self, stream: Stream, path: str, width: int) -> None:
        effect = self._nodes[path].effect
        if effect in _RESHAPING and self._may_flatten(path, width):
            channels = self._flattened_channels(path, width)
            if channels is None and effect is Effect.RESHAPES and self._is_given(path, width):
                # Attention that is written by hand puts its heads together in this way.
                stream.open_ends.add(End.INPUT)
            elif channels != NO_MAP:
                stream.channels.add(channels)
        elif effect is Effect.CONCATENATES:
            parts = list(self._origins(path, Effect.CONCATENATES))
            if not all(map(self._is_plain, parts)):
                stream.open_ends.add(End.INPUT)
        elif path in self._layers:
            stream.ends += self._ends(path, End.OUTPUT, width)
            if not any(link.gives(width) or link.gives(1) for link in self._layers[path]):
                stream.open_ends.add(End.INPUT)
        elif not self._is_plain(path):
            stream.open_ends.add(End.INPUT)

    def _may_flatten(self, path: str, width: int) -> bool:
        """Tell whether a node that reshapes may put the channels of many positions end to end."""
        is_split = ([None, *self._input_shape(path)][-1] or 0) > width
        is_as_wide = self._output_width(path) in (width, None)
        return self._wiring.is_channels_last and is_as_wide and not is_split

    def _is_given(self, path: str, width: int) -> bool:
        return any(link.gives(width) for link in self._last_layers(path))

    def _flattened_channels(self, path: str, width: int) -> int | None:
        """Return the last axis of what a node flattens, if a convolution made that."""
        shape, node = self._input_shape(path), self._nodes[path]
        if len(shape) <= 3 and not self._has_convolutions:
            return NO_MAP
        channels = shape[-1] if shape else None
        if not channels or channels == NO_MAP or width % channels:
            return NO_MAP if channels == NO_MAP else None
        origins = self._origins(path, Effect.CONCATENATES)
        is_moved = any(
            self._nodes[each].effect in (Effect.PERMUTES, *_RESHAPING) for each in origins
        )
        last = self._last_layers(path)
        are_maps = last and all(link.axes and link.outputs == channels for link in last)
        return (
            channels if are_maps and len(node.output_shape) < len(shape) and not is_moved else None
        )

    def _add_taker(self, stream: Stream, path: str, width: int) -> None:
        node, channels = self._nodes[path], self._output_width(path)
        if node.effect is Effect.FLATTENS or channels == NO_MAP or self._is_plain(path):
            return
        if channels and channels < width and self._wiring.is_channels_last:
            rank = len(node.output_shape)
            convolutions = [link for link in self._next_layers(path) if link.axes]
            is_split = rank > len(self._input_shape(path))
            if is_split and any(link.axes == rank - 2 for link in convolutions):
                stream.channels.add(channels)
                return
            # An image may be the model's output.
            if convolutions or (rank > 3 and len(self._input_shape(path)) == 2):
                stream.channels.add(None)
        stream.open_ends.add(End.OUTPUT)

    def _next_layers(self, path: str) -> Iterator[Link]:
        """Yield the layers that take a node's result with its features in the same order."""
        seen, waiting = set(), list(self._takers[path])
        while waiting:
            if (taker := waiting.pop()) not in seen:
                seen.add(taker)
                yield from self._within.get(taker, ())
                if self._nodes[taker].effect in (Effect.KEEPS, Effect.MERGES):
                    waiting += self._takers[taker]
