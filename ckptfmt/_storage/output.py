"""What a format's writer is given, and the one place where files are committed."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from ckptfmt._model.blob import Bytes
from ckptfmt._model.errors import CheckpointError, RefusedError, UsageError, storage_error
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage import destinations
from ckptfmt._storage.files import Location, check_stream, is_url, name_of, path_of
from ckptfmt._storage.folders import Staged, StagedFolder, StagedUpload
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.temporary import Progress, TemporaryFile


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    fsync: bool = True
    # Go through it all, and keep nothing.
    dry_run: bool = False
    # The tensors come from afar, and are not to be fetched twice.
    read_once: bool = False
    allow_loss: bool = False
    trust_records: bool = False
    max_shard_size: int | None = None
    # The file whose structure a reset keeps.
    template: Source | None = None
    progress: Progress | None = None
    sources: tuple[str, ...] = ()


class Output:
    """An output in the making: one main file, and perhaps side files that it refers to.

    Only `name`, `max_shard_size`, `write`, `lose`, `as_folder` and `member` are public. The rest
    serves the built-in formats, and may change.

    Attributes:
        name: what to call it in messages.
        path: where the main file will be, a path or a URL; None for a stream.
        lost: what the format could not hold.
    """

    def __init__(self, location: Location, options: WriteOptions) -> None:
        self.options, self.name = options, name_of(location)
        self.lost: list[Loss] = []
        self.path = path_of(location)
        self._destination = _destination(location, options)
        if self.path is not None and _is_device(self.path):
            self.path = None
        self._main: TemporaryFile | None = None
        self._appended = 0
        self._staged: Staged | None = None
        self._is_in_folder = False
        self._side_files: set[str] = set()
        self._superseded: set[str] = set()
        # The side files that the old output lacks.
        self._added: list[str] = []
        self._resources = ExitStack()

    @property
    def max_shard_size(self) -> int | None:
        """The most bytes of tensors that the user wants in one file."""
        return self.options.max_shard_size

    @property
    def is_empty(self) -> bool:
        return self._main is None and self._staged is None

    def write(self, parts: Iterable[Bytes | Tensor]) -> None:
        """Append bytes, and tensors as their little-endian, C-order bytes, a chunk at a time."""
        self.lose([])
        file = self._main or self.main_file()
        for part in parts:
            if not isinstance(part, Bytes | Tensor):
                raise UsageError(f"a part must be bytes or a Tensor, not {type(part).__name__}")
            chunks: Iterable[Bytes] = part.chunks() if isinstance(part, Tensor) else [bytes(part)]
            for chunk in chunks:
                file.write_at(self._appended, chunk)
                self._appended += len(chunk)
                if file.progress is not None:
                    file.progress(len(chunk))

    def lose(
        self, items: Iterable[str | Loss], remedy: str = "", *, weights: int = 0, slots: int = 0
    ) -> None:
        """Declare what the format cannot hold, which is refused unless loss is allowed.

        Args:
            remedy: a sentence on how to avoid the loss.
            weights, slots: how many weights, and how many of the optimizers' tensors, the items
                stand for, so that they are not reported as written.
        """
        declared = [item if isinstance(item, Loss) else Loss(item) for item in items]
        if weights or slots:
            first = declared[0].text if declared else f"{weights + slots} of the tensors"
            declared[:1] = [Loss(first, weights=weights, slots=slots)]
        self.lost += declared
        if self.lost and not self.options.allow_loss:
            listed = "".join(f"\n  {loss.text}" for loss in self.lost)
            advice = f"{remedy} Pass {option('allow_loss', True)} to write the rest.".lstrip()
            raise RefusedError(f"the output would lose:{listed}\nNothing was written. {advice}")

    def enter(self, member: str) -> None:
        """Take the destination as a folder, and this file in it as the main one."""
        folder = self._folder_path()
        found = store_for(folder).facts(folder)
        if found is not None and not found.is_folder:
            folder = self._stage(lambda name: False, replaces_file=True).path
        self._resources.enter_context(self._destination.holding(folder))
        self.path, self._is_in_folder = os.path.join(folder, member), True

    def as_folder(
        self, owns: Callable[[str], bool], keeps: Callable[[str], bool] | None = None
    ) -> None:
        """Make the output a folder of `member`s, which replaces an old one whole.

        `owns` is asked about each old file that has no successor. If it is not the old
        checkpoint's, the write is refused.
        """
        self._stage(owns, replaces_file=False)

    @contextmanager
    def member(self, relative: str) -> Iterator["Output"]:
        """One file of the folder, for any format's writer."""
        if self._staged is None:
            raise UsageError("an output has members only after as_folder")
        options = replace(self.options, template=None, max_shard_size=None)
        with writing(self._staged.locate(relative), options, f"{self.name}/{relative}") as member:
            yield member
        self.lost += member.lost

    def main_file(self) -> TemporaryFile:
        if self.path is not None:
            found = store_for(self.path).facts(self.path)
            if found is not None and found.is_folder:
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
        self._main = self._draft(self._target())
        return self._main

    def side_file(self) -> TemporaryFile:
        if self.path is None:
            raise UsageError("this output takes several files, so it cannot go to a stream")
        return self._draft(self.path)

    def keep(self, side_file: TemporaryFile, name: str) -> None:
        """Put a finished side file in place.

        Its name must change with its content, to spare the old output.
        """
        path = self.beside(name)
        if not self.options.dry_run and store_for(path).facts(path) is None:
            self._added.append(path)
        self._destination.put(side_file, path)
        side_file.leave_cache()
        side_file.discard()
        self._side_files.add(name)

    def old_side_files(self, pattern: re.Pattern[str]) -> set[str]:
        """Return the matching names beside the main file."""
        if self.path is None or self.options.dry_run:
            return set()
        folder = os.path.dirname(self.path)
        return set(filter(pattern.fullmatch, store_for(folder).list(folder)))

    def supersede(self, names: Iterable[str]) -> None:
        """Have side files of the old output deleted, once the new one is committed."""
        self._superseded.update(names)

    def beside(self, name: str) -> str:
        assert self.path is not None
        return os.path.join(os.path.dirname(self.path), name)

    def _folder_path(self) -> str:
        if self.path is None:
            raise UsageError("this output is a folder, so it cannot go to a stream")
        return self.path

    def _stage(self, owns: Callable[[str], bool], *, replaces_file: bool) -> Staged:
        path, dry_run = self._folder_path(), self.options.dry_run
        if is_url(path):
            self._staged = StagedUpload(path)
        else:
            self._staged = StagedFolder(path, owns, replaces_file=replaces_file, dry_run=dry_run)
        self._resources.callback(self._staged.discard)
        return self._staged

    def _target(self) -> str:
        # A link stays a link, unless there are side files, which must lie beside it.
        path = self.path or ""
        return path if self._has_side_files() else self._destination.resolve(path)

    def _has_side_files(self) -> bool:
        # In a folder, other processes may have written them all.
        return self._is_in_folder or bool(self._side_files)

    def _draft(self, path: str) -> TemporaryFile:
        file = self._destination.draft(path, self.options.progress)
        self._resources.callback(file.discard)
        return file

    def _commit(self) -> None:
        self.lose([])  # A writer can't get past a refusal by catching it.
        if self.options.dry_run:
            if self._staged is not None:
                self._staged.check()
            return
        if self._main is not None:
            self._commit_main(self._main)
        elif self._side_files:  # Another process has the main file.
            self._destination.sync(os.path.dirname(self._target()))
            self._added = []
        if self._staged is not None:
            self._staged.commit(fsync=self.options.fsync)

    def _commit_main(self, main: TemporaryFile) -> None:
        target = self._target()
        if self._has_side_files():
            self._destination.sync(os.path.dirname(target))
        # An upload may have arrived though it seems to fail, and an interrupt may follow a rename.
        added, self._added = self._added, []
        try:
            self._destination.put(main, target)
        except OSError:
            self._added = [] if is_url(target) else added
            raise
        self._destination.sync(os.path.dirname(target))
        _remove(map(self.beside, self._superseded - self._side_files))

    def _clean_up(self) -> None:
        _remove(self._added)
        self._resources.close()


@contextmanager
def writing(location: Location, options: WriteOptions, name: str | None = None) -> Iterator[Output]:
    """An output that is committed if the block ends well, and otherwise leaves no trace."""
    name = name or name_of(location)
    try:
        output = Output(location, options)
        try:
            yield output
            output._commit()
        finally:
            output._clean_up()
    except CheckpointError as error:
        error.path = error.path or name
        raise
    except OSError as error:
        raise storage_error(error, "write", name) from error


def _destination(location: Location, options: WriteOptions) -> destinations.Destination:
    path = path_of(location)
    if path is None:
        check_stream(location, "write")
    if options.dry_run:
        return destinations.Nowhere()
    if path is None or _is_device(path):
        return destinations.Stream(path or location)
    if is_url(path):
        return destinations.ObjectStore(path, read_once=options.read_once)
    return destinations.Disk(fsync=options.fsync)


def _is_device(path: str) -> bool:
    """Any doubt is an error, since a device is overwritten in place."""
    try:
        mode = stat.S_IFREG if is_url(path) else os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def _remove(paths: Iterable[str]) -> None:
    """What can't be removed is only litter."""
    for path in paths:
        with suppress(OSError):
            store_for(path).remove(path)
