"""The fields of a serialized protobuf message, found without reading their contents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source

# Protobuf's wire types.
_VARINT, _FIXED64, BYTES, _FIXED32 = 0, 1, 2, 5
LONGEST_VARINT = 10

# The number of ModelProto's graph field, and the wire type of each of its other fields.
GRAPH = 7
_MODEL_FIELDS = {1: _VARINT, 5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 8, 14, 20, 25, 26), BYTES)
_MOST_FIELDS_BEFORE_GRAPH = 64


@dataclass(slots=True)
class Field:
    """One field of a message. Its tag is at `start`, and its contents run from `body` to `end`."""

    number: int
    wire_type: int
    start: int
    body: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.body


def looks_like_model(source: Source) -> bool:
    """Tell whether a file starts with a model's fields and then a graph. ONNX has no magic."""
    file, position = as_file(source.blob), 0
    for _ in range(_MOST_FIELDS_BEFORE_GRAPH):
        try:
            field = _read_field(file, position)
        except InvalidFileError:
            return False
        if (field.number, field.wire_type) == (GRAPH, BYTES):
            return position > 0
        if _MODEL_FIELDS.get(field.number) != field.wire_type or field.end > source.size:
            return False
        position = field.end
    return False


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message that lies between two offsets."""
    position = start
    while position < end:
        field = _read_field(file, position)
        if field.end > end:
            raise _damaged(position)
        yield field
        position = field.end


def field_header(number: int, size: int) -> bytes:
    """Return the tag and the length that precede a field of `size` bytes."""
    return _encode_varint(number << 3 | BYTES) + _encode_varint(size)


def _read_field(file: BinaryIO, start: int) -> Field:
    file.seek(start)
    head = file.read(2 * LONGEST_VARINT)
    tag, header_size = _decode_varint(head, 0, start)
    number, wire_type = tag >> 3, tag & 7
    if wire_type == BYTES:
        size, header_size = _decode_varint(head, header_size, start)
    elif wire_type == _VARINT:
        _, value_end = _decode_varint(head, header_size, start)
        size = value_end - header_size
    elif wire_type == _FIXED32:
        size = 4
    elif wire_type == _FIXED64:
        size = 8
    else:
        raise _damaged(start)
    body = start + header_size
    return Field(number, wire_type, start, body, body + size)


def _decode_varint(data: bytes, offset: int, field_start: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it. `field_start` is for the error."""
    value = 0
    for count, byte in enumerate(data[offset : offset + LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, offset + count + 1
    raise _damaged(field_start)


def _encode_varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    data.append(value)
    return bytes(data)


def _damaged(position: int) -> InvalidFileError:
    return InvalidFileError(f"the ONNX model is damaged or cut short at byte {position:,}")
