"""A plain description of an exported ONNX graph: its tensors, and the nodes that take them.

Operators and their inputs are ONNX's, and the accounts of where a tensor came from are those that
torch's exporters leave. The ONNX converter writes the description, and `reset` and `match` read
it, so that neither needs the onnx package. What it means for a weight is decided there.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptfmt._model.tensor import Tensor


@dataclass(frozen=True)
class Use:
    """A node that takes a place as one of its inputs.

    Attributes:
        op, index: the ONNX operator, and which of its inputs this is.
        inputs: the places among all the node's inputs, by position.
        scope: the path of the module that the node came from.
        parameters: the parameters that the exporter says went into the node, in order.
        owner: which of those this input stands for.
        transposed: whether the input is a linear layer's weight, as (in, out).
        eps: that of the BatchNorm which the exporter says it folded into the node.
        ordinal: how many nodes of this operator and scope came before.
        bias: the place that is added to the node's result.
    """

    op: str
    index: int
    inputs: tuple[str | None, ...]
    scope: str | None = None
    parameters: tuple[str, ...] = ()
    owner: str | None = None
    transposed: bool = False
    eps: float | None = None
    ordinal: int = 0
    bias: str | None = None

    def place_at(self, index: int) -> str | None:
        """Return the place that the node takes at one of its inputs, if it takes one there."""
        return self.inputs[index] if index < len(self.inputs) else None


@dataclass(frozen=True)
class Place:
    """A tensor of the graph.

    Attributes:
        kind: a "weight" has the model's name and values. A "derived" one was computed from
            weights by the exporter, even if it has a weight's name. A "constant" owes nothing to
            them, and a "quantized" one holds a weight's codes.
        folded_from: the parameters that the exporter says it was computed from.
        is_merged: whether the graph has no tensor for it yet, because the exporter merged it
            with an equal one or left it out. It gets one when its value comes to differ.
        operations: the torch functions that the exporter says it computed it with.
        is_named: whether someone chose a constant's name, so that it may be a weight after all.
    """

    tensor: Tensor
    kind: Literal["weight", "derived", "constant", "quantized"]
    uses: tuple[Use, ...] = ()
    folded_from: tuple[str, ...] = ()
    is_merged: bool = False
    operations: tuple[str, ...] = ()
    is_named: bool = False


@dataclass(frozen=True)
class Graph:
    """A graph's places by name.

    Attributes:
        digest: of its structure. A reset doesn't change it.
        parameters: the names of all that the exporter was given to store, where it says.
        doubts: the name of a place → why no new value for it can be right.
        is_optimized: whether onnxruntime has rewritten it, folding and merging without a record.
        scalars: the floating-point numbers that are written into its nodes, and are no places.
    """

    digest: str
    places: Mapping[str, Place]
    parameters: frozenset[str] = frozenset()
    doubts: Mapping[str, str] = field(default_factory=dict)
    is_optimized: bool = False
    scalars: frozenset[float] = frozenset()

    def restricted(self, weights: Container[str]) -> "Graph":
        """Return the graph without the places that hold an optimizer's state."""
        places = {
            name: place for name, place in self.places.items() if name in weights or place.is_merged
        }
        return replace(self, places=places)
