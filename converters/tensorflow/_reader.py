"""The checkpoint in a bundle."""

from dataclasses import replace

from ckptfmt._frameworks.tensorflow import objects, saver
from ckptfmt._model.errors import InvalidFileError, MissingFileError, UnsupportedError
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters.tensorflow import files
from ckptfmt.converters.tensorflow._bundle import Bundle
from ckptfmt.converters.tensorflow._messages import object_graph

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def read(source: Source) -> ReadResult:
    index_name = files.index_name(source)
    index = source if index_name is None else _open_index(source, index_name)
    with errors_at(index.name):
        bundle = Bundle(index)
        graph = bundle.strings.pop(_GRAPH_KEY, None)
        if graph is None:
            result = saver.to_checkpoint(bundle.tensors, bundle.strings, source.assumed)
        elif isinstance(graph, bytes):
            result = objects.to_checkpoint(
                object_graph(graph), bundle.tensors, bundle.strings, bundle.opaque, source.assumed
            )
        else:
            raise InvalidFileError("the TensorFlow checkpoint's object graph is damaged")
    notes = list(result.notes)
    left_out = [f"the opaque value {key!r}" for key in bundle.opaque]
    if files.is_saved_model(source):
        left_out.append("the SavedModel's program")
    elif source.is_folder:
        notes.insert(0, f"the folder's save {index_name!r} is read")
    return replace(result, notes=tuple(notes), left_out=tuple(left_out), checksums="crc32c")


def _open_index(source: Source, name: str) -> Source:
    try:
        return source.member(name)
    except MissingFileError:
        if not files.is_saved_model(source):
            raise
        raise UnsupportedError(
            f"this TensorFlow SavedModel has no {name}, so it is incomplete or its weights are "
            "constants in its graph; tf2onnx converts such a graph to ONNX, which ckptfmt reads"
        ) from None
