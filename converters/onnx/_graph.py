"""Telling a graph's weights, and what derives from them, from its constants."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import xxhash
from onnx import AttributeProto, NodeProto

from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.graph import Graph, Place, Use
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.onnx._document import Document
from ckptfmt.converters.onnx._exporters import Provenance, scope
from ckptfmt.converters.onnx._unmerging import Wiring

# The inputs at which operators take what is learnt.
_WEIGHT_INPUTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "BatchNormalization": (1, 2, 3, 4),
    "MatMul": (0, 1),
    "Gather": (0,),
    "PRelu": (1,),
}
_QUANTIZED_OP = re.compile("Quantize|Integer|^Q[A-Z]|NBits|Bnb4")
_FOLDED_NAME = re.compile(r"onnx::\w+_\d+(~.*)?")
_MADE_UP_NAME = re.compile(r"(?i)(val_)?\d+|.*const.*|scalar_tensor\w*")


def describe(document: Document) -> Graph:
    with parsing("the graph"):  # protobuf lets names through that are not text.
        provenance = Provenance(document.model)
        return _Describer(document, provenance, Wiring(document, provenance)).graph()


class _Describer:
    def __init__(self, document: Document, provenance: Provenance, wiring: Wiring) -> None:
        self._document, self._provenance, self._wiring = document, provenance, wiring
        self._is_quantized = any(_QUANTIZED_OP.search(str(n.op_type)) for n, _ in wiring.nodes)

    def graph(self) -> Graph:
        uses, merged = self._uses(), self._wiring.merged
        tensors = {name: own.tensor for name, own in (self._document.sites | merged).items()}
        places = {
            name: Place(
                tensor,
                self._kind(name, tensor, uses[name]),
                tuple(uses[name]),
                self._provenance.folded_from(name) or (),
                name in merged,
            )
            for name, tensor in tensors.items()
        }
        doubts = {
            name: "the exporter may have merged it with a constant of the same value"
            for name, place in places.items()
            if name in self._provenance.stored and _serves_as_a_constant(name, place)
        }
        return Graph(self._digest(tensors), places, self._provenance.stored, doubts)

    def _uses(self) -> dict[str, list[Use]]:
        added = {
            value: name
            for node, names in self._wiring.nodes
            if node.op_type == "Add" and len(names) == 2
            for value, name in zip(node.input, names[::-1], strict=True)
        }
        uses: dict[str, list[Use]] = defaultdict(list)
        seen: Counter[tuple[str, str | None]] = Counter()
        for node, names in self._wiring.nodes:
            call, op, path = self._provenance.call(node), node.op_type, scope(node)
            is_fused = call.function == "batch_norm" and op != "BatchNormalization"
            for index, name in enumerate(names):
                if name is not None:
                    use = Use(
                        op,
                        index,
                        tuple(names),
                        path,
                        call.parameters,
                        call.owner(op, index),
                        index == 1 and call.function != "addmm" and _multiplies_as_is(node),
                        call.last_number if is_fused else None,
                        seen[op, path],
                        added.get(node.output[0]) if node.output else None,
                    )
                    uses[name].append(use)
            seen[op, path] += 1
        return uses

    def _kind(self, name: str, tensor: Tensor, uses: list[Use]) -> Any:
        provenance, site = self._provenance, self._document.sites.get(name)
        folded_from = provenance.folded_from(name)
        if (
            self._is_quantized
            and tensor.dtype.bits <= 8
            and tensor.dtype.kind != "bool"
            and tensor.size > 1
        ):
            return "quantized"
        if name in provenance.stored:
            is_fused = any(use.eps is not None for use in uses)
            return "derived" if is_fused or provenance.was_rewritten(name) else "weight"
        if folded_from or _FOLDED_NAME.fullmatch(name):
            return "derived" if tensor.dtype.inexact else "constant"
        if not tensor.dtype.inexact or not tensor.size or name in provenance.transient:
            return "constant"
        if any(use.owner for use in uses):
            return "derived"
        if folded_from is not None:
            return "constant"
        # The legacy exporter makes Constant nodes of the tensors that are in no state dict.
        if provenance.is_torch and site and not site.is_initializer and "Constant" in name:
            return "constant"
        is_made_up = bool(provenance.stored or _MADE_UP_NAME.fullmatch(name))
        if not is_made_up:
            is_setting = not tensor.ndim and not provenance.is_torch and "." not in name
            return "constant" if is_setting else "weight"
        is_learnt = any(use.index in _WEIGHT_INPUTS.get(use.op, ()) for use in uses)
        return "constant" if not is_learnt and _is_plain(tensor) else "derived"

    def _digest(self, tensors: dict[str, Tensor]) -> str:
        """Of the graph as it is with its merged weights parted, which a reset may bring about."""
        hasher = xxhash.xxh3_128()
        for node, names in self._wiring.nodes:
            inputs = [name or node.input[index] for index, name in enumerate(names)]
            settings = [a.SerializeToString() for a in node.attribute if a.type in _SETTINGS]
            hasher.update(repr((node.op_type, inputs, list(node.output), settings)).encode())
        forms = sorted((name, tensor.dtype.value, tensor.shape) for name, tensor in tensors.items())
        hasher.update(repr(forms).encode())
        return hasher.hexdigest()


_SETTINGS = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING)


def _multiplies_as_is(node: NodeProto) -> bool:
    transposes = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return node.op_type == "MatMul" or (node.op_type == "Gemm" and not transposes)


def _is_plain(tensor: Tensor) -> bool:
    """A scalar, a fill or a mask: nothing that training would leave."""
    values: set[Any] = set()
    for chunk in tensor.chunks():
        values.update(np.unique(np.frombuffer(chunk, tensor.dtype.numpy()))[:3].tolist())
        if len(values) > 2:
            return False
    return True


def _serves_as_a_constant(name: str, place: Place) -> bool:
    """Whether a fill also feeds a node that, by the exporter's account, had no parameter."""
    accounted = [name in use.parameters for use in place.uses if use.scope is not None]
    return any(accounted) and not all(accounted) and is_uniform(place.tensor)
