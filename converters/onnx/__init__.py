"""ONNX: a checkpoint as a model's initializers, and a graph's weights as a checkpoint."""

from ckptfmt._storage.format import Format, deferred

FORMAT = Format(
    name="onnx",
    suffixes=(".onnx",),
    summary="ONNX initializers, inline or in external data",
    detect=deferred(f"{__name__}._protobuf", "looks_like_model"),
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    metadata="manifest",
)

POPART = Format(
    name="popart",
    suffixes=(".onnx",),
    summary="ONNX with PopART's names for optimizer state; written only if asked for by name",
    # The ONNX format reads these files, so that a reset keeps their graph.
    detect=lambda source: False,
    read=FORMAT.read,
    write=deferred(f"{__name__}._writer", "write_popart"),
)
