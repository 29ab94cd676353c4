"""Models and initializers in memory, for exporters."""

import io

from onnx import ModelProto, TensorProto

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import Namer, entries
from ckptfmt._model.graph import Live
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.source import Source
from ckptfmt.converters.onnx._document import Document
from ckptfmt.converters.onnx._holder import step_tensor
from ckptfmt.converters.onnx._reader import checkpoint_of
from ckptfmt.converters.onnx._tensors import empty_proto
from ckptfmt.converters.onnx._writer import update


def initializers(checkpoint: Checkpoint, *, accumulators: bool = False) -> list[TensorProto]:
    """A checkpoint's weights as TensorProtos, for an exporter's own graph.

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


def open_model(model: ModelProto) -> Live:
    # All is done to a copy, so that an error on the way leaves the model as it was.
    draft = ModelProto()
    draft.CopyFrom(model)
    document, source = Document(draft), Source(io.BytesIO())
    source.name = "the model"

    def put_back(checkpoint: Checkpoint) -> None:
        if packing := update(document, checkpoint, in_place=not source.has_manifest):
            tensors = packing.tensors.items()
            digests = {key: "".join(map(digest, tensor.chunks())) for key, tensor in tensors}
            draft.metadata_props.add(key=MANIFEST_KEY, value=packing.manifest(digests).decode())
        model.CopyFrom(draft)

    return Live(checkpoint_of(document, source), put_back, source.graph() if source.graph else None)
