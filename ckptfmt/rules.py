"""Rules that rename and rearrange a checkpoint's tensors, for `convert`, `reset` and `restore`."""

from ckptfmt._rules.files import dumps, read
from ckptfmt._rules.folds import BatchNormAsAffine, FoldBatchNorm, FoldWeightNorm
from ckptfmt._rules.layouts import Layout
from ckptfmt._rules.rules import AddPrefix, Drop, Move, Rules, Select, StripPrefix
from ckptfmt._rules.steps import (
    Activate,
    Add,
    Broadcast,
    Cast,
    Concatenate,
    Exp,
    Flip,
    Interpolate,
    Multiply,
    Pad,
    Reorder,
    Reshape,
    Scale,
    Slice,
    Split,
    Take,
    Transpose,
)

__all__ = [
    "Activate",
    "Add",
    "AddPrefix",
    "BatchNormAsAffine",
    "Broadcast",
    "Cast",
    "Concatenate",
    "Drop",
    "Exp",
    "Flip",
    "FoldBatchNorm",
    "FoldWeightNorm",
    "Interpolate",
    "Layout",
    "Move",
    "Multiply",
    "Pad",
    "Reorder",
    "Reshape",
    "Rules",
    "Scale",
    "Select",
    "Slice",
    "Split",
    "StripPrefix",
    "Take",
    "Transpose",
    "dumps",
    "read",
]
