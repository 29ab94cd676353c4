"""A folder whose files have fixed names, written out of sight and committed as a whole."""

import errno
import filecmp
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePath

from ckptfmt._model.blob import CHUNK
from ckptfmt._model.errors import InvalidFileError, RefusedError, StorageError, quote_names
from ckptfmt._storage import kernel
from ckptfmt._storage.drafts import (
    ANY_TARGET,
    create_draft_folder,
    draft_name,
    exactly,
    is_draft,
    remove_abandoned,
)
from ckptfmt._storage.file_system import rename, sync_file, sync_folder, unlock_and_close
from ckptfmt._storage.files import is_url, open_path
from ckptfmt._storage.stores import store_for

# Asked about a file of the old folder, by its relative name.
NameTest = Callable[[str], bool]
_Undo = list[Callable[[], None]]

# In a draft: the new files, the old ones once they are moved out, and the list of those to go.
_NEW, _OLD, _STALE = "new", "old", "stale.json"
# A draft lies in its target under this name while its files move in one by one.
_REPLACING = ".ckptfmt-replacing"


class DraftFolder:
    """The files that are to replace a folder's checkpoint.

    An old file that has no successor is deleted if `owns` says so, or else stays if `keeps` does.
    Any other makes the write refuse.

    Attributes:
        path: the hidden folder in which the new files are written.
    """

    def __init__(
        self,
        target: str,
        owns: NameTest,
        keeps: NameTest,
        *,
        sources: Iterable[str],
        replaces_file: bool,
        dry_run: bool,
    ) -> None:
        self._owns, self._keeps, self._sources = owns, keeps, sources
        self._members: dict[str, None] = {}
        if is_url(target):
            self._target = target
            self.check()
        else:
            self._target = os.path.realpath(target)
            is_file = os.path.exists(self._target) and not os.path.isdir(self._target)
            if is_file and not replaces_file:
                message = "the output is a folder, and this is a file"
                raise NotADirectoryError(errno.ENOTDIR, message)
        parent, name = self._place_for_draft(dry_run=dry_run)
        self._root, self._lock = create_draft_folder(parent, name)
        self.path = os.path.join(self._root, _NEW)
        os.mkdir(self.path)

    def _place_for_draft(self, *, dry_run: bool) -> tuple[str, str]:
        """Return the folder and the name for the draft, once those of killed writers are gone."""
        if dry_run or is_url(self._target):
            remove_abandoned(tempfile.gettempdir(), exactly("upload"))
            return tempfile.gettempdir(), "upload"
        parent, name = os.path.split(self._target)
        remove_abandoned(parent, exactly(name))
        remove_abandoned(self._target, ANY_TARGET)
        return (self._target if _is_pinned(self._target) else parent), name

    def locate(self, relative: str) -> str:
        """Return the path at which to write a member."""
        parts = relative.split("/")
        if "\0" in relative or any(part in ("", ".", "..", _REPLACING) for part in parts):
            raise InvalidFileError(f"{relative!r} is not the name of a file inside a folder")
        if relative in self._members:
            raise InvalidFileError(f"two of the folder's files would be named {relative!r}")
        self._members[relative] = None
        os.makedirs(os.path.join(self.path, *parts[:-1]), exist_ok=True)
        return os.path.join(self.path, *parts)

    def check(self) -> None:
        """Raise if the draft may not take the target's place."""
        if not is_url(self._target):
            self._sort_old_files()
            return
        store = store_for(self._target)
        # Without the right to list, only the listing's error shows that nothing is known.
        if store.stat(self._target) is not None or store.list(self._target):
            raise RefusedError(
                "an object store can't replace what is here by this kind of folder in one step; "
                "choose a new name, or delete the old one first"
            )

    def _sort_old_files(self) -> tuple[set[str], set[str]]:
        """Return the old files without a successor: those to delete, and those to keep."""
        old_files = _files_in(self._target)
        others = old_files - self._members.keys()
        stale = set(filter(self._owns, others))
        in_the_way = _folders_of(self._members)
        kept = {name for name in others - stale - in_the_way if self._keeps(name)}
        if unknown := others - stale - kept:
            raise RefusedError(f"replacing this folder would delete {quote_names(sorted(unknown))}")
        outgoing = old_files - kept
        for source in self._sources:
            for name in _names_within(self._target, source):
                if name in outgoing or name in _folders_of(outgoing):
                    raise RefusedError(
                        f"replacing this folder would delete the source, {name!r}; "
                        "write to another folder"
                    )
        return stale, kept

    def commit(self, *, fsync: bool) -> None:
        """Put the new files in the target's place. If this fails, the old ones are still there."""
        if is_url(self._target):
            self._upload()
            return
        stale, kept = self._sort_old_files()
        if fsync:
            _sync_tree(self.path)
        can_swap = not kept and not _is_pinned(self._target) and not _has_drafts(self._target)
        if can_swap and self._swap():
            if fsync:
                sync_folder(os.path.dirname(self._target))
            return
        with store_for(self._target).lock(self._target, wait=True):
            # Another writer may have had its turn meanwhile.
            stale, _ = self._sort_old_files()
            self._move_in(stale, fsync=fsync)

    def _new_files(self) -> list[str]:
        """Return the members with the weights last, without which no tool loads the folder."""
        side_files = sorted(_files_in(self.path) - self._members.keys())
        return [*side_files, *reversed(self._members)]

    def _upload(self) -> None:
        from ckptfmt._storage.stores.remote import RemoteStore  # It needs fsspec.

        self.check()
        store = store_for(self._target)
        assert isinstance(store, RemoteStore)
        with ExitStack() as undo:
            for name in self._new_files():
                file = open_path(os.path.join(self.path, name))
                url = os.path.join(self._target, name)
                store.upload(url, file.size, file.chunks())
                undo.callback(store.remove, url)
            undo.pop_all()

    def _swap(self) -> bool:
        """Replace the target whole. Returns False if an old folder can't be swapped in one step."""
        if os.path.isfile(self._target):
            if not kernel.exchange(self.path, self._target):
                self._replace_file()
            return True
        # There may be no old folder, and some file systems have no permissions to keep.
        with suppress(OSError):
            os.chmod(self.path, stat.S_IMODE(os.stat(self._target).st_mode))
        if store_for(self._target).list(self._target):
            return kernel.exchange(self.path, self._target)
        rename(self.path, self._target)
        return True

    def _replace_file(self) -> None:
        """Take a file's place in two steps. A crash between them leaves it as `*.old`."""
        aside = f"{self._root}.old"
        rename(self._target, aside)
        try:
            rename(self.path, self._target)
        except BaseException:
            rename(aside, self._target)
            raise
        os.unlink(aside)

    def _move_in(self, stale: set[str], *, fsync: bool) -> None:
        """Replace the checkpoint's files inside a folder that stays."""
        changed = [name for name in self._new_files() if not self._is_unchanged(name)]
        if len(changed) == 1 and "/" not in changed[0] and not stale:
            rename(os.path.join(self.path, changed[0]), os.path.join(self._target, changed[0]))
        else:
            self._move_in_under_marker(stale, fsync=fsync)
        if fsync:
            sync_folder(self._target)

    def _is_unchanged(self, name: str) -> bool:
        """Return whether a small file, such as a config, is in the target already."""
        new, old = os.path.join(self.path, name), os.path.join(self._target, name)
        if os.path.realpath(old) != old or not os.path.isfile(old):
            return False
        return os.path.getsize(new) <= CHUNK and filecmp.cmp(new, old, shallow=False)

    def _move_in_under_marker(self, stale: set[str], *, fsync: bool) -> None:
        """Move several files. Meanwhile, and after a kill, the draft's name marks the folder."""
        new_files = self._new_files()
        with open(os.path.join(self._root, _STALE), "w") as journal:
            json.dump(sorted(stale), journal)
            journal.flush()
            if fsync:
                sync_file(journal.fileno())
                sync_folder(self._root)
        marker = os.path.join(self._target, _REPLACING)
        with _undone_on_failure() as undo:
            _move(self._root, marker, undo)
            if fsync:
                sync_folder(self._target)
            _exchange_files(self._target, new_files, stale, undo)
            if fsync:
                for folder in {"", *_folders_of(new_files)}:
                    sync_folder(os.path.join(self._target, folder))
            _move(marker, self._root, undo)
        _remove_emptied_folders(self._target, stale)

    def discard(self) -> None:
        """Delete the unfinished folder or, after a commit, what it replaced."""
        unlock_and_close(self._lock)
        shutil.rmtree(self._root, ignore_errors=True)


