"""Lifting tensor data out of a serialized model, and putting it back, without holding it.

The onnx library parses a whole model into memory. We walk the protobuf fields that lead to
tensors, swap each large payload for a short marker, and give the library what is left.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.files import as_file
from ckptfmt.converters.onnx._protobuf import BYTES, GRAPH, Field, field_header, fields

PROTOBUF_LIMIT = 2**31 - 1

FLOAT_DATA, INT32_DATA, INT64_DATA, RAW_DATA, DOUBLE_DATA, UINT64_DATA = 4, 5, 7, 9, 10, 11
_PAYLOADS = {FLOAT_DATA, INT32_DATA, INT64_DATA, RAW_DATA, DOUBLE_DATA, UINT64_DATA}


# message → field number → message, along every way to a tensor
_ROUTES = {
    "model": {GRAPH: "graph", 20: "training", 25: "function"},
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

        def replace(field: Field) -> list[Piece] | None:
            if field.end - field.body < _SHORT:
                return None
            payload = Payload(field.number, model.window(field.body, field.end - field.body))
            return _field(RAW_DATA, [self.marker(payload)])

        pieces = _Rewriter(model, lambda f: f.end - f.body >= _SHORT, replace).model()
        return b"".join(piece for piece in pieces if isinstance(piece, bytes))

    def restore(self, model: bytes) -> list[Blob]:
        """The pieces of the model with its payloads in place of their markers."""

        def replace(field: Field) -> list[Piece] | None:
            payload = self.find(model[field.body : field.end])
            return None if payload is None else _field(payload.number, [payload.blob])

        def has_marker(field: Field) -> bool:
            return model.find(self._token, field.body, field.end) >= 0

        pieces = _Rewriter(InMemory(model), has_marker, replace).model()
        return [InMemory(piece) if isinstance(piece, bytes) else piece for piece in pieces]


class _Rewriter:
    def __init__(
        self,
        blob: Blob,
        enters: Callable[[Field], bool],
        replace: Callable[[Field], list[Piece] | None],
    ) -> None:
        self._file, self._size = as_file(blob), blob.size
        self._enters, self._replace = enters, replace
        self._copied = 0

    def model(self) -> list[Piece]:
        return self._message("model", 0, self._size, 0)

    def _message(self, kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if depth > limits.NESTING:
            raise UnsupportedError(f"the model is nested more than {limits.NESTING} deep")
        if kind == "tensor":
            return self._tensor(start, end)
        pieces: list[Piece] = []
        for field in fields(self._file, start, end):
            inner = _ROUTES[kind].get(field.number) if field.wire == BYTES else None
            if inner and self._enters(field):
                body = self._message(inner, field.body, field.end, depth + 1)
                pieces += [self._copy(start, field.start), *_field(field.number, body)]
                start = field.end
        return [*pieces, self._copy(start, end)]

    def _tensor(self, start: int, end: int) -> list[Piece]:
        payload = None
        for field in fields(self._file, start, end):
            if field.number in _PAYLOADS:
                # Data that is unpacked, or in several fields, is left to the library.
                if payload is not None or field.wire != BYTES:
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


def _field(number: int, body: list[Piece]) -> list[Piece]:
    size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in body)
    return [field_header(number, size), *body]
