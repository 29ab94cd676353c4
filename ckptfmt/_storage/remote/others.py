"""The file systems that are reached through fsspec's common interface.

`autocommit=False` is of no use here: memory and adlfs ignore it, and sftp and ftp stage the file
in /tmp, from where a rename may fail.
"""

import errno
import posixpath
import secrets
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from fsspec.asyn import sync

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.files import OpenFile
from ckptfmt._storage.remote.driver import Driver, Upload, replaced, require_file
from ckptfmt._storage.remote.ranges import RangedFile
from ckptfmt._storage.stores import FileInfo

_COMMITS_ON_CLOSE = {"gs", "abfs"}
_RENAMES_OVER = {"sftp", "ftp", "local"}
# A blocking client may have one connection, and fsspec shares it among files.
_one_at_a_time = threading.RLock()


class Other(Driver):
    def __init__(self, system: Any, protocols: set[str]) -> None:
        super().__init__(system)
        self._protocols = protocols
        self._turn: AbstractContextManager[object] = (
            nullcontext() if system.async_impl else _one_at_a_time
        )

    def facts(self, url: str) -> FileInfo:
        with self._turn:
            return super().facts(url)

    def listing(self, url: str) -> dict[str, FileInfo]:
        with self._turn:
            return super().listing(url)

    def remove(self, url: str) -> None:
        with self._turn:
            require_file(self.facts(url))  # FTP has no error of its own for a missing file.
            super().remove(url)

    def remove_folder(self, url: str) -> None:
        with self._turn:
            has_folders = self._protocols & _RENAMES_OVER
            if has_folders and self.facts(url).is_folder and not self.listing(url):
                self.system.rmdir(self.path_of(url))

    def open(self, url: str) -> OpenFile:
        path = self.path_of(url)
        with self._turn:
            facts = require_file(self.facts(url))
            file = None if self.system.async_impl else self.system.open(path, cache_type="none")

        def fetch(start: int, end: int) -> bytes:
            with self._turn:
                try:
                    if file is None:
                        return bytes(self.system.cat_file(path, start=start, end=end))
                    file.seek(start)
                    return bytes(file.read(end - start))
                finally:
                    # No request can name a version, so the file is looked at again afterwards.
                    if self.facts(url) != facts:
                        raise replaced()

        def release() -> None:
            if file is not None:
                with self._turn:
                    file.close()

        return RangedFile(url, facts.size, fetch, release=release)

    def upload(self, url: str, size: int, part_count: int) -> Upload:
        path = self.path_of(url)
        if "memory" in self._protocols:
            return _Piped(self.system, path)
        if self._protocols & _RENAMES_OVER:
            return _Renamed(self.system, path, size)
        if self._protocols & _COMMITS_ON_CLOSE and not self._is_zonal(path):
            return _Closed(self.system, path)
        raise UnsupportedError(
            "this file system may show a half-written file in place of the old one; "
            "write to a local path, and copy the result there"
        )

    def _is_zonal(self, path: str) -> bool:
        """Google's zonal buckets show an object while it is being written."""
        for question in ("_uses_grpc_data_path", "_is_zonal_bucket"):
            if ask := getattr(self.system, question, None):
                return bool(sync(self.system.loop, ask, path.partition("/")[0]))
        return False


class _Piped(Upload):
    def __init__(self, system: Any, path: str) -> None:
        self._system, self._path = system, path
        self._parts: list[bytes] = []

    def send(self, index: int, part: bytes) -> None:
        self._parts.append(part)

    def commit(self) -> None:
        self._system.pipe_file(self._path, b"".join(self._parts))


class _Closed(Upload):
    """An object that appears when its file is closed."""

    # Azure takes 50,000 blocks.
    _BLOCK = 2**25

    def __init__(self, system: Any, path: str) -> None:
        self._system, self._path = system, path
        self._file: Any = None

    def begin(self) -> None:
        self._file = self._system.open(self._path, "wb", block_size=self._BLOCK, autocommit=True)

    def send(self, index: int, part: bytes) -> None:
        self._file.write(part)

    def commit(self) -> None:
        self._file.close()

    def abort(self) -> None:
        if self._file is not None:
            self._file.closed = True  # Or the garbage collector would close it, and so commit it.
            self._file.discard()


class _Renamed(Upload):
    """A hidden file beside the target, which takes its name at the end."""

    def __init__(self, system: Any, path: str, size: int) -> None:
        self._system, self._path, self._size = system, path, size
        self._folder = posixpath.dirname(path)
        self._hidden = posixpath.join(self._folder, f".{secrets.token_hex(8)}.upload")
        self._file: Any = None

    def begin(self) -> None:
        with _one_at_a_time:
            if self._system.isdir(self._path):
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            if not self._system.isdir(self._folder):
                self._system.makedirs(self._folder, exist_ok=True)
            self._file = self._system.open(self._hidden, "wb", autocommit=True)

    def send(self, index: int, part: bytes) -> None:
        with _one_at_a_time:
            self._file.write(part)

    def commit(self) -> None:
        with _one_at_a_time:
            self._file.close()
            self._system.invalidate_cache()
            # paramiko's close keeps quiet about a write that failed.
            if (size := self._system.size(self._hidden)) != self._size:
                raise OSError(errno.EIO, f"{size:,} of {self._size:,} bytes arrived")
            self._system.mv(self._hidden, self._path)

    def abort(self) -> None:
        with _one_at_a_time:
            with suppress(Exception):
                self._file.close()
            self._system.rm_file(self._hidden)
