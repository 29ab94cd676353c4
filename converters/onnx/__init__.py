"""ONNX: a checkpoint as a model's initializers, and a graph's weights as a checkpoint."""

from ckptfmt._storage.format import Format, deferred
from ckptfmt.converters.onnx._wire import looks_like_model

FORMAT = Format(
    name="onnx",
    suffixes=(".onnx",),
    summary="ONNX initializers, inline or in external data",
    detect=lambda source: looks_like_model(source.blob),
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
)
