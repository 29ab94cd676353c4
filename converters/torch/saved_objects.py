"""Torch files as the trees that torch.load would return, for formats that are made of them."""

import io
import os
from functools import lru_cache
from typing import Any

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.blob import Blob, Joined
from ckptfmt._model.errors import InvalidFileError, UsageError
from ckptfmt._storage import zip_reader
from ckptfmt._storage.files import OpenFile, is_url, replaced_while_open
from ckptfmt._storage.source import Source, accessing, errors_at
from ckptfmt._storage.stores import store_for
from ckptfmt.converters.torch import _legacy
from ckptfmt.converters.torch.archive import Archive

_MOST_OPEN = 64


def load(file: Source) -> Any:
    """Return the object in a torch file, with lazy tensors and inert records."""
    with errors_at(file.name):
        directory = zip_reader.directory(file)
        if not directory and not file.head.startswith(b"\x80"):
            raise InvalidFileError("this is no torch file; its save or its copy did not finish")
        if not directory:
            return _legacy.read(file)[0]
        members = {name.partition("/")[2]: info for name, info in directory.items()}
        # A damaged name would hide the byte order, and finding a member's data checks its name.
        for name, info in members.items():
            if not name.startswith(vocabulary.STORAGE_FOLDER):
                zip_reader.data_offset(file, info)
        return Archive(file, members).unpickle("data")[0]


def source_of(blob: Blob, name: str, *, verify: bool) -> Source:
    """Return a source for bytes that are open already."""
    source = Source(io.BytesIO(), verify=verify)
    source.name, source.blob = name, blob
    return source


class TorchFiles:
    """The torch files in a folder, or beside a file. There may be more than can be open at once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._name = source.name if source.is_folder else os.path.dirname(source.name)
        path = source.path or ""
        self._path = path if source.is_folder else os.path.dirname(path)
        # A file that drops out of the cache closes when its last reader is done with it.
        self._opened = lru_cache(None if is_url(path) else _MOST_OPEN)(self._open)
        self._stamps: dict[str, object] = {}
        self._blobs: list[Blob] = []
        self._is_closed = False
        source.on_close(self._close)

    def load(self, relative: str) -> Any:
        """Return the object in one of the files."""
        self._blobs.append(blob := _Reopened(self, relative))
        name = os.path.join(self._name, relative)
        return load(source_of(blob, name, verify=self._source.verify))

    def name_when_saved(self, relative: str) -> str | None:
        """Return the stem of the name that a file was saved under, which its archive records."""
        name = os.path.join(self._name, relative)
        with errors_at(name):
            members = zip_reader.directory(source_of(_Reopened(self, relative), name, verify=False))
        return next((member.partition("/")[0] for member in members), None)

    def expect_expansion(self, nbytes: int) -> None:
        """Refuse tensors of this size, if that is out of all proportion to the files read."""
        whole = source_of(Joined(self._blobs), self._name, verify=False)
        whole.expect_expansion(nbytes, "its tensors put together")

    def file(self, relative: str) -> OpenFile:
        """Return one of the files, open."""
        if self._is_closed:
            raise UsageError("the checkpoint is closed; read its tensors first", path=self._name)
        return self._opened(relative)

    def _open(self, relative: str) -> OpenFile:
        file = self._source.opener(relative)()
        if not is_url(self._path):
            path = os.path.join(self._path, relative)
            with accessing(os.path.join(self._name, relative)):
                info = store_for(path).stat(path)
                if info is None or self._stamps.setdefault(relative, info.stamp) != info.stamp:
                    raise replaced_while_open()
        else:
            self._source.on_close(file.close)
        return file

    def _close(self) -> None:
        self._is_closed = True
        self._opened.cache_clear()


class _Reopened(Blob):
    """A file that is opened again whenever it is needed."""

    is_random_access = True

    def __init__(self, files: TorchFiles, relative: str) -> None:
        self._files, self._relative = files, relative
        self.size = files.file(relative).size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._files.file(self._relative).read_into(buffer, offset)
