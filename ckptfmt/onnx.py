"""For exporters: the initializers of a graph of their own, and the file that checks a reset."""

from ckptfmt._reset.exporters import initializers, save_check

__all__ = ["initializers", "save_check"]
