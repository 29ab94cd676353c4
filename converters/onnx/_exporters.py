"""What torch's two exporters leave in a graph about where its parts came from."""

import re
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto, NodeProto

# The keys of the dynamo exporter's metadata.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"

# A line of the signature, such as "p_fc_weight: PARAMETER target='fc.weight'".
_SIGNATURE_LINE = re.compile(r"(?m)^(\w+): (\w+) target='(.*?)'(.*)$")
_ATEN_CALL = re.compile(
    r"target=torch\.ops\.aten\.(?P<function>\w+)\S*\]\(args = \((?P<arguments>.*)\), kwargs"
)
_FX_VALUE = re.compile(r"%(\w+)")
_NUMBER = re.compile(r"\d+\.?\d*(e-?\d+)?")
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
_ARITHMETIC = re.compile(r"(add|r?sub|mul|div)(_\d+)?")

# An ATen function → the ONNX operator and input that an argument ends up at → its position.
_ARGUMENTS: dict[str, dict[tuple[str, int], int]] = {
    "linear": {("Gemm", 1): 1, ("Gemm", 2): 2, ("MatMul", 1): 1, ("Add", 0): 2, ("Add", 1): 2},
    "addmm": {("Gemm", 1): 2, ("Gemm", 2): 0},
    "conv": {(op, index): index for op in ("Conv", "ConvTranspose") for index in (1, 2)},
    "embedding": {("Gather", 0): 0},
    "layer_norm": {("LayerNormalization", 1): 2, ("LayerNormalization", 2): 3},
    "group_norm": {("Mul", 1): 2, ("Add", 1): 3},
    "rms_norm": {("Mul", 1): 2, ("RMSNormalization", 1): 2},
    "prelu": {("PRelu", 1): 1},
    "instance_norm": {("InstanceNormalization", index): index for index in (1, 2)},
    "batch_norm": {("BatchNormalization", index): index for index in (1, 2, 3, 4)},
    **{op.lower(): {(op, 0): 0, (op, 1): 1} for op in ("Add", "Sub", "Mul", "Div")},
}


@dataclass(frozen=True)
class Call:
    """The torch function that a node came from.

    Attributes:
        arguments: for each positional argument, its name if it is a parameter.
        parameters: the names of all the parameters among the arguments, also inside lists.
        last_number: the last argument, if it is a number, such as a BatchNorm's epsilon.
        transients: the names of the tensors among the arguments that no checkpoint has.
    """

    function: str = ""
    arguments: tuple[str | None, ...] = ()
    parameters: tuple[str, ...] = ()
    last_number: float | None = None
    transients: tuple[str, ...] = ()

    def owner(self, op: str, index: int) -> str | None:
        """Return the parameter that an ONNX operator has at one of its inputs, if that is known."""
        position = _ARGUMENTS.get(self.function, {}).get((op, index))
        if position is None or position >= len(self.arguments):
            return None
        return self.arguments[position]


class Provenance:
    """The dynamo exporter's metadata. For any other graph, it knows nothing.

    Attributes:
        stored: the names of the parameters and persistent buffers that the exporter was given.
        transient: the names of its other tensors, which no checkpoint has.
        is_torch: whether either of torch's exporters made the graph.
        is_optimized: whether onnxruntime saved the graph, which lists its private domains then.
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

        self.is_torch = model.producer_name == "pytorch"
        self.is_optimized = model.producer_name == "onnxruntime.transformers" or any(
            opset.domain == "com.microsoft.nchwc" for opset in model.opset_import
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

        A folded tensor, and each step on the way to it, is named for its function.
        """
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

    def has_deleted_arithmetic(self) -> bool:
        """Tell whether the graph speaks of a sum or a product that it doesn't have."""
        present = {tensor.name for tensor in self._graph.initializer}
        mentioned: set[str] = set()
        for node in self._graph.node:
            if fx_names := _FX_VALUE.findall(_metadata(node).get(_CALL, "")):
                present.add(fx_names[0])  # The call's result.
                mentioned.update(fx_names, node.output)
        return any(_ARITHMETIC.fullmatch(str(name)) for name in mentioned - present)

    def was_rewritten(self, name: str) -> bool:
        """Tell whether a tensor took over a parameter's name, without the mark of being one."""
        metadata = self._value_metadata.get(name)
        return self._marks_originals and metadata is not None and _ORIGINAL_NAME not in metadata

    def call(self, node: NodeProto) -> Call:
        """Return the torch call that a node came from, or an empty one if it doesn't say."""
        match = _ATEN_CALL.search(_metadata(node).get(_CALL, ""))
        if match is None:
            return Call()
        # The commas inside a list don't separate arguments.
        arguments = re.sub(r"\[[^\]]*\]", "[]", match["arguments"]).split(", ")
        fx_names = _FX_VALUE.findall(match["arguments"])
        stored, transient = self._stored_names, self._transient_names
        return Call(
            function=_family_of(match["function"]),
            arguments=tuple(stored.get(argument.lstrip("%")) for argument in arguments),
            parameters=tuple(stored[name] for name in fx_names if name in stored),
            last_number=float(arguments[-1]) if _NUMBER.fullmatch(arguments[-1]) else None,
            transients=tuple(transient[name] for name in fx_names if name in transient),
        )


def scope(node: NodeProto) -> str | None:
    """Return the path of the module that a node came from, by either exporter's account."""
    if scopes := _quoted_in(_metadata(node).get(_SCOPES, ""))[:-1]:
        return scopes[-1]
    if not isinstance(node.name, str) or not node.name.startswith("/"):
        return None
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:
        # A Sequential's child repeats its parent: "/layer1/layer1.0/conv1/Conv".
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _family_of(function: str) -> str:
    """Return one name for all the forms of a convolution, and one for those of a BatchNorm."""
    if "batch_norm" in function:
        return "batch_norm"
    return "conv" if function.startswith("conv") else function


def _metadata(proto: Any) -> dict[str, str]:
    # An older onnx has no such field, and protobuf hands over what isn't UTF-8 as bytes.
    entries = getattr(proto, "metadata_props", ())
    return {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}


def _quoted_in(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
