"""A checkpoint as a new model's initializers, or as new values in a graph that a reset keeps."""

from collections.abc import Mapping
from functools import partial

from onnx import ModelProto

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._native.packing import Packing
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt.converters.onnx._document import Document, Draft
from ckptfmt.converters.onnx._files import Digests, write_model
from ckptfmt.converters.onnx._holder import CARRIER, is_holder, make_holder, step_tensor
from ckptfmt.converters.onnx._merged_weights import Wiring, separate_merged_weights
from ckptfmt.converters.onnx._payloads import Payloads
from ckptfmt.converters.onnx._training_info import TrainingInfo
from ckptfmt.converters.onnx.popart import writer as popart_writer

_STEP = "step"
# A model's doc_string, by which a reset knows to keep PopART's names.
_FOR_POPART = "Initializers for PopART"


def write(checkpoint: Checkpoint, output: Output) -> None:
    """Write a model that computes nothing, with the checkpoint's tensors as its initializers."""
    draft = _empty_draft(ModelProto())
    _write_with_manifest(draft, _put_checkpoint(draft, checkpoint), output)


def write_popart(checkpoint: Checkpoint, output: Output) -> None:
    """Write such a model with the optimizer's state as PopART stores and names it."""
    packing, losses = popart_writer.pack(checkpoint, CARRIER)
    output.lose(losses)
    draft = _empty_draft(ModelProto(doc_string=_FOR_POPART))
    _replace_initializers(draft, packing, step_name=None)
    _write_with_manifest(draft, packing, output)


def rewrite(template: Document, read: ReadResult, checkpoint: Checkpoint, output: Output) -> None:
    """Write a model again, with a checkpoint's values in place of those that were `read` in it.

    A tensor that the checkpoint shares with `read.checkpoint` counts as unchanged, and keeps
    its encoding. The template is left as it is.
    """
    draft, packing = _updated_draft(template, read, checkpoint)
    if packing is None:
        write_model(draft, output)
    else:
        _write_with_manifest(draft, packing, output)


def updated_model(template: Document, read: ReadResult, checkpoint: Checkpoint) -> ModelProto:
    """Return what `rewrite` would write, for a template that is a model in memory."""
    draft, packing = _updated_draft(template, read, checkpoint)
    if packing is not None:
        digests = {
            key: "".join(map(digest, tensor.chunks())) for key, tensor in packing.tensors.items()
        }
        draft.model.MergeFrom(_manifest_message(packing, digests))
    return draft.model


def _empty_draft(model: ModelProto) -> Draft:
    return Draft(Document(model, payloads=Payloads()))


def _updated_draft(
    template: Document, read: ReadResult, checkpoint: Checkpoint
) -> tuple[Draft, Packing | None]:
    """Return a copy of a model with new values, and the packing whose manifest it then needs."""
    draft = Draft(template)
    if read.graph is None:  # The initializers were laid out by us, and may be laid out anew.
        return draft, _put_checkpoint(draft, checkpoint)
    # Both look at the graph as it was, so they come before any change.
    graph = read.graph()
    has_merged = any(place.is_merged for place in graph.places.values())
    has_spares = not graph.spares.keys().isdisjoint(checkpoint.weights)
    wiring = Wiring(draft) if has_merged or has_spares else None
    TrainingInfo(draft).put_optimizers(checkpoint)
    for name, tensor in popart_writer.changed_state(template.tensors, checkpoint):
        draft.put(name, tensor)
    for name, old in template.tensors.items():
        new = checkpoint.weights.get(name, old)
        if new._identity is not old._identity:
            draft.put(name, new)
    if wiring is not None:
        separate_merged_weights(draft, wiring, checkpoint.weights)
    return draft, None


def _put_checkpoint(draft: Draft, checkpoint: Checkpoint) -> Packing:
    """Make a checkpoint's tensors the model's only initializers, and return how they are named."""
    step_name = None
    if draft.model.doc_string == _FOR_POPART:
        packing, losses = popart_writer.pack(checkpoint, CARRIER)
        if losses:
            raise RefusedError(f"the model would lose {'; '.join(loss.text for loss in losses)}")
    else:
        packing = Packing(checkpoint, CARRIER)
        if checkpoint.step is not None:
            step_name = packing.include(_STEP, step_tensor(checkpoint.step))
    _replace_initializers(draft, packing, step_name)
    return packing


def _replace_initializers(draft: Draft, packing: Packing, step_name: str | None) -> None:
    model = draft.model
    if is_holder(model) or not model.HasField("graph"):
        make_holder(model, packing, step_name)
    del model.graph.initializer[:]
    for key, tensor in packing.tensors.items():
        draft.add_initializer(model.graph, key, tensor)


def _write_with_manifest(draft: Draft, packing: Packing, output: Output) -> None:
    write_model(draft, output, partial(_trailer, packing))


def _trailer(packing: Packing, digests: Digests) -> bytes:
    """Return the manifest as a model's last field. Protobuf merges messages that are joined."""
    by_key = {key: digests[tensor._blob] for key, tensor in packing.tensors.items()}
    return bytes(_manifest_message(packing, by_key).SerializeToString())


def _manifest_message(packing: Packing, digests: Mapping[str, str]) -> ModelProto:
    message = ModelProto()
    message.metadata_props.add(key=MANIFEST_KEY, value=packing.manifest(digests).decode())
    return message
