"""What a format's writer is given, and the one place where files are committed."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._model.blob import Bytes
from ckptfmt._model.errors import (
    CheckpointError,
    RefusedError,
    UsageError,
    quote_names,
    storage_error,
)
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.drafts import Progress, TemporaryFile, exactly, taking_turns
from ckptfmt._storage.files import Location, check_stream, is_url, name_of, path_of
from ckptfmt._storage.folders import DraftFolder, NameTest, finish_replacing
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import FileInfo, store_for
from ckptfmt._storage.stores.exclusive import must_be_new, taken


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """How an output is written.

    Attributes:
        dry_run: go through it all, and keep nothing.
        read_once: the tensors come from afar, and are not to be fetched twice.
        sources: the paths that the tensors come from. One is lost only if it is the output itself.
    """

    fsync: bool = True
    dry_run: bool = False
    read_once: bool = False
    allow_loss: bool = False
    trust_records: bool = False
    max_shard_size: int | None = None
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
        # A file object, or the path of a pipe or the like, which a rename would destroy.
        self._stream: Any = None
        if self.path is None:
            check_stream(location, "write")
            self._stream = location
        elif _is_device(self.path):
            self._stream, self.path = self.path, None
        self._store = store_for(self.path or "")
        self._main: TemporaryFile | None = None
        self._appended = 0
        self._folder: DraftFolder | None = None
        self._is_in_folder = False
        self._side_files: set[str] = set()
        self._superseded: set[str] = set()
        self._shadowing: set[str] = set()
        # The side files that the old output lacks, each with what was put there once it is.
        self._added: dict[str, FileInfo | None] = {}
        self._cleared: set[str] = set()
        self._resources = ExitStack()
        if self._is_on_disk:
            finish_replacing(self._required_path())

    @property
    def max_shard_size(self) -> int | None:
        """The most bytes of tensors that the user wants in one file."""
        return self.options.max_shard_size

    @property
    def is_empty(self) -> bool:
        """Whether the writer has begun neither a file nor a folder."""
        return self._main is None and self._folder is None

    @property
    def _is_on_disk(self) -> bool:
        return self.path is not None and not is_url(self.path) and not self.options.dry_run

    def write(self, parts: Iterable[Bytes | Tensor]) -> None:
        """Append bytes, and tensors as their little-endian, C-order bytes, a chunk at a time."""
        self._refuse_losses()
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
        self._refuse_losses(remedy)

    def _refuse_losses(self, remedy: str = "") -> None:
        if self.lost and not self.options.allow_loss:
            listed = [f"  {loss.text}" for loss in self.lost]
            allow = option("allow_loss", True)
            advice = f"{remedy} Convert with {allow} to write the rest.".lstrip()
            raise RefusedError(
                ["the output would lose:", *listed, f"Nothing was written. {advice}"]
            )

    def as_folder(self, owns: NameTest, keeps: NameTest | None = None) -> None:
        """Make the output a folder of `member`s, which replaces an old checkpoint whole.

        Args:
            owns: whether an old file that has no successor is the old checkpoint's, and is deleted.
            keeps: whether any other old file may stay. If one may not, the write is refused.
        """
        self._draft_folder(owns, keeps or _no_name, replaces_file=False)

    @contextmanager
    def member(self, relative: str) -> Iterator["Output"]:
        """Open one file of the folder, for any format's writer."""
        if self._folder is None:
            raise UsageError("an output has members only after as_folder")
        options = replace(self.options, max_shard_size=None)
        with writing(self._folder.locate(relative), options, f"{self.name}/{relative}") as member:
            yield member
        self.lost += member.lost

    def enter(self, member: str) -> None:
        """Take the destination as a folder, and this file in it as the main one.

        Other writers are kept out of the folder until the output is committed.
        """
        folder = self._required_path()
        info = self._store.stat(folder)
        if info is not None and not info.is_folder:
            folder = self._draft_folder(_no_name, _no_name, replaces_file=True).path
        elif self._is_on_disk:
            parent, name = os.path.split(os.path.realpath(folder))
            self._store.remove_abandoned(parent, exactly(name))
            self._resources.enter_context(self._holding(folder))
        self.path, self._is_in_folder = os.path.join(folder, member), True
        self._remove_abandoned(self.path)

    @contextmanager
    def _holding(self, folder: str) -> Iterator[None]:
        """Make a local folder if need be, and lock it."""
        is_new = False
        with suppress(FileExistsError):
            os.mkdir(folder)
            is_new = True
        try:
            if is_new:
                self._sync_beside(os.path.abspath(folder))
            with self._store.lock(folder, wait=True) as is_held:
                if is_held is False:
                    raise RefusedError("this thread is in the middle of a save to this folder")
                yield
        finally:
            if is_new:
                with suppress(OSError):  # It is empty only if nothing was committed.
                    os.rmdir(folder)

    def main_file(self) -> TemporaryFile:
        """Start the file whose arrival commits the output."""
        target = self._target()
        if self.path is not None:
            info = self._store.stat(self.path)
            if info is not None and info.is_folder:
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            if info is not None and must_be_new(self.path):
                raise taken(self.path)
            self._remove_abandoned(target)
        self._main = self._draft(target)
        return self._main

    def side_file(self) -> TemporaryFile:
        """Start a file that `keep` will put beside the main one."""
        if self.path is None:
            raise UsageError("this output takes several files, so it cannot go to a stream")
        return self._draft(self.path)

    def keep(self, side_file: TemporaryFile, name: str) -> None:
        """Put a finished side file in place.

        Its name must change with its content, to spare the old output.
        """
        if not self.options.dry_run:
            with self._adding(name) as path:
                self._store.put(side_file, path)
        side_file.leave_cache()
        side_file.discard()
        self._side_files.add(name)

    def keep_shared(self, source: str, info: FileInfo, name: str) -> bool:
        """Have a file of the same store as a side file, if the store can do so without writing."""
        with suppress(OSError), self._adding(name) as path:
            self._store.share(source, info, path)
            self._side_files.add(name)
            return True
        return False

    @contextmanager
    def _adding(self, name: str) -> Iterator[str]:
        """Yield a side file's path. A new file there is deleted unless the output is committed."""
        path = self.beside(name)
        if self._store.stat(path) is None:
            self._added[path] = None
        yield path
        if path in self._added and self._is_on_disk:
            self._added[path] = self._store.stat(path)

    def old_side_files(self, pattern: re.Pattern[str]) -> set[str]:
        """Return the matching names beside the main file, of which no live writer has need.

        It waits for other writers of the main file, and holds them off until the commit. So call
        it once, before the first `side_file`.
        """
        if self.path is None or self.options.dry_run:
            return set()
        self._remove_abandoned(self.path)
        if self._is_on_disk and self._resources.enter_context(taking_turns(self.path)) is False:
            return set()  # A signal handler has interrupted a save to this place.
        try:
            names = self._store.list(os.path.dirname(self.path))
        except OSError as error:
            if error.errno != errno.EACCES:
                raise
            return set()
        return set(filter(pattern.fullmatch, names))

    def supersede(self, names: Iterable[str], *, required: bool = False) -> None:
        """Have files beside the main one deleted after the commit, unless they were just kept.

        Args:
            required: whether they would be loaded in place of the new output, so that it is an
                error if they stay.
        """
        for name in names:
            self._superseded.add(name)
            if required:
                self._shadowing.add(name)

    def beside(self, name: str) -> str:
        """Return the path of a file in the main file's folder."""
        return os.path.join(os.path.dirname(self._required_path()), name)

    def _required_path(self) -> str:
        if self.path is None:
            raise UsageError("this output is a folder, so it cannot go to a stream")
        return self.path

    def _target(self) -> str:
        """Return where the main file goes. A link stays one, unless side files lie beside it."""
        path = self.path or ""
        if self._is_on_disk and not self._has_side_files():
            return os.path.realpath(path)
        return path

    def _has_side_files(self) -> bool:
        # In a folder, other processes may have written them all.
        return self._is_in_folder or bool(self._side_files)

    def _remove_abandoned(self, path: str) -> None:
        """Clear the drafts of a file, once, before the new ones need the room."""
        if self._is_on_disk and path not in self._cleared:
            self._cleared.add(path)
            folder, name = os.path.split(path)
            self._store.remove_abandoned(folder, exactly(name))

    def _draft(self, path: str) -> TemporaryFile:
        if self.path is None or self.options.dry_run:
            file = TemporaryFile.in_temporary_folder()
        else:
            file = self._store.draft(path, fsync=self.options.fsync)
        self._resources.callback(file.discard)
        file.progress, file.discards = self.options.progress, self.options.dry_run
        if self.options.read_once:
            file.postpones = False
        return file

    def _draft_folder(self, owns: NameTest, keeps: NameTest, *, replaces_file: bool) -> DraftFolder:
        self._folder = DraftFolder(
            self._required_path(),
            owns,
            keeps,
            sources=self.options.sources,
            replaces_file=replaces_file,
            dry_run=self.options.dry_run,
        )
        self._resources.callback(self._folder.discard)
        return self._folder

    def _commit(self) -> None:
        self._refuse_losses()  # A writer can't get past a refusal by catching it.
        self._refuse_to_delete_sources()
        if self.options.dry_run:
            if self._folder is not None:
                self._folder.check()
            return
        if self._main is not None and self._stream is not None:
            _copy_to_stream(self._main, self._stream)
        elif self._main is not None:
            self._commit_main(self._main)
        elif self._side_files:  # Another process has the main file.
            self._sync_beside(self._target())
            self._added = {}
        if self._folder is not None:
            self._folder.commit(fsync=self.options.fsync)

    def _refuse_to_delete_sources(self) -> None:
        sources = set(map(_resolved, self.options.sources))
        outgoing = sorted(self._superseded - self._side_files)
        if names := [name for name in outgoing if _resolved(self.beside(name)) in sources]:
            raise RefusedError(
                f"writing here would delete the source, {quote_names(names)}; "
                "write to another folder"
            )

    def _commit_main(self, main: TemporaryFile) -> None:
        target = self._target()
        if self._has_side_files():
            self._sync_beside(target)
        # An upload may have arrived though it seems to fail, and an interrupt may follow a rename.
        added, self._added = self._added, {}
        try:
            self._store.put(main, target)
        except OSError:
            if not is_url(target):
                self._added = added
            raise
        self._sync_beside(target)
        self._remove_superseded(target)

    def _remove_superseded(self, target: str) -> None:
        if shadowing := self._shadowing - self._side_files:
            for name in sorted(shadowing):
                with accessing(
                    self.name, f"delete {name!r}, which would load in place of the save"
                ):
                    self._store.remove(self.beside(name))
            self._sync_beside(target)
        for name in self._superseded - self._shadowing - self._side_files:
            with suppress(OSError):  # What can't be removed is only litter.
                self._store.remove(self.beside(name))

    def _sync_beside(self, path: str) -> None:
        if self.options.fsync:
            self._store.sync(os.path.dirname(path))

    def _clean_up(self) -> None:
        """Delete the side files of an output that was not committed, and all drafts."""
        with self._resources:
            for path, info in self._added.items():
                with suppress(OSError):
                    if must_be_new(main := self._required_path()) and self._store.stat(main):
                        break  # The writer that came first may have side files of the same names.
                    # A save in a signal handler may have put the same file there since.
                    if info is None or self._store.stat(path) == info:
                        self._store.remove(path)


@contextmanager
def writing(location: Location, options: WriteOptions, name: str | None = None) -> Iterator[Output]:
    """Open an output that is committed if the block ends well, and otherwise leaves no trace."""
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


def _no_name(name: str) -> bool:
    return False


def _resolved(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _is_device(path: str) -> bool:
    """Return whether a path is a pipe or the like. Any doubt raises: those are written in place."""
    if is_url(path):
        return False
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def _copy_to_stream(file: TemporaryFile, stream: Any) -> None:
    """Write a finished draft to a file object, or to a device by its path."""
    if isinstance(stream, str):
        with open(stream, "wb") as device:
            _copy_to_stream(file, device)
        return
    for chunk in file.chunks():
        while chunk:
            # An unbuffered stream may take only a part, and a home-made one may not say.
            count = stream.write(bytes(chunk))
            chunk = chunk[len(chunk) if count is None else count :]
    if hasattr(stream, "flush"):
        stream.flush()
