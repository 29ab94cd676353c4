"""Optimizer state inside a graph, under PopART's names or in the standard's training_info."""

from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import Source
from ckptfmt.converters.onnx._document import Document
from ckptfmt.converters.onnx._training_info import TrainingInfo
from ckptfmt.converters.onnx.popart import names, writer
from ckptfmt.converters.onnx.popart.reader import explained


def with_optimizers(checkpoint: Checkpoint, document: Document, source: Source) -> Checkpoint:
    """A plain model's checkpoint, with the tensors that aren't weights moved to optimizers."""
    if optimizer := names.gathered(_tensors(document)):
        weights = {n: tensor for n, tensor in checkpoint.weights.items() if not names.is_state(n)}
        stored = replace(
            checkpoint, weights=weights, optimizers={"main": optimizer}, step=optimizer.step
        )
        checkpoint = explained(stored, source)
    return _training_info(document).read(checkpoint, source.assumed)


def put_optimizers(document: Document, checkpoint: Checkpoint) -> None:
    """Change a plain model's optimizer state where it is. Its weights must be the old ones yet."""
    _training_info(document).write(checkpoint)
    for name, tensor in writer.changes(_tensors(document), checkpoint):
        document.put(document.sites[name], tensor)


def _training_info(document: Document) -> TrainingInfo:
    return TrainingInfo(document, taken=["main"] * any(map(names.is_state, document.sites)))


def _tensors(document: Document) -> dict[str, Tensor]:
    return {name: site.tensor for name, site in document.sites.items()}
