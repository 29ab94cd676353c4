"""The entries of a bundle as lazy tensors, each checked against its CRC-32C."""

import io
import os

import google_crc32c
import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.pieces import Box
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._model.tiling import tiled
from ckptfmt._storage.crc import CheckedWhole
from ckptfmt._storage.source import Source
from ckptfmt.converters.tensorflow import files
from ckptfmt.converters.tensorflow._messages import Message, as_text
from ckptfmt.converters.tensorflow._table import masked, read_table, read_varint

# The fields of the header, and those of an entry.
_SHARD_COUNT, _ENDIANNESS = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)

_STRING, _VARIANT = 7, 21
_DTYPES = {
    1: DType.FLOAT32,
    2: DType.FLOAT64,
    3: DType.INT32,
    4: DType.UINT8,
    5: DType.INT16,
    6: DType.INT8,
    8: DType.COMPLEX64,
    9: DType.INT64,
    10: DType.BOOL,
    14: DType.BFLOAT16,
    17: DType.UINT16,
    18: DType.COMPLEX128,
    19: DType.FLOAT16,
    22: DType.UINT32,
    23: DType.UINT64,
    24: DType.FLOAT8_E5M2,
    25: DType.FLOAT8_E4M3FN,
}
_WHOLE_AXIS = -1

# A string tensor is bytes if it is a scalar, and otherwise a flat list of them.
Strings = bytes | list[bytes]


