"""What torch's two exporters leave in a graph about where its parts came from."""

import re
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto, NodeProto

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"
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
    """The torch function that a node came from. Arguments that are parameters have their names."""

    function: str = ""
    arguments: tuple[str | None, ...] = ()
    parameters: tuple[str, ...] = ()
    last_number: float | None = None
    transients: tuple[str, ...] = ()

    def owner(self, op: str, index: int) -> str | None:
        position = _ARGUMENTS.get(self.function, {}).get((op, index), len(self.arguments))
        return self.arguments[position] if position < len(self.arguments) else None


class Provenance:
    """The dynamo exporter's metadata. For any other graph, it knows nothing.

    Attributes:
        stored: the names of the parameters and persistent buffers that the exporter was given.
        transient: the names of its other tensors, which no checkpoint has.
        is_optimized: whether onnxruntime saved the graph, which lists its private domains then.
    """

    def __init__(self, model: ModelProto) -> None:
        signature = _metadata(model.graph).get(_SIGNATURE, "")
        lines = re.findall(r"(?m)^(\w+): (\w+) target='(.*?)'(.*)$", signature)
        is_stored = [kind == "PARAMETER" or "persistent=True" in rest for _, kind, _, rest in lines]
        self._names = {
            line[0]: line[2] for line, kept in zip(lines, is_stored, strict=True) if kept
        }
        self.stored = frozenset(self._names.values())
        self._transients = {line[0]: line[2] for line in lines if line[2] not in self.stored}
        self.transient = frozenset(self._transients.values())
        self._graph = model.graph
        self.is_optimized = model.producer_name == "onnxruntime.transformers" or any(
            opset.domain == "com.microsoft.nchwc" for opset in model.opset_import
        )
        self.is_torch = model.producer_name == "pytorch"
        self._values = {value.name: _metadata(value) for value in model.graph.value_info}
        self._marks_originals = any(_ORIGINAL_NAME in own for own in self._values.values())

    def folded_from(self, name: str) -> tuple[str, ...] | None:
        """The parameters that a tensor was computed from; None if the exporter doesn't say."""
        listed = self._values.get(name, {}).get(_FOLDED_FROM)
        return None if listed is None else tuple(n for n in _quoted(listed) if n in self.stored)

    def operations(self, name: str) -> tuple[str, ...]:
        """A folded tensor, and each step on the way to it, is named for its function."""
        if not self.folded_from(name):
            return ()
        listed = [*_quoted(self._values.get(name, {}).get(_FOLDED_FROM, "")), name]
        steps = [n for n in listed if n not in self.stored and n not in self.transient]
        found = [re.sub(r"_\d+$", "", n) for n in steps if not n.startswith(("val_", "scalar_"))]
        # Of a lookup's steps, any but the last may have served to compute the indices.
        if _LOOKUPS.intersection(found):
            found = found[-1:] * (not name.startswith("val_"))
        return tuple(dict.fromkeys(found))

    def deleted_arithmetic(self) -> bool:
        """Whether the graph speaks of a sum or a product that it doesn't have."""
        present = {tensor.name for tensor in self._graph.initializer}
        mentioned: set[str] = set()
        for node in self._graph.node:
            names = re.findall(r"%(\w+)", _metadata(node).get(_CALL, ""))
            present.update(names[:1])
            mentioned.update(names, node.output if names else ())
        return any(_ARITHMETIC.fullmatch(str(name)) for name in mentioned - present)

    def was_rewritten(self, name: str) -> bool:
        """Whether a tensor took over a parameter's name, without the mark of being one."""
        marks = self._values.get(name)
        return self._marks_originals and marks is not None and _ORIGINAL_NAME not in marks

    def call(self, node: NodeProto) -> Call:
        text = _metadata(node).get(_CALL, "")
        found = re.search(r"target=torch\.ops\.aten\.(\w+)\S*\]\(args = \((.*)\), kwargs", text)
        if not found:
            return Call()
        function = re.sub(r"^conv.*", "conv", re.sub(r".*batch_norm.*", "batch_norm", found[1]))
        arguments = re.sub(r"\[[^\]]*\]", "[]", found[2]).split(", ")
        number = re.fullmatch(r"\d+\.?\d*(e-?\d+)?", arguments[-1])
        named = re.findall(r"%(\w+)", found[2])
        return Call(
            function,
            tuple(self._names.get(argument.lstrip("%")) for argument in arguments),
            tuple(self._names[n] for n in named if n in self._names),
            float(number[0]) if number else None,
            tuple(self._transients[n] for n in named if n in self._transients),
        )


def scope(node: NodeProto) -> str | None:
    """The path of the module that a node came from."""
    if scopes := _quoted(_metadata(node).get(_SCOPES, ""))[:-1]:
        return scopes[-1]
    if not isinstance(node.name, str) or not node.name.startswith("/"):
        return None
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:
        # A Sequential's child repeats its parent: "/layer1/layer1.0/conv1/Conv".
        parts = (
            [*parts[:-1], part] if parts and part.startswith(f"{parts[-1]}.") else [*parts, part]
        )
    return ".".join(parts)


def _metadata(proto: Any) -> dict[str, str]:
    return {
        e.key: e.value for e in getattr(proto, "metadata_props", ()) if isinstance(e.value, str)
    }


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
