"""Reading more files than a process may have open."""

import resource
from collections.abc import Callable
from functools import lru_cache

from ckptfmt._model.errors import UsageError, storage_error
from ckptfmt._storage.files import FileBlob, OpenFile, open_path, replaced_while_open


def is_scarce(file: FileBlob) -> bool:
    """Tell whether the process had used half of its descriptors when this file was opened.

    Until then files are best kept open, since they so outlast being replaced.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A new descriptor gets the lowest free number.
    return limit != resource.RLIM_INFINITY and file.descriptor >= limit // 2


class Reopened(OpenFile):
    """A local file that is opened again when it is read, and must then be the same one."""

    is_random_access = True

    def __init__(self, path: str, first: FileBlob) -> None:
        self._path, self._stamp, self.size = path, first.stamp, first.size
        self._is_closed = False
        self.close: Callable[[], object] = self._close

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._is_closed:
            raise UsageError("the checkpoint is closed; read its tensors first", path=self._path)
        _recently_opened(self).read_into(buffer, offset)

    def open(self) -> FileBlob:
        file = open_path(self._path)
        if file.stamp != self._stamp:
            file.close()
            raise storage_error(replaced_while_open(), "read", self._path)
        return file

    def _close(self) -> None:
        self._is_closed = True
        _recently_opened.cache_clear()


# A file that drops out of the cache closes as soon as nothing reads it.
_recently_opened = lru_cache(16)(Reopened.open)
