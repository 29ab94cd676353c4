"""PopART: an ONNX model with the optimizer's state among its initializers, known by name."""

from ckptfmt._storage.format import Format, deferred

FORMAT = Format(
    name="popart",
    suffixes=(".onnx",),
    summary="ONNX with PopART's names for optimizer state; chosen by --to",
    # The ONNX format reads these files, so that a reset keeps their graph.
    detect=lambda source: False,
    read=deferred("ckptfmt.converters.onnx._reader", "read"),
    write=deferred("ckptfmt.converters.onnx._writer", "write_popart"),
)
