"""The steps from one layer to its like in another framework."""

from dataclasses import dataclass, replace
from math import prod

from ckptfmt._frameworks.layers import CONVOLUTIONS, GATES, RECURRENT_CELLS, Layer, MultiplierAxis
from ckptfmt._match.layers.networks import Network
from ckptfmt._model.errors import CheckpointError, UsageError
from ckptfmt._rules.layouts import Layout
from ckptfmt._rules.steps import Cast, Concatenate, Reshape, Split, Step, Transpose, run

AFTER_FLATTEN, BEFORE_UNFLATTEN = "dense_after_flatten", "dense_before_unflatten"

# A part of an attention layer → its kind of layout. The output's bias needs none.
_ATTENTION_LAYOUTS = {
    "kernel": "attention_input",
    "bias": "attention_bias",
    "output": "attention_output",
}


@dataclass(frozen=True)
class Reading:
    """What a pair of layers is taken to be.

    Attributes:
        is_alternative: whether a side whose framework has two layouts for the kind has its second.
        channels: of the flattened feature map, for the kinds of layout that reorder one.
        maps: for other kinds, the channels of the flattened maps that the layer takes and gives.
    """

    kind: str
    is_alternative: bool = False
    channels: int | None = None
    maps: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Transfer:
    """The steps that make some of the target's tensors from some of the source's."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Translator:
    """The ways from the layers of one network to those of another."""

    target: Network
    source: Network

    def readings(self, target: Layer, source: Layer) -> list[Reading]:
        """Return the readings of a pair that both files allow, and that give the right shapes."""
        kinds = [kind for kind in target.kinds if kind in source.kinds]
        readings = [Reading(kind) for kind in kinds]
        readings += [
            Reading(kind, is_alternative=True) for kind in kinds if self.has_two_layouts(kind)
        ]
        return [reading for reading in readings if self.transfers(target, source, reading)]

    def has_two_layouts(self, kind: str) -> bool:
        """Tell whether either side may have a kind of layer in an alternative layout."""
        return any(
            kind in network.conventions.alternative_layouts
            for network in (self.target, self.source)
        )

    def transfers(self, target: Layer, source: Layer, reading: Reading) -> list[Transfer]:
        """Return the transfers that make all of a layer; none if the reading doesn't fit."""
        if target.parts.keys() != source.parts.keys():
            return []
        transfers = []
        try:
            for part in target.parts:
                for transfer in self._for_part(part, target, source, reading):
                    with_cast = self._cast_for_target(self._reordered(transfer, part, reading))
                    if with_cast is None:
                        return []
                    transfers.append(with_cast)
        except (CheckpointError, IndexError):
            return []
        return transfers

    def _for_part(
        self, part: str, target: Layer, source: Layer, reading: Reading
    ) -> list[Transfer]:
        sources, targets = source.parts[part], target.parts[part]
        layout = self._layout(part, target, reading)
        steps: tuple[Step, ...] = () if layout is None else (layout,)
        if reading.kind == "prelu":
            steps = self._for_slopes(target, source)
        if reading.kind != "attention":
            return [Transfer(sources, targets, steps)]
        if len(sources) == len(targets):
            pairs = zip(sources, targets, strict=True)
            return [Transfer((old,), (new,), steps) for old, new in pairs]
        # One side packs the query's, the key's and the value's into one tensor.
        if len(sources) == 1:
            return [Transfer(sources, targets, (Split(3), *steps))]
        return [Transfer(sources, targets, (*steps, Concatenate()))]

    def _reordered(self, transfer: Transfer, part: str, reading: Reading) -> Transfer:
        """Add the steps that reorder flattened maps, on the side with the reference layouts."""
        is_from_reference = self.source.conventions.flattens_by_channel
        network = self.source if is_from_reference else self.target
        shape = network.weights[
            (transfer.sources if is_from_reference else transfer.targets)[0]
        ].shape
        steps: list[Step] = []
        for axis, channels in _feature_axes(part, reading).items():
            if channels == 1:
                continue
            gates = GATES.get(reading.kind, 1) if axis == 0 else 1
            lengths = (channels, -1) if is_from_reference else (-1, channels)
            blocks = (prod(shape[:axis]) * gates, *lengths, prod(shape[axis + 1 :]))
            steps += [Reshape(blocks), Transpose((0, 2, 1, 3)), Reshape(shape)]
        ordered = (*steps, *transfer.steps) if is_from_reference else (*transfer.steps, *steps)
        return replace(transfer, steps=ordered)

    def _for_slopes(self, target: Layer, source: Layer) -> tuple[Step, ...]:
        """Return the steps between two PReLUs, if both have one slope, or one for each channel."""
        for network, layer in ((self.target, target), (self.source, source)):
            shape = network.shape(layer) or (1,)
            if shape[-1 if network.wiring.is_channels_last else 0] != prod(shape):
                raise UsageError("its slopes differ from one position to the next")
        shape = self.target.shape(target)
        return () if shape == self.source.shape(source) else (Reshape(shape),)

    def _layout(self, part: str, target: Layer, reading: Reading) -> Layout | None:
        """Return the step for one part of a layer; None if that is copied as it is."""
        kind = _layout_kind(part, reading)
        if kind is None:
            return None
        shape = self.target.shape(target)
        has_heads = reading.kind == "attention" and len(shape) == 3
        has_multiplier = self.target.conventions.forms[kind].having(MultiplierAxis)
        return Layout(
            kind,
            source=_layout_name(self.source, reading),
            to=_layout_name(self.target, reading),
            channels=reading.channels,
            heads=shape[1] if has_heads else None,
            multiplier=shape[-1] if has_multiplier else 1,
        )

    def _cast_for_target(self, transfer: Transfer) -> Transfer | None:
        """Return a transfer with any cast that it needs; None if it can't give the targets."""
        actual = run(transfer.steps, [self.source.weights[name] for name in transfer.sources], "")
        expected = [self.target.weights[name] for name in transfer.targets]
        if len(actual) != len(expected):
            return None
        for made, wanted in zip(actual, expected, strict=True):
            if made.shape != wanted.shape or made.dtype.kind != wanted.dtype.kind:
                return None
        if actual[0].dtype == expected[0].dtype:
            return transfer
        return replace(transfer, steps=(*transfer.steps, Cast(expected[0].dtype)))


