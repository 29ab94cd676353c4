"""Writing a checkpoint as initializers, or into the graph that a reset keeps."""

from collections.abc import Callable, Mapping
from functools import partial

from onnx import ModelProto

from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._native.packing import Packing
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.output import Output
from ckptfmt.converters.onnx._document import Document, open_document
from ckptfmt.converters.onnx._files import write_model
from ckptfmt.converters.onnx._holder import CARRIER, is_holder, make_holder, step_tensor
from ckptfmt.converters.onnx._tensors import empty_proto
from ckptfmt.converters.onnx._training import put_optimizers
from ckptfmt.converters.onnx._unmerging import part
from ckptfmt.converters.onnx._wire import Payloads
from ckptfmt.converters.onnx.popart.writer import packed

_STEP = "step"
# A model's doc_string, by which a reset knows to keep PopART's names.
_FOR_POPART = "Initializers for PopART"


def write(checkpoint: Checkpoint, output: Output) -> None:
    template = output.options.template
    if template is None:
        document = Document(ModelProto(), payloads=Payloads())
    else:
        document = template.once(open_document)
    packing = update(document, checkpoint, in_place=bool(template and not template.has_manifest))
    write_model(document, output, partial(_trailer, packing) if packing else None)


def write_popart(checkpoint: Checkpoint, output: Output) -> None:
    document = Document(ModelProto(doc_string=_FOR_POPART), payloads=Payloads())
    packing = update(document, checkpoint, in_place=False, lose=output.lose)
    write_model(document, output, partial(_trailer, packing) if packing else None)


def _refuse_loss(items: list[str | Loss]) -> None:
    if items:
        raise RefusedError(
            f"the model would lose {'; '.join(i if isinstance(i, str) else i.text for i in items)}"
        )


def update(
    document: Document,
    checkpoint: Checkpoint,
    *,
    in_place: bool,
    lose: Callable[[list[str | Loss]], None] = _refuse_loss,
) -> Packing | None:
    """Change a plain graph's weights where they are, or replace all the initializers.

    Returns the packing whose manifest the model then needs.
    """
    document.drop_manifest()
    if in_place and not is_holder(document.model):
        put_optimizers(document, checkpoint)
        for name, site in document.sites.items():
            if checkpoint.weights.get(name, site.tensor) is not site.tensor:
                document.put(site, checkpoint.weights[name])
        part(document, checkpoint.weights)
        return None
    model, step = document.model, None
    if model.doc_string == _FOR_POPART:
        packing = packed(checkpoint, CARRIER, lose)
    else:
        packing = Packing(checkpoint, CARRIER)
        if checkpoint.step is not None:
            step = packing.include(_STEP, step_tensor(checkpoint.step))
    if is_holder(model) or not model.HasField("graph"):
        make_holder(model, packing, step)
    del model.graph.initializer[:]
    for key, tensor in packing.tensors.items():
        model.graph.initializer.append(empty_proto(key, tensor))
        document.fill(model.graph.initializer[-1], tensor)
    return packing


def _trailer(packing: Packing, digests: Mapping[Blob, str]) -> bytes:
    """Protobuf merges messages that follow one another, so the manifest can come last."""
    manifest = packing.manifest({key: digests[t._blob] for key, t in packing.tensors.items()})
    trailer = ModelProto()
    trailer.metadata_props.add(key=MANIFEST_KEY, value=manifest.decode())
    return bytes(trailer.SerializeToString())
