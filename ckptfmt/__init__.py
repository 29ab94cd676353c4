"""A framework-agnostic checkpoint format and converter.

What `__all__` lists, here and in the modules without a leading underscore, is public.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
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

# Each name is imported when it is first used, so that a command pays only for what it runs.
_HOMES = {
    "_model.checkpoint": ("Checkpoint", "Origin"),
    "_model.dtypes": ("DType",),
    "_model.errors": (
        "CheckpointError",
        "CheckpointWarning",
        "InvalidFileError",
        "RefusedError",
        "StorageError",
        "UnsupportedError",
        "UsageError",
    ),
    "_model.optimizer": ("Group", "Optimizer"),
    "_model.records": ("Global", "Record"),
    "_model.tensor": ("Tensor",),
    "_ops.convert": ("ConvertReport", "convert"),
    "_ops.diff": ("DiffReport", "diff"),
    "_ops.fingerprint": ("fingerprint",),
    "_ops.io": ("load", "save"),
    "_ops.manager.folder": ("Manager",),
    "_ops.match.account": ("MatchReport",),
    "_ops.match.matching": ("match",),
    "_ops.reset.account": ("ResetReport",),
    "_ops.reset.files": ("reset",),
    "_ops.reset.live": ("reset_weights",),
    "_ops.schema.writing": ("schema",),
    "_ops.validation.validate": ("ValidationReport", "validate"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                value = getattr(_importlib.import_module(f"{__name__}.{home}"), name)
                return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
