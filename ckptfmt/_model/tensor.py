"""The lazy tensor."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, Generated, InMemory, bytes_of, computed, mapped
from ckptfmt._model.dtypes import Array, DType, from_numpy, pack_bits, unpack_bits
from ckptfmt._model.errors import InvalidFileError, UsageError
from ckptfmt._model.pieces import Box, crop
from ckptfmt._model.strides import Shape, blocks, c_strides, strided
from ckptfmt._model.torch_arrays import as_array, is_torch_tensor


class Tensor:
    """An array whose dtype and shape are known, and whose values are read on demand.

    `Tensor(array)` wraps an array, or a tensor of torch's, without copying it.
    `numpy.asarray(tensor)` reads all the values, and `tensor[2:4]` only those that it selects.
    """

    __slots__ = ("_blob", "_dtype", "_identity", "_shape", "_tags")

    _dtype: DType
    _shape: Shape
    _blob: Blob
    # Tensors with one identity are tied: they are one piece of memory in the live model.
    _identity: object
    # What a framework needs in order to rebuild this use of it, such as "requires_grad".
    _tags: tuple[str, ...]

    def __init__(self, array: ArrayLike) -> None:
        try:
            values = as_array(array) if is_torch_tensor(array) else np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"a {type(array).__name__} is not an array: {error}") from None
        dtype = from_numpy(values.dtype)
        if dtype is None or type(array).__name__ == "MaskedArray":
            raise UsageError(f"a {type(array).__name__} of {values.dtype} cannot be a tensor")
        self._dtype, self._shape, self._blob = dtype, values.shape, _blob_of(values, dtype)
        self._identity, self._tags = object(), ()

    @classmethod
    def _lazy(cls, dtype: DType, shape: Shape, blob: Blob) -> Self:
        """Make a tensor of a blob's bytes, which must be as many as it takes."""
        if blob.size != dtype.nbytes(shape):
            raise InvalidFileError(
                f"{dtype}{list(shape)} takes {dtype.nbytes(shape)} bytes, not {blob.size}"
            )
        return cls._unchecked(dtype, shape, blob)

    @classmethod
    def _unchecked(cls, dtype: DType, shape: Shape, blob: Blob) -> Self:
        """Make a tensor of a blob whose size is known to be right."""
        tensor = object.__new__(cls)
        tensor._dtype, tensor._shape, tensor._blob = dtype, shape, blob
        tensor._identity, tensor._tags = object(), ()
        return tensor

    def _tagged(self, tags: Iterable[str]) -> "Tensor":
        """Return another use of the same tensor, with these tags."""
        other = self._untied()
        other._identity, other._tags = self._identity, tuple(tags)
        return other

    def _untied(self) -> "Tensor":
        """Return an independent tensor with the same values."""
        other = Tensor._unchecked(self._dtype, self._shape, self._blob)
        other._tags = self._tags
        return other

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._blob.size

    def chunks(self) -> Iterator[memoryview]:
        """Yield the little-endian, C-order bytes, a few megabytes at a time."""
        return self._blob.chunks()

    def tobytes(self) -> bytes:
        """Read all the little-endian, C-order bytes."""
        return self._blob.tobytes()

    def numpy(self) -> Array:
        """Read the values into a new array."""
        data = np.empty(self._blob.size, np.uint8)
        self._blob.read_into(data.data, 0)
        if self._dtype.bits < 8:
            data = unpack_bits(data, self._dtype.bits)
        return np.ndarray(self._shape, self._dtype.numpy(), data)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("a Tensor cannot become an array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > self.ndim or not all(map(_is_forward, parts)) or self._dtype.bits < 8:
            return self.numpy()[index]
        parts += (slice(None),) * (self.ndim - len(parts))
        selected = [range(length)[part] for part, length in zip(parts, self._shape, strict=True)]
        # First the box around the selection, so that no other piece of the tensor is touched.
        spans = [axis if isinstance(axis, range) else range(axis, axis + 1) for axis in selected]
        extents = tuple(span[-1] - span[0] + 1 if span else 0 for span in spans)
        box = self._box(Box(tuple(span.start for span in spans), extents))
        shape, strides = [], []
        for axis, stride in zip(selected, c_strides(extents), strict=True):
            if isinstance(axis, range):  # An integer drops its axis.
                shape.append(len(axis))
                strides.append(axis.step * stride)
        return box._view(0, tuple(shape), tuple(strides)).numpy()[()]

    def _box(self, box: Box) -> "Tensor":
        """Return the elements within a box, unread."""
        blob = crop(self._blob, self._dtype.bits // 8, self._shape, box)
        return Tensor._lazy(self._dtype, box.shape, blob)

    def _view(self, offset: int, shape: Shape, strides: Shape) -> "Tensor":
        """Return a strided view, unread. The offset and the strides count elements."""
        blob = strided(self._blob, self._dtype.bits // 8, offset, shape, strides)
        return Tensor._lazy(self._dtype, shape, blob)

    def __repr__(self) -> str:
        return f"Tensor({describe(self)})"


def _is_forward(index: Any) -> bool:
    """Tell whether an index is an integer, or a slice with a positive step."""
    if isinstance(index, slice):
        return index.step is None or bool(index.step > 0)
    return type(index) is int


def describe(tensor: Tensor) -> str:
    """Spell a tensor's dtype and shape, as in "float32[2, 3]"."""
    return f"{tensor.dtype}{list(tensor.shape)}"


def has_whole_rows(tensor: Tensor) -> bool:
    """Tell whether each run along the last axis fills whole bytes, as some formats require."""
    bits = tensor._dtype.bits
    return bits >= 8 or (tensor.shape[-1] if tensor.ndim else 1) * bits % 8 == 0


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors have one dtype, one shape and the same bytes."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    pairs = zip(a.chunks(), b.chunks(), strict=True)
    return a._blob is b._blob or all(bytes(x) == bytes(y) for x, y in pairs)


def filled(dtype: DType, shape: Shape, value: float) -> Tensor:
    """Return a tensor that has one value throughout, and takes no memory."""
    return Tensor(np.broadcast_to(np.array(value).astype(dtype.numpy()), shape))


def byteswapped(blob: Blob, dtype: DType) -> Blob:
    """Return big-endian elements as little-endian ones."""
    width = dtype.bits // (16 if dtype.kind == "complex" else 8)
    if width <= 1:
        return blob
    return mapped(blob, blob.size, lambda chunk: np.frombuffer(chunk, f"u{width}").byteswap())


def checked_shape(shape: Iterable[Any], name: str) -> Shape:
    """Return a shape from a file, or refuse it if no real tensor could have it."""
    dims = tuple(shape)
    if not _is_possible(dims):
        raise InvalidFileError(
            f"tensor {name!r} has an impossible shape: at most {limits.RANK} dimensions, "
            "none negative, and fewer than 2**56 elements are allowed",
            rule="tensor-shape",
        )
    return dims


def _is_possible(dims: tuple[Any, ...]) -> bool:
    if len(dims) > limits.RANK:
        return False
    # An empty axis is left out of the count, so that it can't excuse the others.
    count = 1
    for length in dims:
        if type(length) is not int or length < 0:
            return False
        if length:
            count *= length
    return count < limits.ELEMENTS


def _blob_of(array: Array, dtype: DType) -> Blob:
    if dtype.bits >= 8 and array.flags.c_contiguous and array.dtype == dtype.numpy():
        return InMemory(array)
    return _rearranged(array, dtype)


def _rearranged(array: Array, dtype: DType) -> Blob:
    """Return the bytes of an array that doesn't lie in memory as it would in a file."""
    size = dtype.nbytes(array.shape)
    if dtype.bits < 8:
        return computed(size, lambda: pack_bits(np.ascontiguousarray(array), dtype.bits))

    def generate() -> Iterator[memoryview]:
        for index in blocks(array.shape, array.itemsize):
            yield bytes_of(np.ascontiguousarray(array[index], dtype.numpy()))

    return Generated(size, generate)
