"""Saving and restoring a PyTorch training run, exactly."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ckptfmt.torch needs PyTorch: pip install torch", name="torch"
    ) from error

from ckptfmt._ops.live.restoring import Restored
from ckptfmt.torch._capture import capture, save
from ckptfmt.torch._loader import ResumableLoader
from ckptfmt.torch._restore import restore

__all__ = ["Restored", "ResumableLoader", "capture", "restore", "save"]
