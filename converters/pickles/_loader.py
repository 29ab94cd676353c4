"""A plain pickle as a tree. The data of its long arrays stays in the file."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, Generated
from ckptfmt._model.dtypes import from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.plain import NUMPY_FROM_BUFFER, NUMPY_RECONSTRUCT
from ckptfmt._model.records import Global, Record
from ckptfmt._model.strides import c_strides
from ckptfmt._model.tensor import Tensor, byteswapped, checked_shape
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.torch import pickle_machine
from ckptfmt.converters.torch.pickle_tree import Resolver

Kind = Literal["bytes", "text", "either"]

# The opcodes of long strings → the width of their length, and what they hold.
_STRINGS: dict[bytes, tuple[int, Kind]] = {
    b"B": (4, "bytes"),
    b"\x8e": (8, "bytes"),
    b"\x96": (8, "bytes"),
    b"X": (4, "text"),
    b"\x8d": (8, "text"),
    b"T": (4, "either"),  # Python 2's str
}
_SHORTEST_LEFT_IN_FILE = 1024
# JAX pickles an array as the call that NumPy would make, with the state for it.
_JAX_ARRAYS = {
    Global("jax._src.array", "_reconstruct_array"),
    Global("jax._src.device_array", "reconstruct_device_array"),
}
_TORCH_STORAGE = Global("torch.storage", "_load_from_bytes")


def load(file: Source) -> Any:
    """Return the object in a pickle. Its arrays are lazy tensors, or NumPy's if they are short."""
    with errors_at(file.name):
        if b"joblib.numpy_pickle" in file.head:
            raise UnsupportedError(
                "this is a joblib file, which ckptfmt doesn't read; if you trust it, open it with "
                "joblib.load, and save its arrays with numpy.savez"
            )
        stream = _Stream(file.blob)
        readers = {code: partial(_read_string, *facts) for code, facts in _STRINGS.items()}
        raw, references = pickle_machine.run(stream, readers)
        if references or stream.position < file.size:
            raise UnsupportedError(
                "this pickle is only a part of what was saved, since it refers to other data or "
                "more follows it; load it in the program that saved it, and dump one object"
            )
        return _ArrayResolver(file, stream).resolve(raw)


class _Stream:
    """A file that counts the bytes which are taken into memory, and allows only so many."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._file = blob, as_file(blob)
        self.position = self.held = 0

    def hold(self, count: int) -> None:
        self.held += count
        if self.held > limits.HEADER_BYTES:
            raise UnsupportedError(
                f"the pickle has over {limits.HEADER_BYTES:,} bytes besides its arrays' data"
            )

    def read(self, count: int) -> bytes:
        count = min(count, self._blob.size - self.position)
        self.hold(count)
        self.position += count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(limits.HEADER_BYTES + 1)
        self.hold(len(line))
        self.position += len(line)
        return line

    def skip(self, count: int) -> Blob:
        """Return the next bytes, unread."""
        skipped = self._blob.window(self.position, count)
        self.position = self._file.seek(self.position + count)
        return skipped


@dataclass(eq=False)
class _String:
    """A string that has not been read, since it may be an array's data."""

    blob: Blob
    kind: Kind
    stream: _Stream

    @cached_property
    def value(self) -> str | bytes:
        self.stream.hold(self.blob.size)
        return _decoded(self.blob.tobytes(), self.kind)


def _read_string(width: int, kind: Kind, stream: _Stream) -> str | bytes | _String:
    size = int.from_bytes(stream.read(width), "little")
    if size < _SHORTEST_LEFT_IN_FILE:
        return _decoded(stream.read(size), kind)
    return _String(stream.skip(size), kind, stream)


def _decoded(data: bytes, kind: Kind) -> str | bytes:
    if kind == "either":
        return pickle_machine.python2_string(data.decode("latin1"))
    with parsing("a text in the pickle"):
        return data.decode(errors="surrogatepass") if kind == "text" else data


class _ArrayResolver(Resolver):
    """A resolver that makes tensors of the arrays whose data is unread, and reads other strings."""

    def __init__(self, file: Source, stream: _Stream) -> None:
        super().__init__(stream.held + min(file.size, limits.HEADER_BYTES))
        self._file = file
        self._arrays: dict[Record, Any] = {}
        # Raw nodes are known by their ids, so those that are made here must stay alive.
        self._made: list[Record] = []

    def resolve(self, raw: Any, depth: int = 0) -> Any:
        if type(raw) is _String:
            return super().resolve(raw.value, depth)
        if type(raw) is not Record or type(raw.cls) is not Global:
            return super().resolve(raw, depth)
        if raw.cls == _TORCH_STORAGE:
            raise UnsupportedError(
                "this pickle has torch's tensors, but is not from torch.save; if you trust it, "
                "open it with pickle.load, and save it with torch.save"
            )
        if raw.cls not in (NUMPY_RECONSTRUCT, NUMPY_FROM_BUFFER, *_JAX_ARRAYS):
            return super().resolve(raw, depth)
        if raw not in self._arrays:
            self._arrays[raw] = None  # For an array that is its own shape or dtype.
            with parsing("an array in the pickle"):
                self._arrays[raw] = self._array(raw, depth + 1)
        self._file.expect_expansion(getattr(self._arrays[raw], "nbytes", 0), "its repeated arrays")
        return self._arrays[raw]

    def _array(self, raw: Record, depth: int) -> Any:
        if raw.cls in _JAX_ARRAYS:
            raw = Record(NUMPY_RECONSTRUCT, raw.args[1], state=raw.args[2])
            self._made.append(raw)
        if raw.cls == NUMPY_RECONSTRUCT:
            _, shape, dtype, order, data = raw.state
            axes = []
        else:
            data, dtype, shape, order, *axes = raw.args
        string = _unread_data(data)
        numpy_dtype = self.resolve(dtype, depth)
        element = from_numpy(numpy_dtype) if isinstance(numpy_dtype, np.dtype) else None
        if string is None or element is None or element.bits < 8:
            return super().resolve(raw, depth)

        dims = checked_shape(shape, "in the pickle")
        blob = string.blob
        if string.kind == "text":
            if not blob.size / 2 <= element.nbytes(dims) <= blob.size:
                raise InvalidFileError("an array in the pickle has the wrong number of bytes")
            blob = Generated(element.nbytes(dims), partial(_as_latin1, blob, self._file.name))
        if numpy_dtype.byteorder == ">":
            blob = byteswapped(blob, element)
        tensor = Tensor._lazy(element, dims, blob)
        if axes and axes[0] is not None:
            if sorted(axes[0]) != list(range(len(dims))):
                raise InvalidFileError("an array in the pickle has the wrong axes")
            strides = c_strides(dims)
            return tensor._view(0, *(tuple(part[a] for a in axes[0]) for part in (dims, strides)))
        if order in (True, "F"):
            return tensor._view(0, dims, c_strides(dims[::-1])[::-1])
        return tensor


def _unread_data(data: Any) -> _String | None:
    """Return the string that an array's data is, if it is unread. Protocol 2 has bytes as text."""
    if type(data) is Record and data.cls == vocabulary.ENCODE and data.args[1:] == ("latin1",):
        text = data.args[0]
        return text if type(text) is _String and text.kind == "text" else None
    return data if type(data) is _String and data.kind != "text" else None


def _as_latin1(text: Blob, path: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")()
    for chunk in text.chunks():
        with errors_at(path), parsing("an array in the pickle"):
            data = decoder.decode(chunk).encode("latin1")
        yield data
