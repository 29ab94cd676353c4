"""A graph's description: which tensors are weights, derive from weights, or are constants."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import xxhash
from onnx import AttributeProto, NodeProto

from ckptfmt._frameworks.exported import bias_beside, is_layer_scale, is_norm_layer, layer_of
from ckptfmt._frameworks.torch.layers import is_bookkeeping
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.graph import Graph, Place, Use
from ckptfmt._model.regularity import is_fill
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.onnx._document import Document
from ckptfmt.converters.onnx._exporters import operands, scope
from ckptfmt.converters.onnx._merged_weights import Wiring, original_name
from ckptfmt.converters.onnx._tensors import DTYPES

Kind = Literal["weight", "derived", "constant", "quantized"]

_QUANTIZED_OP = re.compile("Quantize|Integer|^Q[A-Z]|NBits|Bnb4")
_FOLDED_NAME = re.compile(r"onnx::\w+_\d+(~.*)?")
_CONSTANT_WORD = r"((?<![A-Za-z])(const|CONST)|Const)(ant|ANT)?s?(?![a-z])"
_MADE_UP_NAME = re.compile(rf"(val_)?\d+|.*{_CONSTANT_WORD}.*|scalar_tensor\w*")
# The dynamo exporter's name for a Python number that an operator was given, such as ReLU6's 6.
_ARGUMENT_NAME = re.compile(r"\w+_cast(_+\d+)*")
# The optimizers' names for what they fused, and for the result of a node that they folded.
_OPTIMIZED_NAME = re.compile(
    r"\w+Fusion_.*|(?!.*Constant[^/]*$).*_output_\d+(_weight|_bias)?|val_\d+_\w+|_v_\d+"
    r"|.*_token_\d+(_out\d+)?|.*_(weight|bias)_fused"
)
# What tf2onnx made, and the result of a TensorFlow operation that reads no variable.
_TENSORFLOW_RESULT = re.compile(
    r".*__\d+(:0)?|.*/(Squeeze|Reshape|ExpandDims|mul|sub|merged_input)(_\d+)?:0"
)
_ATTRIBUTE_PATH = re.compile(r"(\w+\.)+[A-Za-z_]\w*")
_FUSED_OPS = {"FusedConv": "Conv", "FusedGemm": "Gemm", "FusedMatMul": "MatMul"}
# Beyond their first input, these take shapes and axes, which no value of a weight affects.
_SHAPING_OP = re.compile("Reshape|Expand|Slice|Tile|Pad|Resize|Split|Squeeze|Unsqueeze|Reduce.*")
_BRANCHING_OP = re.compile("If|Loop|Scan|NonZero|Compress|TopK|ArgM(ax|in)|Hardmax|Q?MoE")
_NORMALIZING_OPS = ("Reciprocal", "Div", "Mul", "Cast")
_SETTING_TYPES = (
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.FLOAT,
    AttributeProto.STRING,
)


def describe(document: Document) -> Graph:
    """Describe the places where a graph holds values, for a reset or a match."""
    with parsing("the graph"):  # protobuf lets names through that are not text.
        return _Describer(document).graph()


class _Describer:
    """What is known of one graph, from its wiring and from its exporter's metadata."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._wiring = Wiring(document)
        self._provenance = self._wiring.provenance
        self._is_quantized = any(
            _QUANTIZED_OP.search(str(node.op_type)) for node, _ in self._wiring.nodes
        )

    def graph(self) -> Graph:
        provenance, merged, uses = self._provenance, self._wiring.merged, self._uses()
        tensors = self._document.tensors | {name: weight.tensor for name, weight in merged.items()}
        places = {
            name: Place(
                tensor=tensor,
                kind=self._kind(name, tensor, uses[name]),
                uses=tuple(uses[name]),
                folded_from=provenance.folded_from(name) or (),
                is_merged=name in merged,
                operations=provenance.operations(name),
                is_named=self._is_named_scalar(name, tensor),
                is_plain_factor=is_layer_scale(name) or is_norm_layer(layer_of(name)),
            )
            for name, tensor in tensors.items()
        }
        spares = {
            name: Place(spare.tensor, "derived", tuple(uses[name]), is_merged=True)
            for name, spare in self._wiring.spares.items()
        }
        scalars = list(self._scalars())
        doubt = "the exporter may have merged it with a constant of the same value"
        return Graph(
            digest=self._digest(tensors),
            places=places,
            parameters=provenance.stored,
            doubts={name: doubt for name in places if self._stands_in_for_a_transient(name)},
            is_optimized=provenance.is_optimized,
            scalars=frozenset(float(number.item()) for _, number in scalars),
            deleted=provenance.deleted(),
            spares=spares,
            exporter=provenance.exporter,
            folded_scalars=self._folded_scalars(scalars) | self._fused_factors(),
            deleted_operands=provenance.deleted_operands,
            lengths=self._lengths(tensors),
            has_branches=self._has_branches(),
        )

    def _has_branches(self) -> bool:
        """Tell whether a node routes its inputs, or chooses between two computed values."""
        nodes = [node for node, _ in self._wiring.nodes]
        fixed = {name for node in nodes if "Constant" in str(node.op_type) for name in node.output}
        fixed.update(self._document.tensors)
        return any(
            _BRANCHING_OP.fullmatch(str(node.op_type))
            or (node.op_type == "Where" and fixed.isdisjoint(node.input[1:]))
            for node in nodes
        )

    def _folded_scalars(self, scalars: list[tuple[str, np.generic]]) -> dict[str, Place]:
        """Describe the scalar Constant nodes that have the name of a folded node's result."""
        folded = {name: number for name, number in scalars if self._provenance.last_function(name)}
        uses = defaultdict(list)
        for node, places in self._wiring.nodes:
            for index, name in enumerate(node.input):
                if name in folded:
                    uses[name].append(Use(node.op_type, index, tuple(places), scope(node)))
        return {
            name: Place(
                tensor=Tensor(np.array(folded[name])),
                kind="derived",
                uses=tuple(uses[name]),
                operations=self._provenance.operations(name),
            )
            for name in uses
        }

    def _fused_factors(self) -> dict[str, Place]:
        """Describe the factors that onnxruntime put into products, unless they are round."""
        factors = {
            f"{node.output[0]}~alpha": Tensor(np.array(attribute.f, np.float32))
            for node, _ in self._wiring.nodes
            if node.op_type == "FusedMatMul" and node.output
            for attribute in node.attribute
            if attribute.name == "alpha"
        }
        return {
            name: Place(factor, "derived", operations=("mul",))
            for name, factor in factors.items()
            if not is_fill(factor)
        }

    def _lengths(self, tensors: dict[str, Tensor]) -> frozenset[int]:
        graph = self._document.model.graph
        values = (*graph.input, *graph.output, *graph.value_info)
        lengths = {axis.dim_value for value in values for axis in value.type.tensor_type.shape.dim}
        return frozenset(lengths.union(*(tensor.shape for tensor in tensors.values())) - {0})

    def _gain_nodes(self) -> set[int]:
        """Return the numbers of the nodes that apply the gain of a norm which is spelt out."""
        normalized: set[str] = set()  # The divisors too, and what leads from them to the result.
        grouped: set[str] = set()
        gain_nodes = set()
        for number, (node, places) in enumerate(self._wiring.nodes):
            op, inputs = node.op_type, set(node.input)
            is_scaling = any(self._wiring.tensor(name).size > 1 for name in places if name)
            is_normalizing = op == "Sqrt" or (op in _NORMALIZING_OPS and inputs & normalized)
            if op == "Mul" and is_scaling and inputs & normalized:
                gain_nodes.add(number)
            elif op == "InstanceNormalization":
                grouped.update(node.output)
            elif is_normalizing or (op == "Reshape" and inputs & grouped):
                normalized.update(node.output)
        return gain_nodes

    def _uses(self) -> dict[str, list[Use]]:
        """Return the nodes that use each place."""
        biases, gain_nodes = self._places_added_to_values(), self._gain_nodes()
        products = {
            node.output[0]: number
            for number, (node, _) in enumerate(self._wiring.nodes)
            if node.op_type == "MatMul" and node.output
        }
        uses: dict[str, list[Use]] = defaultdict(list)
        earlier_nodes: Counter[tuple[str, str | None]] = Counter()
        for number, (node, places) in enumerate(self._wiring.nodes):
            call, module = self._provenance.call(node), scope(node)
            op = _FUSED_OPS.get(node.op_type, node.op_type)
            has_folded_batch_norm = call.function == "batch_norm" and op != "BatchNormalization"
            if absent_bias := self._wiring.spare(node, len(places)):
                places = [*places, absent_bias]
            summands = node.input if op == "Add" else ()
            bias = biases.get(node.output[0]) if node.output else None
            for index, name in enumerate(places):
                if name is None:
                    continue
                # The weight of torch's addmm is (in, out) already, unlike that of its Linear.
                transposed = index == 1 and call.function != "addmm" and _multiplies_as_is(op, node)
                is_affine = op == "Mul" and bias is not None and bias == bias_beside(name)
                use = Use(
                    op=op,
                    index=index,
                    inputs=tuple(places),
                    scope=module,
                    parameters=call.parameters,
                    owner=call.owner(op, index),
                    transposed=transposed,
                    eps=call.last_number if has_folded_batch_norm else None,
                    ordinal=earlier_nodes[op, module],
                    bias=bias,
                    node=number,
                    follows=next((products[each] for each in summands if each in products), None),
                    spare=self._wiring.spare(node, index),
                    is_gain=number in gain_nodes or is_affine,
                    operands=operands(node),
                )
                uses[name].append(use)
                if use.spare not in (None, name):
                    uses[use.spare].append(use)
            earlier_nodes[op, module] += 1
        return uses

    def _places_added_to_values(self) -> dict[str, str | None]:
        """Return, for each operand of an Add, the place that is its other operand."""
        added = {}
        for node, places in self._wiring.nodes:
            if node.op_type == "Add" and len(places) == 2:
                added[node.input[0]] = places[1]
                added[node.input[1]] = places[0]
        return added

    def _kind(self, name: str, tensor: Tensor, uses: list[Use]) -> Kind:
        """Classify a place by the exporter's account, and failing that by its name and values."""
        provenance, dtype = self._provenance, tensor.dtype
        if self._is_quantized and dtype.bits <= 8 and dtype.kind != "bool" and tensor.size > 1:
            return "quantized"
        if original_name(name) != name:  # It was a spare place.
            return "derived"
        if name in provenance.stored:
            has_folded_batch_norm = any(use.eps is not None for use in uses)
            is_changed = has_folded_batch_norm or provenance.was_rewritten(name)
            return "derived" if is_changed else "weight"
        is_folded = bool(provenance.folded_from(name))
        if is_folded or _FOLDED_NAME.fullmatch(name):
            is_data = (is_folded or self._is_initializer(name)) and _is_data(tensor, uses)
            return "derived" if dtype.inexact or is_data else "constant"
        if tensor.size == 0 or name in provenance.transient:
            return "constant"
        if dtype.inexact:
            return self._kind_of_floats(name, tensor, uses)
        # An exporter that lists its buffers would have listed this one.
        may_be_buffer = not provenance.stored and not self._is_quantized
        if may_be_buffer and self._is_initializer(name) and _is_name_of_buffer(name):
            return "weight"
        return "constant"

    def _kind_of_floats(self, name: str, tensor: Tensor, uses: list[Use]) -> Kind:
        """Classify a floating-point place that is neither a listed parameter nor folded of one."""
        provenance, is_initializer = self._provenance, self._is_initializer(name)
        if any(use.owner for use in uses):
            return "derived"
        if provenance.folded_from(name) is not None:  # It was folded from constants alone.
            return "constant"
        is_optimizers = is_initializer or provenance.is_optimized
        if self._is_argument(name, tensor):
            return "constant"
        if provenance.last_function(name) or (is_optimizers and _OPTIMIZED_NAME.fullmatch(name)):
            return "derived"
        # The legacy exporter makes Constant nodes of the tensors that are in no state dict.
        if provenance.is_torch and not is_initializer and "Constant" in name:
            return "constant"
        if provenance.stored or _MADE_UP_NAME.fullmatch(name):
            is_learnt = any(use.is_learnt for use in uses)
            return "constant" if not is_learnt and _is_plain(tensor) else "derived"
        is_setting = tensor.ndim == 0 and not provenance.is_torch and "." not in name
        if is_setting:
            return "constant"
        return "derived" if _TENSORFLOW_RESULT.fullmatch(name) else "weight"

    def _is_argument(self, name: str, tensor: Tensor) -> bool:
        """Tell whether a tensor is named as a number that the model's code gave an operator."""
        is_scalar = self._provenance.is_stripped and tensor.ndim == 0
        return is_scalar and _ARGUMENT_NAME.fullmatch(name) is not None

    def _is_named_scalar(self, name: str, tensor: Tensor) -> bool:
        """Tell whether a number has a name that someone chose, so that it may be a weight."""
        if self._provenance.stored or self._is_argument(name, tensor):
            return False
        is_chosen = name.isidentifier() and not _MADE_UP_NAME.fullmatch(name)
        return is_chosen and tensor.ndim == 0 and tensor.dtype.inexact

    def _is_initializer(self, name: str) -> bool:
        """Tell whether a place is an initializer, or is a merged weight that would become one."""
        site = self._document.sites.get(name)
        return site is None or site.is_initializer

    def _stands_in_for_a_transient(self, name: str) -> bool:
        """Tell whether a parameter feeds a node in the place of a tensor that isn't stored."""
        if name not in self._provenance.stored:
            return False
        for node, _ in self._wiring.consumers.get(name, ()):
            call = self._provenance.call(node)
            if name not in call.parameters and not set(call.transients) <= set(node.input):
                return True
        return False

    def _scalars(self) -> Iterator[tuple[str, np.generic]]:
        """Yield the floating-point scalars of the Constant nodes, with their names."""
        for node, _ in self._wiring.nodes:
            if node.op_type != "Constant" or not node.output:
                continue
            for attribute in node.attribute:
                proto = attribute.t
                dtype = DTYPES.get(proto.data_type)
                if dtype is not None and dtype.kind == "float" and not proto.dims:
                    yield from ((node.output[0], np.float32(each)) for each in proto.float_data)
                    if len(proto.raw_data) * 8 == dtype.bits:
                        yield node.output[0], np.frombuffer(proto.raw_data, dtype.numpy())[0]

    def _digest(self, tensors: dict[str, Tensor]) -> str:
        """Hash the graph as it is with its merged weights separated, which a reset may do."""
        hasher = xxhash.xxh3_128()
        for node, places in self._wiring.nodes:
            names = [name or node.input[index] for index, name in enumerate(places)]
            inputs = [name for name in map(original_name, names) if name is not None]
            settings = [
                attribute.SerializeToString()
                for attribute in node.attribute
                if attribute.type in _SETTING_TYPES
            ]
            hasher.update(repr((node.op_type, inputs, list(node.output), settings)).encode())
        forms = sorted(
            (name, tensor.dtype.value, tensor.shape)
            for name, tensor in tensors.items()
            if original_name(name) == name
        )
        hasher.update(repr(forms).encode())
        return hasher.hexdigest()


