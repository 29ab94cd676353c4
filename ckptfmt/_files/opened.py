"""One file or folder, opened by its format's reader."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._files import registry
from ckptfmt._files.run_record import SaveRecord, split_record
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import MissingFileError, StorageError
from ckptfmt._optimizers.order import with_order
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, is_url, path_of
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.source import Source, errors_at


@dataclass(frozen=True)
class Opened:
    """An open file or folder. Its checkpoint closes it.

    Attributes:
        name: what to call it in messages.
        result: what its reader gave.
        unread_files: the files of its folder that the reader passed over.
        record: its place in a run's history, if a Manager saved it.
        passed_over: if a run's folder was named, each newer save and what is wrong with it.
    """

    name: str
    format: Format
    source: Source
    result: ReadResult
    unread_files: tuple[str, ...]
    record: SaveRecord | None = None
    passed_over: tuple[str, ...] = ()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.result.checkpoint

    @property
    def left_out(self) -> list[str]:
        """What it holds besides a checkpoint."""
        return [*self.result.left_out, *(f"the file {name!r}" for name in self.unread_files)]


def open_checkpoint(
    location: Location,
    *,
    format: str | None = None,
    verify: bool = True,
    ignore_manifest: bool = False,
    assumed: Assumptions | None = None,
) -> Opened:
    """Open a file or folder that is one checkpoint."""
    source = open_source(location, verify=verify, use_manifest=not ignore_manifest, assumed=assumed)
    with closed_on_error(source):
        return read_source(source, registry.for_input(source, format))


def open_source(location: Location, **options: Any) -> Source:
    """Open a file or folder, or else the index of the TensorFlow checkpoint with this prefix."""
    try:
        return Source(location, **options)
    except MissingFileError:
        with suppress(StorageError):
            return Source(f"{path_of(location)}.index", **options)
        raise


def read_source(source: Source, format: Format) -> Opened:
    """Read a source, which is closed with the checkpoint."""
    result = format.read_result(source)
    checkpoint, record = split_record(result.checkpoint)
    bound = with_order(checkpoint, source.assumed)
    bindings = {optimizer.binding for optimizer in bound.optimizers.values()}
    if bound is not checkpoint and bindings == {"recorded"}:
        result = replace(result, binding_notes=())  # The user's order has replaced the reader's.
    checkpoint = bound._closing(source.close, is_remote=is_url(source.path or ""))
    result = replace(result, checkpoint=checkpoint)
    return Opened(source.name, format, source, result, tuple(source.unread_files), record)


@contextmanager
def closed_on_error(source: Source) -> Iterator[None]:
    """Close a source if the block fails, and name it in the error."""
    try:
        with errors_at(source.name):
            yield
    except BaseException:
        source.close()
        raise
