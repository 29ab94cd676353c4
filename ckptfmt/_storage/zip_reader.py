"""The members of a zip archive as blobs, checked against their CRC-32."""

import struct
import zipfile
from collections.abc import Iterator

from zlib_ng import zlib_ng

from ckptfmt._model.blob import CHUNK, Blob, Bytes, Generated
from ckptfmt._model.errors import InvalidFileError, StorageError, UnsupportedError
from ckptfmt._storage.crc import CheckedWhole
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, errors_at, parsing

LOCAL_SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
UTF8_NAMES = 0x800

_END_SIGNATURE = b"PK\x05\x06"
_ENCRYPTED = 0x1
_LONGEST_ENDING = 22 + 0xFFFF


def directory(source: Source) -> dict[str, zipfile.ZipInfo]:
    """Return the archive's files by name; none if the source is not an archive."""
    is_archive = source.head.startswith((LOCAL_SIGNATURE, _END_SIGNATURE))
    return source.once(_read_directory) if is_archive else {}


def _read_directory(source: Source) -> dict[str, zipfile.ZipInfo]:
    with parsing("the zip archive"):
        try:
            with zipfile.ZipFile(as_file(source.blob)) as archive:
                listed = archive.infolist()
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, StorageError):  # zipfile calls a failed read damage.
                raise error.__context__ from None
            raise
    # One bad length in the directory hides the members after it, and zipfile doesn't count them.
    if _stated_count(source.blob) not in (len(listed) % 2**16, 0xFFFF):
        raise InvalidFileError("the zip archive's directory is damaged")
    files = [info for info in listed if info.file_size or not info.filename.endswith("/")]
    by_name = {info.filename: info for info in files}
    if len(by_name) != len(files):
        raise InvalidFileError("the zip archive has two members of one name")
    if sum(info.compress_size for info in files) > source.blob.size:
        raise InvalidFileError("the zip archive's members overlap, or it is cut short")
    source.expect_expansion(sum(info.file_size for info in files), "its members inflated")
    return by_name


def _stated_count(archive: Blob) -> int:
    """Return the number of members that the archive's end record gives."""
    tail = bytes(archive.read(max(0, archive.size - _LONGEST_ENDING)))
    at = tail.rindex(_END_SIGNATURE, 0, len(tail) - 18) + 10
    return int.from_bytes(tail[at : at + 2], "little")


def data_offset(source: Source, info: zipfile.ZipInfo) -> int:
    """Return where a member's data starts. No CRC covers its name, so both copies must agree."""
    name = info.orig_filename.encode("utf-8" if info.flag_bits & UTF8_NAMES else "cp437")
    header = source.blob.window(info.header_offset, LOCAL_HEADER.size + len(name)).read()
    signature, *_, name_size, extra_size = LOCAL_HEADER.unpack_from(header)
    local_name = bytes(header[LOCAL_HEADER.size :])
    if (signature, name_size, local_name) != (LOCAL_SIGNATURE, len(name), name):
        raise InvalidFileError(f"the header of zip member {info.filename!r} is damaged")
    return info.header_offset + len(header) + int(extra_size)


def unchecked_member(source: Source, info: zipfile.ZipInfo) -> Blob:
    """Return a member's bytes, inflated if need be, without a look at their CRC."""
    if info.flag_bits & _ENCRYPTED:
        raise UnsupportedError(f"zip member {info.filename!r} is encrypted")
    stored = source.blob.window(data_offset(source, info), info.compress_size)
    if info.compress_type == zipfile.ZIP_STORED:
        return stored
    if info.compress_type != zipfile.ZIP_DEFLATED:
        raise UnsupportedError(f"zip member {info.filename!r} is neither stored nor deflated")
    what, path = f"zip member {info.filename!r}", source.name
    return Generated(info.file_size, lambda: _inflate(stored, what, path))


def _inflate(deflated: Blob, what: str, path: str) -> Iterator[Bytes]:
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    for chunk in deflated.chunks():
        pending: Bytes = chunk
        while not inflater.eof:
            with errors_at(path), parsing(what):
                data = inflater.decompress(pending, CHUNK)
            yield data
            pending = inflater.unconsumed_tail
            if not pending and len(data) < CHUNK:
                break


class Member(CheckedWhole):
    """A member that is checked against its CRC-32.

    Attributes:
        tensor: the tensor to name if it is damaged.
    """

    def __init__(
        self, source: Source, info: zipfile.ZipInfo, *, has_crc: bool = True, skip: int = 0
    ) -> None:
        """Open a member without its first `skip` bytes, which still count towards the CRC."""
        whole = unchecked_member(source, info)
        super().__init__(whole.window(skip, whole.size - skip), verify=source.verify and has_crc)
        self._path, self._name, self._crc = source.name, info.filename, info.CRC
        self._skipped = whole.window(0, skip)
        self.tensor: str | None = None

    def _start_crc(self) -> int:
        return zlib_ng.crc32(self._skipped.read()) if self._skipped.size else 0

    def _extend(self, data: Bytes, crc: int) -> int:
        return zlib_ng.crc32(data, crc)

    def _check(self, crc: int) -> None:
        if crc != self._crc:
            what = f"tensor {self.tensor!r}" if self.tensor else f"zip member {self._name!r}"
            raise InvalidFileError(
                f"{what} is damaged: its CRC-32 is {crc:08x}, not {self._crc:08x}; "
                "fetch or restore the file again",
                path=self._path,
                rule="data-checksum",
                tensor=self.tensor,
            )
