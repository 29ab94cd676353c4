"""TensorProtos, in every encoding, as lazy tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto

from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, bytes_of, computed
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.onnx import _wire
from ckptfmt.converters.onnx._protobuf import field_header
from ckptfmt.converters.onnx._wire import Payload, Payloads

# Numbers, since an older onnx lacks the names of the later types.
CODES = {
    DType.FLOAT32: 1,
    DType.UINT8: 2,
    DType.INT8: 3,
    DType.UINT16: 4,
    DType.INT16: 5,
    DType.INT32: 6,
    DType.INT64: 7,
    DType.BOOL: 9,
    DType.FLOAT16: 10,
    DType.FLOAT64: 11,
    DType.UINT32: 12,
    DType.UINT64: 13,
    DType.COMPLEX64: 14,
    DType.COMPLEX128: 15,
    DType.BFLOAT16: 16,
    DType.FLOAT8_E4M3FN: 17,
    DType.FLOAT8_E4M3FNUZ: 18,
    DType.FLOAT8_E5M2: 19,
    DType.FLOAT8_E5M2FNUZ: 20,
    DType.UINT4: 21,
    DType.INT4: 22,
    DType.FLOAT4_E2M1FN: 23,
    DType.FLOAT8_E8M0FNU: 24,
    DType.UINT2: 25,
    DType.INT2: 26,
}
DTYPES = {code: dtype for dtype, code in CODES.items()}

_TYPED_FIELDS = {
    _wire.FLOAT_DATA: "float_data",
    _wire.INT32_DATA: "int32_data",
    _wire.INT64_DATA: "int64_data",
    _wire.DOUBLE_DATA: "double_data",
    _wire.UINT64_DATA: "uint64_data",
}
_FIELD_OF = {
    DType.FLOAT32: _wire.FLOAT_DATA,
    DType.COMPLEX64: _wire.FLOAT_DATA,
    DType.FLOAT64: _wire.DOUBLE_DATA,
    DType.COMPLEX128: _wire.DOUBLE_DATA,
    DType.INT64: _wire.INT64_DATA,
    DType.UINT32: _wire.UINT64_DATA,
    DType.UINT64: _wire.UINT64_DATA,
}


class TensorReader:
    """`source` is None for a model in memory, whose external data can't be read."""

    def __init__(self, source: Source | None, payloads: Payloads) -> None:
        self._source, self._payloads = source, payloads

    def dense(self, proto: TensorProto, name: str) -> Tensor:
        dtype = DTYPES.get(proto.data_type)
        if dtype is None or proto.HasField("segment"):
            raise UnsupportedError(
                f"tensor {name!r} is a segment, or of ONNX type {proto.data_type}"
            )
        shape = checked_shape(proto.dims, name)
        size = dtype.nbytes(shape)
        blob = self._data(proto, dtype, size, name)
        if blob.size != size:
            raise InvalidFileError(
                f"tensor {name!r} has {blob.size} bytes, but {dtype}{list(shape)} takes {size}"
            )
        return Tensor._lazy(dtype, shape, blob)

    def sparse(self, proto: SparseTensorProto, name: str) -> Tensor:
        values, indices = self.dense(proto.values, name), self.dense(proto.indices, name)
        dtype, shape = values.dtype, checked_shape(proto.dims, name)
        if self._source:
            self._source.expect_expansion(dtype.nbytes(shape), f"sparse tensor {name!r}")

        def generate() -> Iterator[memoryview]:
            with self._reading(name):
                places, elements = _linear(indices.numpy(), shape), values.numpy()
                if places.shape != elements.shape or dtype.bits < 8:
                    raise ValueError("its values don't go with its indices")
                order = np.argsort(places, kind="stable")
                places, elements = places[order], elements[order]
                total, step = int(np.prod(shape)), CHUNK // elements.itemsize
                for start in range(0, total, step):
                    block = np.zeros(min(step, total - start), elements.dtype)
                    inside = slice(*np.searchsorted(places, [start, start + step]))
                    block[places[inside] - start] = elements[inside]
                    yield bytes_of(block)

        return Tensor._lazy(dtype, shape, Generated(dtype.nbytes(shape), generate))

    def external(self, proto: TensorProto, size: int | None = None) -> Blob:
        facts = {entry.key: entry.value for entry in proto.external_data}
        if self._source is None:
            return computed(size or 0, lambda: _not_loaded(proto.name))
        with parsing(f"the external data of {proto.name!r}"):
            file = self._source.sibling(facts["location"])
            offset = int(facts.get("offset", 0))
            length = int(facts.get("length", file.size - offset if size is None else size))
            self._source.expect_expansion(length, f"tensor {proto.name!r}")
            return file.window(offset, length)

    def _data(self, proto: TensorProto, dtype: DType, size: int, name: str) -> Blob:
        if proto.data_location == TensorProto.EXTERNAL:
            return self.external(proto, size)
        if self._source is None and proto.HasField("raw_data"):
            # Reading the field copies it, so that waits until the values are wanted.
            return Generated(size, lambda: [proto.raw_data])
        number = _FIELD_OF.get(dtype, _wire.INT32_DATA)
        if proto.HasField("raw_data"):
            raw = proto.raw_data
            payload = self._payloads.find(raw) or Payload(_wire.RAW_DATA, InMemory(raw))
        else:
            payload = _typed_payload(proto, number)
        if payload.number not in (_wire.RAW_DATA, number):
            raise InvalidFileError(
                f"tensor {name!r} is {dtype}, and keeps its data in another field"
            )
        if payload.number in (_wire.RAW_DATA, _wire.FLOAT_DATA, _wire.DOUBLE_DATA):
            return payload.blob
        return self._from_varints(payload, dtype, size, name)

    def _from_varints(self, payload: Payload, dtype: DType, size: int, name: str) -> Blob:
        if size > 8 * payload.blob.size:
            raise InvalidFileError(f"tensor {name!r} has too few values for its shape")

        def generate() -> Iterator[memoryview]:
            width, left = max(1, dtype.bits // 8), size
            # PopART packs two halves into each entry, where ONNX has one.
            if dtype == DType.FLOAT16 and 2 * _varint_count(payload.blob) < size:
                width = 4
            with self._reading(name):
                for values in _varints(payload):
                    data = bytes_of(values.astype(f"<u{width}"))
                    data = data[:-2] if width == 4 and len(data) == left + 2 else data
                    left -= len(data)
                    if left < 0:
                        break
                    yield data
                if left:
                    raise ValueError("it has too few or too many values for its shape")

        return Generated(size, generate)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        with errors_at(self._source.name if self._source else ""), parsing(f"tensor {name!r}"):
            yield


def _not_loaded(name: str) -> Array:
    raise UnsupportedError(f"the external data of {name!r} has not been loaded")


def _typed_payload(proto: TensorProto, number: int) -> Payload:
    """A typed field as it is on the wire, which keeps every bit of a NaN."""
    alone = TensorProto()
    getattr(alone, _TYPED_FIELDS[number]).MergeFrom(getattr(proto, _TYPED_FIELDS[number]))
    data = alone.SerializeToString()
    body = next((at + 2 for at, byte in enumerate(data[1:]) if byte < 0x80), 0)
    return Payload(number, InMemory(data[body:]))


def _varint_count(blob: Blob) -> int:
    return sum(int((np.frombuffer(chunk, np.uint8) < 0x80).sum()) for chunk in blob.chunks())


def _varints(payload: Payload) -> Iterator[Array]:
    """Decode a packed field piece by piece, cutting it where a number ends."""
    unfinished = b""
    for chunk in payload.blob.chunks():
        data = unfinished + bytes(chunk)
        end = len(data.rstrip(bytes(range(0x80, 0x100))))
        proto = TensorProto.FromString(field_header(payload.number, end) + data[:end])
        unfinished = data[end:]
        if len(unfinished) > 10:
            break
        wide = np.uint64 if payload.number == _wire.UINT64_DATA else np.int64
        yield np.array(getattr(proto, _TYPED_FIELDS[payload.number]), wide)
    if unfinished:
        raise ValueError("a number doesn't end")


def _linear(indices: Array, shape: tuple[int, ...]) -> Any:
    if indices.ndim == 2:
        return np.ravel_multi_index(tuple(indices.T), shape)
    return np.ravel_multi_index((indices,), (int(np.prod(shape)),))


def clear_data(proto: TensorProto) -> None:
    for field in ("raw_data", "external_data", "data_location", *_TYPED_FIELDS.values()):
        proto.ClearField(field)


def empty_proto(name: str, tensor: Tensor) -> TensorProto:
    return TensorProto(name=name, data_type=CODES[tensor.dtype], dims=tensor.shape)
