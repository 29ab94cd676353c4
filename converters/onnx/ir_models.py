"""onnx_ir's models, and torch's programs that hold one, as models in memory."""

import os
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir
from onnx import ModelProto, external_data_helper

from ckptfmt._storage.source import accessing, parsing
from ckptfmt.converters.onnx.in_memory import ParsedModel


class ParsedIrModel(ParsedModel):
    """An onnx_ir model, which is read through a ModelProto with all its values."""

    def __init__(self, model: ir.Model) -> None:
        self._ir_model = model
        proto = ir.serde.serialize_model(model)
        tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
        for tensor in tensors:
            if isinstance(tensor, ir.ExternalTensor):
                with accessing(tensor.path), parsing("the model's external data"):
                    external_data_helper.load_external_data_for_model(
                        proto, os.fspath(tensor.base_dir)
                    )
                break
        super().__init__(proto)

    def replacer(self, updated: ModelProto, changed: Collection[str]) -> Callable[[], None]:
        """Keep the graph object, which its exporter may hold, unless more than values change."""
        model, new = self._ir_model, ir.serde.deserialize_model(updated)
        old_values, new_values = model.graph.initializers, new.graph.initializers

        def replace_values() -> None:
            for name in changed:
                old_values[name].const_value = new_values[name].const_value

        def replace_graph() -> None:
            model.graph = new.graph
            model.functions.update(new.functions)
            model.metadata_props.update(new.metadata_props)

        has_same_places = old_values.keys() == new_values.keys() >= set(changed)
        return replace_values if has_same_places and self.read.graph else replace_graph


class ParsedProgram(ParsedIrModel):
    """What `torch.onnx.export` returns."""

    def __init__(self, program: Any) -> None:
        super().__init__(program.model)
        self._program = program

    def replacer(self, updated: ModelProto, changed: Collection[str]) -> Callable[[], None]:
        replace_model = super().replacer(updated, changed)

        def replace() -> None:
            replace_model()
            self._program.release()  # Its session would go on running the old weights.

        return replace
