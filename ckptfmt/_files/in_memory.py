"""Sources and graphs that are objects in memory, and no files."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ckptfmt._frameworks.keras import live_models
from ckptfmt._frameworks.torch import live_modules
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._storage.files import Location

if TYPE_CHECKING:
    from ckptfmt.converters.onnx.in_memory import ParsedModel


def as_source(source: Any) -> Location | Checkpoint:
    """Return a model or a state dict as a checkpoint or a file in memory; all else as it is."""
    if is_instance(source, "keras", "Layer"):  # Before torch: it may be a torch module too.
        return live_models.as_file(source)
    state = {}
    if live_modules.is_module(source):
        source, state = source.state_dict(), live_modules.config_files(source)
    if not isinstance(source, Mapping):
        return source  # type: ignore[no-any-return]
    for key, value in source.items():
        if isinstance(value, Mapping) and not live_modules.is_extra_state(str(key)):
            raise UsageError(
                f"a source in memory maps names to tensors, but {key!r} holds a dict; pass the "
                "model's state dict alone, or a file"
            )
    weights = {
        name: value for name, value in source.items() if not live_modules.is_extra_state(str(name))
    }
    return Checkpoint(weights=weights, state=state)


def parsed_graph(graph: Any) -> "ParsedModel | None":
    """Read a ModelProto, an onnx_ir model or an ONNXProgram; None for anything else."""
    if is_instance(graph, "onnx", "ModelProto"):
        from ckptfmt.converters.onnx.in_memory import ParsedModel

        return ParsedModel(graph)
    is_program = is_instance(graph, "torch.onnx", "ONNXProgram")
    if is_program or is_instance(graph, "onnx_ir", "Model"):
        from ckptfmt.converters.onnx.ir_models import ParsedIrModel, ParsedProgram

        return ParsedProgram(graph) if is_program else ParsedIrModel(graph)
    return None


def is_instance(value: Any, library: str, class_name: str) -> bool:
    """Tell an object's class without importing its library, which an instance has imported."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))
