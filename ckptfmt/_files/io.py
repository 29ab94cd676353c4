"""Loading and saving."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._files import registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._optimizers.order import with_order
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.notes import BY_ORDER, BY_SHAPE
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.sizes import Size, in_bytes
from ckptfmt._storage.source import Source, errors_at

Assume = Mapping[str, Any] | None


@dataclass(frozen=True)
class Opened:
    """An open file or folder. Its checkpoint closes it.

    Attributes:
        name: what to call it in messages.
        result: what its reader gave.
        unread_files: the files of its folder that the reader passed over.
    """

    name: str
    format: Format
    source: Source
    result: ReadResult
    unread_files: tuple[str, ...]

    @property
    def checkpoint(self) -> Checkpoint:
        return self.result.checkpoint

    @property
    def left_out(self) -> list[str]:
        """What it holds besides a checkpoint."""
        return [*self.result.left_out, *(f"the file {name!r}" for name in self.unread_files)]


def read(
    location: Location,
    *,
    format: str | None = None,
    verify: bool = True,
    ignore_manifest: bool = False,
    assume: Assume | Assumptions = None,
) -> Opened:
    """Open a file or folder of any format.

    Whoever shares `Assumptions` among several files checks that all were used.
    """
    assumed = assume if isinstance(assume, Assumptions) else Assumptions(assume)
    source = Source(location, verify=verify, use_manifest=not ignore_manifest, assumed=assumed)
    try:
        with errors_at(source.name):
            chosen = registry.for_input(source, format)
            result = _result_of(chosen.read(source), source)
            checkpoint = with_order(result.checkpoint, assumed)._closing(source.close)
            if assumed is not assume:
                assumed.check_all_used()
            result = replace(result, checkpoint=checkpoint)
            return Opened(source.name, chosen, source, result, tuple(source.unread_files))
    except BaseException:
        source.close()
        raise


def _result_of(read: Checkpoint | ReadResult, source: Source) -> ReadResult:
    result = read if isinstance(read, ReadResult) else ReadResult(read)
    by_shape = [note for note in source.notes if note in (BY_ORDER, BY_SHAPE)]
    notes = [note for note in source.notes if note not in by_shape]
    return replace(
        result,
        notes=tuple(dict.fromkeys([*result.notes, *notes])),
        binding_notes=tuple(dict.fromkeys([*result.binding_notes, *by_shape])),
        left_out=(*result.left_out, *source.left_out),
        checksums=result.checksums or source.checksums,
        has_manifest=result.has_manifest or source.has_manifest,
        graph=result.graph or source.graph,
    )


@contextmanager
def opened(
    source: Location | Checkpoint, *, assume: Assume | Assumptions = None, **options: Any
) -> Iterator[ReadResult]:
    """Open a file for a block. A checkpoint that is given is the caller's to close."""
    if isinstance(source, Checkpoint):
        assumed = assume if isinstance(assume, Assumptions) else Assumptions(assume)
        checkpoint = with_order(source, assumed)
        if assumed is not assume:
            assumed.check_all_used()
        yield ReadResult(checkpoint)
        return
    file = read(source, assume=assume, **options)
    with file.checkpoint, errors_at(file.name):
        yield file.result


def write(
    checkpoint: Checkpoint, destination: Location, format: Format, options: WriteOptions
) -> list[Loss]:
    """Returns what the format could not hold, which is nothing unless loss is allowed."""
    assert format.write is not None
    if options.max_shard_size is not None and not format.shards:
        raise UsageError(f"the format {format.name} is not written in shards")
    with writing(destination, options) as output:
        registry.check_no_mixture(destination, format)
        format.write(checkpoint, output)
    return output.lost


def load(
    source: Location,
    *,
    format: str | None = None,
    verify: bool = True,
    ignore_manifest: bool = False,
    assume: Assume = None,
) -> Checkpoint:
    """Open a checkpoint of any format. Tensors are read, and checked, when they are used.

    Args:
        source: a path, a URL or a binary file object, which need not be seekable.
        format: the format's name, if it is not to be recognised by content.
        verify: whether to check tensor data against its checksums.
        ignore_manifest: read a file that another tool has edited as a plain foreign one.
        assume: what the file doesn't say, such as {"algorithm": "sgd"}.
    """
    return read(
        source, format=format, verify=verify, ignore_manifest=ignore_manifest, assume=assume
    ).checkpoint


def save(
    checkpoint: Checkpoint,
    destination: Location,
    *,
    format: str | None = None,
    fsync: bool = True,
    max_shard_size: Size | None = None,
    trust_records: bool = False,
) -> None:
    """Write a checkpoint. If this fails, whatever was at the destination is still there.

    Args:
        destination: a path, a URL or a binary file object, which need not be seekable.
        format: the format's name; by default the path's suffix decides, or it is native.
        fsync: whether the file is on the disk, and survives a power cut, when this returns.
        max_shard_size: write a folder of files with at most this many bytes of tensors each,
            such as 10**9 or "1GB".
        trust_records: write pickled objects back into a torch file, where loading runs them.
    """
    if not isinstance(checkpoint, Checkpoint):
        raise UsageError(
            f"save takes a Checkpoint and then where to put it, not {type(checkpoint)}"
        )
    options = WriteOptions(
        fsync=fsync, max_shard_size=in_bytes(max_shard_size), trust_records=trust_records
    )
    write(checkpoint, destination, registry.for_output(destination, format), options)
