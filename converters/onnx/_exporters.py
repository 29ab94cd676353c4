"""What torch's two exporters leave in a graph about where its parts came from."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Any, Literal

from onnx import GraphProto, ModelProto, NodeProto

from ckptfmt._frameworks.torch.exported_calls import (
    Call,
    fx_names_in,
    is_torch_exporter,
    parse_call,
)

# The keys of the dynamo exporter's metadata.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"
# The key under which onnxsim lists the first few nodes that it removed.
_REMOVED_NODES = "onnxsim.removed_nodes"

# A line of the signature, such as "p_fc_weight: PARAMETER target='fc.weight'".
_SIGNATURE_LINE = re.compile(r"(?m)^(\w+): (\w+) target='(.*?)'(.*)$")
_OPERATOR = re.compile(r"[A-Z][A-Za-z]*(_\d+)?|")
_FUSION = re.compile(r"/\w+Fusion")
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
_ARITHMETIC = re.compile(r"(add|r?sub|mul|div)(_\d{1,9})?")
# The result of a node that was folded keeps its name, which has that of the function.
_ONNX_RESULT = re.compile(r".*/(?P<function>[A-Z][A-Za-z0-9]*)(_\d+)?_output_\d+")
_TORCH_RESULT = re.compile(
    r"_?(?P<function>add|r?sub|mul|div|neg|pow|r?sqrt|reciprocal|exp|log|cos|sin|tanh|sigmoid|relu"
    r"|abs|sign|round|clamp(_min|_max)?|clip|m(ax|in)imum|soft(plus|max)|where|masked_fill|tri[lu]"
    r"|sum|mean|matmul|cat|stack|slice|select|getitem|view|reshape|expand|repeat|(un)?squeeze|t"
    r"|am(ax|in)|m(ax|in)(?=_)|prod|logsumexp|linalg_vector_norm"
    r"|transpose|permute|clone|to(_copy)?|type_as|embedding|index|(zeros|ones|full)(_like)?)(_\d+)?"
)


class Provenance:
    """The dynamo exporter's metadata. For any other graph, it knows nothing.

    Attributes:
        stored: the names of the parameters and persistent buffers that the exporter was given.
        transient: the names of its other tensors, which no checkpoint has.
        is_torch: whether either of torch's exporters made the graph.
        exporter: which of them it was.
        is_stripped: whether the dynamo exporter made it, and its metadata is gone.
        is_optimized: whether an optimizer has been at it, or may have been.
    """

    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        # Both map a name in the FX graph to the tensor's name in the module.
        self._stored_names: dict[str, str] = {}
        self._transient_names: dict[str, str] = {}
        lines = _SIGNATURE_LINE.findall(_metadata(model.graph).get(_SIGNATURE, ""))
        for fx_name, kind, name, rest in lines:
            if kind == "PARAMETER" or "persistent=True" in rest:
                self._stored_names[fx_name] = name
        self.stored = frozenset(self._stored_names.values())
        for fx_name, _, name, _ in lines:
            if name not in self.stored:
                self._transient_names[fx_name] = name
        self.transient = frozenset(self._transient_names.values())

        self.is_torch = is_torch_exporter(model.producer_name)
        self.is_stripped = (
            self.is_torch
            and not lines
            and any(str(node.name).startswith("node_") for node in model.graph.node)
        )
        # onnxruntime lists its private domains in what it saves.
        self._is_from_onnxruntime = model.producer_name == "onnxruntime.transformers" or any(
            opset.domain == "com.microsoft.nchwc" for opset in model.opset_import
        )
        self._removed_by_onnxsim = _metadata(model).get(_REMOVED_NODES)
        is_legacy_export = self.is_torch and not lines and not self.is_stripped
        self.exporter: Literal["dynamo", "legacy"] | None = None
        if self.is_torch:
            self.exporter = "legacy" if is_legacy_export else "dynamo"
        self.is_optimized = (
            self._is_from_onnxruntime
            or self._removed_by_onnxsim is not None
            or self.is_stripped
            or (is_legacy_export and _has_lifted_constants(model.graph))
            or model.producer_name == "tf2onnx"
        )
        self._value_metadata = {value.name: _metadata(value) for value in model.graph.value_info}
        self._marks_originals = any(
            _ORIGINAL_NAME in metadata for metadata in self._value_metadata.values()
        )

    def folded_from(self, name: str) -> tuple[str, ...] | None:
        """Return the parameters that a tensor was computed from; None if the graph doesn't say."""
        text = self._value_metadata.get(name, {}).get(_FOLDED_FROM)
        if text is None:
            return None
        return tuple(operand for operand in _quoted_in(text) if operand in self.stored)

    def operations(self, name: str) -> tuple[str, ...]:
        """Return the torch functions that a tensor was computed from parameters with.

        A folded tensor, and each step on the way to it, is named for its function. Without
        metadata, only the last is known.
        """
        if self.folded_from(name) is None:
            function = self.last_function(name)
            return () if function is None else (function,)
        if not self.folded_from(name):
            return ()
        functions = [
            re.sub(r"_\d+$", "", step)
            for step in [*_quoted_in(self._value_metadata[name][_FOLDED_FROM]), name]
            if step not in self.stored
            and step not in self.transient
            and not step.startswith(("val_", "scalar_"))
        ]
        if _LOOKUPS.intersection(functions):
            # Of a lookup's steps, any but the last may have served to compute the indices.
            is_last_step_named = not name.startswith("val_")
            return (functions[-1],) if is_last_step_named else ()
        return tuple(dict.fromkeys(functions))

    def last_function(self, name: str) -> str | None:
        """Return the function whose result a tensor is named as, in a graph that was optimized."""
        if not self.is_optimized or name in self.stored:
            return None
        match = (_TORCH_RESULT if self.stored or self.is_stripped else _ONNX_RESULT).fullmatch(name)
        if match is None or match["function"].startswith("Constant"):
            return None
        return match["function"].lower()

    def deleted(self) -> Literal["none", "scalars", "any"]:
        """Say with which tensors of zeros or ones a sum or a product may have been deleted.

        The dynamo exporter and onnxruntime delete only those with a scalar, though onnxruntime
        folds any into a convolution.
        """
        if self._removed_by_onnxsim is not None:
            if re.search(
                r"\b(Add|Sub|Mul|Div|BatchNormalization) \(| more\)", self._removed_by_onnxsim
            ):
                return "any"
            if not self._is_from_onnxruntime and not self.stored:
                return "scalars" if self.is_stripped else "none"
        if self._is_from_onnxruntime:
            names = (str(tensor.name) for tensor in self._graph.initializer)
            if any(re.search("(ConvMul|ConvAdd|Bn)Fusion", name) for name in names):
                return "any"
            if not self.stored:
                return "scalars"
        elif self.is_optimized and not self.stored:
            return "any"
        return "scalars" if self.deleted_operands else "none"

    @cached_property
    def deleted_operands(self) -> dict[str, set[int]]:
        """The modules that speak of a sum or a product that the graph lacks, and its 0 or 1."""
        present = {tensor.name for tensor in self._graph.initializer}
        mentioned: dict[str, set[str]] = defaultdict(set)
        for node in self._graph.node:
            if fx_names := fx_names_in(_metadata(node).get(_CALL, "")):
                present.add(fx_names[0])  # The call's result.
                mentioned[scope(node) or ""].update(fx_names, node.output)
        if self.is_stripped:
            mentioned[""] = _lost_results(self._graph)
        numbers = defaultdict(set)
        for module, names in mentioned.items():
            for name in names - present:
                if match := _ARITHMETIC.fullmatch(str(name)):
                    numbers[module].add(1 if match[1] in ("mul", "div") else 0)
        return dict(numbers)

    def was_rewritten(self, name: str) -> bool:
        """Tell whether a tensor took over a parameter's name, without the mark of being one."""
        metadata = self._value_metadata.get(name)
        return self._marks_originals and metadata is not None and _ORIGINAL_NAME not in metadata

    def call(self, node: NodeProto) -> Call:
        """Return the torch call that a node came from, or an empty one if it doesn't say."""
        text = _metadata(node).get(_CALL, "")
        return parse_call(text, self._stored_names, self._transient_names)


