"""Saving and restoring a Keras 3 training run, exactly."""

try:
    import keras as _keras  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "keras":  # It is Keras's backend that is missing.
        raise
    raise ModuleNotFoundError(
        "ckptfmt.keras needs Keras 3: pip install keras", name="keras"
    ) from error

from ckptfmt._live.restore import Restored
from ckptfmt.keras._callback import Checkpointer
from ckptfmt.keras._capture import capture, save
from ckptfmt.keras._restore import restore, resume

__all__ = ["Checkpointer", "Restored", "capture", "restore", "resume", "save"]
