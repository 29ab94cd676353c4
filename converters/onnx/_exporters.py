"""What torch's two exporters leave in a graph about where its parts came from."""

import re
from typing import Any

from onnx import ModelProto, NodeProto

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

# A line of the signature, such as "p_fc_weight: PARAMETER target='fc.weight'".
_SIGNATURE_LINE = re.compile(r"(?m)^(\w+): (\w+) target='(.*?)'(.*)$")
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
_ARITHMETIC = re.compile(r"(add|r?sub|mul|div)(_\d+)?")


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

        self.is_torch = is_torch_exporter(model.producer_name)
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
            if fx_names := fx_names_in(_metadata(node).get(_CALL, "")):
                present.add(fx_names[0])  # The call's result.
                mentioned.update(fx_names, node.output)
        return any(_ARITHMETIC.fullmatch(str(name)) for name in mentioned - present)

    def was_rewritten(self, name: str) -> bool:
        """Tell whether a tensor took over a parameter's name, without the mark of being one."""
        metadata = self._value_metadata.get(name)
        return self._marks_originals and metadata is not None and _ORIGINAL_NAME not in metadata

    def call(self, node: NodeProto) -> Call:
        """Return the torch call that a node came from, or an empty one if it doesn't say."""
        text = _metadata(node).get(_CALL, "")
        return parse_call(text, self._stored_names, self._transient_names)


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


def _metadata(proto: Any) -> dict[str, str]:
    # An older onnx has no such field, and protobuf hands over what isn't UTF-8 as bytes.
    entries = getattr(proto, "metadata_props", ())
    return {entry.key: entry.value for entry in entries if isinstance(entry.value, str)}


def _quoted_in(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