def refuse_half_replaced(folder: str) -> None:
    """Raise if a local folder may hold files of two checkpoints."""
    if os.path.isdir(os.path.join(folder, _REPLACING)):
        raise StorageError(
            "a save is replacing this folder's files, or was killed while it did. Try again, or "
            f"finish it: delete the files that {_REPLACING}/{_STALE} lists, move in those of "
            f"{_REPLACING}/{_NEW}, and delete {_REPLACING}"
        )


def finish_replacing(folder: str) -> None:
    """Complete the moves of a save that was killed among them. Its files were all whole by then."""
    marker = os.path.join(folder, _REPLACING)
    if not os.path.isdir(marker):
        return
    with store_for(folder).lock(folder, wait=True) as is_held:
        if not os.path.isdir(marker):
            return
        new = os.path.join(marker, _NEW)
        if is_held is False or any(map(os.path.islink, (marker, new))):
            refuse_half_replaced(folder)
        with open(os.path.join(marker, _STALE)) as journal:
            try:
                stale = _files_in(folder) & set(json.load(journal))
            except (TypeError, ValueError):
                raise InvalidFileError(f"{_REPLACING} is damaged; delete it") from None
        _exchange_files(folder, sorted(_files_in(new)), stale, undo=[])
        litter = os.path.join(folder, draft_name(os.path.basename(os.path.realpath(folder))))
        rename(marker, litter)
        shutil.rmtree(litter, ignore_errors=True)


