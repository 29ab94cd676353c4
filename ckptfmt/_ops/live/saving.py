"""Where a live run's `save` sends its checkpoint."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._ops import io
from ckptfmt._ops.manager.folder import Manager
from ckptfmt._storage.files import Location
from ckptfmt._storage.sizes import Size


def save_to(
    destination: Location | Manager,
    checkpoint: Checkpoint,
    format: str | None,
    fsync: bool,
    max_shard_size: Size | None = None,
) -> None:
    if not isinstance(destination, Manager):
        io.save(checkpoint, destination, format=format, fsync=fsync, max_shard_size=max_shard_size)
    else:
        check_for_manager(format, fsync, max_shard_size)
        destination.save(checkpoint)


def check_for_manager(format: str | None, fsync: bool, max_shard_size: Size | None) -> None:
    if format is not None or not fsync:
        raise UsageError("a Manager always saves durably, in the native format")
    if max_shard_size is not None:
        raise UsageError("a Manager has a max_shard_size of its own")