class Bundle:
    """All that a bundle holds, by key.

    Attributes:
        opaque: the keys of values that only TensorFlow can decode, such as an iterator's state.
    """

    def __init__(self, index: Source) -> None:
        self._index = index
        self._table = read_table(index)
        header = Message(self._table.pop(b"", b""))
        if header.has(_SHARD_COUNT, bytes):
            raise UnsupportedError(
                "this checkpoint is in the V1 format, from before TensorFlow 0.12; restore it in "
                "TensorFlow, and save it again with tf.compat.v1.train.Saver()"
            )
        if header.number(_ENDIANNESS):
            raise UnsupportedError("this TensorFlow checkpoint is from a big-endian machine")
        self._shard_count = header.number(_SHARD_COUNT)
        self._unclaimed: dict[int, int] = {}
        self._string_bytes = 0
        self.tensors: dict[str, Tensor] = {}
        self.strings: dict[str, Strings] = {}
        self.opaque: list[str] = []
        for key, value in self._table.items():
            if not key.startswith(b"\0"):  # Those are the slices of other entries.
                self._add(as_text(key), Message(value))

    def _add(self, key: str, entry: Message) -> None:
        shape, code = _shape_of(entry, key), entry.number(_DTYPE)
        if code == _VARIANT:
            self.opaque.append(key)
        elif code == _STRING:
            strings = self._strings(key, entry, shape)
            self.strings[key] = strings if shape else strings[0]
        elif code not in _DTYPES:
            raise UnsupportedError(f"{key!r} has TensorFlow's dtype {code}, which is not read")
        elif entry.messages(_SLICES):
            self.tensors[key] = self._joined(key, entry, shape)
        else:
            self.tensors[key] = Tensor._lazy(_DTYPES[code], shape, self._checked(key, entry))

    def _joined(self, key: str, entry: Message, shape: Shape) -> Tensor:
        """Return a tensor that was saved in slices."""
        dtype, boxes, blobs = _DTYPES[entry.number(_DTYPE)], [], []
        for box, piece in self._slices(key, entry, shape):
            boxes.append(box)
            blobs.append(Tensor._lazy(dtype, box.shape, self._checked(key, piece))._blob)
        return Tensor._lazy(dtype, shape, tiled(key, shape, dtype.bits // 8, boxes, blobs))

    def _slices(self, key: str, entry: Message, shape: Shape) -> list[tuple[Box, Message]]:
        """Return each slice's place in its tensor, and its entry."""
        slices = []
        for spec in entry.messages(_SLICES):
            extents = [
                (axis.number(1), axis.number(2) if axis.has(2, int) else _WHOLE_AXIS)
                for axis in spec.messages(1)
            ]
            stored = (
                self._table.get(_slice_key(key, extents)) if len(extents) == len(shape) else None
            )
            piece = Message(stored or b"")
            if piece.number(_DTYPE) != entry.number(_DTYPE):
                raise InvalidFileError(f"a slice of {key!r} is missing", tensor=key)
            corner = tuple(start for start, _ in extents)
            slices.append((Box(corner, _shape_of(piece, key)), piece))
        return slices

    def _stored(self, entry: Message) -> Blob:
        """Return an entry's bytes in its data file."""
        prefix = os.path.basename(self._index.name).removesuffix(files.INDEX_SUFFIX)
        shard = entry.number(_SHARD)
        file = self._index.sibling(files.data_name(prefix, shard, self._shard_count))
        stored = file.window(entry.number(_OFFSET), entry.number(_SIZE))
        self._unclaimed[shard] = self._unclaimed.get(shard, file.size) - stored.size
        if self._unclaimed[shard] < 0:
            raise InvalidFileError("the TensorFlow checkpoint's tensors overlap")
        return stored

    def _checked(self, key: str, entry: Message) -> Blob:
        return _Data(self._stored(entry), entry.number(_CRC), key, self._index)

    def _strings(self, key: str, entry: Message, shape: Shape) -> list[bytes]:
        """Read a string tensor: its lengths, their checksum, and then the texts."""
        if entry.messages(_SLICES):
            raise UnsupportedError(f"the strings of {key!r} are in slices, which are not read")
        stored = self._stored(entry)
        self._string_bytes += stored.size
        if self._string_bytes > limits.MANIFEST_BYTES:
            raise UnsupportedError(f"its strings have over {limits.MANIFEST_BYTES:,} bytes")
        stream = io.BytesIO(stored.tobytes())
        lengths = [read_varint(stream) for _ in range(int(np.prod(shape)))]
        rest = stream.read()
        if sum(lengths) + 4 != len(rest):
            raise _damage(key, self._index.name)
        crc = google_crc32c.extend(google_crc32c.value(np.array(lengths, "<u4").tobytes()), rest)
        if self._index.verify and masked(crc) != entry.number(_CRC):
            raise _damage(key, self._index.name)
        texts = io.BytesIO(rest[4:])
        return [texts.read(length) for length in lengths]


class _Data(CheckedWhole):
    """The values of a tensor, or of one slice of it."""

    def __init__(self, stored: Blob, crc: int, key: str, index: Source) -> None:
        super().__init__(stored, verify=index.verify)
        self._crc, self._key, self._path = crc, key, index.name

    def _extend(self, data: Bytes, crc: int) -> int:
        for start in range(0, len(data), CHUNK):  # Older releases take only bytes.
            crc = google_crc32c.extend(crc, bytes(data[start : start + CHUNK]))
        return crc

    def _check(self, crc: int) -> None:
        if masked(crc) != self._crc:
            raise _damage(self._key, self._path)


def _damage(key: str, path: str) -> InvalidFileError:
    return InvalidFileError(
        f"tensor {key!r} is damaged: it doesn't match its CRC-32C; fetch or restore it again",
        path=path,
        rule="data-checksum",
        tensor=key,
    )


def _shape_of(entry: Message, key: str) -> Shape:
    return checked_shape((axis.number(1) for axis in entry.message(_SHAPE).messages(2)), key)


def _slice_key(key: str, extents: list[tuple[int, int]]) -> bytes:
    """Return the key of a slice, given its start and its length along each axis."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_sortable(number) for extent in extents for number in extent)
    return b"\0" + key.encode().replace(b"\0", b"\0\xff") + b"\0\1" + rank + numbers


def _sortable(number: int) -> bytes:
    """Spell a number big-endian, after a 1 bit for each of its bytes and a 0 bit."""
    if number == _WHOLE_AXIS:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << 7 * size | number).to_bytes(size)
