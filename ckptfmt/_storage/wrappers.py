"""Compressed files and archives. Each is unpacked into a temporary folder, for any reader."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._storage import drafts, zip_reader
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, accessing, parsing

# The name of what a compressed file unpacks to.
_CONTENTS = "contents"
_UNPACKED = "unpacked"
_TAR_BLOCK = 512
_LONGEST_TAR_HEADER = 2**15
# Where macOS puts the attributes of the files in a zip archive.
_ATTRIBUTES_FOLDER = "__MACOSX"
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


class _Entry(NamedTuple):
    """A file in a wrapper. It has either data, or the name of an earlier file that it is too."""

    name: str
    data: Iterable[Bytes] = ()
    same_as: str | None = None


class Wrapper(NamedTuple):
    """A kind of wrapper, known by its first bytes."""

    magic: bytes
    entries: Callable[[Source], Iterator[_Entry]]
    is_archive: bool = False


def wrapper_of(source: Source) -> Wrapper | None:
    """Return the wrapper that a file begins like. A format may claim that file all the same."""
    return next((wrapper for wrapper in _WRAPPERS if re.match(wrapper.magic, source.head)), None)


def unpack(source: Source, wrapper: Wrapper) -> None:
    """Turn a source into the file that it compresses, or into the folder that it archives."""
    if source.wrappers >= limits.WRAPPERS:
        raise UnsupportedError(f"it is packed more than {limits.WRAPPERS} times over")
    with accessing(source.name, f"unpack it in {tempfile.gettempdir()} (TMPDIR chooses the place)"):
        folder, remove = _new_folder()
        # Not when it is collected, since its tensors may outlive it and open their files late.
        atexit.register(remove)
        source.on_close(partial(atexit.unregister, remove))
        source.on_close(remove)
        for count, entry in enumerate(wrapper.entries(source), 1):
            if count > limits.ARCHIVE_FILES:
                raise UnsupportedError(f"the archive has over {limits.ARCHIVE_FILES:,} files")
            _write(entry, folder)
    if wrapper.is_archive:
        source.unwrapped_to(_below_lone_folders(folder))
    else:
        source.unwrapped_to(os.path.join(folder, _CONTENTS))
        remove()  # The file is open, and now can't be left behind.


def _new_folder() -> tuple[str, Callable[[], None]]:
    """Return a private folder and what deletes it. Those of killed readers are cleared first."""
    parent = tempfile.gettempdir()
    drafts.remove_abandoned(parent, drafts.exactly(_UNPACKED))
    draft, lock = drafts.create_draft_folder(parent, _UNPACKED)
    removal = ExitStack()
    removal.callback(shutil.rmtree, draft, ignore_errors=True)
    removal.callback(os.close, lock)
    return tempfile.mkdtemp(dir=draft), removal.close


def _write(entry: _Entry, folder: str) -> None:
    path = _inside(folder, entry.name)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if entry.same_as is not None:
            os.link(_inside(folder, entry.same_as), path)
            return
        with open(path, "xb") as file:
            file.writelines(entry.data)
    except FileNotFoundError:
        raise InvalidFileError(f"the archive links to {entry.same_as!r}, which it lacks") from None
    except (FileExistsError, NotADirectoryError):
        raise InvalidFileError(f"the archive has two members at {entry.name!r}") from None


def _inside(folder: str, name: str) -> str:
    """Return a member's path. No symbolic link is ever made, so its name alone decides where."""
    steps = [step for step in name.replace("\\", "/").split("/") if step not in ("", ".")]
    if name.startswith("/") or ".." in steps or "\0" in name or not 0 < len(steps) < limits.NESTING:
        raise InvalidFileError(f"the archive has the member {name!r}, which is no file inside it")
    return os.path.join(folder, *steps)


def _below_lone_folders(folder: str) -> str:
    """Go down into a folder for as long as it has nothing but one other folder."""
    while True:
        names = [n for n in os.listdir(folder) if n != _ATTRIBUTES_FOLDER and not n.startswith(".")]
        if len(names) != 1 or not os.path.isdir(os.path.join(folder, names[0])):
            return folder
        folder = os.path.join(folder, names[0])


def _compressed(module: str) -> Callable[[Source], Iterator[_Entry]]:
    """Return the lister of a compressed file's one entry. `module` is like the standard gzip."""
    return lambda source: iter([_Entry(_CONTENTS, _decompressed(source, import_module(module)))])


def _decompressed(source: Source, library: Any) -> Iterator[Bytes]:
    with library.open(as_file(source.blob)) as stream:
        while True:
            with parsing("the compressed file"):
                chunk = stream.read(CHUNK)
            if not chunk:
                return
            source.expect_expansion(len(chunk), "its data unpacked")
            yield chunk


def _zip_entries(source: Source) -> Iterator[_Entry]:
    for name, info in zip_reader.directory(source).items():
        yield _Entry(name, zip_reader.Member(source, info).chunks())


class _TarHeaders:
    """A tar file of which only headers are read, so that a damaged size allocates nothing."""

    def __init__(self, blob: Blob) -> None:
        self._file = as_file(blob)
        self.seek, self.tell = self._file.seek, self._file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_TAR_HEADER:
            raise ValueError(f"a header has {size:,} bytes")
        return self._file.read(size)


def _tar_entries(source: Source) -> Iterator[_Entry]:
    import tarfile  # Few sources are archives, and start-up time counts.

    file: Any = _TarHeaders(source.blob)
    with parsing("the tar archive"), tarfile.TarFile(fileobj=file) as archive:
        members = []
        for member in archive:
            members.append(member)
            if member.size < 0:
                raise ValueError("a member's size is negative")
            if len(members) > limits.ARCHIVE_FILES:
                raise UnsupportedError(f"the archive has over {limits.ARCHIVE_FILES:,} files")
        # tarfile takes a missing or damaged header for the end.
        if any(source.read(archive.offset, _TAR_BLOCK)):
            raise ValueError("a member's header is not valid")
    for member in members:
        if member.islnk():
            yield _Entry(member.name, same_as=member.linkname)
        elif member.isfile() and not member.issparse():
            yield _Entry(member.name, source.blob.window(member.offset_data, member.size).chunks())
        elif not member.isdir():
            raise UnsupportedError(
                f"its member {member.name!r} is a symbolic link, a sparse file or a device; unpack "
                "the archive yourself, and name what is in it"
            )


_WRAPPERS = (
    Wrapper(rb"(?s).{257}ustar", _tar_entries, is_archive=True),
    Wrapper(rb"PK\x03\x04|PK\x05\x06", _zip_entries, is_archive=True),
    Wrapper(rb"\x1f\x8b\x08", _compressed("zlib_ng.gzip_ng")),
    Wrapper(rb"BZh[1-9]", _compressed("bz2")),
    Wrapper(rb"\xfd7zXZ\0", _compressed("lzma")),
    Wrapper(rb"\x28\xb5\x2f\xfd", _compressed(ZSTD)),
)
