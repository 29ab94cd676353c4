"""Reading an ONNX model's weights."""

from functools import cache

from ckptfmt._model.blob import InMemory
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage.source import Source
from ckptfmt.converters.onnx._document import Document, open_document
from ckptfmt.converters.onnx._graph import describe
from ckptfmt.converters.onnx._holder import CARRIER, is_holder
from ckptfmt.converters.onnx._training import with_optimizers
from ckptfmt.converters.onnx.popart.reader import explained


def read(source: Source) -> Checkpoint:
    return checkpoint_of(source.once(open_document), source)


def checkpoint_of(document: Document, source: Source) -> Checkpoint:
    if not is_holder(document.model):
        source.left_out.append("the graph")
    if document.model.training_info:
        source.left_out.append("the graph of its training_info")
    manifest = document.manifest()
    # The manifest comes last, and a model that is cut off just before it still parses.
    if manifest is None and source.use_manifest and is_holder(document.model):
        raise InvalidFileError(
            f"ckptfmt wrote this model, but its manifest is gone. {IF_EDITED}",
            rule="manifest-checksum",
        )
    if manifest is not None and source.use_manifest:
        found = {name: site.tensor for name, site in document.sites.items() if site.is_initializer}
        strings = dict.fromkeys(document.strings(), InMemory(b""))
        return explained(unpack(source, CARRIER.name, manifest, found | strings), source)
    if not is_holder(document.model):
        source.graph = cache(lambda: describe(document))
    weights = {name: site.tensor for name, site in document.sites.items()}
    return with_optimizers(Checkpoint(weights=weights, state=document.strings()), document, source)
