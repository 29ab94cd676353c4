"""Where a live run's `save` sends its checkpoint."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._ops import io
from ckptfmt._ops.manager.folder import Manager
from ckptfmt._storage.files import Location


def save_to(
    destination: Location | Manager, checkpoint: Checkpoint, format: str | None, fsync: bool
) -> None:
    if not isinstance(destination, Manager):
        io.save(checkpoint, destination, format=format, fsync=fsync)
    elif format is None and fsync:
        destination.save(checkpoint)
    else:
        raise UsageError("a Manager always saves durably, in the native format")