def _exchange_files(folder: str, new_files: list[str], stale: set[str], undo: _Undo) -> None:
    """Move the old files out and then the new ones in, so that other tools see no mixture."""
    marker = os.path.join(folder, _REPLACING)
    old_files = _files_in(folder)
    replaced = [name for name in reversed(new_files) if name in old_files]
    in_the_way = old_files & _folders_of(new_files)
    old = tempfile.mkdtemp(prefix=_OLD, dir=marker)
    for name in [*replaced, *sorted(stale | in_the_way)]:
        _move(os.path.join(folder, name), os.path.join(old, name), undo)
    for name in new_files:
        _move(os.path.join(marker, _NEW, name), os.path.join(folder, name), undo)


@contextmanager
def _undone_on_failure() -> Iterator[_Undo]:
    """Take back a failed block's steps. It stops where that fails too, so the marker stays."""
    undo: _Undo = []
    try:
        yield undo
    except BaseException:
        for step in reversed(undo):
            step()
        raise


def _move(source: str, target: str, undo: _Undo) -> None:
    """Rename a file or folder, making the folders that it needs, and note how to take that back."""

    def move_back() -> None:
        if not os.path.lexists(source):
            rename(target, source)

    _make_folders(os.path.dirname(target), undo)
    undo.append(move_back)  # First, since an interrupt may come just after the rename.
    rename(source, target)


def _make_folders(folder: str, undo: _Undo) -> None:
    if not os.path.isdir(folder):
        _make_folders(os.path.dirname(folder), undo)
        os.mkdir(folder)
        undo.append(lambda: os.rmdir(folder))


def _remove_emptied_folders(root: str, removed: Iterable[str]) -> None:
    for name in sorted(_folders_of(removed), reverse=True):
        folder = os.path.join(root, name)
        if not _is_pinned(folder):
            with suppress(OSError):
                os.rmdir(folder)


def _is_pinned(folder: str) -> bool:
    """Return whether a folder must stay itself, and can't be swapped for another."""
    if not os.path.isdir(folder):
        return False
    if os.path.ismount(folder) or not os.access(os.path.dirname(folder), os.W_OK):
        return True
    try:
        return PurePath(os.getcwd()).is_relative_to(folder)
    except FileNotFoundError:
        return False


def _files_in(root: str) -> set[str]:
    """Return the relative names of all files and links under a folder, but not those of drafts."""
    names = set()
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not _is_unfinished(name)]
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        for name in [*files, *links]:
            if not _is_unfinished(name):
                names.add(os.path.relpath(os.path.join(folder, name), root))
    return names


def _has_drafts(root: str) -> bool:
    """Return whether another writer may be at work under a folder."""
    return any(any(map(_is_unfinished, folders + files)) for _, folders, files in os.walk(root))


def _is_unfinished(name: str) -> bool:
    return name == _REPLACING or is_draft(name, ANY_TARGET)


def _folders_of(names: Iterable[str]) -> set[str]:
    """Return every folder on the way to any of these relative names."""
    return {str(parent) for name in names for parent in PurePath(name).parents[:-1]}


def _names_within(folder: str, path: str) -> set[str]:
    """Return the relative names of a path, and of what it links to, that lie below a folder."""
    parent, name = os.path.split(os.path.abspath(path))
    paths = map(PurePath, (os.path.join(os.path.realpath(parent), name), os.path.realpath(path)))
    return {str(each.relative_to(folder)) for each in paths if PurePath(folder) in each.parents}


def _sync_tree(root: str) -> None:
    for folder, _, _ in os.walk(root):
        sync_folder(folder)
