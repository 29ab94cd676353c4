"""The weights that an exporter merged because they were equal, and how to separate them again."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto, helper

from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor, filled, same_bits
from ckptfmt.converters.onnx._document import Body, Document, Draft, subgraphs
from ckptfmt.converters.onnx._exporters import Provenance
from ckptfmt.converters.onnx._tensors import CODES

# These take weights as their inputs 1 to 3.
_WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "LSTM", "GRU", "RNN")
_BIASED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "FusedConv", "FusedGemm")
_BIAS_INPUT = 2
# A spare place is named for the result of its node: "RESULT~bias", or "PLACE~for~RESULT~INPUT".
_SPARE_BIAS, _SPARE_USE = "~bias", "~for~"

# A node, and which of its inputs.
NodeInput = tuple[NodeProto, int]


@dataclass
class MergedWeight:
    """A weight that an exporter merged with an equal one, or left out.

    Attributes:
        graph: where its initializer would go.
        stand_in: the site that the graph uses in its place; None for a bias of zeros.
        consumers: the inputs that it feeds.
        identity: the node that gives it its name, if there is one.
    """

    tensor: Tensor
    graph: GraphProto
    stand_in: str | None
    consumers: list[NodeInput] = field(default_factory=list)
    identity: NodeProto | None = None


class Wiring:
    """Which inputs each place feeds. A place is a site of the document, or a merged weight.

    Attributes:
        merged: the weights that have no site, by name.
        spares: the places that rules may add, by name. Each serves one input.
        consumers: the name of a place → the inputs that it feeds.
        nodes: each node, with the name of the place at each of its inputs, if there is one.
    """

    def __init__(self, document: Document) -> None:
        self.provenance = Provenance(document.model)
        self.merged: dict[str, MergedWeight] = {}
        self.spares: dict[str, MergedWeight] = {}
        self._spare_names: dict[tuple[int, int], str] = {}
        self.consumers: dict[str, list[NodeInput]] = defaultdict(list)
        self.nodes: list[tuple[NodeProto, list[str | None]]] = []
        self._document = document
        # id of a body → a value's name in it → the site's name in the document
        self._sites_by_body: dict[int, dict[str, str]] = defaultdict(dict)
        for name, site in document.sites.items():
            self._sites_by_body[id(site.body)][site.value_name] = name
        outputs = {name for body in document.bodies() for node in body.node for name in node.output}
        self._namer = Namer(outputs | document.sites.keys())
        self._connect(document.model.graph, {})
        self._record_spares()  # A function can't see an initializer, so its nodes get none.
        for function in document.model.functions:
            self._connect(function, {})

    def spare(self, node: NodeProto, index: int) -> str | None:
        """Return the spare place that can serve an input of a node, if there is one."""
        return self._spare_names.get((id(node), index))

    def _record_spares(self) -> None:
        """Record a spare place for each further use of a place, and for each absent bias."""
        for name, consumers in self.consumers.items():
            tensor = self.tensor(name)
            for node, index in consumers[1:] if tensor.dtype.inexact else ():
                if node.output:
                    spare = f"{original_name(name)}{_SPARE_USE}{node.output[0]}~{index}"
                    self._add_spare(spare, tensor._untied(), name, (node, index))
        for node, places in self.nodes:
            if node.output and (zeros := self._absent_bias(node, places)) is not None:
                self._add_spare(f"{node.output[0]}{_SPARE_BIAS}", zeros, None, (node, _BIAS_INPUT))

    def _add_spare(self, name: str, tensor: Tensor, stand_in: str | None, input: NodeInput) -> None:
        if self._namer.is_free(name) and name not in self.spares:
            self.spares[name] = MergedWeight(tensor, self._document.model.graph, stand_in, [input])
            self._spare_names[id(input[0]), input[1]] = name

    def tensor(self, place: str) -> Tensor:
        """Return the value of a site or of a merged weight."""
        return self.merged[place].tensor if place in self.merged else self._document.tensors[place]

    def _connect(self, body: Body, outer_places: Mapping[str, str]) -> None:
        """Record the nodes of a body and of its subgraphs, which also see the outer values."""
        visible = {**outer_places, **self._sites_by_body[id(body)]}
        for node in body.node:
            places = [visible.get(value_name) for value_name in node.input]
            if isinstance(body, GraphProto):
                if self._record_alias(node, places, body):
                    visible[node.output[0]] = node.output[0]
                    continue
                for index, name in enumerate(places):
                    if name:
                        places[index] = self._intended_place(node, index, name)
                if (bias := self._record_missing_bias(node, places)) is not None:
                    places.append(bias)
            self.nodes.append((node, places))
            for index, name in enumerate(places):
                if name is not None:
                    self.consumers[name].append((node, index))
            for graph in subgraphs(node):
                self._connect(graph, visible)

    def _record_alias(self, node: NodeProto, places: list[str | None], graph: GraphProto) -> bool:
        """Record the merged weight that a node names, and tell whether it names one.

        The legacy exporter keeps a merged weight's name on an Identity node.
        """
        is_legacy_export = self.provenance.is_torch and not self.provenance.stored
        if not is_legacy_export or node.op_type != "Identity" or not places or not node.output:
            return False
        sites, stand_in, name = self._document.sites, places[0], node.output[0]
        if stand_in is None or stand_in not in sites:
            return False
        is_named = "." in name or name.startswith("onnx::") or node.name.startswith("Identity_")
        if not is_named or name.startswith("/") or name in sites:
            return False
        if any(output.name == name for output in graph.output):
            return False
        tensor = self._document.tensors[stand_in]._untied()
        self.merged[name] = MergedWeight(tensor, graph, stand_in, identity=node)
        return True

    def _intended_place(self, node: NodeProto, index: int, name: str) -> str:
        """Return the place that an input stands for: the site `name`, or one merged with it."""
        merged_name = self._merged_name(node, index, name)
        if merged_name is None:
            return name
        if merged_name not in self.merged:
            tensor = self._document.tensors[name]._untied()
            self.merged[merged_name] = MergedWeight(tensor, self._document.model.graph, name)
        self.merged[merged_name].consumers.append((node, index))
        return merged_name

    def _merged_name(self, node: NodeProto, index: int, name: str) -> str | None:
        """Return the name of the weight that a site stands in for at an input, if it does.

        The dynamo exporter says, on each node, which parameters it had.
        """
        tensor, call = self._document.tensors.get(name), self.provenance.call(node)
        if tensor is None or not tensor.dtype.inexact or not call.parameters:
            return None
        owner = call.owner(node.op_type, index)
        if name in self.provenance.stored and owner is not None:
            has_place = owner in self._document.sites or owner in node.input
            return None if has_place else owner
        # What was computed from one weight may be serving another as well.
        is_weight = owner is not None or (node.op_type in _WEIGHTED_OPERATORS and 1 <= index <= 3)
        earlier_consumers = self.consumers.get(name)
        if not is_weight or not earlier_consumers:
            return None
        first_node, _ = earlier_consumers[0]
        if self.provenance.call(first_node).parameters == call.parameters:
            return None
        return f"{name}~{owner or call.parameters[0]}"

    def _record_missing_bias(self, node: NodeProto, places: list[str | None]) -> str | None:
        """Record the bias of zeros that the dynamo exporter left out, and return its name."""
        if node.op_type not in ("Conv", "Gemm") or len(places) != 2 or places[1] is None:
            return None
        weight_name, call = places[1], self.provenance.call(node)
        if call.function == "batch_norm":
            name: str | None = f"{original_name(weight_name)}_bias"
        else:
            name = call.owner(node.op_type, _BIAS_INPUT)
        if name is None or not (name in self.merged or self._namer.is_free(name)):
            return None
        zeros = self._absent_bias(node, places)
        if zeros is None:
            return None
        if name not in self.merged:
            self.merged[name] = MergedWeight(zeros, self._document.model.graph, stand_in=None)
        self.merged[name].consumers.append((node, _BIAS_INPUT))
        return name

    def _absent_bias(self, node: NodeProto, places: list[str | None]) -> Tensor | None:
        """Return the zeros that would be the bias of a layer which has none."""
        if node.op_type not in _BIASED_OPERATORS or len(places) != 2 or places[1] is None:
            return None
        weight = self.tensor(places[1])
        # An attribute sets only the field of its type.
        attributes = {attribute.name: attribute.i or attribute.f for attribute in node.attribute}
        if weight.ndim < 2 or attributes.get("beta", 1) != 1:
            return None
        if node.op_type == "ConvTranspose":
            width = weight.shape[1] * int(attributes.get("group", 1))
        else:
            width = weight.shape[0 if "Conv" in node.op_type or attributes.get("transB") else 1]
        return filled(weight.dtype, (width,), 0) if 0 < width <= weight.size else None


def original_name(place: str) -> str | None:
    """Return what a node had before a spare place took over; None for a bias that it lacked."""
    return None if place.endswith(_SPARE_BIAS) else place.partition(_SPARE_USE)[0]


def separate_merged_weights(draft: Draft, wiring: Wiring, weights: Mapping[str, Tensor]) -> None:
    """Give an initializer to each merged weight that no longer equals what stands in for it."""
    chosen = {name: spare for name, spare in wiring.spares.items() if name in weights}
    for name, weight in (wiring.merged | chosen).items():
        value = weights.get(name, weight.tensor)
        stand_in_value = weight.tensor
        if weight.stand_in is not None:
            stand_in_value = weights.get(weight.stand_in, weight.tensor)
        if same_bits(value, stand_in_value):
            continue
        draft.add_initializer(weight.graph, name, value)
        if draft.model.ir_version < 4:  # Then every initializer was an input too.
            weight.graph.input.append(
                helper.make_tensor_value_info(name, CODES[value.dtype], value.shape)
            )
        if weight.identity is not None:
            weight.graph.node.remove(weight.identity)
        for node, index in weight.consumers:
            # A slice, since a bias that was left out lies past the end.
            node.input[index : index + 1] = [name]
