"""Checking the heaps that hold an HDF5 file's text. They have no checksum, and the library
loops for ever over one in which an entry has no length."""

import io
import struct
from typing import Any

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.files import as_file

_SIGNATURE = b"GCOL\x01"
# A heap's header, and likewise an entry's: its number, and then its size.
_HEADER = struct.Struct("<H6xQ")


class CheckedFile(io.RawIOBase):
    """A file object for h5py, which looks at each heap as the library fetches it.

    Attributes:
        checks: whether to look. Only the usual layout, with 8-byte lengths, is understood.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob, self._file = blob, as_file(blob)
        self.checks = False

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        if self.checks and bytes(memoryview(buffer)[: len(_SIGNATURE)]) == _SIGNATURE:
            _, size = _HEADER.unpack(self._blob.window(start, _HEADER.size).read())
            _check(self._blob.window(start, size).read())
        return count


def _check(heap: memoryview) -> None:
    at = _HEADER.size
    while at + _HEADER.size <= len(heap):
        number, size = _HEADER.unpack_from(heap, at)
        # Entry 0 is the free space, whose size counts its header.
        length = _HEADER.size + size + -size % 8 if number else size
        if not 0 < length <= len(heap) - at:
            raise InvalidFileError("the HDF5 file is damaged in a heap that holds its text")
        at += length