def _multiplies_as_is(op: str, node: NodeProto) -> bool:
    """Tell whether a node multiplies by its second input without transposing it."""
    transposes = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return op == "MatMul" or (op == "Gemm" and not transposes)


def _is_name_of_buffer(name: str) -> bool:
    is_path = bool(_ATTRIBUTE_PATH.fullmatch(name)) and not _MADE_UP_NAME.fullmatch(name)
    return is_path and not is_bookkeeping(name)


def _is_data(tensor: Tensor, uses: list[Use]) -> bool:
    """Tell whether folded integers or booleans are more than a shape, a fill or positions."""
    if tensor.dtype.kind == "bool":
        return tensor.size > 0
    if all(map(_takes_a_shape, uses)) or is_uniform(tensor):
        return False
    return not np.array_equal(tensor.numpy().ravel(), np.arange(tensor.size))


def _takes_a_shape(use: Use) -> bool:
    if use.op in ("Concat", "ConstantOfShape"):
        return True
    return use.index > 0 and _SHAPING_OP.fullmatch(str(use.op)) is not None


def _is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor is a scalar, a fill or a mask: nothing that training would leave."""
    distinct: set[Any] = set()
    for chunk in tensor.chunks():
        distinct.update(np.unique(np.frombuffer(chunk, tensor.dtype.numpy()))[:3].tolist())
        if len(distinct) > 2:
            return False
    return True
