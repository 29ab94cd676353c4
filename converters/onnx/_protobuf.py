"""Finding the fields of a protobuf message without reading their contents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.files import as_file

_VARINT, _FIXED64, BYTES, _FIXED32 = 0, 1, 2, 5
GRAPH = 7
_MODEL_FIELDS = {1: _VARINT, 5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 8, 14, 20, 25, 26), BYTES)


@dataclass(slots=True)
class Field:
    number: int
    wire: int
    start: int
    body: int
    end: int


def looks_like_model(blob: Blob) -> bool:
    """ONNX has no magic number: a model is a few known fields, and then a graph."""
    file, position = as_file(blob), 0
    try:
        for _ in range(64):
            field = _read_field(file, position)
            if (field.number, field.wire) == (GRAPH, BYTES):
                return position > 0
            if _MODEL_FIELDS.get(field.number) != field.wire or field.end > blob.size:
                break
            position = field.end
    except InvalidFileError:
        pass
    return False


def fields(file: BinaryIO, position: int, end: int) -> Iterator[Field]:
    while position < end:
        field = _read_field(file, position)
        if field.end > end:
            raise _damaged(position)
        yield field
        position = field.end


def _read_field(file: BinaryIO, start: int) -> Field:
    file.seek(start)
    head = file.read(20)
    tag, at = _read_varint(head, 0, start)
    number, wire = tag >> 3, tag & 7
    if wire == BYTES:
        length, at = _read_varint(head, at, start)
    elif wire == _VARINT:
        length = _read_varint(head, at, start)[1] - at
    elif wire in (_FIXED32, _FIXED64):
        length = 4 if wire == _FIXED32 else 8
    else:
        raise _damaged(start)
    return Field(number, wire, start, start + at, start + at + length)


def _read_varint(data: bytes, at: int, where: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise _damaged(where)


def _varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(data) + bytes([value])


def field_header(number: int, size: int) -> bytes:
    return _varint(number << 3 | BYTES) + _varint(size)


def _damaged(position: int) -> InvalidFileError:
    return InvalidFileError(f"the ONNX model is damaged or cut short at byte {position:,}")
