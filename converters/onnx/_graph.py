"""Telling a graph's weights, and what derives from them, from its constants."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from onnx import AttributeProto, NodeProto

from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.graph import BOOKKEEPING, Graph, Place, Use
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.onnx._document import Document
from ckptfmt.converters.onnx._exporters import Provenance, scope
from ckptfmt.converters.onnx._tensors import DTYPES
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
_CONSTANT_WORD = r"((?<![A-Za-z])(const|CONST)|Const)(ant|ANT)?s?(?![a-z])"
_MADE_UP_NAME = re.compile(rf"(val_)?\d+|.*{_CONSTANT_WORD}.*|scalar_tensor\w*")
# onnxruntime's names for what it fused, and for the result of a node that it folded.
_OPTIMIZED_NAME = re.compile(r"\w+Fusion_.*|(?!.*Constant[^/]*$).*_output_\d+")
_ATTRIBUTE_PATH = re.compile(r"(\w+\.)+[A-Za-z_]\w*")
_FUSED_OPS = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
# Beyond their first input, these take shapes and axes, which no value of a weight affects.
_SHAPING = re.compile("Reshape|Expand|Slice|Tile|Pad|Resize|Split|Squeeze|Unsqueeze|Reduce.*")
_SETTINGS = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING)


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
        provenance = self._provenance
        places = {
            name: Place(
                tensor,
                self._kind(name, tensor, uses[name]),
                tuple(uses[name]),
                provenance.folded_from(name) or (),
                name in merged,
                provenance.operations(name),
                not provenance.stored and _is_named_scalar(name, tensor),
            )
            for name, tensor in tensors.items()
        }
        doubts = {
            name: doubt
            for name, place in places.items()
            if name in provenance.stored and (doubt := self._doubt(name, place))
        }
        digest, scalars = self._digest(tensors), frozenset(self._scalars())
        return Graph(digest, places, provenance.stored, doubts, provenance.is_optimized, scalars)

    def _scalars(self) -> Iterator[float]:
        for node, _ in self._wiring.nodes:
            for proto in [a.t for a in node.attribute if node.op_type == "Constant"]:
                dtype = DTYPES.get(proto.data_type)
                if dtype is not None and dtype.kind == "float" and not proto.dims:
                    yield from proto.float_data
                    if len(proto.raw_data) * 8 == dtype.bits:
                        yield float(np.frombuffer(proto.raw_data, dtype.numpy())[0])

    def _doubt(self, name: str, place: Place) -> str | None:
        if _serves_as_a_constant(name, place) or self._stands_in_for_a_transient(name):
            return "the exporter may have merged it with a constant of the same value"
        tensor = place.tensor
        is_neutral = tensor.size == 1 and tensor.dtype.inexact and tensor.numpy().item() in (0, 1)
        if is_neutral and self._provenance.deleted_arithmetic():
            return "the exporter deleted arithmetic that may have had no effect only at this value"
        return None

    def _stands_in_for_a_transient(self, name: str) -> bool:
        return any(
            name not in (call := self._provenance.call(node)).parameters
            and not set(call.transients) <= set(node.input)
            for node, _ in self._wiring.inputs.get(name, ())
        )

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
            call, path = self._provenance.call(node), scope(node)
            op = _FUSED_OPS.get(node.op_type, node.op_type)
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
                        index == 1 and call.function != "addmm" and _multiplies_as_is(op, node),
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
        is_initializer = site is None or site.is_initializer
        if folded_from or _FOLDED_NAME.fullmatch(name):
            is_data = bool(folded_from or is_initializer) and _is_data(tensor, uses)
            return "derived" if tensor.dtype.inexact or is_data else "constant"
        if not tensor.size or name in provenance.transient:
            return "constant"
        if not tensor.dtype.inexact:
            is_buffer = is_initializer and not provenance.stored and not self._is_quantized
            return "weight" if is_buffer and _is_buffers_name(name) else "constant"
        if any(use.owner for use in uses) or (is_initializer and _OPTIMIZED_NAME.fullmatch(name)):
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


def _multiplies_as_is(op: str, node: NodeProto) -> bool:
    transposes = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return op == "MatMul" or (op == "Gemm" and not transposes)


def _is_named_scalar(name: str, tensor: Tensor) -> bool:
    is_chosen = name.isidentifier() and not _MADE_UP_NAME.fullmatch(name)
    return is_chosen and not tensor.ndim and tensor.dtype.inexact


def _is_buffers_name(name: str) -> bool:
    is_path = bool(_ATTRIBUTE_PATH.fullmatch(name)) and not _MADE_UP_NAME.fullmatch(name)
    return is_path and not name.endswith(BOOKKEEPING)


def _is_data(tensor: Tensor, uses: list[Use]) -> bool:
    """Whether folded integers or booleans are more than a shape, a fill or positions."""
    if tensor.dtype.kind == "bool":
        return tensor.size > 0
    is_shape = all(
        (use.index > 0 and _SHAPING.fullmatch(str(use.op)))
        or use.op in ("Concat", "ConstantOfShape")
        for use in uses
    )
    if is_shape or is_uniform(tensor):
        return False
    return not np.array_equal(tensor.numpy().ravel(), np.arange(tensor.size))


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
