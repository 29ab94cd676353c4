"""Lifting tensor data out of a serialized model, and putting it back, without holding it.

The onnx library parses a whole model into memory. We walk the protobuf fields that lead to
tensors, swap each large payload for a short marker, and give the library what is left.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._storage.files import as_file

PROTOBUF_LIMIT = 2**31 - 1

FLOAT_DATA, INT32_DATA, INT64_DATA, RAW_DATA, DOUBLE_DATA, UINT64_DATA = 4, 5, 7, 9, 10, 11
_PAYLOADS = {FLOAT_DATA, INT32_DATA, INT64_DATA, RAW_DATA, DOUBLE_DATA, UINT64_DATA}

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_GRAPH = 7
_MODEL_FIELDS = {1: _VARINT, 5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 8, 14, 20, 25, 26), _BYTES)

# message → field number → message, along every way to a tensor
_ROUTES = {
    "model": {_GRAPH: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}

# Shorter messages are left to the library.
_SHORT = 1024

Piece = bytes | Blob


@dataclass(slots=True)
class _Field:
    number: int
    wire: int
    start: int
    body: int
    end: int


@dataclass(slots=True)
class Payload:
    """The contents of one of a tensor's data fields."""

    number: int
    blob: Blob


class Payloads:
    """The data that a model's markers stand for. A marker goes in a tensor's `raw_data`."""

    def __init__(self) -> None:
        # Random, so that no file can hold one. It never reaches an output.
        self._token = os.urandom(16)
        self._payloads: list[Payload] = []

    def marker(self, payload: Payload) -> bytes:
        self._payloads.append(payload)
        return self._token + str(len(self._payloads) - 1).encode()

    def find(self, raw_data: bytes) -> Payload | None:
        is_marker = raw_data.startswith(self._token)
        return self._payloads[int(raw_data[len(self._token) :])] if is_marker else None

    def lift(self, model: Blob) -> bytes:
        """The model with markers in place of its large payloads."""

        def replace(field: _Field) -> list[Piece] | None:
            if field.end - field.body < _SHORT:
                return None
            payload = Payload(field.number, model.window(field.body, field.end - field.body))
            return _field(RAW_DATA, [self.marker(payload)])

        pieces = _Rewriter(model, lambda f: f.end - f.body >= _SHORT, replace).model()
        return b"".join(piece for piece in pieces if isinstance(piece, bytes))

    def restore(self, model: bytes) -> list[Blob]:
        """The pieces of the model with its payloads in place of their markers."""

        def replace(field: _Field) -> list[Piece] | None:
            payload = self.find(model[field.body : field.end])
            return None if payload is None else _field(payload.number, [payload.blob])

        def has_marker(field: _Field) -> bool:
            return model.find(self._token, field.body, field.end) >= 0

        pieces = _Rewriter(InMemory(model), has_marker, replace).model()
        return [InMemory(piece) if isinstance(piece, bytes) else piece for piece in pieces]


class _Rewriter:
    def __init__(
        self,
        blob: Blob,
        enters: Callable[[_Field], bool],
        replace: Callable[[_Field], list[Piece] | None],
    ) -> None:
        self._file, self._size, self._enters, self._replace = (
            as_file(blob),
            blob.size,
            enters,
            replace,
        )
        self._copied = 0

    def model(self) -> list[Piece]:
        return self._message("model", 0, self._size, 0)

    def _message(self, kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if depth > limits.NESTING:
            raise UnsupportedError(f"the model is nested more than {limits.NESTING} deep")
        if kind == "tensor":
            return self._tensor(start, end)
        pieces: list[Piece] = []
        for field in _fields(self._file, start, end):
            inner = _ROUTES[kind].get(field.number) if field.wire == _BYTES else None
            if inner and self._enters(field):
                body = self._message(inner, field.body, field.end, depth + 1)
                pieces += [self._copy(start, field.start), *_field(field.number, body)]
                start = field.end
        return [*pieces, self._copy(start, end)]

    def _tensor(self, start: int, end: int) -> list[Piece]:
        payload = None
        for field in _fields(self._file, start, end):
            if field.number in _PAYLOADS:
                # Data that is unpacked, or in several fields, is left to the library.
                if payload is not None or field.wire != _BYTES:
                    return [self._copy(start, end)]
                payload = field
        if payload is None or (replacement := self._replace(payload)) is None:
            return [self._copy(start, end)]
        return [self._copy(start, payload.start), *replacement, self._copy(payload.end, end)]

    def _copy(self, start: int, end: int) -> bytes:
        self._copied += end - start
        if self._copied > PROTOBUF_LIMIT:
            raise UnsupportedError("the model is over 2 GiB even without its tensors")
        self._file.seek(start)
        return self._file.read(end - start)


def looks_like_model(blob: Blob) -> bool:
    """ONNX has no magic number: a model is a few known fields, and then a graph."""
    file, position = as_file(blob), 0
    try:
        for _ in range(64):
            field = _read_field(file, position)
            if (field.number, field.wire) == (_GRAPH, _BYTES):
                return position > 0
            if _MODEL_FIELDS.get(field.number) != field.wire or field.end > blob.size:
                break
            position = field.end
    except InvalidFileError:
        pass
    return False


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        field = _read_field(file, position)
        if field.end > end:
            raise _damaged(position)
        yield field
        position = field.end


def _read_field(file: BinaryIO, start: int) -> _Field:
    file.seek(start)
    head = file.read(20)
    tag, at = _read_varint(head, 0, start)
    number, wire = tag >> 3, tag & 7
    if wire == _BYTES:
        length, at = _read_varint(head, at, start)
    elif wire == _VARINT:
        length = _read_varint(head, at, start)[1] - at
    elif wire in (_FIXED32, _FIXED64):
        length = 4 if wire == _FIXED32 else 8
    else:
        raise _damaged(start)
    return _Field(number, wire, start, start + at, start + at + length)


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
    return _varint(number << 3 | _BYTES) + _varint(size)


def _field(number: int, body: list[Piece]) -> list[Piece]:
    size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in body)
    return [field_header(number, size), *body]


def _damaged(position: int) -> InvalidFileError:
    return InvalidFileError(f"the ONNX model is damaged or cut short at byte {position:,}")
