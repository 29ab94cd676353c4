"""Saving and restoring a JAX training run, exactly."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ckptfmt.jax needs JAX: pip install jax", name="jax") from error

from ckptfmt.jax._capture import capture, save
from ckptfmt.jax._restore import Restored, restore, resume

__all__ = ["Restored", "capture", "restore", "resume", "save"]
