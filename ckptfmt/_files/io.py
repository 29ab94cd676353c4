"""Loading and saving."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ckptfmt._files import registry
from ckptfmt._files.opened import Opened as Opened
from ckptfmt._files.opened import closed_on_error, open_checkpoint, open_source, read_source
from ckptfmt._files.replacement import check_replacement
from ckptfmt._files.runs import sightings
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._optimizers.order import with_order
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, path_of
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.sizes import Size, in_bytes
from ckptfmt._storage.source import Source, errors_at

Assume = Mapping[str, Any] | None


def read(
    location: Location,
    *,
    format: str | None = None,
    verify: bool = True,
    ignore_manifest: bool = False,
    assume: Assume | Assumptions = None,
) -> Opened:
    """Open a file or folder of any format. A run's folder stands for the save that a resume takes.

    Whoever shares `Assumptions` among several files checks that all were used.
    """
    assumed = assume if isinstance(assume, Assumptions) else Assumptions(assume)
    source = open_source(location, verify=verify, use_manifest=not ignore_manifest, assumed=assumed)
    with closed_on_error(source):
        registry.unwrap(source)
        detected = registry.detect(source, format) if source.is_folder else None
        file = None
        if source.is_folder and detected is None:
            file = _read_run(source, format)
        if file is None:
            file = read_source(source, detected or registry.for_input(source, format))
    if assumed is not assume:
        with closed_on_error(file.source):
            assumed.check_all_used()
    return file


def _read_run(folder: Source, format: str | None) -> Opened | None:
    """Open the save that a resume would take, or return None if this is no run's folder."""
    from ckptfmt._files.runs import choice  # Few sources are runs, and start-up time counts.

    run = choice.run_folder(folder.path or "", folder.listing())
    if run is None or (format is not None and registry.by_name(format).name != run.save_format):
        return None
    opener = partial(
        open_checkpoint,
        verify=folder.verify,
        ignore_manifest=not folder.use_manifest,
        assumed=folder.assumed,
    )
    file = choice.open_for_resume(run, opener)
    file.source.on_close(folder.close)
    note = f"{folder.name} is a run's folder; a resume would take {file.name}, which is read"
    return replace(file, result=replace(file.result, notes=(note, *file.result.notes)))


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
    """Write a checkpoint, and return what was lost, which is nothing unless loss is allowed."""
    assert format.write is not None
    if options.max_shard_size is not None and not format.shards:
        raise UsageError(f"the format {format.name} is not written in shards")
    with writing(destination, options) as output:
        registry.check_no_mixture(destination, format)
        check_replacement(checkpoint, destination, format, options.sources)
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
        source: a path, a URL or a binary file object, which need not be seekable. The folder of
            a Manager or a Trainer stands for the save that a resume would take.
        format: the format's name, if it is not to be recognised by content.
        verify: whether to check tensor data against its checksums.
        ignore_manifest: read a file that another tool has edited as a plain foreign one.
        assume: what the file doesn't say, such as {"algorithm": "sgd"}.
    """
    file = read(
        source, format=format, verify=verify, ignore_manifest=ignore_manifest, assume=assume
    )
    if file.format is NATIVE and (path := path_of(source)) is not None:
        sightings.note_loaded(path)
    return file.checkpoint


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
