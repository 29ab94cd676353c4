"""What a format's reader is given."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, BinaryIO, Self, TypeVar, cast

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.dtypes import BY_NAME
from ckptfmt._model.errors import (
    CheckpointError,
    InvalidFileError,
    UnsupportedError,
    UsageError,
    storage_error,
)
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.descriptors import Reopened, is_scarce
from ckptfmt._storage.files import (
    FileBlob,
    Location,
    OpenFile,
    is_url,
    name_of,
    open_stream,
    path_of,
)
from ckptfmt._storage.folders import refuse_half_replaced
from ckptfmt._storage.stores import FileInfo, store_for

T = TypeVar("T")

# In a URL, these would lead to another host or file system, or be decoded into a way out.
_LEAVES_URL = re.compile(r"::|://|[?#\\]|%2[eEfF]")
# A folder of Hugging Face's cache, and a file of the store that its repositories share.
_HUB_SNAPSHOT = re.compile(r"(?P<repository>.*)/snapshots/.+", re.DOTALL)
_HUB_SHARED_BLOB = re.compile(r"blobs/(?P<start>[0-9a-f]{2})/(?P=start)[0-9a-f]{62}")


class Source:
    """An open input: a file, a file object or a folder.

    Only `name`, `path`, `size`, `head`, `read`, `tensor`, `is_folder`, `listing`, `member`,
    `verify`, `assumed.get`, `note` and `on_close` are public. The rest serves the built-in
    formats, and may change.

    Attributes:
        name: what to call it in messages.
        path: a path or a URL; None for a file object.
        blob: its bytes; empty for a folder.
        verify: whether to check checksums.
        use_manifest: False if a manifest in it is to be passed over.
        assumed: what the user says of it, where the file itself is silent.
        given_path: the path that was named, which stays when a wrapper is unpacked.
        wrappers: how many wrappers it has come out of.
        notes: what a plug-in's reader has given to `note`.
    """

    def __init__(
        self,
        location: Location,
        *,
        verify: bool = True,
        use_manifest: bool = True,
        assumed: Assumptions | None = None,
    ) -> None:
        self.assumed = assumed or Assumptions()
        self.name, self.path = name_of(location), path_of(location)
        self.given_path, self.wrappers = self.path, 0
        self._packed_size: int | None = None
        self.verify, self.use_manifest = verify, use_manifest
        self.notes: list[str] = []
        self.is_folder = False
        self._closers: list[Callable[[], object]] = []
        self._siblings: dict[str, Blob] = {}
        self._unread: set[str] = set()
        self._parsed: dict[object, Any] = {}
        self._expanded = 0
        self.blob: Blob = InMemory(b"")
        if self.path is None:
            blob, start = open_stream(cast(BinaryIO, location), self.name)
            self.blob = self._closing(blob).window(start, blob.size - start)
            return
        with accessing(self.name):
            info = store_for(self.path).stat(self.path)
            self.is_folder = info is not None and info.is_folder
            if not self.is_folder:
                self.blob = self._closing(_open(self.path))
            elif not is_url(self.path):
                refuse_half_replaced(self.path)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, by which a format knows its files."""
        return bytes(self.blob.read(0, min(self.blob.size, 4096)))

    @property
    def size(self) -> int:
        """The number of bytes; 0 for a folder."""
        return self.blob.size

    def read(self, offset: int, size: int) -> bytes:
        """Return these bytes. A range past the end is an `InvalidFileError`, not an allocation."""
        return bytes(self._window(offset, size).read())

    def tensor(self, dtype: str, shape: Iterable[int], offset: int) -> Tensor:
        """Return a tensor whose little-endian, C-order bytes start here, and are read on demand.

        `dtype` is a `DType` or its full name, since "i8" means one thing in NumPy and another
        elsewhere.
        """
        element = BY_NAME.get(str(dtype))
        if element is None:
            raise UnsupportedError(f"there is no dtype {dtype!r}; there are {', '.join(BY_NAME)}")
        lengths = (int(n) if isinstance(n, np.integer) else n for n in shape)
        dims = checked_shape(lengths, f"at byte {offset}")
        return Tensor._lazy(element, dims, self._window(offset, element.nbytes(dims)))

    def _window(self, offset: int, size: int) -> Blob:
        """Return a range of the file, by numbers that may come straight from a damaged header."""
        if not all(type(n) is int or isinstance(n, np.integer) for n in (offset, size)):
            raise InvalidFileError(f"an offset of {offset!r} and a size of {size!r} are no range")
        return self.blob.window(int(offset), int(size))

    def listing(self) -> list[str]:
        """Return the names in a folder; none for a file."""
        return sorted(self._neighbours) if self.is_folder else []

    def facts(self, name: str) -> FileInfo | None:
        """Describe a file or folder in this folder, or beside this file; None if it is absent."""
        if self._neighbours or not is_url(self.path or ""):
            return self._neighbours.get(name)
        path = self._locate(name)  # A web server lists nothing.
        with accessing(self.name):
            return store_for(path).stat(path)

    @cached_property
    def _neighbours(self) -> dict[str, FileInfo]:
        if self.path is None:
            return {}
        with accessing(self.name, "list"):
            try:
                return store_for(self.path).list(self._folder_of(self.path))
            except OSError as error:
                # A bucket may hand out its files and yet refuse to list them.
                if error.errno == errno.EACCES and is_url(self.path) and not self.is_folder:
                    return {}
                raise

    def enter(self, member: str) -> None:
        """Turn from a folder to one file or folder in it."""
        self._unread.update(self.listing())
        self._mark_read(member)
        self.name = os.path.join(self.name, member)
        self.path = os.path.join(self.path or "", member)
        if not self.wrappers:
            self.given_path = self.path
        self._open_again()

    def unwrapped_to(self, path: str) -> None:
        """Turn from a wrapper to the file or folder that it was unpacked to."""
        if self._packed_size is None:
            self._packed_size = self.blob.size
        self.path, self.wrappers = path, self.wrappers + 1
        self._open_again()

    def _open_again(self) -> None:
        """Open what is now at the path, and forget what was learnt from the old bytes."""
        if isinstance(self.blob, OpenFile):
            self.blob.close()
        with accessing(self.name):
            info = store_for(self.path or "").stat(self.path or "")
        self.is_folder = info is not None and info.is_folder
        self.blob = InMemory(b"") if self.is_folder else self._closing(_open(self.path or ""))
        for learnt in ("head", "_neighbours"):
            vars(self).pop(learnt, None)
        self._parsed.clear()

    def member(self, relative: str) -> "Source":
        """Open a file or folder in this one's folder, for any reader. It closes with this one."""
        self._mark_read(relative)
        path = self._locate(relative, may_be_folder=True)
        member = Source(
            path, verify=self.verify, use_manifest=self.use_manifest, assumed=self.assumed
        )
        member.name, member.notes = os.path.join(self._folder_of(self.name), relative), self.notes
        member.blob = member._held(member.blob, path)
        self.on_close(member.close)
        return member

    def expect_to_read_all(self, files: list[str] | None = None) -> None:
        """Have those of this folder's files, or of these, that are then passed over reported."""
        self._unread = set(self.listing() if files is None else files)

    def _mark_read(self, relative: str) -> None:
        self._unread -= {relative, relative.partition("/")[0]}

    def _folder_of(self, path: str) -> str:
        return path if self.is_folder else os.path.dirname(path)

    def sibling(self, relative: str) -> Blob:
        """Open a file that this one names, which must lie in the same folder or below it."""
        if relative not in self._siblings:
            self._mark_read(relative)
            path = self._locate(relative)
            self._siblings[relative] = self._held(self._closing(_open(path)), path)
        return self._siblings[relative]

    def opener(self, relative: str) -> Callable[[], OpenFile]:
        """Return a function that opens a sibling, for when there are too many to keep open."""
        self._mark_read(relative)
        return partial(_open, self._locate(relative))

    @property
    def unread_files(self) -> list[str]:
        """The files of a folder that the reader passed over."""
        return sorted(name for name in self._unread if not name.startswith("."))

    def _locate(self, relative: str, *, may_be_folder: bool = False) -> str:
        """Return the path of a name that the file gives, unless it leads out of the folder."""
        if self.path is None:
            raise UsageError(f"it refers to the file {relative!r}, so it must be opened by path")
        outside = InvalidFileError(f"it refers to {relative!r}, which is not a file in its folder")
        if "\0" in relative or os.path.isabs(relative) or ".." in relative.split("/"):
            raise outside
        if is_url(self.path):
            if _LEAVES_URL.search(relative):
                raise outside
            return os.path.join(self._folder_of(self.path), relative)
        folder = os.path.realpath(self._folder_of(self.path))
        link = os.path.join(folder, relative)
        path = os.path.realpath(link)
        # Download caches link every file of a folder into one store, this file included.
        store = folder if self.is_folder else os.path.dirname(os.path.realpath(self.path))
        is_inside = os.path.commonpath([folder, path]) == folder
        if not is_inside and os.path.dirname(path) != store and not _is_in_hub_cache(folder, path):
            raise outside
        try:
            mode = os.stat(path).st_mode
            if not stat.S_ISREG(mode) and not (may_be_folder and stat.S_ISDIR(mode)):
                raise outside
        except OSError as error:
            raise storage_error(error, f"read {relative!r}, which it needs", self.name) from error
        # By its link, a member can find its own siblings in turn.
        return path if is_inside else link

    def expect_expansion(self, nbytes: int, what: str) -> None:
        """Account for data that is larger than its stored form, and refuse a bomb."""
        self._expanded += nbytes
        stored = self.blob.size + sum(blob.size for blob in self._siblings.values())
        stored = self._packed_size or stored
        if self._expanded > max(limits.EXPANSION_FREE, limits.EXPANSION_RATIO * stored):
            raise UnsupportedError(
                f"with {what}, its {stored:,} bytes would expand to {self._expanded:,}, "
                f"over the limit of {limits.EXPANSION_RATIO} to 1"
            )

    def once(self, parse: Callable[["Source"], T]) -> T:
        """Return the result of a parse, which is run only the first time that it is asked for."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        result: T = self._parsed[parse]
        return result

    def note(self, text: str) -> None:
        """Tell the user of something that a plug-in's reader assumed."""
        if text not in self.notes:
            self.notes.append(text)

    def on_close(self, close: Callable[[], object]) -> None:
        """Have a function called when this source is closed."""
        self._closers.append(close)

    def close(self) -> None:
        while self._closers:
            self._closers.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _held(self, blob: Blob, path: str) -> Blob:
        """Return an open file of the folder, in a form of which there may be very many."""
        if is_url(path) or not isinstance(blob, FileBlob) or not is_scarce(blob):
            return blob
        blob.close()
        return self._closing(Reopened(path, blob))

    def _closing(self, blob: Blob) -> Blob:
        """Return the blob, which now closes with this source."""
        if isinstance(blob, OpenFile):
            self.on_close(blob.close)
        return blob


