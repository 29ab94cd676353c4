"""The steps from one layer to its like in another framework."""

from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._match.layers.layers import Layer
from ckptfmt._match.layers.networks import Network
from ckptfmt._model.errors import CheckpointError
from ckptfmt._rules.layouts import CONVOLUTIONS, FLAX, KERAS, Layout
from ckptfmt._rules.steps import Cast, Concatenate, Split, Step, run

_ATTENTION = {"kernel": "attention_input", "bias": "attention_bias", "output": "attention_output"}


@dataclass(frozen=True)
class Reading:
    """What a pair of layers is taken to be.

    Attributes:
        as_keras: whether flax's side is a ConvTranspose with `transpose_kernel`.
        channels: of the feature map that it takes or gives flattened.
    """

    kind: str
    as_keras: bool = False
    channels: int | None = None


@dataclass(frozen=True)
class Transfer:
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Translator:
    target: Network
    source: Network

    def readings(self, ours: Layer, theirs: Layer) -> list[Reading]:
        """Those that both files allow, and that give the target's shapes."""
        found = [Reading(kind) for kind in ours.kinds if kind in theirs.kinds]
        has_flax = FLAX in (self.target.framework, self.source.framework)
        if has_flax and Reading("conv_transpose") in found:
            found.append(Reading("conv_transpose", as_keras=True))
        return [reading for reading in found if self.transfers(ours, theirs, reading)]

    def transfers(self, ours: Layer, theirs: Layer, reading: Reading) -> list[Transfer] | None:
        if ours.parts.keys() != theirs.parts.keys():
            return None
        try:
            made = [
                self._fitted(transfer)
                for part in ours.parts
                for transfer in self._part(part, ours, theirs, reading)
            ]
        except (CheckpointError, IndexError):
            return None
        return None if None in made else [transfer for transfer in made if transfer]

    def _part(self, part: str, ours: Layer, theirs: Layer, reading: Reading) -> list[Transfer]:
        sources, targets = theirs.parts[part], ours.parts[part]
        layout = self._layout(part, ours, reading)
        steps: list[Step] = [layout] if layout else []
        if reading.kind != "attention":
            return [Transfer(sources, targets, tuple(steps))]
        if len(sources) == len(targets):
            pairs = zip(sources, targets, strict=True)
            return [Transfer((old,), (new,), tuple(steps)) for old, new in pairs]
        # torch packs the query's, the key's and the value's into one.
        packed = (Split(3), *steps) if len(sources) == 1 else (*steps, Concatenate())
        return [Transfer(sources, targets, packed)]

    def _layout(self, part: str, ours: Layer, reading: Reading) -> Layout | None:
        kind, shape = reading.kind, self.target.shape(ours)
        arguments: dict[str, Any] = {}
        if kind == "attention":
            kind = _ATTENTION.get(part, "")
            arguments = {"heads": shape[1]} if len(shape) == 3 else {}
        elif kind in ("lstm", "gru"):
            kind += "_bias" * (part == "bias")
        elif reading.channels:
            arguments = {"channels": reading.channels}
            if kind == "norm" or part != "kernel":
                kind = "" if kind == "dense_after_flatten" else "flattened"
        elif part != "kernel" or kind not in ("dense", "embedding", *CONVOLUTIONS):
            kind = ""
        elif kind == "depthwise" and self.target.framework == KERAS:
            arguments = {"multiplier": shape[-1]}
        source, target = (
            KERAS if reading.as_keras and side.framework == FLAX else side.framework
            for side in (self.source, self.target)
        )
        return Layout(kind, source, target, **arguments) if kind else None

    def _fitted(self, transfer: Transfer) -> Transfer | None:
        """With a cast, if the target needs one."""
        made = run(transfer.steps, [self.source.weights[name] for name in transfer.sources], "")
        places = [self.target.weights[name] for name in transfer.targets]
        if [(t.shape, t.dtype.kind) for t in made] != [(t.shape, t.dtype.kind) for t in places]:
            return None
        if made[0].dtype == places[0].dtype:
            return transfer
        return replace(transfer, steps=(*transfer.steps, Cast(places[0].dtype)))
