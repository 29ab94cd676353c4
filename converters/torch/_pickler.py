"""Writing a typed tree as a pickle, in the opcodes that `weights_only=True` accepts."""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.plain import to_record
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor

_TENSOR = Global("torch", "Tensor")
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}

# For a tensor: the key of its storage, and the tensor as it is stored there.
Locate = Callable[[Tensor], tuple[str, Tensor]]


def dumps(tree: Any, locate: Locate, withhold: Callable[[Any], bool]) -> bytes:
    """Values for which `withhold` is true are written as None."""
    pickler = _Pickler(locate, withhold)
    pickler.value(tree)
    return pickle.PROTO + b"\x02" + pickler.out + pickle.STOP


class _Pickler:
    def __init__(self, locate: Locate, withhold: Callable[[Any], bool]) -> None:
        self.out = bytearray()
        self._locate, self._withhold = locate, withhold
        self._memo: dict[Any, int] = {}
        self._begun: set[Record] = set()

    def value(self, value: Any, *, own: bool = False) -> None:
        """`own` marks the names that we chose, as opposed to those from the checkpoint."""
        cls = type(value)
        if value is None or cls is bool:
            self.out += _CONSTANTS[value]
        elif cls is int:
            self._int(value)
        elif cls is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif cls is str:
            data = value.encode(errors="surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif cls is bytes:
            self._record(Record(words.ENCODE, (value.decode("latin1"), "latin1")))
        elif cls is tuple:
            self._marked(value, pickle.TUPLE, own=own)
        elif cls is list:
            self.out += pickle.EMPTY_LIST
            self._contents(value, ())
        elif cls is dict:
            self.out += pickle.EMPTY_DICT
            self._contents((), value.items())
        elif cls is Tensor:
            self._tensor(value)
        elif cls in (Global, Record) and not own and self._withhold(value):
            self.out += pickle.NONE
        elif cls is Global:
            self._global(value)
        elif cls is Record:
            self._foreign_record(value)
        else:
            self._plain(value)

    def _int(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes([value])
        elif -(2**31) <= value < 2**31:
            self.out += pickle.BININT + struct.pack("<i", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            short = len(data) < 256
            size = struct.pack("<B" if short else "<i", len(data))
            self.out += (pickle.LONG1 if short else pickle.LONG4) + size + data

    def _marked(self, items: Iterable[Any], opcode: bytes, *, own: bool = False) -> None:
        self.out += pickle.MARK
        for item in items:
            self.value(item, own=own)
        self.out += opcode

    def _contents(self, items: Any, entries: Any) -> None:
        if items:
            self._marked(items, pickle.APPENDS)
        if entries:
            self._marked((part for entry in entries for part in entry), pickle.SETITEMS)

    def _recalled(self, key: Any) -> bool:
        if key in self._memo:
            self.out += pickle.LONG_BINGET + struct.pack("<I", self._memo[key])
        return key in self._memo

    def _remember(self, key: Any) -> None:
        self.out += pickle.LONG_BINPUT + struct.pack(
            "<I", self._memo.setdefault(key, len(self._memo))
        )

    def _global(self, name: Global) -> None:
        if self._recalled(name):
            return
        # GLOBAL ends each part at a line break, and can't name a nested class.
        if "." in name.name or not str(name).isprintable():
            self.value(name.module)
            self.value(name.name)
            self.out += pickle.STACK_GLOBAL
        else:
            self.out += pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode()
        self._remember(name)

    def _plain(self, value: Any) -> None:
        record = to_record(value)
        assert record is not None, "a Checkpoint holds nothing else"
        self._record(record, own_arguments=str(record.cls).startswith("numpy"))

    def _record(self, record: Record, *, own_arguments: bool = False, key: Any = None) -> None:
        self.value(record.cls, own=type(record.cls) is Global)
        self.value(record.args, own=own_arguments)
        if record.kwargs:
            self.value(record.kwargs)
            self.out += pickle.NEWOBJ_EX
        else:
            self.out += pickle.NEWOBJ if record.new else pickle.REDUCE
        if key is not None:
            self._remember(key)
        self._contents(record.items, record.entries)
        if record.state is not None:
            self.value(record.state)
            self.out += pickle.BUILD

    def _foreign_record(self, record: Record) -> None:
        if self._recalled(record):
            return
        if record in self._begun:
            raise UnsupportedError(f"{record} is among its own arguments, so it cannot be pickled")
        self._begun.add(record)
        if contents := words.storage_contents(record):
            self._storage(record.cls, self._locate(contents)[0], contents.size)
            self._remember(record)
        elif words.tensor_in(record) and record.cls == words.FROM_TYPE and len(record.args) == 3:
            self._from_type(*record.args)
            self._remember(record)
        else:
            self._record(record, key=record)

    def _from_type(self, tensor: Tensor, subclass: Any, attributes: Any) -> None:
        self._global(words.FROM_TYPE)
        self.out += pickle.MARK
        self._rebuilder(tensor)
        # Without its subclass it is still a tensor.
        withheld = type(subclass) is Global and self._withhold(subclass)
        self.value(_TENSOR if withheld else subclass)
        self._rebuild_arguments(tensor)
        self.value(attributes)
        self.out += pickle.TUPLE + pickle.REDUCE

    def _storage(self, cls: Any, key: str, count: int) -> None:
        self.value(("storage", cls, key, "cpu", count), own=True)
        self.out += pickle.BINPERSID

    def _tensor(self, tensor: Tensor) -> None:
        use = (tensor._identity, tensor._tags)
        if self._recalled(use):
            return
        if words.PARAMETER in tensor._tags:
            args: Any = (tensor._tagged(()), self._requires_grad(tensor), OrderedDict())
            self._record(Record(words.REBUILD_PARAMETER, args))
        else:
            self._rebuilder(tensor)
            self._rebuild_arguments(tensor)
            self.out += pickle.REDUCE
        self._remember(use)

    def _requires_grad(self, tensor: Tensor) -> bool:
        return words.REQUIRES_GRAD in tensor._tags and self._locate(tensor)[1].dtype.inexact

    def _rebuilder(self, tensor: Tensor) -> None:
        is_typed = self._locate(tensor)[1].dtype in words.STORAGES
        self._global(words.REBUILD_V2 if is_typed else words.REBUILD_V3)

    def _rebuild_arguments(self, tensor: Tensor) -> None:
        key, held = self._locate(tensor)
        typed = words.STORAGES.get(held.dtype)
        shape = held.shape if held.dtype.bits >= 8 else (*held.shape[:-1], held.shape[-1] // 2)
        strides = words.contiguous_strides(shape)
        dtype = () if typed else (Global("torch", words.DTYPE_NAMES[held.dtype]),)
        self.out += pickle.MARK
        self._storage(typed or words.UNTYPED_STORAGE, key, held.size if typed else held.nbytes)
        for argument in (0, shape, strides, self._requires_grad(tensor), OrderedDict(), *dtype):
            self.value(argument, own=True)
        self.out += pickle.TUPLE