def _open(path: str) -> OpenFile:
    with accessing(name_of(path)):
        return store_for(path).open(path)


def _is_in_hub_cache(folder: str, path: str) -> bool:
    """Return whether a link in a snapshot of Hugging Face's cache leads to one of its blobs.

    Those lie in <cache>/<repository>/blobs, or else in the <cache>/blobs that all share.
    """
    snapshot = _HUB_SNAPSHOT.fullmatch(folder)
    if snapshot is None:
        return False
    repository = snapshot["repository"]
    if os.path.dirname(path) == os.path.join(repository, "blobs"):
        return True
    in_cache = os.path.relpath(path, os.path.dirname(repository))
    return _HUB_SHARED_BLOB.fullmatch(in_cache) is not None


@contextmanager
def errors_at(path: str) -> Iterator[None]:
    """Name a file in any of our errors that doesn't name one yet."""
    try:
        yield
    except CheckpointError as error:
        error.path = error.path or path
        raise


@contextmanager
def accessing(path: str, action: str = "read") -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        with errors_at(path):
            yield
    except CheckpointError:
        raise
    except OSError as error:
        raise storage_error(error, action, path) from error


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Call the file damaged, whatever the library that reads it in this block raises."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise InvalidFileError(f"{what} is damaged or cut short: {error}") from error
