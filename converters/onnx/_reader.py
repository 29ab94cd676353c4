"""The checkpoint in an ONNX model: by its manifest if it has one, and otherwise by its graph."""

from dataclasses import replace
from functools import cache, partial

from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source
from ckptfmt.converters.onnx._document import Document, open_document
from ckptfmt.converters.onnx._graph import describe
from ckptfmt.converters.onnx._holder import CARRIER, is_holder
from ckptfmt.converters.onnx._training_info import TrainingInfo
from ckptfmt.converters.onnx._writer import rewrite
from ckptfmt.converters.onnx.popart import reader as popart_reader


def read(source: Source) -> ReadResult:
    """Read a model's file, which a reset may then have written again with other values."""
    document = open_document(source)
    result = read_document(document, source)
    return replace(result, rewrite=partial(rewrite, document, result))


def read_document(document: Document, source: Source) -> ReadResult:
    """Read a parsed model, from a file or from memory. `source` has the user's options."""
    has_graph = not is_holder(document.model)
    manifest = document.manifest()
    if source.use_manifest and manifest is not None:
        result = _read_by_manifest(document, manifest, source)
    elif source.use_manifest and not has_graph:
        # The manifest comes last, and a model that is cut off just before it still parses.
        raise InvalidFileError(
            f"ckptfmt wrote this model, but its manifest is gone. {IF_EDITED}",
            rule="manifest-checksum",
        )
    else:
        result = _read_plain(document, source)
        if has_graph:
            result = replace(result, graph=cache(partial(describe, document)))
    left_out = []
    if has_graph:
        left_out.append("the graph")
    else:  # Another tool may have added some beside the manifest.
        added = [entry.key for entry in document.model.metadata_props if entry.key != MANIFEST_KEY]
        left_out += [f"the metadata {key!r}" for key in added]
    if document.model.training_info:
        left_out.append("the graph of its training_info")
    return replace(result, left_out=tuple(left_out))


def _read_by_manifest(document: Document, manifest: bytes, source: Source) -> ReadResult:
    stored: dict[str, Tensor | Blob] = {
        name: document.tensors[name] for name, site in document.sites.items() if site.is_initializer
    }
    # A manifest lists no text, so these show up as additions.
    stored |= dict.fromkeys(document.strings(), InMemory(b""))
    checkpoint = unpack(source, CARRIER.name, manifest, stored)
    checkpoint, notes = popart_reader.decode_optimizers(checkpoint, source.assumed)
    return replace(ReadResult.from_manifest(checkpoint), notes=notes)


def _read_plain(document: Document, source: Source) -> ReadResult:
    """Take a model's tensors for weights, less those that are an optimizer's state."""
    checkpoint = Checkpoint(weights=document.tensors, state=document.strings())
    checkpoint = popart_reader.separate_optimizer(checkpoint)
    checkpoint, notes = popart_reader.decode_optimizers(checkpoint, source.assumed)
    checkpoint = TrainingInfo(document).separate_optimizers(checkpoint, source.assumed)
    return ReadResult(checkpoint, notes=notes)
