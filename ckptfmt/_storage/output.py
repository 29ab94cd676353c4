"""What a format's writer is given, and the one place where files are committed."""

import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._model.blob import CHUNK
from ckptfmt._model.errors import CheckpointError, RefusedError, UsageError, storage_error
from ckptfmt._storage.files import Location, check_stream, name_of, path_of
from ckptfmt._storage.folders import StagedFolder
from ckptfmt._storage.source import Source
from ckptfmt._storage.temporary import Progress, TemporaryFile, sync_folder


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    fsync: bool = True
    # Go through it all, and keep nothing.
    dry_run: bool = False
    allow_loss: bool = False
    trust_records: bool = False
    max_shard_size: int | None = None
    # The file whose structure a reset keeps.
    template: Source | None = None
    progress: Progress | None = None


class Output:
    """An output in the making: one main file, and perhaps side files that it refers to.

    Attributes:
        path: where the main file will be; None for a stream.
        lost: what the format could not hold.
    """

    def __init__(self, location: Location, options: WriteOptions) -> None:
        self.options, self.name = options, name_of(location)
        self.lost: list[str] = []
        self.path = path_of(location)
        self._stream: Any = location
        if self.path is None:
            check_stream(location, "write")
        elif _is_device(self.path):
            self.path = None
        self._main: TemporaryFile | None = None
        self._folder: StagedFolder | None = None
        self._temporaries: list[TemporaryFile] = []
        self._side_files: dict[str, TemporaryFile] = {}
        self._superseded: set[str] = set()
        self._undo: list[Callable[[], None]] = []

    def lose(self, items: list[str], remedy: str = "") -> None:
        """Declare what the format cannot hold, which is refused unless loss is allowed."""
        if items and not self.options.allow_loss:
            listed = "".join(f"\n  {item}" for item in items)
            raise RefusedError(
                f"the output would lose:{listed}\n"
                f"Nothing was written. {remedy}Pass --allow-loss to write the rest."
            )
        self.lost += items

    def enter(self, member: str) -> None:
        """Take the destination as a folder, and this file in it as the main one."""
        if self.path is None:
            raise UsageError("this output is a folder, so it cannot go to a stream")
        folder = self.path
        if not os.path.isdir(folder) and not self.options.dry_run:
            os.mkdir(folder)
            self._undo.append(lambda: os.rmdir(folder))
            self._sync_folder(os.path.dirname(os.path.abspath(folder)))
        self.path = os.path.join(folder, member)

    def as_folder(self, owns: Callable[[str], bool]) -> None:
        """Make the output a folder of `member`s, which replaces an old one whole.

        `owns` is asked about each old file that has no successor. If it is not the old
        checkpoint's, the write is refused.
        """
        if self.path is None:
            raise UsageError("this output is a folder, so it cannot go to a stream")
        self._folder = StagedFolder(
            self.path, owns, tempfile.gettempdir() if self.options.dry_run else None
        )

    @contextmanager
    def member(self, relative: str) -> Iterator["Output"]:
        """One file of the folder, for any format's writer."""
        assert self._folder is not None
        options = replace(self.options, template=None, max_shard_size=None)
        with writing(self._folder.locate(relative), options, f"{self.name}/{relative}") as member:
            yield member
        self.lost += member.lost

    def main_file(self) -> TemporaryFile:
        if self.path is not None and os.path.isdir(self.path):
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        self._main = self._temporary()
        return self._main

    def side_file(self) -> TemporaryFile:
        if self.path is None:
            raise UsageError("this output takes several files, so it cannot go to a stream")
        return self._temporary()

    def keep(self, side_file: TemporaryFile, name: str) -> None:
        """Name a side file. The name must change with the content, to spare the old output."""
        self._side_files[name] = side_file

    def supersede(self, names: set[str]) -> None:
        """Have side files of the old output deleted, once the new one is committed."""
        self._superseded |= names

    def _target(self) -> str:
        assert self.path is not None
        # A link stays a link, unless there are side files, which must lie beside it.
        return os.path.abspath(self.path) if self._side_files else os.path.realpath(self.path)

    def _temporary(self) -> TemporaryFile:
        progress = self.options.progress
        if self.path is None or self.options.dry_run:
            file = TemporaryFile(tempfile.gettempdir(), "stream", 0o600, progress)
            file.discards = self.options.dry_run
            self._temporaries.append(file)
            return file
        file = TemporaryFile(*os.path.split(self._target()), 0o666, progress)
        self._temporaries.append(file)
        # Some file systems have no permissions to keep.
        with suppress(FileNotFoundError, PermissionError):
            os.fchmod(file.descriptor, stat.S_IMODE(os.stat(self.path).st_mode))
        return file

    def _commit(self) -> None:
        if self._folder is not None:
            self._folder.commit(fsync=self.options.fsync)
            return
        assert self._main is not None
        if self.path is None:
            self._send(self._main)
            return
        target = self._target()
        folder = os.path.dirname(target)
        if self.options.fsync:
            for file in (*self._side_files.values(), self._main):
                os.fsync(file.descriptor)
        for name, file in self._side_files.items():
            self._place(file, os.path.join(folder, name))
        if self._side_files:
            self._sync_folder(folder)
        os.replace(self._main.path, target)
        self._undo.clear()
        self._sync_folder(folder)
        for name in self._superseded - set(self._side_files):
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))

    def _place(self, side_file: TemporaryFile, path: str) -> None:
        if not os.path.lexists(path):
            self._undo.append(lambda: os.unlink(path))
        os.replace(side_file.path, path)

    def _sync_folder(self, folder: str) -> None:
        if self.options.fsync:
            sync_folder(folder)

    def _send(self, file: TemporaryFile) -> None:
        if isinstance(self._stream, str | os.PathLike):
            with open(self._stream, "wb") as device:
                _copy(file, device)
        else:
            _copy(file, self._stream)

    def _clean_up(self) -> None:
        for file in self._temporaries:
            file.discard()
        if self._folder is not None:
            self._folder.discard()
        for undo in reversed(self._undo):
            with suppress(OSError):
                undo()


@contextmanager
def writing(location: Location, options: WriteOptions, name: str | None = None) -> Iterator[Output]:
    """An output that is committed if the block ends well, and otherwise leaves no trace."""
    output = Output(location, options)
    try:
        yield output
        if not options.dry_run:
            output._commit()
        elif output._folder is not None:
            output._folder.check()
    except CheckpointError as error:
        error.path = error.path or name or output.name
        raise
    except OSError as error:
        raise storage_error(error, "write", name or output.name) from error
    finally:
        output._clean_up()


def _is_device(path: str) -> bool:
    """Whether the path is a pipe or the like, which a rename would destroy."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _copy(file: TemporaryFile, stream: Any) -> None:
    offset = 0
    while data := os.pread(file.descriptor, CHUNK, offset):
        # An unbuffered stream may take only a part, and a home-made one may not say.
        count = stream.write(data)
        offset += len(data) if count is None else count
    if hasattr(stream, "flush"):
        stream.flush()
