"""Writing zip archives whose members are stored, aligned and the same on every run.

The standard library's writer checksums and writes on one thread, a third as fast.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from zlib_ng import zlib_ng

from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._storage.drafts import TemporaryFile
from ckptfmt._storage.pump import Sums, pump
from ckptfmt._storage.zip_reader import LOCAL_HEADER, LOCAL_SIGNATURE, UTF8_NAMES

_CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
_ALIGNMENT = 64
_ZIP64_FROM = 2**32 - 1
_SEE_ZIP64 = 2**32 - 1
_ZIP64_VERSION = 45
_UNIX = 3 << 8
_JANUARY_1980 = 0x21
_REGULAR_FILE = 0o100644 << 16


@dataclass(slots=True)
class _Member:
    """A member's entry in the archive. `offset` is that of its local header."""

    name: bytes
    offset: int
    size: int
    crc32: int = 0

    def _shared_fields(self) -> tuple[int, ...]:
        """Return the fields that the local and the central header both have."""
        size = _SEE_ZIP64 if self.size >= _ZIP64_FROM else self.size
        fixed = (_ZIP64_VERSION, UTF8_NAMES, 0, 0, _JANUARY_1980)
        return (*fixed, self.crc32, size, size, len(self.name))

    def local_header(self, preamble_size: int) -> bytes:
        """Return a header that is padded so that the data after the preamble is aligned."""
        extra = _zip64_field([self.size, self.size] if self.size >= _ZIP64_FROM else [])
        end = self.offset + LOCAL_HEADER.size + len(self.name) + len(extra) + 4 + preamble_size
        padding = -end % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        return (
            LOCAL_HEADER.pack(LOCAL_SIGNATURE, *self._shared_fields(), len(extra))
            + self.name
            + extra
        )

    def central_header(self) -> bytes:
        extra = _zip64_field([n for n in (self.size, self.size, self.offset) if n >= _ZIP64_FROM])
        offset = _SEE_ZIP64 if self.offset >= _ZIP64_FROM else self.offset
        fields = (*self._shared_fields(), len(extra), 0, 0, 0, _REGULAR_FILE, offset)
        header = _CENTRAL_HEADER.pack(b"PK\x01\x02", _UNIX | _ZIP64_VERSION, *fields)
        return header + self.name + extra


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


class ZipWriter:
    """An archive that is whole once `finish` is called. It may `start` anywhere in its file."""

    def __init__(self, file: TemporaryFile, start: int = 0) -> None:
        self._file, self._start = file, start
        self._members: list[_Member] = []
        self._end = 0

    def add(self, members: Sequence[tuple[str, bytes, Blob]]) -> list[Sums]:
        """Write members, each a name, a preamble and its data. The sums are of the data."""
        added, placed = [], []
        for name, preamble, blob in members:
            member = _Member(name.encode(), self._end, len(preamble) + blob.size)
            start = self._end + len(member.local_header(len(preamble))) + len(preamble)
            added.append(member)
            placed.append((self._start + start, blob))
            self._end = start + blob.size
        all_sums = pump(self._file, placed, crc32=True)
        for member, (_, preamble, blob), sums in zip(added, members, all_sums, strict=True):
            member.crc32 = zlib_ng.crc32_combine(zlib_ng.crc32(preamble), sums.crc32, blob.size)
            header = member.local_header(len(preamble)) + preamble
            self._file.write_at(self._start + member.offset, header)
        self._members += added
        return all_sums

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add([(name, data, InMemory(b""))])

    def finish(self) -> int:
        """Write the central directory and the end records, and return the archive's size."""
        directory = b"".join(member.central_header() for member in self._members)
        count, size, start = len(self._members), len(directory), self._end
        ending = b""
        if count >= 0xFFFF or start + size >= _ZIP64_FROM:
            versions = (_ZIP64_VERSION, _ZIP64_VERSION)
            ending += struct.pack(
                "<4sQHHIIQQQQ", b"PK\x06\x06", 44, *versions, 0, 0, count, count, size, start
            )
            ending += struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
            count, size, start = 0xFFFF, _SEE_ZIP64, _SEE_ZIP64
        ending += struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, count, count, size, start, 0)
        self._file.write_at(self._start + self._end, directory + ending)
        return self._end + len(directory) + len(ending)
