"""A pickler for typed trees, which keeps to the opcodes that `weights_only=True` accepts.

Python's own pickler can't write a record: it would need the class that the record only names.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.plain import to_record
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor

# NumPy 2 renamed this package. torch.load allows only the name that the installed NumPy has.
_NUMPY_CORE = "numpy.core." if np.__version__.startswith("1.") else "numpy._core."

_TENSOR = Global("torch", "Tensor")
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}

# For a tensor: the key of its storage, and the tensor as it is stored there.
Locate = Callable[[Tensor], tuple[str, Tensor]]


def dumps(tree: Any, locate: Locate, withhold: Callable[[Any], bool]) -> bytes:
    """Return a tree as a pickle. A name or a record that `withhold` picks is written as None."""
    pickler = _Pickler(locate, withhold)
    pickler.write(tree)
    return pickle.PROTO + b"\x02" + pickler.out + pickle.STOP


class _Pickler:
    """The opcodes of one pickle, as they are written."""

    def __init__(self, locate: Locate, withhold: Callable[[Any], bool]) -> None:
        self.out = bytearray()
        self._locate = locate
        self._withhold = withhold
        self._memo: dict[Any, int] = {}
        self._begun: set[Record] = set()

    def write(self, value: Any, *, trusted: bool = False) -> None:
        """Write any value of a tree.

        Args:
            trusted: whether this module chose the value, or the tuple's items, so that no name in
                it is withheld. Never true of what comes from a checkpoint.
        """
        cls = type(value)
        if value is None or cls is bool:
            self.out += _CONSTANTS[value]
        elif cls is int:
            self._write_int(value)
        elif cls is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif cls is str:
            data = value.encode(errors="surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif cls is bytes:
            self._write_call(Record(vocabulary.ENCODE, (value.decode("latin1"), "latin1")))
        elif cls is tuple:
            self._write_marked(value, pickle.TUPLE, trusted=trusted)
        elif cls is list:
            self.out += pickle.EMPTY_LIST
            self._write_contents(value, ())
        elif cls is dict:
            self.out += pickle.EMPTY_DICT
            self._write_contents((), value.items())
        elif cls is Tensor:
            self._write_tensor(value)
        elif cls in (Global, Record) and not trusted and self._withhold(value):
            self.out += pickle.NONE
        elif cls is Global:
            self._write_global(value)
        elif cls is Record:
            self._write_record(value)
        else:
            self._write_plain_data(value)

    def _write_int(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes([value])
        elif -(2**31) <= value < 2**31:
            self.out += pickle.BININT + struct.pack("<i", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            if len(data) < 256:
                self.out += pickle.LONG1 + struct.pack("<B", len(data)) + data
            else:
                self.out += pickle.LONG4 + struct.pack("<i", len(data)) + data

    def _write_marked(self, items: Iterable[Any], opcode: bytes, *, trusted: bool = False) -> None:
        """Write items after a mark, and then the opcode that takes them all."""
        self.out += pickle.MARK
        for item in items:
            self.write(item, trusted=trusted)
        self.out += opcode

    def _write_contents(self, items: Collection[Any], entries: Collection[tuple[Any, Any]]) -> None:
        """Fill the container that was written last with items, and with keys and their values."""
        if items:
            self._write_marked(items, pickle.APPENDS)
        if entries:
            self._write_marked((part for entry in entries for part in entry), pickle.SETITEMS)

    def _recall(self, key: Any) -> None:
        """Write a reference to the value that was memoized under a key."""
        self.out += pickle.LONG_BINGET + struct.pack("<I", self._memo[key])

    def _memoize(self, key: Any) -> None:
        """Have the value that was written last kept for further uses."""
        index = self._memo.setdefault(key, len(self._memo))
        self.out += pickle.LONG_BINPUT + struct.pack("<I", index)

    def _write_global(self, name: Global) -> None:
        if name in self._memo:
            self._recall(name)
            return
        module = name.module.replace("numpy._core.", _NUMPY_CORE)
        # GLOBAL ends each part at a line break, and can't name a nested class.
        if "." in name.name or not str(name).isprintable():
            self.write(module)
            self.write(name.name)
            self.out += pickle.STACK_GLOBAL
        else:
            self.out += pickle.GLOBAL + f"{module}\n{name.name}\n".encode()
        self._memoize(name)

    def _write_plain_data(self, value: Any) -> None:
        """Write a set, a NumPy array or the like, as the call that makes it."""
        record = to_record(value)
        assert record is not None, "a Checkpoint holds nothing else"
        self._write_call(record, trusted_arguments=str(record.cls).startswith("numpy"))

    def _write_call(
        self, record: Record, *, trusted_arguments: bool = False, memoize: bool = False
    ) -> None:
        """Write a record's call, and then what the result is given. The caller vouches for it."""
        self.write(record.cls, trusted=type(record.cls) is Global)
        self.write(record.args, trusted=trusted_arguments)
        if record.kwargs:
            self.write(record.kwargs)
            self.out += pickle.NEWOBJ_EX
        elif record.new:
            self.out += pickle.NEWOBJ
        else:
            self.out += pickle.REDUCE
        if memoize:  # Before its contents, which may refer back to it.
            self._memoize(record)
        self._write_contents(record.items, record.entries)
        if record.state is not None:
            self.write(record.state)
            self.out += pickle.BUILD

    def _write_record(self, record: Record) -> None:
        """Write a record of the checkpoint's, once however often it is used."""
        if record in self._memo:
            self._recall(record)
            return
        if record in self._begun:
            raise UnsupportedError(f"{record} is among its own arguments, so it cannot be pickled")
        self._begun.add(record)
        is_subclass = record.cls == vocabulary.FROM_TYPE and len(record.args) == 3
        if elements := vocabulary.storage_contents(record):
            key, _ = self._locate(elements)
            self._write_storage(record.cls, key, elements.size)
            self._memoize(record)
        elif is_subclass and vocabulary.tensor_in(record):
            self._write_tensor_subclass(*record.args)
            self._memoize(record)
        else:
            self._write_call(record, memoize=True)

    def _write_tensor_subclass(self, tensor: Tensor, subclass: Any, attributes: Any) -> None:
        self._write_global(vocabulary.FROM_TYPE)
        self.out += pickle.MARK
        self._write_rebuild_function(tensor)
        if type(subclass) is Global and self._withhold(subclass):
            subclass = _TENSOR  # Without its subclass it is still a tensor.
        self.write(subclass)
        self._write_rebuild_arguments(tensor)
        self.write(attributes)
        self.out += pickle.TUPLE + pickle.REDUCE

    def _write_storage(self, cls: Any, key: str, count: int) -> None:
        self.write(("storage", cls, key, "cpu", count), trusted=True)
        self.out += pickle.BINPERSID

    def _write_tensor(self, tensor: Tensor) -> None:
        # Tied tensors are one object, unless only one of them is a parameter.
        key = (tensor._identity, tensor._tags)
        if key in self._memo:
            self._recall(key)
            return
        if vocabulary.PARAMETER in tensor._tags:
            args: Any = (tensor._tagged(()), self._requires_grad(tensor), OrderedDict())
            self._write_call(Record(vocabulary.REBUILD_PARAMETER, args))
        else:
            self._write_rebuild_function(tensor)
            self._write_rebuild_arguments(tensor)
            self.out += pickle.REDUCE
        self._memoize(key)

    def _requires_grad(self, tensor: Tensor) -> bool:
        if vocabulary.REQUIRES_GRAD not in tensor._tags:
            return False
        _, stored = self._locate(tensor)
        return stored.dtype.inexact

    def _write_rebuild_function(self, tensor: Tensor) -> None:
        _, stored = self._locate(tensor)
        has_typed_storage = stored.dtype in vocabulary.STORAGES
        self._write_global(vocabulary.REBUILD_V2 if has_typed_storage else vocabulary.REBUILD_V3)

    def _write_rebuild_arguments(self, tensor: Tensor) -> None:
        """Write the storage, offset, shape, strides, requires_grad and hooks, and maybe a dtype."""
        key, stored = self._locate(tensor)
        shape = stored.shape
        if stored.dtype.bits < 8:  # torch counts 4-bit floats in pairs.
            shape = (*shape[:-1], shape[-1] // 2)
        strides = vocabulary.contiguous_strides(shape)
        arguments = [0, shape, strides, self._requires_grad(tensor), OrderedDict()]
        self.out += pickle.MARK
        if stored.dtype in vocabulary.STORAGES:
            self._write_storage(vocabulary.STORAGES[stored.dtype], key, stored.size)
        else:
            self._write_storage(vocabulary.UNTYPED_STORAGE, key, stored.nbytes)
            arguments.append(Global("torch", vocabulary.DTYPE_NAMES[stored.dtype]))
        for argument in arguments:
            self.write(argument, trusted=True)
        self.out += pickle.TUPLE
