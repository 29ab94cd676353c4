"""For exporters that build their own ONNX graph."""

from ckptfmt.converters.onnx._memory import initializers

__all__ = ["initializers"]
