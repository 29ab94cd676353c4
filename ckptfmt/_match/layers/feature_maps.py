"""Finding the layers whose features are a flattened feature map.

torch flattens channel by channel, and the others position by position. No shape shows that.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ckptfmt._match.layers.layers import ARRAY, Layer
from ckptfmt._match.layers.networks import Network
from ckptfmt._match.layers.recipes import Reading
from ckptfmt._rules.layouts import CONVOLUTIONS

AFTER, BEFORE = "dense_after_flatten", "dense_before_unflatten"
# The key to --assume for each, and the doubt that it settles.
_KEYS = {
    AFTER: ("flatten", "its input may be a flattened feature map"),
    BEFORE: ("unflatten", "its output may be reshaped into a feature map"),
}
_DOUBT = -1


@dataclass(frozen=True)
class Link:
    """A pair of layers, by torch's and the other's."""

    torch: Layer
    other: Layer
    reading: Reading


class Flattening:
    """Goes through the layers in torch's order.

    Attributes:
        found: a torch layer → how to read it instead, or what to ask.
    """

    def __init__(
        self,
        torch: Network,
        other: Network,
        links: list[Link],
        given: Mapping[str, Mapping[Layer, int] | None],
    ) -> None:
        """`given` has, for each key to --assume that was used, the channels of those layers."""
        self._torch, self._graph = torch, other.graph
        self._links = [link for link in links if link.reading.kind != ARRAY]
        self._maps = [link for link in self._links if link.reading.kind in CONVOLUTIONS]
        main = [link.torch for link in self._links if link.reading.kind != "norm"]
        self._is_in_order = torch.in_order(main) is not None
        if ordered := torch.in_order([link.torch for link in self._links]):
            self._links.sort(key=lambda link: ordered.index(link.torch))
        self.found: dict[Layer, Reading | str] = {}
        for at, link in enumerate(self._links):
            if link.reading.kind != "dense":
                continue
            sides = {AFTER: self._links[:at][::-1], BEFORE: self._links[at + 1 :]}
            for kind, neighbours in sides.items():
                told = given[_KEYS[kind][0]]
                infer = self._input_channels if kind == AFTER else self._output_channels
                channels = (told or {}).get(link.torch) or infer(link, neighbours)
                if channels != 1 and (channels != _DOUBT or told is None):
                    self._note(link, kind, channels, neighbours)

    def _note(self, link: Link, kind: str, channels: int, neighbours: list[Link]) -> None:
        key, doubt = _KEYS[kind]
        question = (
            f"{doubt}, which torch orders differently; say --assume "
            f"{key}={link.torch.name}:CHANNELS,... for all of which that is so, or {key}=none"
        )
        if link.torch in self.found:
            both = "it lies between two feature maps; give it a rule with both layouts"
            if not isinstance(self.found[link.torch], str):
                self.found[link.torch] = question if channels == _DOUBT else both
            return
        is_sure = channels != _DOUBT
        self.found[link.torch] = Reading(kind, channels=channels) if is_sure else question
        width = self._torch.shape(link.torch)[1 if kind == AFTER else 0]
        for norm in neighbours:
            if norm.reading.kind != "norm":
                break
            if self._torch.shape(norm.torch) == (width,):
                self.found[norm.torch] = Reading("norm", channels=channels) if is_sure else question

    def _input_channels(self, link: Link, earlier: list[Link]) -> int:
        """1 if its input is no flattened map, since one channel has only one order."""
        width = self._torch.shape(link.torch)[1]
        feeder, shape = self._graph.feeder(link.other.name)
        if feeder == "Dense" or feeder.startswith("Global"):
            return 1
        if feeder == "Flatten" and shape and self._graph.is_channels_last:
            if shape[-1] in (1, width) or (len(shape) <= 3 and not self._maps):
                return 1
            return self._mapped(link, shape[-1])
        if not self._maps:
            return 1
        if not self._is_in_order:
            return _DOUBT
        for distance, before in enumerate(own for own in earlier if own.reading.kind != "norm"):
            if self._width(before) == width:
                return 1
            if before in self._maps:
                is_plain = feeder in ("", "Flatten") and self._graph.is_channels_last
                is_next = is_plain and not distance
                return self._width(before) if is_next and self._is_square(before, width) else _DOUBT
        return _DOUBT if any(width % self._width(own) == 0 for own in self._maps) else 1

    def _mapped(self, link: Link, channels: int) -> int:
        """Keras flattens something with this last axis. Did a convolution make it?"""
        ancestors = self._graph.ancestors(link.other.name)
        above = [own for own in self._links if self._graph.node(own.other.name) in ancestors]
        last = [own for own in above if own.reading.kind != "norm"][-1:]
        is_mapped = last and last[0] in self._maps and self._width(last[0]) == channels
        return channels if is_mapped else _DOUBT

    def _is_square(self, conv: Link, width: int) -> bool:
        """Other multiples of the channels may as well be pooled features, end to end."""
        axes = len(self._torch.shape(conv.torch)) - 2
        side = round((width / self._width(conv)) ** (1 / axes))
        return axes > 1 and side**axes * self._width(conv) == width

    def _output_channels(self, link: Link, later: list[Link]) -> int:
        width = self._torch.shape(link.torch)[0]
        following = [own for own in later if own.reading.kind != "norm"][:1]
        # A classifier's head is followed by nothing, unless the order is unknown.
        for conv in following if self._is_in_order else self._maps:
            shape = self._torch.shape(conv.torch)
            channels = shape[0] if conv.reading.kind != "conv" else shape[1]
            if conv in self._maps and width > channels > 1 and width % channels == 0:
                return _DOUBT
        return 1

    def _width(self, link: Link) -> int:
        """The number of features, or channels, that a layer gives."""
        kind = link.reading.kind
        part = {"attention": "output", "lstm": "recurrent", "gru": "recurrent"}.get(kind, "kernel")
        shape = self._torch.shape(link.torch, part)
        axis = 1 if kind in ("embedding", "lstm", "gru", "conv_transpose") else 0
        return shape[axis] or 1
