"""Where a live run's `save` sends its checkpoint."""

from typing import Any

from ckptfmt._files import io, registry
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.flat import entries
from ckptfmt._model.pieces import Part
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._storage.files import Location, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.sizes import Size, in_bytes


def save_to(
    destination: Location | Manager,
    checkpoint: Checkpoint,
    format: str | None,
    fsync: bool,
    max_shard_size: Size | None = None,
    ranks: Ranks = ALONE,
    *,
    trust_records: bool = False,
) -> None:
    """Save each rank's view of a run to a path, a file object or a Manager."""
    with ranks.together():
        shard = in_bytes(max_shard_size)
        _check_options(destination, format, fsync, shard, ranks)
    if isinstance(destination, Manager):
        destination._save(checkpoint, ranks)
    elif ranks is ALONE:
        io.save(
            checkpoint,
            destination,
            format=format,
            fsync=fsync,
            max_shard_size=shard,
            trust_records=trust_records,
        )
    else:
        ranks.write(checkpoint, path_of(destination) or "", fsync=fsync, shard=shard)


def format_of(destination: Location | Manager, format: str | None) -> Format:
    return NATIVE if isinstance(destination, Manager) else registry.for_output(destination, format)


def published(
    checkpoint: Checkpoint,
    destination: Location | Manager,
    format: str | None,
    *,
    weights_only: bool,
    dtype: Any,
    trust_records: bool,
) -> Checkpoint:
    """Return what `convert` would write of a run, given these options."""
    from ckptfmt._publishing import prepare, settings  # Most saves need neither.

    if isinstance(destination, Manager):
        raise UsageError("a Manager's saves are for resuming; give weights_only= and dtype= a path")
    if any(type(entry.tensor._blob) is Part for entry in entries(checkpoint)):
        raise UsageError("a sharded run is in no one process; save it whole, and convert that")
    outcome = prepare.prepare(
        checkpoint,
        format_of(destination, format),
        weights_only=weights_only,
        dtype=settings.float_dtype(dtype),
        trust_records=trust_records,
    )
    return outcome.checkpoint


def _check_options(
    destination: Location | Manager,
    format: str | None,
    fsync: bool,
    shard: int | None,
    ranks: Ranks,
) -> None:
    """Refuse the options that a Manager, or a save by several ranks, can't honour."""
    if isinstance(destination, Manager):
        if format is not None or not fsync:
            raise UsageError("a Manager always saves durably, in the native format")
        if shard is not None:
            raise UsageError("a Manager has a max_shard_size of its own")
    elif ranks is not ALONE and (
        path_of(destination) is None or registry.for_output(destination, format) is not NATIVE
    ):
        raise UsageError(
            "several ranks save to a path, in the native format; convert that afterwards"
        )
