"""Finding the weights that an exporter merged because they were equal, and parting them again."""

from collections import defaultdict
from collections.abc import Mapping

from onnx import GraphProto, NodeProto, helper

from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor, filled, same_bits
from ckptfmt.converters.onnx._document import Body, Document, Merged, subgraphs
from ckptfmt.converters.onnx._exporters import Provenance
from ckptfmt.converters.onnx._tensors import empty_proto

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "LSTM", "GRU", "RNN")


class Wiring:
    """Which inputs each site feeds, once merged weights are told apart."""

    def __init__(self, document: Document, provenance: Provenance) -> None:
        self._document, self._provenance = document, provenance
        self.merged = document.merged = {}
        self.inputs: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._by_body: dict[int, dict[str, str]] = defaultdict(dict)
        for name, site in document.sites.items():
            self._by_body[id(site.body)][site.value] = name
        taken = {out for body in document.bodies() for node in body.node for out in node.output}
        self._namer = Namer(taken | document.sites.keys())
        # Each node, with the name of the place at each of its inputs.
        self.nodes: list[tuple[NodeProto, list[str | None]]] = []
        for body in (document.model.graph, *document.model.functions):
            self._connect(body, {})

    def _connect(self, body: Body, outer: Mapping[str, str]) -> None:
        visible = {**outer, **self._by_body[id(body)]}
        for node in body.node:
            names = [visible.get(value) for value in node.input]
            if isinstance(body, GraphProto) and self._is_alias(node, names, body):
                visible[node.output[0]] = node.output[0]
                continue
            if isinstance(body, GraphProto):
                names = [n and self._own_place(node, i, n) for i, n in enumerate(names)]
                names += self._lost_bias(node, names)
            self.nodes.append((node, names))
            for index, name in enumerate(names):
                if name is not None:
                    self.inputs[name].append((node, index))
            for graph in subgraphs(node):
                self._connect(graph, visible)

    def _is_alias(self, node: NodeProto, names: list[str | None], body: GraphProto) -> bool:
        """The legacy exporter keeps a merged weight's name on an Identity node."""
        site = (
            self._document.sites.get(names[0] or "")
            if node.op_type == "Identity" and names
            else None
        )
        name = node.output[0] if node.output else ""
        is_named = "." in name or name.startswith("onnx::") or node.name.startswith("Identity_")
        if not site or not is_named or not self._provenance.is_torch or self._provenance.stored:
            return False
        if (
            name.startswith("/")
            or name in self._document.sites
            or any(o.name == name for o in body.output)
        ):
            return False
        self.merged[name] = Merged(site.tensor._untied(), body, names[0], identity=node)
        return True

    def _own_place(self, node: NodeProto, index: int, name: str) -> str:
        """The dynamo exporter says, on each node, which parameters it had."""
        site, call = self._document.sites.get(name), self._provenance.call(node)
        if site is None or not site.tensor.dtype.inexact or not call.parameters:
            return name
        owner = call.owner(node.op_type, index)
        is_renamed = name not in self._provenance.stored
        if is_renamed or owner is None:
            # What was computed from one weight may be serving another as well.
            earlier = [self._provenance.call(n).parameters for n, _ in self.inputs.get(name, ())]
            is_weight = owner is not None or (node.op_type in _WEIGHTED and 1 <= index <= 3)
            if not is_weight or not earlier or earlier[0] == call.parameters:
                return name
            own = f"{name}~{owner or call.parameters[0]}"
        elif owner == name or owner in self._document.sites or owner in node.input:
            return name
        else:
            own = owner
        if own not in self.merged:
            self.merged[own] = Merged(site.tensor._untied(), self._document.model.graph, name)
        self.merged[own].inputs.append((node, index))
        return own

    def _lost_bias(self, node: NodeProto, names: list[str | None]) -> list[str]:
        """The dynamo exporter leaves out a bias of zeros."""
        if node.op_type not in ("Conv", "Gemm") or len(names) != 2 or names[1] is None:
            return []
        call = self._provenance.call(node)
        weight = (self._document.sites.get(names[1]) or self.merged[names[1]]).tensor
        own = f"{names[1]}_bias" if call.function == "batch_norm" else call.owner(node.op_type, 2)
        settings = {attribute.name: attribute.i or attribute.f for attribute in node.attribute}
        is_free = own in self.merged or self._namer.is_free(own or "")
        if own is None or not is_free or weight.ndim < 2 or settings.get("beta", 1) != 1:
            return []
        outputs = weight.shape[0 if node.op_type == "Conv" or settings.get("transB") else 1]
        zeros = Merged(filled(weight.dtype, (outputs,), 0), self._document.model.graph, None)
        self.merged.setdefault(own, zeros).inputs.append((node, 2))
        return [own]


def part(document: Document, weights: Mapping[str, Tensor]) -> None:
    """Give an initializer to each merged weight that no longer equals what stands in for it."""
    for name, own in document.merged.items():
        value = weights.get(name, own.tensor)
        if same_bits(value, weights.get(own.base or "", own.tensor)):
            continue
        own.body.initializer.append(empty_proto(name, value))
        document.fill(own.body.initializer[-1], value)
        if document.model.ir_version < 4:  # Then every initializer was an input too.
            proto = own.body.initializer[-1]
            own.body.input.append(helper.make_tensor_value_info(name, proto.data_type, value.shape))
        if own.identity is not None:
            own.body.node.remove(own.identity)
        for node, index in own.inputs:
            node.input[index : index + 1] = [name]
