"""A framework-agnostic checkpoint format and converter.

What `__all__` lists, here and in the modules without a leading underscore, is public.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ckptfmt._checks.diff import DiffReport, diff
    from ckptfmt._checks.fingerprint import fingerprint
    from ckptfmt._checks.schema_writer import schema
    from ckptfmt._checks.validate import ValidationReport, validate
    from ckptfmt._files.average import AverageReport, average
    from ckptfmt._files.convert import ConvertReport, convert
    from ckptfmt._files.io import load, save
    from ckptfmt._in_place import reset_weights
    from ckptfmt._live.manager.manager import Manager
    from ckptfmt._match.match import match
    from ckptfmt._match.report import MatchReport
    from ckptfmt._model.checkpoint import Checkpoint, Origin
    from ckptfmt._model.dtypes import DType
    from ckptfmt._model.errors import (
        CheckpointError,
        CheckpointWarning,
        InvalidFileError,
        MixtureError,
        RefusedError,
        StorageError,
        UnsupportedError,
        UsageError,
    )
    from ckptfmt._model.optimizer import Group, Optimizer
    from ckptfmt._model.records import Global, Record
    from ckptfmt._model.tensor import Tensor
    from ckptfmt._report.report import RunReport, report
    from ckptfmt._reset.files import reset
    from ckptfmt._reset.report import ResetReport

__version__ = "0.1.0"

__all__ = [
    "AverageReport",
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
    "MixtureError",
    "Optimizer",
    "Origin",
    "Record",
    "RefusedError",
    "ResetReport",
    "RunReport",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "UsageError",
    "ValidationReport",
    "average",
    "convert",
    "diff",
    "fingerprint",
    "load",
    "match",
    "report",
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
        "MixtureError",
        "RefusedError",
        "StorageError",
        "UnsupportedError",
        "UsageError",
    ),
    "_model.optimizer": ("Group", "Optimizer"),
    "_model.records": ("Global", "Record"),
    "_model.tensor": ("Tensor",),
    "_files.average": ("AverageReport", "average"),
    "_files.convert": ("ConvertReport", "convert"),
    "_checks.diff": ("DiffReport", "diff"),
    "_checks.fingerprint": ("fingerprint",),
    "_files.io": ("load", "save"),
    "_live.manager.manager": ("Manager",),
    "_match.report": ("MatchReport",),
    "_match.match": ("match",),
    "_report.report": ("RunReport", "report"),
    "_reset.report": ("ResetReport",),
    "_reset.files": ("reset",),
    "_in_place": ("reset_weights",),
    "_checks.schema_writer": ("schema",),
    "_checks.validate": ("ValidationReport", "validate"),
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
