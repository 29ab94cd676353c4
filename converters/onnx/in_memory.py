"""Models and initializers in memory, for exporters."""

import io
from collections.abc import Callable, Collection
from functools import partial

from onnx import ModelProto, TensorProto

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import Namer, entries
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.files import Location
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters.onnx._document import Document, open_document
from ckptfmt.converters.onnx._holder import step_tensor
from ckptfmt.converters.onnx._reader import read_document
from ckptfmt.converters.onnx._tensors import empty_proto
from ckptfmt.converters.onnx._writer import updated_model


def initializers(checkpoint: Checkpoint, *, accumulators: bool = False) -> list[TensorProto]:
    """Return a checkpoint's weights as TensorProtos, and perhaps its accumulators and step."""
    parts = ("weight", "slot", "optimizer") if accumulators else ("weight",)
    tensors = {entry.name: entry.tensor for entry in entries(checkpoint) if entry.part in parts}
    if accumulators and checkpoint.step is not None:
        tensors[Namer(tensors).claim("step")] = step_tensor(checkpoint.step)
    return [_proto(name, tensor) for name, tensor in tensors.items()]


def _proto(name: str, tensor: Tensor) -> TensorProto:
    proto = empty_proto(name, tensor)
    proto.raw_data = tensor.tobytes()
    return proto


def interface_of_file(location: Location) -> tuple[list[str], list[str]]:
    """Return the names of the inputs that a model's file needs, and of its outputs."""
    with Source(location) as source, errors_at(source.name):
        return _interface(open_document(source).model)


def _interface(model: ModelProto) -> tuple[list[str], list[str]]:
    weights = {proto.name for proto in model.graph.initializer}
    inputs = [value.name for value in model.graph.input if value.name not in weights]
    return inputs, [value.name for value in model.graph.output]


class ParsedModel:
    """A model in memory, which only a `replacer` changes.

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

    def interface(self) -> tuple[list[str], list[str]]:
        """Return the names of the inputs that the model needs, and of its outputs."""
        return _interface(self._document.model)

    def replacer(self, updated: ModelProto, changed: Collection[str]) -> Callable[[], None]:
        """Return the function that makes the model equal to a copy with these changed weights."""
        return partial(self._document.model.CopyFrom, updated)
