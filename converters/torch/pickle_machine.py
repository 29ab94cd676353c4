"""A machine that runs a pickle's opcodes without importing, calling or hashing anything.

The result is a raw graph of atoms, lists, tuples, Globals and Records, in which even dicts
are Records. It may share and cycle at will; `pickle_tree` makes a bounded tree of it.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.records import Global, Record
from ckptfmt._storage.source import parsing

DICT = Global("builtins", "dict")
_SET = Global("builtins", "set")
_FROZENSET = Global("builtins", "frozenset")

_MOVED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
_PYTHON2_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range"}

# An opcode's byte → its name, and what reads its argument. `pickletools.genops` is slower.
_OPCODES = {
    opcode.code.encode("latin1"): (opcode.name, opcode.arg.reader if opcode.arg else None)
    for opcode in pickletools.opcodes
}
_STOP = b"."
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# These push nothing.
_CHANGES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "POP", "POP_MARK"}


@dataclass(slots=True)
class Persistent:
    """A reference to something outside the pickle."""

    id: Any


def run(
    stream: Any, readers: Mapping[bytes, Callable[[Any], Any]] | None = None
) -> tuple[Any, list[Persistent]]:
    """Read one pickle, and return its raw graph and all its persistent references.

    Args:
        readers: an opcode → what takes its value from the stream, in place of the usual way.
    """
    machine, opcodes = _Machine(), _OPCODES
    if readers:
        opcodes = opcodes | {code: ("BINBYTES", reader) for code, reader in readers.items()}
    with parsing("the pickle"):
        return machine.run(stream, opcodes), machine.persistents


def check_length(size: int) -> None:
    """Refuse a pickle that is too long to be read into memory."""
    if size > limits.PICKLE_BYTES:
        raise UnsupportedError(f"the pickle is longer than {limits.PICKLE_BYTES:,} bytes")


class _Machine:
    """The stack and the memo of one pickle. A malformed pickle raises whatever it runs into."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistents: list[Persistent] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, stream: Any, opcodes: Mapping[bytes, tuple[str, Any]]) -> Any:
        """Run the opcodes up to STOP, and return the value that they leave.

        A tensor takes thirty opcodes, so the commonest are run here, without a call.
        """
        memo = self._memo
        # Python 3.11 would not optimize a `while` loop in a function that is called once.
        for code in iter(partial(stream.read, 1), _STOP):
            if code not in opcodes:
                raise ValueError(f"{code!r} is no opcode" if code else "it has no end")
            name, read_argument = opcodes[code]
            argument: Any = read_argument(stream) if read_argument else None
            if name in {"BINPUT", "LONG_BINPUT", "PUT"}:
                memo[argument] = self.stack[-1]
            elif name in _LITERALS:
                self.stack.append(argument)
            elif name in {"BINGET", "LONG_BINGET", "GET"}:
                self.stack.append(memo[argument])
            elif name in _CONSTANTS:
                self.stack.append(_CONSTANTS[name])
            elif name == "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            elif name == "MEMOIZE":
                memo[len(memo)] = self.stack[-1]
            elif name in _CHANGES:
                self._change(name)
            elif name not in {"PROTO", "FRAME"}:
                value = self._make(name, argument)  # This may replace the stack.
                self.stack.append(value)
        return self.stack.pop()

    def _pop(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise ValueError("it takes from an empty stack")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def _pop_to_mark(self) -> list[Any]:
        items = self.stack
        self.stack = self._below_marks.pop()
        return items

    def _make(self, name: str, argument: Any) -> Any:
        """Run an opcode that makes a value, and return that value."""
        match name:
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[-1])))
            case "REDUCE" | "NEWOBJ":
                return _call(*self._pop(2), new=name == "NEWOBJ")
            case "BINPERSID":
                self.persistents.append(Persistent(self.stack.pop()))
                return self.persistents[-1]
            case "EMPTY_LIST":
                return []
            case "LIST":
                return self._pop_to_mark()
            case "EMPTY_DICT":
                return Record(DICT)
            case "DICT":
                return Record(DICT, entries=_pairs(self._pop_to_mark()))
            case "EMPTY_SET":
                return Record(_SET, ([],))
            case "FROZENSET":
                return Record(_FROZENSET, (self._pop_to_mark(),))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                return python2_string(argument)
            case "BYTEARRAY8":
                return Record(Global("builtins", "bytearray"), (bytes(argument),))
            case "GLOBAL":
                return _global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _global(*self._pop(2))
            case "NEWOBJ_EX":
                cls, args, kwargs = self._pop(3)
                record = _call(cls, args, new=True)
                record.kwargs = {_text(key): value for key, value in kwargs.entries}
                return record
            case "OBJ":
                cls, *args = self._pop_to_mark()
                return _call(cls, tuple(args), new=not args)
            case "INST":
                args = self._pop_to_mark()
                return _call(_global(*argument.split(" ", 1)), tuple(args), new=not args)
            case "DUP":
                return self.stack[-1]
        raise UnsupportedError(f"the pickle uses the opcode {name}, which torch.save never writes")

    def _change(self, name: str) -> None:
        """Run an opcode that changes or drops the value on top of the stack."""
        match name:
            case "APPEND" | "APPENDS":
                items = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                if type(self.stack[-1]) is list:
                    self.stack[-1].extend(items)
                else:
                    self._top_record().items.extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                self._top_record().entries.extend(_pairs(items))
            case "ADDITEMS":
                items = self._pop_to_mark()
                self._top_record().args[0].extend(items)
            case "BUILD":
                state = self.stack.pop()
                self._top_record().state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()

    def _top_record(self) -> Record:
        target = self.stack[-1]
        if type(target) is not Record:
            raise InvalidFileError(f"the pickle would modify a {type(target).__name__}")
        return target


def _call(cls: Any, args: Any, *, new: bool) -> Record:
    """Return the record of a call, in place of making it."""
    if type(cls) not in (Global, Record, Persistent) or type(args) is not tuple:
        raise InvalidFileError("the pickle calls something that is not a class or a function")
    return Record(cls, args, new=new)


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _text(value: Any) -> str:
    """Return a name from the pickle, which must be text that UTF-8 can hold."""
    if type(value) is not str:
        raise InvalidFileError("the pickle has a name that is not text")
    value.encode()  # A lone surrogate raises.
    return value


def _global(module: Any, name: Any) -> Global:
    """Return a name as today's Python and NumPy have it."""
    if _text(module) == "__builtin__":
        name = _PYTHON2_BUILTINS.get(_text(name), name)
    return Global(_MOVED_MODULES.get(module, module), _text(name))


def python2_string(latin1: str) -> str | bytes:
    """Return a Python 2 string as text if it is UTF-8, and otherwise as bytes."""
    raw = latin1.encode("latin1")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
