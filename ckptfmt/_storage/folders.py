"""A folder whose files have fixed names, committed as a whole."""

import ctypes
import errno
import os
import shutil
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckptfmt._model.errors import InvalidFileError, RefusedError, quote_names
from ckptfmt._storage.files import open_path
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.temporary import sync_folder

_CURRENT_FOLDER, _EXCHANGE = -100, 2


class Staged(ABC):
    """A new folder, written out of sight."""

    def __init__(self, parent: str, name: str) -> None:
        self.path = os.path.join(parent, f".{name[:50]}.{os.urandom(6).hex()}.ckptfmt-tmp")
        self._members: dict[str, None] = {}
        os.mkdir(self.path)

    def locate(self, relative: str) -> str:
        parts = relative.split("/")
        if "\0" in relative or any(part in ("", ".", "..") for part in parts):
            raise InvalidFileError(f"{relative!r} is not the name of a file inside a folder")
        if relative in self._members:
            raise InvalidFileError(f"two of the folder's files would be named {relative!r}")
        self._members[relative] = None
        os.makedirs(os.path.join(self.path, *parts[:-1]), exist_ok=True)
        return os.path.join(self.path, *parts)

    @abstractmethod
    def check(self) -> None:
        """Raise if it may not take the target's place."""

    @abstractmethod
    def commit(self, *, fsync: bool) -> None: ...

    def discard(self) -> None:
        """Deletes the unfinished folder or, after a commit, what it replaced."""
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            os.unlink(self.path)


class StagedUpload(Staged):
    """An object store can't swap folders, so the target must be new."""

    def __init__(self, target: str) -> None:
        self._target = target
        self.check()
        super().__init__(tempfile.gettempdir(), "upload")

    def check(self) -> None:
        if store_for(self._target).facts(self._target) is not None:
            raise RefusedError(
                "an object store can't replace what is here by this kind of folder in one step; "
                "choose a new name, or delete the old one first"
            )

    def commit(self, *, fsync: bool) -> None:
        from ckptfmt._storage.remote import Remote

        self.check()
        remote = Remote(self._target)
        with ExitStack() as undo:
            # Writers begin with the weights, without which no tool takes it for a checkpoint.
            for name in [
                *sorted(_files_in(self.path) - {*self._members}),
                *reversed(self._members),
            ]:
                file, url = (
                    open_path(os.path.join(self.path, name)),
                    os.path.join(self._target, name),
                )
                remote.upload(url, file.size, file.chunks())
                undo.callback(remote.remove, url)
            undo.pop_all()


class StagedFolder(Staged):
    """`owns` says whether a file of the old folder is part of the old checkpoint."""

    def __init__(
        self, target: str, owns: Callable[[str], bool], *, replaces_file: bool, dry_run: bool
    ) -> None:
        self._target, self._owns = os.path.realpath(target), owns
        if os.path.exists(self._target) and not os.path.isdir(self._target) and not replaces_file:
            raise NotADirectoryError(errno.ENOTDIR, "the output is a folder, and this is a file")
        parent, name = os.path.split(self._target)
        super().__init__(tempfile.gettempdir() if dry_run else parent, name)

    def check(self) -> None:
        """Refuse to delete a file that is not the old checkpoint's, and has no successor."""
        if others := [n for n in _files_in(self._target) - {*self._members} if not self._owns(n)]:
            raise RefusedError(f"replacing this folder would delete {quote_names(sorted(others))}")

    def commit(self, *, fsync: bool) -> None:
        self.check()
        # There may be no old folder, and some file systems have no permissions to keep.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            os.chmod(self.path, stat.S_IMODE(os.stat(f"{self._target}/").st_mode))
        for folder, _, _ in os.walk(self.path) if fsync else ():
            sync_folder(folder)
        if os.path.isfile(self._target) or store_for(self._target).listing(self._target):
            _exchange(self.path, self._target)
        else:
            os.replace(self.path, self._target)
        if fsync:
            sync_folder(os.path.dirname(self._target))


def _files_in(root: str) -> set[str]:
    """Links to folders too, which a walk does not enter."""
    return {
        os.path.relpath(os.path.join(folder, name), root)
        for folder, folders, files in os.walk(root)
        for name in files + [n for n in folders if os.path.islink(os.path.join(folder, n))]
    }


def _exchange(new: str, old: str) -> None:
    """In one step where the system can. Elsewhere a crash leaves the old folder as `*.old`."""
    with suppress(AttributeError):
        paths = (_CURRENT_FOLDER, os.fsencode(new), _CURRENT_FOLDER, os.fsencode(old))
        if ctypes.CDLL(None).renameat2(*paths, _EXCHANGE) == 0:
            return
    aside = f"{new}.old"
    os.replace(old, aside)
    try:
        os.replace(new, old)
    except BaseException:
        os.replace(aside, old)
        raise
    os.replace(aside, new)
