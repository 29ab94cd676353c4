"""Saving and restoring a PyTorch training run, exactly."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ckptfmt.torch needs PyTorch: pip install torch", name="torch"
    ) from error

from ckptfmt._live.restore import Restored
from ckptfmt.torch._capture import capture, save
from ckptfmt.torch._dump import dump, load, to_torch
from ckptfmt.torch._loader import ResumableLoader
from ckptfmt.torch._restore import restore, resume

if TYPE_CHECKING:
    from ckptfmt.torch._distributed.reader import StorageReader
    from ckptfmt.torch._distributed.state_dicts import StorageWriter

__all__ = [
    "Restored",
    "ResumableLoader",
    "StorageReader",
    "StorageWriter",
    "capture",
    "dump",
    "load",
    "restore",
    "resume",
    "save",
    "to_torch",
]

# torch.distributed.checkpoint is slow to import, and not in every build.
_DEFERRED = {"StorageReader": "reader", "StorageWriter": "state_dicts"}


def __getattr__(name: str) -> object:
    if name not in _DEFERRED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}._distributed.{_DEFERRED[name]}"), name)
