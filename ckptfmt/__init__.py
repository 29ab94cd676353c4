"""A framework-agnostic checkpoint format and converter.

What `__all__` lists, here and in the modules without a leading underscore, is public.
"""

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import (
    CheckpointError,
    CheckpointWarning,
    InvalidFileError,
    RefusedError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._ops.convert import ConvertReport, convert
from ckptfmt._ops.diff import DiffReport, diff
from ckptfmt._ops.fingerprint import fingerprint
from ckptfmt._ops.io import load, save
from ckptfmt._ops.manager.folder import Manager
from ckptfmt._ops.match.account import MatchReport
from ckptfmt._ops.match.matching import match
from ckptfmt._ops.reset.account import ResetReport
from ckptfmt._ops.reset.files import reset
from ckptfmt._ops.reset.live import reset_weights
from ckptfmt._ops.schema.writing import schema
from ckptfmt._ops.validation.validate import ValidationReport, validate

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "ConvertReport",
    "DType",
    "DiffReport",
    "Global",
    "Group",
    "InvalidFileError",
    "Manager",
    "MatchReport",
    "Optimizer",
    "Origin",
    "Record",
    "RefusedError",
    "ResetReport",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "UsageError",
    "ValidationReport",
    "convert",
    "diff",
    "fingerprint",
    "load",
    "match",
    "reset",
    "reset_weights",
    "save",
    "schema",
    "validate",
]
