"""Lazy tensors, made from the calls by which torch would rebuild them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._frameworks.torch.memory_order import order_tags
from ckptfmt._model.blob import Blob, mapped
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.records import Global, Record
from ckptfmt._model.strides import Shape, strided
from ckptfmt._model.tensor import Tensor, byteswapped, checked_shape
from ckptfmt._storage.source import Source, parsing

_TENSOR_FUNCTIONS = (vocabulary.REBUILD_V1, vocabulary.REBUILD_V2, vocabulary.REBUILD_V3)
_PARAMETER_FUNCTIONS = (vocabulary.REBUILD_PARAMETER, vocabulary.PARAMETER_WITH_STATE)
# torch conjugates and negates lazily, and saves a flag beside the unchanged data.
_FLAGS: dict[str, Callable[[Array], Array]] = {"conj": np.conjugate, "neg": np.negative}


def storage_class(name: Any) -> tuple[Global, DType]:
    """Return the CPU's class for a storage that a pickle names, and the dtype of its elements."""
    if type(name) is Global and name.module == "torch.cuda":
        name = Global("torch", name.name)
    if type(name) is not Global or name not in vocabulary.STORAGE_ELEMENTS:
        raise UnsupportedError(f"the pickle has a storage of the unknown type {str(name)!r}")
    return name, vocabulary.STORAGE_ELEMENTS[name]


class TensorBuilder:
    """The maker of one pickle's storages and tensors. Equal views of one storage are tied.

    Args:
        data: gives the bytes of the storage that has a key.

    Attributes:
        storage_keys: the blob of each tensor made → the key of its storage.
    """

    def __init__(self, source: Source, data: Callable[[str], Blob], *, big_endian: bool = False):
        self.storage_keys: dict[Blob, str] = {}
        self._source = source
        self._data = data
        self._big_endian = big_endian
        self._storages: dict[tuple[Any, ...], Record] = {}
        # A storage → its key, and its bytes as they are in the file.
        self._stored: dict[Record, tuple[str, Blob]] = {}
        self._views: dict[tuple[Any, ...], Tensor] = {}

    def persistent(self, id: Any) -> Any:
        """Return the storage that a persistent id refers to."""
        with parsing("a storage reference in the pickle"):
            if id[0] == "module":  # The legacy format adds a class's source text.
                return id[1]
            kind, class_name, key, _device, count, *view = id
            if kind != "storage" or type(key) is not str:
                raise ValueError(f"it is of the kind {kind!r}")
            cls, dtype = storage_class(class_name)
            start, length = 0, count
            if view and view[0]:  # In the legacy format, a storage may be a part of another.
                _, start, length = view[0]
            if type(start) is not int or type(length) is not int:
                raise ValueError("its size is not a number")
            identity = (key, cls, start, length)
            if identity not in self._storages:
                itemsize = dtype.bits // 8
                blob = self._data(key).window(start * itemsize, length * itemsize)
                elements = byteswapped(blob, dtype) if self._big_endian else blob
                storage = Record(cls, (Tensor._lazy(dtype, (length,), elements),))
                self._storages[identity] = storage
                self._stored[storage] = (key, blob)
            return self._storages[identity]

    def build(self, record: Record) -> Any:
        """Return the tensor that a record describes, or else the record.

        A tensor with attributes or of a subclass stays a record, whose first argument becomes the
        tensor. That is done in place, since its attributes may already refer back to it.
        """
        cls, args = record.cls, record.args
        if type(cls) is not Global or not cls.module.startswith("torch.") or record.state:
            return record
        with parsing(f"a call of {str(cls)!r} in the pickle"):
            if cls in _TENSOR_FUNCTIONS:
                tensor = self._tensor(cls, *args)
                return record if tensor is None else tensor
            if cls in _PARAMETER_FUNCTIONS and type(args[0]) is Tensor:
                tags = [vocabulary.PARAMETER]
                if args[1] is True:
                    tags.append(vocabulary.REQUIRES_GRAD)
                parameter = args[0]._tagged(tags)
                if cls == vocabulary.REBUILD_PARAMETER:
                    return parameter
                record.args = (parameter, *args[1:])
            elif cls == vocabulary.FROM_TYPE and _is_tensor_function(args[0]):
                function, subclass, function_args, attributes = args
                if tensor := self._tensor(function, *function_args):
                    record.args = (tensor, subclass, attributes)
        return record

    def _tensor(
        self, function: Global, storage: Any, offset: int, shape: Any, strides: Any, *more: Any
    ) -> Tensor | None:
        """Return what one of torch's rebuild functions would, or None if the dtype is unknown.

        Args:
            more: from version 2 on, requires_grad and the hooks; in version 3, the dtype; and then
                the flags, if there are any.
        """
        elements = vocabulary.storage_contents(storage)
        if elements is None or storage not in self._stored:
            raise ValueError("it is given no storage")
        key, data = self._stored[storage]
        dtype, extras = elements.dtype, more[2:]
        if function == vocabulary.REBUILD_V3:
            if extras[0] not in vocabulary.DTYPES:
                return None
            dtype, extras = vocabulary.DTYPES[extras[0]], extras[1:]
        shape = checked_shape(shape, f"data/{key}")
        vocabulary.check_view(offset, strides)
        # The stride of an axis of length one is arbitrary, and must not tell views apart.
        strides = tuple(
            0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True)
        )
        flags: tuple[str, ...] = ()
        if extras:
            flags = tuple(sorted(flag for flag, is_set in extras[0].items() if is_set))

        identity = (storage, dtype, offset, shape, strides, flags)
        tensor = self._views.get(identity)
        if tensor is None:
            tensor = self._view(data, dtype, offset, shape, strides, flags)
            self.storage_keys[tensor._blob] = key
            self._source.expect_expansion(tensor.nbytes, f"a view of storage {key!r}")
            if tensor.size:  # Empty tensors share no values, so they are no ties.
                self._views[identity] = tensor
        tags = []
        if more[:1] == (True,):
            tags.append(vocabulary.REQUIRES_GRAD)
        if len(shape) > 1:
            tags += order_tags(shape, strides)
        return tensor._tagged(tags)

    def _view(
        self,
        data: Blob,
        dtype: DType,
        offset: int,
        shape: Shape,
        strides: Shape,
        flags: tuple[str, ...],
    ) -> Tensor:
        """Return a lazy tensor of the values that a view of a storage stands for."""
        blob = strided(data, max(1, dtype.bits // 8), offset, shape, strides)
        if self._big_endian:
            blob = byteswapped(blob, dtype)
        for flag in flags:
            blob = _with_flag_applied(blob, dtype, flag)
        if dtype.bits == 4:  # torch counts 4-bit floats in pairs.
            shape = (*shape[:-1], 2 * shape[-1])
        return Tensor._lazy(dtype, shape, blob)


def _is_tensor_function(value: Any) -> bool:
    return type(value) is Global and value in _TENSOR_FUNCTIONS


def _with_flag_applied(blob: Blob, dtype: DType, flag: str) -> Blob:
    if flag not in _FLAGS or not dtype.inexact:
        raise InvalidFileError(f"a tensor of {dtype} has the unknown flag {flag!r}")
    return mapped(blob, blob.size, lambda data: _FLAGS[flag](np.frombuffer(data, dtype.numpy())))
