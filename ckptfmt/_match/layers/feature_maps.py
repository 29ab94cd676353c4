"""Finding the layers whose features are a flattened feature map.

One framework flattens channel by channel, and another position by position. No shape shows that,
so it is inferred from the neighbouring layers, or else the user is asked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptfmt._frameworks.layers import CONVOLUTIONS, RECURRENT_CELLS, Effect, Layer
from ckptfmt._match.layers.answers import given_channels
from ckptfmt._match.layers.networks import ARRAY, Network
from ckptfmt._match.layers.order import Evidence, evidence
from ckptfmt._match.layers.transfers import AFTER_FLATTEN, BEFORE_UNFLATTEN, Reading
from ckptfmt._match.report import assuming
from ckptfmt._storage.assumptions import Assumptions

# One channel has only one order, so this stands for features that are no map.
_NO_MAP = 1
_BETWEEN_MAPS = "it lies between two feature maps; give it a rule with both layouts"


@dataclass(frozen=True, eq=False)
class Link:
    """A pair of layers and its kind, whichever of the two is the target.

    Attributes:
        by_channel, by_position: the layer of the side that flattens so.
    """

    by_channel: Layer
    by_position: Layer
    kind: str


@dataclass(frozen=True)
class Question:
    """What the user must settle about a layer."""

    text: str


class _End(NamedTuple):
    """The input or the output of a dense layer, where there may be a map.

    Attributes:
        kind: what the layer is then.
        key, doubt: the assumption that settles it, and what that is about.
        axis: of the kernel, on the side that flattens by channel.
    """

    kind: str
    key: str
    doubt: str
    axis: int


_INPUT = _End(AFTER_FLATTEN, "flatten", "its input may be a flattened feature map", 1)
_OUTPUT = _End(BEFORE_UNFLATTEN, "unflatten", "its output may be reshaped into a feature map", 0)


def find_flattened(
    by_channel: Network, by_position: Network, links: Sequence[Link], assumed: Assumptions
) -> dict[Layer, Reading | Question]:
    """Return how to read the layers that touch a flattened map, or what to ask about them.

    The links are in the order of `by_channel`'s file, and the result is by its layers.
    """
    answers = {end: given_channels(assumed, end.key, by_channel) for end in (_INPUT, _OUTPUT)}
    chain = _Chain(by_channel, by_position, links)
    verdicts: dict[Layer, Reading | Question] = {}
    for link, end, neighbours in chain.dense_ends():
        layer, answer = link.by_channel, answers[end]
        if answer is not None and layer in answer:
            channels: int | None = answer[layer]
        else:
            channels = chain.infer_channels(link, end, neighbours)
        # An answer lists all the layers in doubt that do have a map.
        if channels == _NO_MAP or (channels is None and answer is not None):
            continue
        question = _question(layer, end, by_channel)
        if layer not in verdicts:
            verdicts[layer] = question if channels is None else Reading(end.kind, channels=channels)
        elif isinstance(verdicts[layer], Reading):
            verdicts[layer] = question if channels is None else Question(_BETWEEN_MAPS)
        if channels is None:
            continue
        for norm, is_certain in chain.norms_at(link, end, neighbours):
            if answer is not None and norm in answer:
                verdicts[norm] = Reading("norm", channels=answer[norm])
            elif is_certain:
                verdicts[norm] = Reading("norm", channels=channels)
            else:
                verdicts.setdefault(norm, _question_on_norm(norm, end, channels))
    return verdicts


def _question_on_norm(norm: Layer, end: _End, channels: int) -> Question:
    return Question(
        "it may work on a flattened feature map; add "
        f"{assuming(end.key, f'{norm.name}:{channels}')} if so, and else {norm.name}:{_NO_MAP}"
    )


def _question(layer: Layer, end: _End, by_channel: Network) -> Question:
    answer = assuming(end.key, f"{layer.name}:CHANNELS,...")
    return Question(
        f"{end.doubt}, which {by_channel.conventions.name} orders differently; say {answer} "
        f"for all of which that is so, or {assuming(end.key, 'none')}"
    )


class _Chain:
    """The paired layers, in the model's order as far as that is known.

    Shapes are those of the side that flattens by channel, which has the reference layouts.
    """

    def __init__(self, by_channel: Network, by_position: Network, links: Sequence[Link]) -> None:
        self._network, self._other, self._wiring = by_channel, by_position, by_position.wiring
        self._links = [link for link in links if link.kind != ARRAY]
        self._convolutions = [link for link in self._links if link.kind in CONVOLUTIONS]
        self._main = _without_norms(self._links)
        self._dense = [link for link in self._main if link.kind == "dense"]
        is_ordered = by_channel.in_order([link.by_channel for link in self._main]) is not None
        self._is_in_order = is_ordered and not any(
            by_channel.precedes(first.by_channel, second.by_channel) and self._before(second, first)
            for dense in self._dense
            for other in self._main
            for first, second in ((dense, other), (other, dense))
        )
        if ordered := by_channel.in_order([link.by_channel for link in self._links]):
            self._links.sort(key=lambda link: ordered.index(link.by_channel))

    def dense_ends(self) -> Iterator[tuple[Link, _End, list[Link]]]:
        """Yield each end of each dense layer, with the layers beyond it from the nearest on."""
        for position, link in enumerate(self._links):
            if link.kind == "dense":
                yield link, _INPUT, self._links[:position][::-1]
                yield link, _OUTPUT, self._links[position + 1 :]

    def norms_at(
        self, link: Link, end: _End, neighbours: list[Link]
    ) -> Iterator[tuple[Layer, bool]]:
        """Yield the norms that may work on the map at a dense layer's end, and if that is sure."""
        width = self._network.shape(link.by_channel)[end.axis]
        givers = [other for other in self._main if self._width(other) == width]
        has_other_place = any(end is _INPUT or giver is not link for giver in givers)
        beyond = [other for other in self._convolutions if other in neighbours]

        def is_beyond(near: Link, far: Link) -> bool:
            return bool(self._before(far, near) if end is _INPUT else self._before(near, far))

        for norm in self._links:
            if norm in self._main or self._network.shape(norm.by_channel) != (width,):
                continue
            if is_beyond(norm, link) or any(is_beyond(other, norm) for other in beyond):
                continue
            is_between = is_beyond(link, norm) and all(is_beyond(norm, other) for other in beyond)
            yield norm.by_channel, is_between or not has_other_place

    def infer_channels(self, link: Link, end: _End, neighbours: list[Link]) -> int | None:
        """Return the channels of the map at one end of a dense layer; None if it is in doubt."""
        width = self._network.shape(link.by_channel)[end.axis]
        if end is _INPUT:
            return self._input_channels(link, width, _without_norms(neighbours))
        return self._output_channels(link, width, _without_norms(neighbours))

    def _input_channels(self, link: Link, width: int, earlier: list[Link]) -> int | None:
        """Go by the wiring where there is one, and otherwise by the layers that come earlier."""
        feeder = self._wiring.feeder(link.by_position.name)
        if feeder is not None and feeder.effect is Effect.MAKES_FEATURES:
            return _NO_MAP
        may_be_plain_flatten = self._wiring.is_channels_last and (
            feeder is None or feeder.effect is Effect.FLATTENS
        )
        if may_be_plain_flatten and feeder is not None and feeder.input_shape:
            return self._channels_of_flatten(link, width, feeder.input_shape)
        if not self._convolutions or self._width_tells_of_no_map(width):
            return _NO_MAP
        if not self._is_in_order or self._may_trade_places(link, width, earlier):
            return None
        for before in earlier:
            if before.kind in CONVOLUTIONS and not self._is_last(before, link, width):
                return None
            if self._width(before) == width:
                return _NO_MAP
            if before.kind in CONVOLUTIONS:
                if may_be_plain_flatten and before is earlier[0] and self._is_square(before, width):
                    return self._width(before)
                return None
        if any(width % self._width(convolution) == 0 for convolution in self._convolutions):
            return None
        return _NO_MAP

    def _width_tells_of_no_map(self, width: int) -> bool:
        """Tell whether a layer gives just so many features, and no convolution's map could."""
        widths = {self._width(convolution) for convolution in self._convolutions} - {width}
        is_given = any(self._width(other) == width for other in self._main)
        return is_given and all(width % channels for channels in widths)

    def _may_trade_places(self, link: Link, width: int, earlier: list[Link]) -> bool:
        """Tell whether another dense layer may share this one's input, or feed it unseen."""
        for other in self._dense:
            if other is link:
                continue
            order = max(self._before(link, other), self._before(other, link))
            if self._network.shape(other.by_channel)[1] == width and order < Evidence.NAMED:
                return True
            if self._width(other) == width and other not in earlier and not order:
                return True
        return False

    def _is_last(self, last: Link, dense: Link, width: int) -> bool:
        """Tell whether no convolution but the one declared last could give a layer's inputs."""
        for other in self._convolutions:
            channels = self._width(other)
            if channels == self._width(last) or width % channels:
                continue
            if self._before(other, last) or self._before(dense, other):
                continue
            if self._before(last, other) or not self._feeds_another_width(other):
                return False
            is_stem = all(self._width(each) != self._inputs(other) for each in self._convolutions)
            if self._feeds_another_width(last) and not is_stem:
                return False
        return True

    def _feeds_another_width(self, link: Link) -> bool:
        channels = self._width(link)
        return any(self._inputs(c) == channels != self._width(c) for c in self._convolutions)

    def _before(self, first: Link, second: Link) -> Evidence:
        """Return the best evidence of either side that a layer comes before another."""
        return max(
            evidence(self._network, first.by_channel, second.by_channel),
            evidence(self._other, first.by_position, second.by_position),
        )

    def _inputs(self, convolution: Link) -> int:
        return self._network.shape(convolution.by_channel)[convolution.kind != "conv_transpose"]

    def _channels_of_flatten(
        self, link: Link, width: int, shape: Sequence[int | None]
    ) -> int | None:
        """Return the last axis of what the wiring flattens, if a convolution made that."""
        channels = shape[-1]
        is_sequence = len(shape) <= 3 and not self._convolutions
        if channels in (1, width) or is_sequence:
            return _NO_MAP
        ancestors = self._wiring.ancestors(link.by_position.name)
        above = [
            other
            for other in self._main
            if self._wiring.enclosing(other.by_position.name) in ancestors
        ]
        last = [each for each in above if not any(self._before(each, other) for other in above)]
        are_maps = all(each.kind in CONVOLUTIONS and self._width(each) == channels for each in last)
        return channels if last and are_maps else None

    def _is_square(self, convolution: Link, width: int) -> bool:
        """Tell whether this many features are a square or a cube of a convolution's channels.

        Other multiples of the channels may as well be pooled features, end to end. So may these,
        if the convolution starts a branch of its own.
        """
        ordered = [link for link in self._links if link.kind in CONVOLUTIONS]
        previous = ordered[: ordered.index(convolution)][-1:]
        if previous and self._inputs(convolution) not in (1, self._width(previous[0])):
            return False
        axes = len(self._network.shape(convolution.by_channel)) - 2
        channels = self._width(convolution)
        side = round((width / channels) ** (1 / axes))
        return axes > 1 and side**axes * channels == width

    def _output_channels(self, link: Link, width: int, later: list[Link]) -> int | None:
        """Doubt a layer whose outputs could be a map for the convolution that follows it."""
        # A classifier's head is followed by nothing, unless the order is unknown.
        for following in later[:1] if self._is_in_order else self._convolutions:
            if following.kind in CONVOLUTIONS and not self._before(following, link):
                shape = self._network.shape(following.by_channel)
                channels = shape[1] if following.kind == "conv" else shape[0]
                if width > channels > 1 and width % channels == 0:
                    return None
        return _NO_MAP

    def _width(self, link: Link) -> int:
        """Return the number of features or channels that a layer gives, and at least 1."""
        if link.kind == "attention":
            width = self._network.shape(link.by_channel, "output")[0]
        elif link.kind in RECURRENT_CELLS:
            width = self._network.shape(link.by_channel, "recurrent")[1]
        elif link.kind in ("embedding", "conv_transpose"):
            width = self._network.shape(link.by_channel)[1]
        else:
            width = self._network.shape(link.by_channel)[0]
        return max(width, 1)


def _without_norms(links: Sequence[Link]) -> list[Link]:
    return [link for link in links if link.kind not in ("norm", "prelu")]