def _feature_axes(part: str, reading: Reading) -> dict[int, int]:
    """Return the channels of the map along each axis of a part, in its reference layout."""
    taken, given = reading.maps
    if reading.kind == "attention":
        return {"kernel": {1: taken}, "bias": {}}.get(part, {0: given})
    if part == "recurrent":
        return {0: given, 1: given}
    if part != "kernel":
        return {0: given}
    is_input_first = reading.kind in ("embedding", "conv_transpose")
    return {0: taken, 1: given} if is_input_first else {0: given, 1: taken}


def _layout_kind(part: str, reading: Reading) -> str | None:
    """Return the `kind` of the layout step for one part of a layer, if it needs one."""
    if reading.kind == "attention":
        return _ATTENTION_LAYOUTS.get(part)
    if reading.kind in RECURRENT_CELLS:
        return f"{reading.kind}_bias" if part == "bias" else reading.kind
    if reading.channels is not None:
        if part == "kernel" and reading.kind != "norm":
            return reading.kind
        # A vector has one element for each output, so the order of the inputs doesn't touch it.
        return None if reading.kind == AFTER_FLATTEN else "flattened"
    if part == "kernel" and reading.kind in ("dense", "embedding", *CONVOLUTIONS):
        return reading.kind
    return None


def _layout_name(network: Network, reading: Reading) -> str:
    """Return the name of the framework whose layout one side has under a reading."""
    conventions = network.conventions
    if reading.is_alternative:
        return conventions.alternative_layouts.get(reading.kind, conventions.name)
    return conventions.name
