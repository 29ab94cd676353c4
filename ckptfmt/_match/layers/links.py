"""Pairs of layers between frameworks that flatten differently, and their inputs and outputs."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from ckptfmt._frameworks.layers import CONVOLUTIONS, RECURRENT_CELLS, Layer
from ckptfmt._match.layers.networks import Network

# One channel has only one order, so this stands for features that are no map.
NO_MAP = 1


class End(Enum):
    """The input or the output of a layer, by the assumption that says it is a flattened map."""

    INPUT = "flatten"
    OUTPUT = "unflatten"


@dataclass(frozen=True, eq=False)
class Link:
    """A pair of layers and its kind, whichever of the two is the target.

    Attributes:
        by_channel, by_position: the layer of the side that flattens so.
        network: that of `by_channel`, which has the reference layouts.
    """

    by_channel: Layer
    by_position: Layer
    kind: str
    network: Network

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of its kernel."""
        return self.network.shape(self.by_channel) or (1,)

    @property
    def is_norm(self) -> bool:
        """Whether it is a norm or a PReLU."""
        return self.kind in ("norm", "prelu")

    @property
    def is_per_feature(self) -> bool:
        """Whether each output depends on one input, so that both are in the same order."""
        return self.is_norm or (self.kind in ("conv", "depthwise") and self.shape[1] == 1)

    @property
    def axes(self) -> int:
        """The number of axes of a convolution's window; 0 for other layers."""
        return len(self.shape) - 2 if self.kind in CONVOLUTIONS else 0

    @property
    def inputs(self) -> int:
        """The number of features or channels that its kernel takes."""
        if self.kind == "attention":
            kernels = self.by_channel.parts["kernel"]
            return max(self.network.weights[name].shape[1] for name in kernels)
        return self.shape[0 if self.is_norm or self.kind in ("embedding", "conv_transpose") else 1]

    @cached_property
    def outputs(self) -> int:
        """The number of features or channels that it gives, and at least 1."""
        if self.kind == "attention":
            width = self.network.shape(self.by_channel, "output")[0]
        elif self.kind in RECURRENT_CELLS:
            width = self.network.shape(self.by_channel, "recurrent")[1]
        else:
            width = self.shape[self.kind in ("embedding", "conv_transpose")]
        return max(width, 1)

    @cached_property
    def directions(self) -> list[Layer]:
        """Its own layer and, if that is half of a bidirectional one, the other half."""
        if self.kind not in RECURRENT_CELLS:
            return [self.by_channel]
        forward = self.by_channel.name.removesuffix("_reverse")
        names = forward, f"{forward}_reverse"
        return [layer for layer in self.network.layers if layer.name in names]

    def gives(self, width: int) -> bool:
        """Tell whether it gives so many features, alone or with its other direction."""
        return width in (self.outputs, self.outputs * len(self.directions))

    def width(self, end: End) -> int:
        """Return the number of features at one end, with those of its other direction."""
        if end is End.INPUT and not self.is_per_feature:
            return self.inputs
        return self.outputs * len(self.directions)
