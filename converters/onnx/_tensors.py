"""TensorProtos, in every encoding, as lazy tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np
from onnx import SparseTensorProto, TensorProto

from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, bytes_of, computed
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.onnx import _payloads
from ckptfmt.converters.onnx._payloads import Payload, Payloads
from ckptfmt.converters.onnx._protobuf import LONGEST_VARINT, field_header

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
    _payloads.FLOAT_DATA: "float_data",
    _payloads.INT32_DATA: "int32_data",
    _payloads.INT64_DATA: "int64_data",
    _payloads.DOUBLE_DATA: "double_data",
    _payloads.UINT64_DATA: "uint64_data",
}
# The typed field that a dtype uses, unless that is int32_data.
_FIELD_OF = {
    DType.FLOAT32: _payloads.FLOAT_DATA,
    DType.COMPLEX64: _payloads.FLOAT_DATA,
    DType.FLOAT64: _payloads.DOUBLE_DATA,
    DType.COMPLEX128: _payloads.DOUBLE_DATA,
    DType.INT64: _payloads.INT64_DATA,
    DType.UINT32: _payloads.UINT64_DATA,
    DType.UINT64: _payloads.UINT64_DATA,
}

# The fields that hold little-endian elements. The others hold varints.
_FIXED_WIDTH_FIELDS = (_payloads.RAW_DATA, _payloads.FLOAT_DATA, _payloads.DOUBLE_DATA)
# Every byte of a varint but its last is one of these.
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


class TensorReader:
    """A maker of lazy tensors from the protos of one model.

    `source` is None for a model in memory, whose external data can't be read.
    """

    def __init__(self, source: Source | None, payloads: Payloads) -> None:
        self._source, self._payloads = source, payloads

    def dense(self, proto: TensorProto, name: str) -> Tensor:
        """Return a proto's tensor. `name` is for messages."""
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
        """Return a sparse proto as a dense tensor, which is made a chunk at a time."""
        values, indices = self.dense(proto.values, name), self.dense(proto.indices, name)
        dtype, shape = values.dtype, checked_shape(proto.dims, name)
        if self._source is not None:
            self._source.expect_expansion(dtype.nbytes(shape), f"sparse tensor {name!r}")

        def generate() -> Iterator[memoryview]:
            with self._reading(name):
                positions, elements = _flat_indices(indices.numpy(), shape), values.numpy()
                if positions.shape != elements.shape or dtype.bits < 8:
                    raise ValueError("its values don't go with its indices")
                order = np.argsort(positions, kind="stable")
                positions, elements = positions[order], elements[order]
                total, per_chunk = prod(shape), CHUNK // elements.itemsize
                for start in range(0, total, per_chunk):
                    chunk = np.zeros(min(per_chunk, total - start), elements.dtype)
                    inside = slice(*np.searchsorted(positions, [start, start + per_chunk]))
                    chunk[positions[inside] - start] = elements[inside]
                    yield bytes_of(chunk)

        return Tensor._lazy(dtype, shape, Generated(dtype.nbytes(shape), generate))

    def external(self, proto: TensorProto, size: int | None = None) -> Blob:
        """Return the bytes that a proto has in a data file. `size` is their number, if known."""
        if self._source is None:
            return computed(size or 0, lambda: _refuse_unloaded(proto.name))
        entries = {entry.key: entry.value for entry in proto.external_data}
        with parsing(f"the external data of {proto.name!r}"):
            file = self._source.sibling(entries["location"])
            offset = int(entries.get("offset", 0))
            if size is None:
                size = file.size - offset
            length = int(entries.get("length", size))
            self._source.expect_expansion(length, f"tensor {proto.name!r}")
            return file.window(offset, length)

    def _data(self, proto: TensorProto, dtype: DType, size: int, name: str) -> Blob:
        """Return a proto's elements as little-endian bytes, wherever it keeps them."""
        if proto.data_location == TensorProto.EXTERNAL:
            return self.external(proto, size)
        if self._source is None and proto.HasField("raw_data"):
            # Reading the field copies it, so that waits until the values are wanted.
            return Generated(size, lambda: [proto.raw_data])
        typed_field = _FIELD_OF.get(dtype, _payloads.INT32_DATA)
        if proto.HasField("raw_data"):
            raw_data = proto.raw_data
            payload = self._payloads.find(raw_data)
            if payload is None:
                return InMemory(raw_data)
        else:
            payload = _typed_payload(proto, typed_field)
        if payload.number not in (_payloads.RAW_DATA, typed_field):
            raise InvalidFileError(
                f"tensor {name!r} is {dtype}, and keeps its data in another field"
            )
        if payload.number in _FIXED_WIDTH_FIELDS:
            return payload.blob
        return self._from_varints(payload, dtype, size, name)

    def _from_varints(self, payload: Payload, dtype: DType, size: int, name: str) -> Blob:
        """Return the `size` bytes of elements that a field of varints encodes."""
        if size > 8 * payload.blob.size:
            raise InvalidFileError(f"tensor {name!r} has too few values for its shape")

        def generate() -> Iterator[memoryview]:
            # PopART packs two halves into each entry, where ONNX has one.
            has_pairs = dtype == DType.FLOAT16 and 2 * _count_varints(payload.blob) < size
            width = 4 if has_pairs else max(1, dtype.bits // 8)
            remaining = size
            with self._reading(name):
                for values in _decode_varints(payload):
                    data = bytes_of(values.astype(f"<u{width}"))
                    if has_pairs and len(data) == remaining + 2:
                        data = data[:-2]  # An odd number of halves leaves the last pair half empty.
                    remaining -= len(data)
                    if remaining < 0:
                        break
                    yield data
                if remaining:
                    raise ValueError("it has too few or too many values for its shape")

        return Generated(size, generate)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Name the file and the tensor in an error that comes long after the file was opened."""
        with errors_at(self._source.name if self._source else ""), parsing(f"tensor {name!r}"):
            yield


def _refuse_unloaded(name: str) -> Array:
    raise UnsupportedError(f"the external data of {name!r} has not been loaded")


def _typed_payload(proto: TensorProto, number: int) -> Payload:
    """Return a typed field as it is on the wire, which keeps every bit of a NaN."""
    field_name = _TYPED_FIELDS[number]
    alone = TensorProto()
    getattr(alone, field_name).MergeFrom(getattr(proto, field_name))
    serialized = alone.SerializeToString()
    # A tag of one byte and the length, a varint, come before the contents.
    contents = serialized[1:].lstrip(_CONTINUATION_BYTES)[1:]
    return Payload(number, InMemory(contents))


def _count_varints(blob: Blob) -> int:
    return sum(int((np.frombuffer(chunk, np.uint8) < 0x80).sum()) for chunk in blob.chunks())


def _decode_varints(payload: Payload) -> Iterator[Array]:
    """Decode a packed field piece by piece, cutting it where a number ends."""
    wide_type = np.uint64 if payload.number == _payloads.UINT64_DATA else np.int64
    unfinished = b""
    for chunk in payload.blob.chunks():
        data = unfinished + bytes(chunk)
        end = len(data.rstrip(_CONTINUATION_BYTES))
        proto = TensorProto.FromString(field_header(payload.number, end) + data[:end])
        unfinished = data[end:]
        if len(unfinished) > LONGEST_VARINT:
            break
        yield np.array(getattr(proto, _TYPED_FIELDS[payload.number]), wide_type)
    if unfinished:
        raise ValueError("a number doesn't end")


def _flat_indices(indices: Array, shape: tuple[int, ...]) -> Array:
    """Return a sparse tensor's indices as positions in C order, and check their range."""
    if indices.ndim == 2:
        return np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
    return np.asarray(np.ravel_multi_index((indices,), (prod(shape),)))


def clear_data(proto: TensorProto) -> None:
    """Remove a proto's values, in whichever field they are."""
    for field in ("raw_data", "external_data", "data_location", *_TYPED_FIELDS.values()):
        proto.ClearField(field)


def empty_proto(name: str, tensor: Tensor) -> TensorProto:
    """Return a proto with a tensor's dtype and shape, and no values."""
    return TensorProto(name=name, data_type=CODES[tensor.dtype], dims=tensor.shape)
