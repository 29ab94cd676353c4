"""For exporters that build their own ONNX graph."""

from ckptfmt.converters.onnx.in_memory import initializers

__all__ = ["initializers"]