def operands(node: NodeProto) -> tuple[str, ...]:
    """Return the torch functions whose results went into a node, if the exporter says."""
    _, *names = fx_names_in(_metadata(node).get(_CALL, "")) or [""]
    return tuple(re.sub(r"_\d+$", "", name) for name in names)


def scope(node: NodeProto) -> str | None:
    """Return the path of the module that a node came from, by either exporter's account."""
    if scopes := _quoted_in(_metadata(node).get(_SCOPES, ""))[:-1]:
        return scopes[-1]
    if not isinstance(node.name, str) or not node.name.startswith("/"):
        return None
    path = node.name.split("/")[1:-1]
    # onnxruntime adds the name of its fusion after the operator's.
    while path and _OPERATOR.fullmatch(path[-1]) and _FUSION.search(node.name):
        path.pop()
    parts: list[str] = []
    for part in path:
        # A Sequential's child repeats its parent: "/layer1/layer1.0/conv1/Conv".
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _lost_results(graph: GraphProto) -> set[str]:
    """Return the sums and products that the dynamo exporter numbered, and that no node computes.

    Its node `node_add_1` gives `add_1`, and comes after an `add`. A node takes over the name of a
    graph's output from a deleted one.
    """
    numbered: set[str] = set()
    computed: set[str] = set()
    for node in graph.node:
        own = str(node.name).removeprefix("node_")
        computed.update([own] if own.islower() and own != node.name else node.output)
        for match in filter(None, map(_ARITHMETIC.fullmatch, map(str, [own, *node.output]))):
            numbered.add(match[0])
            if match[2]:
                previous = int(match[2][1:]) - 1
                numbered.add(f"{match[1]}_{previous}" if previous else match[1])
    return numbered - computed


def _has_lifted_constants(graph: GraphProto) -> bool:
    """Tell whether a graph of the legacy exporter has the form that onnxslim leaves.

    The exporter records no shapes of values, and keeps constants in nodes.
    """
    return bool(graph.value_info) and not any(node.op_type == "Constant" for node in graph.node)


def _metadata(proto: Any) -> dict[str, str]:
    # An older onnx has no such field, and protobuf hands over what isn't UTF-8 as bytes.
    entries = getattr(proto, "metadata_props", ())
    return {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}


def _quoted_in(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
