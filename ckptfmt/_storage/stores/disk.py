"""The store behind local paths."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptfmt._storage import file_system
from ckptfmt._storage.drafts import TemporaryFile, draft_name, remove_abandoned
from ckptfmt._storage.files import OpenFile, open_path, replaced_while_open
from ckptfmt._storage.stores.base import FileInfo, Store

_LISTING_ATTEMPTS = 5


class DiskStore(Store):
    """A mounted file system. A file is drafted beside its place, and renamed."""

    can_share = True

    def stat(self, path: str) -> FileInfo | None:
        try:
            # A broken link is listed, so that reading it fails and it isn't passed over.
            status = os.stat(path, follow_symlinks=os.path.exists(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        return FileInfo(stat.S_ISDIR(status.st_mode), status.st_size, stamp, status.st_mtime)

    def list(self, folder: str) -> dict[str, FileInfo]:
        for _ in range(_LISTING_ATTEMPTS):
            try:
                names = os.listdir(folder or os.curdir)
            except FileNotFoundError:
                return {}
            infos = {
                name: info for name in names if (info := self.stat(os.path.join(folder, name)))
            }
            # What has vanished meanwhile may have made way for a file that we did not see.
            if len(infos) == len(names):
                break
        return infos

    def open(self, path: str) -> OpenFile:
        return open_path(path)

    def draft(self, path: str, *, fsync: bool) -> TemporaryFile:
        folder, name = os.path.split(path)
        draft = TemporaryFile(os.path.realpath(folder), name, 0o666)
        draft.is_to_be_synced = fsync
        # There may be no old file, and some file systems have no permissions to keep.
        with suppress(OSError):
            os.fchmod(draft.descriptor, stat.S_IMODE(os.stat(path).st_mode))
        return draft

    def put(self, draft: TemporaryFile, path: str) -> None:
        if draft.is_to_be_synced:
            file_system.sync_file(draft.descriptor)
        file_system.raise_delayed_errors(draft.descriptor)
        file_system.rename(draft.path, path)

    def share(self, source: str, info: FileInfo, path: str) -> None:
        folder, name = os.path.split(path)
        link = os.path.join(folder, draft_name(name))
        with open(source, "rb", buffering=0) as file:
            file_system.sync_file(file.fileno())  # Another tool may just have copied it here.
        os.link(os.path.realpath(source), link)
        try:
            if self.stat(link) != info:
                raise replaced_while_open()
            file_system.rename(link, path)
        finally:
            self.remove(link)  # A rename does nothing if the two are one file already.

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def remove_folder(self, folder: str) -> None:
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise

    def make_folders(self, folder: str) -> None:
        if os.path.isdir(folder or os.curdir):
            return
        parent = os.path.dirname(folder)
        self.make_folders(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        self.sync(parent)  # A synced file is lost all the same if its new folder is.

    def sync(self, folder: str) -> None:
        file_system.sync_folder(folder)

    def remove_abandoned(self, folder: str, targets: re.Pattern[str]) -> None:
        remove_abandoned(folder, targets)

    @contextmanager
    def lock(self, folder: str, *, wait: bool = False) -> Iterator[bool | None]:
        with file_system.locked(os.open(folder, os.O_RDONLY), wait=wait) as is_held:
            yield is_held
