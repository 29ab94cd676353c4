"""Models and initializers in memory, for exporters."""

import io

from onnx import ModelProto, TensorProto

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import Namer, entries
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import Source
from ckptfmt.converters.onnx._document import Document
from ckptfmt.converters.onnx._holder import step_tensor
from ckptfmt.converters.onnx._reader import read_document
from ckptfmt.converters.onnx._tensors import empty_proto
from ckptfmt.converters.onnx._writer import updated_model


def initializers(checkpoint: Checkpoint, *, accumulators: bool = False) -> list[TensorProto]:
    """Return a checkpoint's weights as TensorProtos, for an exporter's own graph.

    A tied weight comes under each of its names. With `accumulators`, the optimizers' tensors
    follow under their flat names, and then the step.
    """
    parts = ("weight", "slot", "optimizer") if accumulators else ("weight",)
    tensors = {entry.name: entry.tensor for entry in entries(checkpoint) if entry.part in parts}
    if accumulators and checkpoint.step is not None:
        tensors[Namer(tensors).claim("step")] = step_tensor(checkpoint.step)
    return [_proto(name, tensor) for name, tensor in tensors.items()]


def _proto(name: str, tensor: Tensor) -> TensorProto:
    proto = empty_proto(name, tensor)
    proto.raw_data = tensor.tobytes()
    return proto


class ParsedModel:
    """A model in memory, which is never changed here.

    Attributes:
        read: its checkpoint and its graph, as if it had been read from a file.
    """

    def __init__(self, model: ModelProto) -> None:
        source = Source(io.BytesIO())
        source.name = "the model"
        self._document = Document(model)
        self.read = read_document(self._document, source)

    def updated(self, checkpoint: Checkpoint) -> ModelProto:
        """Return a copy of the model with a checkpoint's values."""
        return updated_model(self._document, self.read, checkpoint)
