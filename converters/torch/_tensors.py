"""Making lazy tensors of the calls by which torch would rebuild them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._model.blob import Blob, mapped
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.records import Global, Record
from ckptfmt._model.strides import strided
from ckptfmt._model.tensor import Tensor, byteswapped, checked_shape
from ckptfmt._storage.source import Source, parsing

_REBUILDERS = (words.REBUILD_V1, words.REBUILD_V2, words.REBUILD_V3)
_PARAMETERS = (words.REBUILD_PARAMETER, words.PARAMETER_WITH_STATE)


def storage_class(name: Any) -> tuple[Global, DType]:
    if type(name) is Global and name.module == "torch.cuda":
        name = Global("torch", name.name)
    if type(name) is not Global or name not in words.STORAGE_ELEMENTS:
        raise UnsupportedError(f"the pickle has a storage of the unknown type {str(name)!r}")
    return name, words.STORAGE_ELEMENTS[name]


def check_steps(offset: Any, strides: Any) -> None:
    if not all(type(n) is int and n >= 0 for n in (offset, *strides)):
        raise ValueError("it has a negative offset or stride")


class TensorBuilder:
    """Resolves one pickle's storages and tensors. Equal views of one storage are tied.

    Attributes:
        storage_keys: the blob of each tensor made → the key of its storage.
    """

    def __init__(self, source: Source, data: Callable[[str], Blob], *, big_endian: bool = False):
        self._source, self._data, self._big_endian = source, data, big_endian
        self._storages: dict[tuple[Any, ...], Record] = {}
        # A storage → its key, and its bytes as they are in the file.
        self._stored: dict[Record, tuple[str, Blob]] = {}
        self._views: dict[tuple[Any, ...], Tensor] = {}
        self.storage_keys: dict[Blob, str] = {}

    def persistent(self, id: Any) -> Any:
        with parsing("a storage reference in the pickle"):
            if id[0] == "module":  # The legacy format adds a class's source text.
                return id[1]
            kind, name, key, _device, count, *view = id
            if kind != "storage" or type(key) is not str:
                raise ValueError(f"it is of the kind {kind!r}")
            cls, dtype = storage_class(name)
            _, start, length = view[0] if view and view[0] else (None, 0, count)
            if not type(start) is type(length) is int:
                raise ValueError("its size is not a number")
            identity = (key, cls, start, length)
            if identity not in self._storages:
                size = dtype.bits // 8
                blob = self._data(key).window(start * size, length * size)
                elements = byteswapped(blob, dtype) if self._big_endian else blob
                storage = Record(cls, (Tensor._lazy(dtype, (length,), elements),))
                self._storages[identity], self._stored[storage] = storage, (key, blob)
            return self._storages[identity]

    def build(self, record: Record) -> Any:
        """The tensor that a record describes, or else the record."""
        cls, args = record.cls, record.args
        if type(cls) is not Global or not cls.module.startswith("torch.") or record.state:
            return record
        with parsing(f"a call of {str(cls)!r} in the pickle"):
            if cls in _REBUILDERS:
                return self._tensor(cls, *args) or record
            if cls in _PARAMETERS and type(args[0]) is Tensor:
                tags = [words.PARAMETER] + [words.REQUIRES_GRAD] * (args[1] is True)
                if cls == words.REBUILD_PARAMETER:
                    return args[0]._tagged(tags)
                record.args = (args[0]._tagged(tags), *args[1:])
            if cls == words.FROM_TYPE and type(args[0]) is Global and args[0] in _REBUILDERS:
                function, subclass, inner, state = args
                if tensor := self._tensor(function, *inner):
                    record.args = (tensor, subclass, state)
        return record

    def _tensor(
        self, function: Global, storage: Any, offset: int, shape: Any, strides: Any, *more: Any
    ) -> Tensor | None:
        contents = words.storage_contents(storage)
        if contents is None or storage not in self._stored:
            raise ValueError("it is given no storage")
        (key, data), dtype = self._stored[storage], contents.dtype
        requires_grad, extras = more[:1] == (True,), more[2:]
        if function == words.REBUILD_V3:
            if extras[0] not in words.DTYPES:
                return None
            dtype, extras = words.DTYPES[extras[0]], extras[1:]
        shape = checked_shape(shape, f"data/{key}")
        check_steps(offset, strides)
        strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        flags = tuple(sorted(name for name, on in (extras[0] if extras else {}).items() if on))
        identity = (storage, dtype, offset, shape, strides, flags)
        tensor = self._views.get(identity)
        if tensor is None:
            tensor = self._view(data, dtype, offset, shape, strides, flags)
            self.storage_keys[tensor._blob] = key
            self._source.expect_expansion(tensor.nbytes, f"a view of storage {key!r}")
            if tensor.size:
                self._views[identity] = tensor
        return tensor._tagged([words.REQUIRES_GRAD] * requires_grad)

    def _view(
        self, data: Blob, dtype: DType, offset: int, shape: Any, strides: Any, flags: Any
    ) -> Tensor:
        blob = strided(data, max(1, dtype.bits // 8), offset, shape, strides)
        if self._big_endian:
            blob = byteswapped(blob, dtype)
        for flag in flags:
            blob = _with_flag(blob, dtype, flag)
        if dtype.bits == 4:
            shape = (*shape[:-1], 2 * shape[-1])
        return Tensor._lazy(dtype, shape, blob)


def _with_flag(blob: Blob, dtype: DType, flag: str) -> Blob:
    """torch conjugates and negates lazily, and saves the flag beside the unchanged data."""
    operations: dict[str, Callable[[Array], Array]] = {"conj": np.conjugate, "neg": np.negative}
    if flag not in operations or not dtype.inexact:
        raise InvalidFileError(f"a tensor of {dtype} has the unknown flag {flag!r}")
    return mapped(
        blob, blob.size, lambda data: operations[flag](np.frombuffer(data, dtype.numpy()))
    )
