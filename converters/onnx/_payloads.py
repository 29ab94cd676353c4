"""Tensor data, kept out of a serialized model so that it is never held in memory.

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

# The numbers of TensorProto's data fields.
FLOAT_DATA, INT32_DATA, INT64_DATA, RAW_DATA, DOUBLE_DATA, UINT64_DATA = 4, 5, 7, 9, 10, 11
_DATA_FIELDS = {FLOAT_DATA, INT32_DATA, INT64_DATA, RAW_DATA, DOUBLE_DATA, UINT64_DATA}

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
_SHORTEST_LIFTED = 1024

Piece = bytes | Blob


@dataclass(slots=True)
class Payload:
    """The contents of the data field of a tensor that has this field number."""

    number: int
    blob: Blob


class Payloads:
    """The data that a model's markers stand for. A marker goes in a tensor's `raw_data`."""

    def __init__(self) -> None:
        # Random, so that no file can hold one. It never reaches an output.
        self._token = os.urandom(16)
        self._payloads: list[Payload] = []

    def add(self, payload: Payload) -> bytes:
        """Remember a payload, and return the marker that stands for it."""
        self._payloads.append(payload)
        return self._token + str(len(self._payloads) - 1).encode()

    def find(self, raw_data: bytes) -> Payload | None:
        """Return the payload that a marker stands for, or None if the bytes are no marker."""
        if not raw_data.startswith(self._token):
            return None
        return self._payloads[int(raw_data.removeprefix(self._token))]

    def lift(self, model: Blob) -> bytes:
        """Return a serialized model with markers in place of its large payloads."""

        def is_large(field: Field) -> bool:
            return field.size >= _SHORTEST_LIFTED

        def to_marker(field: Field) -> list[Piece] | None:
            if not is_large(field):
                return None
            payload = Payload(field.number, model.window(field.body, field.size))
            return _encode_field(RAW_DATA, [self.add(payload)])

        pieces = _Rewriter(model, is_large, to_marker).rewrite()
        return b"".join(piece for piece in pieces if isinstance(piece, bytes))

    def restore(self, model: bytes) -> list[Blob]:
        """Return the pieces of a serialized model with its payloads in place of their markers."""

        def has_marker(field: Field) -> bool:
            return model.find(self._token, field.body, field.end) >= 0

        def to_payload(field: Field) -> list[Piece] | None:
            payload = self.find(model[field.body : field.end])
            return None if payload is None else _encode_field(payload.number, [payload.blob])

        pieces = _Rewriter(InMemory(model), has_marker, to_payload).rewrite()
        return [InMemory(piece) if isinstance(piece, bytes) else piece for piece in pieces]


class _Rewriter:
    """A copier of a serialized model that replaces the data fields of its tensors.

    Args:
        should_enter: whether a message on the way to tensors may hold something to replace.
        replace: gives what takes the place of a data field, or None to keep it.
    """

    def __init__(
        self,
        model: Blob,
        should_enter: Callable[[Field], bool],
        replace: Callable[[Field], list[Piece] | None],
    ) -> None:
        self._file, self._size = as_file(model), model.size
        self._should_enter, self._replace = should_enter, replace
        self._bytes_copied = 0

    def rewrite(self) -> list[Piece]:
        return self._rewrite_message("model", 0, self._size, depth=0)

    def _rewrite_message(self, kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if depth > limits.NESTING:
            raise UnsupportedError(f"the model is nested more than {limits.NESTING} deep")
        if kind == "tensor":
            return self._rewrite_tensor(start, end)
        pieces: list[Piece] = []
        copied_to = start
        for field in fields(self._file, start, end):
            inner_kind = _ROUTES[kind].get(field.number)
            if inner_kind and field.wire_type == BYTES and self._should_enter(field):
                body = self._rewrite_message(inner_kind, field.body, field.end, depth + 1)
                pieces += [self._copy(copied_to, field.start), *_encode_field(field.number, body)]
                copied_to = field.end
        return [*pieces, self._copy(copied_to, end)]

    def _rewrite_tensor(self, start: int, end: int) -> list[Piece]:
        data_field = None
        for field in fields(self._file, start, end):
            if field.number in _DATA_FIELDS:
                # Data that is unpacked, or in several fields, is left to the library.
                if data_field is not None or field.wire_type != BYTES:
                    return [self._copy(start, end)]
                data_field = field
        if data_field is None or (replacement := self._replace(data_field)) is None:
            return [self._copy(start, end)]
        return [self._copy(start, data_field.start), *replacement, self._copy(data_field.end, end)]

    def _copy(self, start: int, end: int) -> bytes:
        self._bytes_copied += end - start
        if self._bytes_copied > PROTOBUF_LIMIT:
            raise UnsupportedError("the model is over 2 GiB even without its tensors")
        self._file.seek(start)
        return self._file.read(end - start)


def _encode_field(number: int, body: list[Piece]) -> list[Piece]:
    size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in body)
    return [field_header(number, size), *body]
