"""Finding the layers whose features are a flattened feature map.

One framework flattens channel by channel, and another position by position. No shape shows that,
so it is read from the wiring, or inferred from the neighbouring layers, or else the user is asked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.answers import given_channels
from ckptfmt._match.layers.links import NO_MAP, End, Link
from ckptfmt._match.layers.networks import ARRAY, Network
from ckptfmt._match.layers.sizes import Chain
from ckptfmt._match.layers.streams import Stream, Streams
from ckptfmt._match.layers.transfers import AFTER_FLATTEN, BEFORE_UNFLATTEN, Reading
from ckptfmt._match.report import assuming
from ckptfmt._storage.assumptions import Assumptions

_DOUBTS = {
    End.INPUT: "its input may be a flattened feature map",
    End.OUTPUT: "its output may be reshaped into a feature map, or be added to a flattened one",
}
_PARTLY = "only some of its inputs are a flattened feature map; give it a rule of your own"
_ACROSS = "its two directions give one flattened feature map, so no reordering of either fits"


@dataclass(frozen=True)
class Question:
    """What the user must settle about a layer."""

    text: str


def find_flattened(
    by_channel: Network, by_position: Network, links: Sequence[Link], assumed: Assumptions
) -> dict[Layer, Reading | Question]:
    """Return how to read the layers that touch a flattened map, or what to ask about them.

    The links are in the order of `by_channel`'s file, and the result is by its layers.
    """
    links = [link for link in links if link.kind != ARRAY]
    answers = {end: given_channels(assumed, end.value, by_channel) for end in End}
    maps = _Maps(Chain(by_channel, by_position, links), Streams(by_position.wiring, links), answers)
    verdicts = {link.by_channel: maps.verdict(link) for link in links}
    return {layer: verdict for layer, verdict in verdicts.items() if verdict}


class _Maps:
    """The channels at each end of each layer: by the answers, or the wiring, or else by size.

    A layer that works feature by feature has its inputs stand for both ends. None is a doubt.
    """

    def __init__(
        self, chain: Chain, streams: Streams, answers: Mapping[End, Mapping[Layer, int] | None]
    ) -> None:
        self._chain, self._streams, self._answers = chain, streams, answers
        self._channels: dict[tuple[Link, End], int | None] = {}
        self._questions: dict[Link, Question] = {}
        ends = [(link, End.INPUT) for link in chain.links if link.kind != "embedding"]
        ends += [(link, End.OUTPUT) for link in chain.links if not link.is_per_feature]
        unshown = [(link, end) for link, end in ends if not self._settle(link, end)]
        for link, end in unshown:
            if not link.is_norm:
                self._set(link, end, chain.infer_channels(link, end))
        self._doubt_carried_maps(unshown)
        self._find_norms({link for link, _ in unshown if link.is_norm})

    def verdict(self, link: Link) -> Reading | Question | None:
        """Return how to read a layer, or what to ask about it; None if it touches no map."""
        if link in self._questions:
            return self._questions[link]
        taken, given = (self._channels.get((link, end), NO_MAP) for end in End)
        if taken is None or given is None:
            return _question(link, End.INPUT if taken is None else End.OUTPUT)
        if taken == given == NO_MAP:
            return None
        if given != NO_MAP and len(link.directions) > 1:
            return Question(_ACROSS)
        kernels = {
            link.network.weights[name].shape[1:] for name in link.by_channel.parts.get("kernel", ())
        }
        if taken != NO_MAP and len(kernels) > 1:
            return Question(_PARTLY)
        if link.kind == "norm":
            return Reading("norm", channels=taken)
        if link.kind == "dense" and given == NO_MAP:
            return Reading(AFTER_FLATTEN, channels=taken)
        if link.kind == "dense" and taken == NO_MAP:
            return Reading(BEFORE_UNFLATTEN, channels=given)
        return Reading(link.kind, maps=(NO_MAP, taken) if link.is_per_feature else (taken, given))

    def _set(self, link: Link, end: End, channels: int | None) -> None:
        # An answer lists all the layers in doubt that do have a map.
        is_denied = channels is None and self._answers[end] is not None
        self._channels[link, end] = NO_MAP if is_denied else channels

    def _answer(self, link: Link, end: End) -> int | None:
        """Return the channels that the user has given for an end, or for its other direction."""
        tables = [self._answers[key] or {} for key in (End if link.is_per_feature else [end])]
        given = [table[layer] for table in tables for layer in link.directions if layer in table]
        return max(given, default=None)

    def _settle(self, link: Link, end: End) -> bool:
        """Go by an answer or by the wiring, and tell whether either had anything to say."""
        if (answer := self._answer(link, end)) is not None:
            self._channels[link, end] = answer
            return True
        streams = self._streams.at(link, end)
        claims = [self._claims(stream) for stream in streams]
        found = set().union(*claims)
        if not found:
            unknown = set(End) if end is End.OUTPUT or link.is_norm else {End.INPUT}
            return bool(streams) and not any(stream.open_ends & unknown for stream in streams)
        channels = found.pop() if len(found) == 1 else None
        if channels is None and link.is_norm:
            return False
        if channels not in (None, NO_MAP) and not all(claims):
            self._questions[link] = Question(_PARTLY)
        self._set(link, end, channels)
        return True

    def _claims(self, stream: Stream) -> set[int | None]:
        """Return the channels of a stream. An answer for one of its layers holds for them all."""
        return {self._answer(*each) for each in stream.ends} - {None} or stream.channels

    def _doubt_carried_maps(self, unshown: Sequence[tuple[Link, End]]) -> None:
        """Doubt all that is as wide as a map which may go on in the same order, unseen."""
        widths = set()
        for (link, end), channels in self._channels.items():
            if channels != NO_MAP and self._may_go_on(link, end):
                widths.add(link.width(end))
        for link, end in unshown:
            if link.width(end) in widths and self._channels.get((link, end), NO_MAP) == NO_MAP:
                self._set(link, end, None)

    def _may_go_on(self, link: Link, end: End) -> bool:
        if streams := self._streams.at(link, end):
            return any(stream.is_merged and stream.open_ends for stream in streams)
        if link.is_norm or end is End.OUTPUT:
            return False
        # Attention is as a rule added to its input.
        return link.kind == "attention" or link.is_per_feature or self._chain.may_be_bypassed(link)

    def _find_norms(self, unshown: set[Link]) -> None:
        """Give a map's channels to the norms that lie on it, and ask about those that may."""
        for (link, end), channels in list(self._channels.items()):
            if link.is_norm or channels is None or channels == NO_MAP:
                continue
            for norm, is_certain in self._chain.norms_at(link, end):
                if norm in unshown and is_certain:
                    self._channels[norm, End.INPUT] = channels
                    self._questions.pop(norm, None)
                elif norm in unshown and self._channels.get((norm, End.INPUT)) != channels:
                    self._questions[norm] = _question_on_norm(norm.by_channel, end, channels)


def _question_on_norm(norm: Layer, end: End, channels: int) -> Question:
    return Question(
        "it may work on a flattened feature map; add "
        f"{assuming(end.value, f'{norm.name}:{channels}')} if so, and else {norm.name}:{NO_MAP}"
    )


def _question(link: Link, end: End) -> Question:
    answer = assuming(end.value, f"{link.by_channel.name}:CHANNELS,...")
    return Question(
        f"{_DOUBTS[end]}, which {link.network.conventions.name} orders differently; say {answer} "
        f"for all of which that is so, or {assuming(end.value, 'none')}"
    )
