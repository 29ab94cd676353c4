"""Inferring flattened feature maps from the sizes of neighbouring layers."""

from collections.abc import Iterator, Sequence

from ckptfmt._frameworks.layers import CONVOLUTIONS, RECURRENT_CELLS
from ckptfmt._match.layers.links import NO_MAP, End, Link
from ckptfmt._match.layers.networks import Network, segments
from ckptfmt._match.layers.order import Evidence, evidence

# The kinds of layer that take features, whatever their arrangement.
TAKERS = ("dense", "attention", *RECURRENT_CELLS)


class Chain:
    """The paired layers, in the model's order as far as that is known.

    Shapes are those of the side that flattens by channel, which has the reference layouts.
    """

    def __init__(self, by_channel: Network, by_position: Network, links: Sequence[Link]) -> None:
        self._network, self._other, self._wiring = by_channel, by_position, by_position.wiring
        self.links = list(links)
        self._convolutions = [link for link in self.links if link.kind in CONVOLUTIONS]
        self._main = _without_norms(self.links)
        self._takers = [link for link in self._main if link.kind in TAKERS]
        is_ordered = by_channel.in_order([link.by_channel for link in self._main]) is not None
        self._is_in_order = is_ordered and not any(
            by_channel.precedes(first.by_channel, second.by_channel) and self._before(second, first)
            for taker in self._takers
            for other in self._main
            for first, second in ((taker, other), (other, taker))
        )
        if ordered := by_channel.in_order([link.by_channel for link in self.links]):
            self.links.sort(key=lambda link: ordered.index(link.by_channel))

    def norms_at(self, link: Link, end: End) -> Iterator[tuple[Link, bool]]:
        """Yield the norms that may work on the map at a layer's end, and whether that is sure."""
        width, neighbours = link.width(end), self._neighbours(link, end)
        givers = [other for other in self._main if other.gives(width)]
        has_other_place = any(end is End.INPUT or giver is not link for giver in givers)
        beyond = [other for other in self._convolutions if other in neighbours]

        def is_beyond(near: Link, far: Link) -> bool:
            return bool(self._before(far, near) if end is End.INPUT else self._before(near, far))

        for norm in self.links:
            if norm in self._main or norm.shape != (width,):
                continue
            if is_beyond(norm, link) or any(is_beyond(other, norm) for other in beyond):
                continue
            is_between = is_beyond(link, norm) and all(is_beyond(norm, other) for other in beyond)
            yield norm, is_between or not has_other_place

    def infer_channels(self, link: Link, end: End) -> int | None:
        """Return the channels of the map at one end of a layer; None if it is in doubt."""
        # A convolution's channels can be a flattened map only for one with more axes.
        if link.kind == "embedding" or all(link.axes >= other.axes for other in self._convolutions):
            return NO_MAP
        neighbours = _without_norms(self._neighbours(link, end))
        if end is End.INPUT:
            return self._input_channels(link, link.width(end), neighbours)
        return self._output_channels(link, neighbours)

    def may_be_bypassed(self, link: Link) -> bool:
        """Tell whether sizes allow a residual sum of a layer's input and a later result."""
        width = link.width(End.INPUT)
        paths = [segments(other.by_channel) for other in self._main]
        is_one_sequential = all(
            path[-1].isdecimal() and path[:-1] == paths[0][:-1] for path in paths
        )
        return not is_one_sequential and any(
            giver.gives(width) and taker.inputs == width and not self._before(taker, giver)
            for giver in self._takers
            for taker in self._takers
            if taker.by_channel not in (*link.directions, *giver.directions)
        )

    def _neighbours(self, link: Link, end: End) -> list[Link]:
        """Return the layers beyond one end of a layer, from the nearest on."""
        at = self.links.index(link)
        beyond = self.links[:at][::-1] if end is End.INPUT else self.links[at + 1 :]
        return [other for other in beyond if other.by_channel not in link.directions]

    def _input_channels(self, link: Link, width: int, earlier: list[Link]) -> int | None:
        """Go by the layers that come earlier."""
        # The wiring would have shown a plain flatten before a layer that it knows.
        may_be_plain_flatten = (
            link.kind == "dense"
            and self._wiring.is_channels_last
            and link.by_position.name not in self._wiring.nodes
        )
        if self._width_tells_of_no_map(link, width):
            return NO_MAP
        if not self._is_in_order or self._may_trade_places(link, width, earlier):
            return None
        for before in earlier:
            if before.kind in CONVOLUTIONS and not self._is_last(before, link, width):
                return None
            if before.gives(width):
                return NO_MAP
            if before.kind in CONVOLUTIONS:
                if may_be_plain_flatten and before is earlier[0] and self._is_square(before, width):
                    return before.outputs
                return None
        if any(width % convolution.outputs == 0 for convolution in self._convolutions):
            return None
        return NO_MAP

    def _width_tells_of_no_map(self, link: Link, width: int) -> bool:
        """Tell whether a layer gives just so many features, and no convolution's map could."""
        widths = {convolution.outputs for convolution in self._convolutions} - {width}
        is_given = any(other.gives(width) for other in self._main if other is not link)
        return is_given and all(width % channels for channels in widths)

    def _may_trade_places(self, link: Link, width: int, earlier: list[Link]) -> bool:
        """Tell whether another layer may share this one's input, or feed it unseen."""
        for other in self._takers:
            if other.by_channel in link.directions:
                continue
            order = max(self._before(link, other), self._before(other, link))
            if other.inputs == width and order < Evidence.NAMED:
                return True
            if other.gives(width) and other not in earlier and not order:
                return True
        return False

    def _is_last(self, last: Link, taker: Link, width: int) -> bool:
        """Tell whether no convolution but the one declared last could give a layer's inputs."""
        for other in self._convolutions:
            channels = other.outputs
            if channels == last.outputs or width % channels:
                continue
            if other is taker or self._before(other, last) or self._before(taker, other):
                continue
            if self._before(last, other) or not self._feeds_another_width(other):
                return False
            is_stem = all(each.outputs != other.inputs for each in self._convolutions)
            if self._feeds_another_width(last) and not is_stem:
                return False
        return True

    def _feeds_another_width(self, link: Link) -> bool:
        channels = link.outputs
        return any(c.inputs == channels != c.outputs for c in self._convolutions)

    def _before(self, first: Link, second: Link) -> Evidence:
        """Return the best evidence of either side that a layer comes before another."""
        return max(
            evidence(self._network, first.by_channel, second.by_channel),
            evidence(self._other, first.by_position, second.by_position),
        )

    def _is_square(self, convolution: Link, width: int) -> bool:
        """Tell whether this many features are a square or a cube of a convolution's channels.

        Other multiples of the channels may as well be pooled features, end to end. So may these,
        if the convolution starts a branch of its own.
        """
        ordered = [link for link in self.links if link.kind in CONVOLUTIONS]
        previous = ordered[: ordered.index(convolution)][-1:]
        if previous and convolution.inputs not in (1, previous[0].outputs):
            return False
        axes, channels = convolution.axes, convolution.outputs
        side = round((width / channels) ** (1 / axes))
        return axes > 1 and side**axes * channels == width

    def _output_channels(self, link: Link, later: list[Link]) -> int | None:
        """Doubt a layer whose outputs could be a map for the convolution that follows it."""
        width = link.width(End.OUTPUT)
        # A classifier's head is followed by nothing, unless the order is unknown.
        for following in later[:1] if self._is_in_order else self._convolutions:
            if following.axes > link.axes and not self._before(following, link):
                channels = following.outputs if following.kind == "depthwise" else following.inputs
                if channels > 1 and width % channels == 0 and not link.gives(channels):
                    return None
        return NO_MAP


def _without_norms(links: Sequence[Link]) -> list[Link]:
    return [link for link in links if not link.is_norm]
