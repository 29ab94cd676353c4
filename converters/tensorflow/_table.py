"""The LevelDB table that a bundle's index is, and the checksum that TensorFlow uses throughout."""

import io
from collections.abc import Iterator

import google_crc32c

from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._storage.source import Source
from ckptfmt.converters.tensorflow.files import TABLE_MAGIC

_FOOTER_SIZE = 48
# A byte for the block's compression, and its checksum.
_TRAILER_SIZE = 5
_LONGEST_VARINT = 10


def masked(crc: int) -> int:
    """Return a CRC-32C as it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def read_varint(stream: io.BytesIO) -> int:
    value = 0
    for position in range(_LONGEST_VARINT):
        (byte,) = _take(stream, 1)
        value |= (byte & 0x7F) << (7 * position)
        if byte < 0x80:
            return value
    raise _damaged("a number has no end")


def read_table(file: Source) -> dict[bytes, bytes]:
    """Return all of a table's keys and values."""
    footer = file.read(max(0, file.size - _FOOTER_SIZE), min(file.size, _FOOTER_SIZE))
    if not footer.endswith(TABLE_MAGIC):
        raise _damaged("its end is missing")
    handles = io.BytesIO(footer)
    _, _, offset, size = (read_varint(handles) for _ in range(4))
    table: dict[bytes, bytes] = {}
    end = total_size = 0
    for _, handle in _entries(_read_block(file, offset, size)):
        stream = io.BytesIO(handle)
        offset, size = read_varint(stream), read_varint(stream)
        if offset < end:
            raise _damaged("its blocks overlap")
        end = offset + size
        for key, value in _entries(_read_block(file, offset, size)):
            if key in table:
                raise _damaged("a key comes twice")
            total_size += len(key) + len(value)
            _check_size(total_size)
            table[key] = value
    return table


def _read_block(file: Source, offset: int, size: int) -> bytes:
    _check_size(size)
    stored = file.read(offset, size + _TRAILER_SIZE)
    if masked(google_crc32c.value(stored[:-4])) != int.from_bytes(stored[-4:], "little"):
        raise _damaged("a block doesn't match its checksum")
    if stored[size]:
        raise UnsupportedError("the TensorFlow index is compressed, which TensorFlow never does")
    return stored[:size]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield a block's keys and values. Each key starts with some bytes of the one before it."""
    # The block ends in offsets for searching, and in their number.
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    if end < 0:
        raise _damaged("a block is too short")
    stream, key, key_bytes = io.BytesIO(block[:end]), b"", 0
    while stream.tell() < end:
        shared, added, value_size = (read_varint(stream) for _ in range(3))
        if shared > len(key):
            raise _damaged("a key is cut short")
        key = key[:shared] + _take(stream, added)
        key_bytes += len(key)
        _check_size(key_bytes)
        yield key, _take(stream, value_size)


def _take(stream: io.BytesIO, count: int) -> bytes:
    data = stream.read(min(count, limits.HEADER_BYTES))
    if len(data) < count:
        raise _damaged("an entry is cut short")
    return data


def _check_size(size: int) -> None:
    if size > limits.HEADER_BYTES:
        raise UnsupportedError(f"the TensorFlow index has over {limits.HEADER_BYTES:,} bytes")


def _damaged(how: str) -> InvalidFileError:
    return InvalidFileError(
        f"the TensorFlow checkpoint is damaged: {how}; fetch or restore it again"
    )
