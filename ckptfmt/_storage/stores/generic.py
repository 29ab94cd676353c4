"""The file systems that are reached through fsspec's common interface.

`autocommit=False` is of no use here: memory and adlfs ignore it, and sftp and ftp stage the file
in /tmp, from where a rename may fail.
"""

import errno
import posixpath
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.drafts import draft_name
from ckptfmt._storage.files import OpenFile, replaced_while_open
from ckptfmt._storage.stores.base import FileInfo
from ckptfmt._storage.stores.failures import reporting
from ckptfmt._storage.stores.ranges import RangedFile
from ckptfmt._storage.stores.remote import (
    Entry,
    RemoteStore,
    info_from,
    path_in_system,
    require_file,
)

_COMMITS_ON_CLOSE = {"gs", "abfs"}
_RENAMES_OVER = {"sftp", "ftp", "local"}
# Azure takes 50,000 blocks.
_BLOCK_SIZE = 2**25
# A blocking client may have one connection, and fsspec shares it among files.
_one_at_a_time = threading.RLock()


class GenericStore(RemoteStore):
    """Any of fsspec's file systems. It writes only to those that can replace a file in one step."""

    def __init__(self, system: Any, protocols: set[str]) -> None:
        super().__init__(system)
        self._protocols = protocols
        self._turn: AbstractContextManager[object] = (
            nullcontext() if system.async_impl else _one_at_a_time
        )

    def _forget(self, path: str) -> None:
        """Drop what the library has cached about a path."""
        self._system.invalidate_cache()

    def _stat(self, url: str) -> FileInfo:
        path = path_in_system(url)
        with self._turn:
            self._forget(path)
            return info_from(self._system.info(path))

    def _entries(self, url: str) -> Iterable[Entry]:
        path = path_in_system(url)
        with self._turn:
            self._forget(path)
            entries: Iterable[Entry] = self._system.ls(path, detail=True)
        return entries

    def _remove(self, url: str) -> None:
        with self._turn:
            require_file(self._stat(url))  # FTP has no error of its own for a missing file.
            self._system.rm_file(path_in_system(url))

    def _remove_folder(self, url: str) -> None:
        # An object store has no folders, and its `rmdir` would delete an empty bucket.
        with self._turn:
            has_folders = self._protocols & _RENAMES_OVER
            if has_folders and self._stat(url).is_folder and not self.list(url):
                self._system.rmdir(path_in_system(url))

    def _open(self, url: str) -> OpenFile:
        system, path = self._system, path_in_system(url)
        with self._turn:
            info = require_file(self._stat(url))
            file = None if system.async_impl else system.open(path, cache_type="none")

        def fetch(start: int, end: int) -> bytes:
            with self._turn:
                try:
                    if file is None:
                        return bytes(system.cat_file(path, start=start, end=end))
                    file.seek(start)
                    return bytes(file.read(end - start))
                finally:
                    # No request can name a version, so the file is looked at again afterwards.
                    if self._stat(url) != info:
                        raise replaced_while_open()

        def release() -> None:
            if file is not None:
                with self._turn:
                    file.close()

        return RangedFile(url, info.size, fetch, release=release)

    def _upload(self, url: str, size: int, parts: Iterator[bytes]) -> None:
        if "memory" in self._protocols:
            data = b"".join(parts)
            with self._writing(url):
                self._check_free(url)
                self._system.pipe_file(path_in_system(url), data)
        elif self._protocols & _RENAMES_OVER:
            self._upload_and_rename(url, size, parts)
        elif self._protocols & _COMMITS_ON_CLOSE and not self._is_zonal(url):
            self._upload_and_close(url, parts)
        else:
            raise UnsupportedError(
                "this file system may show a half-written file in place of the old one; "
                "write to a local path, and copy the result there"
            )

    @contextmanager
    def _writing(self, url: str) -> Iterator[None]:
        with reporting("write", url), self._turn:
            yield

    def _is_zonal(self, url: str) -> bool:
        """Return whether it is in one of Google's zonal buckets, which show unfinished objects."""
        if "gs" not in self._protocols:
            return False
        with self._writing(url):
            try:
                bucket = self._system.info(path_in_system(url).partition("/")[0])
            except OSError:  # Then gcsfs can't tell either, and uploads as to any other bucket.
                return False
        return bool(bucket.get("locationType") == "zone")

    def _upload_and_close(self, url: str, parts: Iterator[bytes]) -> None:
        """Send an object that appears when its file is closed."""
        with self._writing(url):
            path = path_in_system(url)
            file = self._system.open(path, "wb", block_size=_BLOCK_SIZE, autocommit=True)
        try:
            for part in parts:
                with self._writing(url):
                    file.write(part)
            with self._writing(url):
                self._check_free(url)
                file.close()
        except BaseException:
            # fsspec has no other way to keep the garbage collector from committing it.
            file.closed = True
            with suppress(Exception):
                file.discard()
            raise

    def _upload_and_rename(self, url: str, size: int, parts: Iterator[bytes]) -> None:
        """Send a hidden file beside the target, which takes its name at the end."""
        system, path = self._system, path_in_system(url)
        folder, name = posixpath.split(path)
        hidden = posixpath.join(folder, draft_name(name))
        with self._writing(url):
            if system.isdir(path):
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            if not system.isdir(folder):
                system.makedirs(folder, exist_ok=True)
        with self._aborting(url, {"path": hidden}):
            with self._writing(url):
                file = system.open(hidden, "wb", autocommit=True)
            try:
                for part in parts:
                    with self._writing(url):
                        file.write(part)
            except BaseException:
                with suppress(Exception), self._turn:
                    file.close()
                raise
            with self._writing(url):
                file.close()
                self._forget(hidden)
                # paramiko's close keeps quiet about a write that failed.
                if (arrived := system.size(hidden)) != size:
                    raise OSError(errno.EIO, f"{arrived:,} of {size:,} bytes arrived")
                self._check_free(url)
                system.mv(hidden, path)

    def _abort(self, upload: Mapping[str, str]) -> None:
        with self._turn:
            self._system.rm_file(upload["path"])
