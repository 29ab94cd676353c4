"""A plain description of an exported ONNX graph: its tensors, and the nodes that take them.

Operators and their inputs are ONNX's, and the accounts of where a tensor came from are those that
torch's exporters leave. The ONNX converter writes the description, and `reset` and `match` read
it, so that neither needs the onnx package. What it means for a weight is decided there.
"""

from collections.abc import Container, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptfmt._model.regularity import is_fill, is_neutral, reduces_to
from ckptfmt._model.tensor import Tensor

# An operator → the inputs at which it takes what is learnt.
_WEIGHT_INPUTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "BatchNormalization": (1, 2, 3, 4),
    "MatMul": (0, 1),
    "Gather": (0,),
    "PRelu": (1,),
}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")


@dataclass(frozen=True)
class Use:
    """A node that takes a place as one of its inputs.

    Attributes:
        op, index: the ONNX operator, and which of its inputs this is.
        inputs: the places among all the node's inputs, by position. A spare one stands for a
            bias that the node lacks.
        scope: the path of the module that the node came from.
        parameters: the parameters that the exporter says went into the node, in order.
        owner: which of those this input stands for.
        transposed: whether the input is a linear layer's weight, as (in, out).
        eps: that of the BatchNorm which the exporter says it folded into the node.
        ordinal: how many nodes of this operator and scope came before.
        bias: the place that is added to the node's result.
        node: the node's number in the graph.
        follows: the number of the MatMul whose result this input is added to.
        spare: the name of the spare place that can take over this input, if there is one.
        is_gain: whether the input is a norm's factor, or the weight in `x * weight + bias`.
        operands: the torch functions whose results the exporter says went into the node.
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
    node: int = 0
    follows: int | None = None
    spare: str | None = None
    is_gain: bool = False
    operands: tuple[str, ...] = ()

    @property
    def is_learnt(self) -> bool:
        """Whether this is an input at which layers have their weights."""
        return self.index in _WEIGHT_INPUTS.get(self.op, ())

    @property
    def is_arithmetic(self) -> bool:
        """Whether this is an operand of plain arithmetic, as a gate or a scale is."""
        return self.op in _ARITHMETIC

    @property
    def is_gate(self) -> bool:
        """Whether this is an operand of plain arithmetic, and not a linear layer's bias."""
        return self.is_arithmetic and self.follows is None

    def stands_for(self, parameter: str) -> bool:
        """Tell whether the exporter's account leaves no doubt that this input is a parameter."""
        if self.owner is not None or (self.is_learnt and self.op != "MatMul"):
            return self.owner == parameter
        return self.parameters == (parameter,)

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
        is_plain_factor: whether it is named as a layer scale or a norm's gain is.
    """

    tensor: Tensor
    kind: Literal["weight", "derived", "constant", "quantized"]
    uses: tuple[Use, ...] = ()
    folded_from: tuple[str, ...] = ()
    is_merged: bool = False
    operations: tuple[str, ...] = ()
    is_named: bool = False
    is_plain_factor: bool = False


@dataclass(frozen=True)
class Graph:
    """A graph's places by name.

    Attributes:
        digest: of its structure. A reset doesn't change it.
        parameters: the names of all that the exporter was given to store, where it says.
        doubts: the name of a place → why no new value for it can be right.
        is_optimized: whether an optimizer has rewritten it, or its metadata is gone, so that it
            may have been folded and merged without a record.
        exporter: which of torch's exporters made it, if either did.
        deleted: the tensors with which arithmetic may have been deleted for having no effect.
        spares: places that the graph gets only if rules fill them: one for each bias that a layer
            lacks, and one for each further use of a tensor that has several.
        scalars: the floating-point numbers that are written into its nodes, and are no places.
        folded_scalars: those of them that an optimizer computed, by name. No reset can renew them.
        deleted_operands: a module's path → the numbers, 0 or 1, with which the exporter's metadata
            shows arithmetic to have been deleted there. What only its names show is under "".
        lengths: those of the axes of its tensors and values, as far as it gives them.
        has_branches: whether the inputs decide which of its parts count, as among experts.
    """

    digest: str
    places: Mapping[str, Place]
    parameters: frozenset[str] = frozenset()
    doubts: Mapping[str, str] = field(default_factory=dict)
    is_optimized: bool = False
    scalars: frozenset[float] = frozenset()
    deleted: Literal["none", "scalars", "any"] = "none"
    spares: Mapping[str, Place] = field(default_factory=dict)
    exporter: Literal["dynamo", "legacy"] | None = None
    folded_scalars: Mapping[str, Place] = field(default_factory=dict)
    deleted_operands: Mapping[str, Set[int]] = field(default_factory=dict)
    lengths: frozenset[int] = frozenset()
    has_branches: bool = False

    def always_runs(self, name: str) -> bool:
        """Tell whether every run computes with all of a place, unlike with a table's rows."""
        place = self.places.get(name) or self.spares.get(name)
        if place is None or not place.uses or self.has_branches:
            return False
        return all(
            use.is_arithmetic or (use.is_learnt and use.op != "Gather") for use in place.uses
        )

    def may_have_deleted(self, tensor: Tensor) -> bool:
        """Tell whether arithmetic with a tensor of this size and value may have been deleted."""
        is_in_reach = self.deleted == "any" or (self.deleted == "scalars" and tensor.size == 1)
        return is_in_reach and is_neutral(tensor)

    def may_hide_arithmetic(self, place: Place) -> bool:
        """Tell whether a gate may have had another use, as `a` has in a deleted `(1 - a) * x`."""
        is_gate = any(use.is_arithmetic for use in place.uses)
        return (is_gate and self.may_have_deleted(place.tensor)) or self._may_hide_reduction(place)

    def _may_hide_reduction(self, place: Place) -> bool:
        """Tell whether a weight reduces to a deleted operand, as `g` does in `x / g.max()`."""
        numbers: set[int] = set()
        for use in place.uses if place.kind != "constant" else ():
            if use.is_gate and not use.is_gain and not place.is_plain_factor:
                # The metadata doesn't say which module a deleted node was in.
                numbers.update(*self.deleted_operands.values())
                if self.is_optimized and not self.parameters and self.deleted != "none":
                    numbers.add(1)
            elif use.is_learnt and place.tensor.ndim > 1:
                # A layer of zeros may be reduced by the module that holds it.
                parent = (use.scope or "").rpartition(".")[0]
                if 0 in self.deleted_operands.get(parent, ()) and is_neutral(place.tensor):
                    numbers.add(0)
        return any(reduces_to(place.tensor, number) for number in numbers)

    def may_serve_another(self, place: Place) -> bool:
        """Tell whether a fill may stand for an equal weight, or a constant, at one of its uses."""
        if len(place.uses) > 1:
            return (self.is_optimized or bool(self.parameters)) and is_fill(place.tensor)
        if place.kind != "weight" or not place.uses or not self.may_have_deleted(place.tensor):
            return False
        # Its own use may have been deleted, unless it is at an input that outlasts any optimizer.
        [use] = place.uses
        if use.op == "LayerNormalization":
            # Only the legacy exporter, which names modules, gives one a constant bias.
            return use.place_at(2) is None or use.scope is not None
        return not use.is_learnt or (use.op in ("Conv", "ConvTranspose", "Gemm") and use.index == 2)

    def restricted(self, weights: Container[str]) -> "Graph":
        """Return the graph without the places that hold an optimizer's state."""
        places = {
            name: place for name, place in self.places.items() if name in weights or place.is_merged
        }
        return replace(self, places=places)
