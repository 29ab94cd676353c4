"""From a pickle's raw graph to a typed tree of bounded size and depth."""

from collections.abc import Callable, Iterable
from typing import Any

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.plain import from_record, is_plain_class
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tree import fill_record
from ckptfmt.converters.torch._python2 import with_bytes
from ckptfmt.converters.torch.pickle_machine import DICT, Persistent

_BYTES_PER_VALUE = 16
_SMALL_INT = 2**64
_NODES = {Record, tuple, list, Persistent}


class Resolver:
    """The maker of one pickle's tree: of dicts, plain data, what `build` knows, and records.

    A shared list or dict is a copy wherever a tree uses it, so a short pickle may stand for a vast
    tree. Each use is therefore charged to a budget that grows with the pickle's size.

    Args:
        persistent: gives the value of a persistent id.
        build: gives the value that a record describes, or else that record.
    """

    def __init__(
        self,
        pickle_size: int,
        persistent: Callable[[Any], Any] = lambda id: None,
        build: Callable[[Record], Any] = lambda record: record,
    ) -> None:
        self._persistent = persistent
        self._build = build
        self._budget = limits.PICKLE_VALUES_FREE + limits.PICKLE_VALUES_PER_BYTE * pickle_size
        self._spent = 0
        # id of a raw node → its value, and what another use of it costs when written out.
        self._done: dict[int, tuple[Any, int]] = {}

    def resolve(self, raw: Any, depth: int = 0) -> Any:
        """Return the tree for a node of the raw graph."""
        cls = type(raw)
        if cls not in _NODES:
            self._spend(1 + _length(raw) // _BYTES_PER_VALUE)
            return raw
        if id(raw) in self._done:
            value, cost = self._done[id(raw)]
            self._spend(cost)
            return value
        if depth > limits.NESTING:
            raise UnsupportedError(
                f"the pickle contains itself, or is nested more than {limits.NESTING} deep"
            )
        before = self._spent
        self._spend(1)
        if cls is Record:
            value = self._record(raw, depth + 1)
        elif cls is Persistent:
            value = self._persistent(self.resolve(raw.id, depth + 1))
        else:
            value = cls(self._items(raw, depth + 1))
        # A record is shared, and not copied.
        cost = 1 if type(value) is Record else self._spent - before
        self._done[id(raw)] = (value, cost)
        return value

    def _items(self, raw: Iterable[Any], depth: int) -> list[Any]:
        """Resolve a sequence's items. Most are small numbers, which are charged together."""
        items = []
        small_numbers = 0
        for item in raw:
            cls = type(item)
            if cls is bool or (cls is int and 0 <= item < _SMALL_INT):
                small_numbers += 1
                items.append(item)
            else:
                items.append(self.resolve(item, depth))
        self._spend(small_numbers)
        return items

    def _record(self, raw: Record, depth: int) -> Any:
        """Resolve a record's parts, and return what it describes."""
        record = Record(raw.cls)
        # An object may refer back to itself. Plain data may too, by way of such an object,
        # and is then written out once more inside it.
        if not _is_data(raw.cls):
            self._done[id(raw)] = (record, 1)
        if raw.kwargs or raw.items or raw.entries or raw.state is not None:
            fill_record(record, raw, lambda part, _: self.resolve(part, depth))
        else:  # A plain call, of which each tensor has two.
            record.cls = self.resolve(raw.cls, depth)
            record.new = raw.new
            record.args = tuple(self._items(raw.args, depth))
        if type(record.cls) not in (Global, Record):
            raise InvalidFileError("the pickle calls something that is not a class or a function")
        built = self._build(record)
        return _as_data(record) if built is record else built

    def _spend(self, cost: int) -> None:
        self._spent += cost
        if self._spent > self._budget:
            raise UnsupportedError(
                f"the pickle repeats its parts so often that it has over {self._budget:,} values"
            )


def _as_data(record: Record) -> Any:
    """Return the dict, bytes or other plain data that a record describes, or else the record."""
    if record.cls == DICT and not (record.args or record.items or record.state):
        try:
            return dict(record.entries)
        except TypeError as error:
            raise UnsupportedError(f"the pickle has a dict key of {error}") from None
    if record.cls == vocabulary.ENCODE and [type(arg) for arg in record.args] == [str, str]:
        text, encoding = record.args
        if encoding == "latin1" and max(text, default="") <= "\xff":
            return text.encode(encoding)
    data = from_record(with_bytes(record))
    # What is no plain data keeps its identity, since other parts of the tree may refer to it.
    return record if type(data) is Record else data


def _is_data(cls: Any) -> bool:
    return type(cls) is Global and (cls == DICT or is_plain_class(cls))


def _length(atom: Any) -> int:
    """Return about how many bytes an atom takes when it is written out."""
    if type(atom) is Global:
        return len(atom.module) + len(atom.name)
    if type(atom) is int:
        return atom.bit_length() // 8
    return len(atom) if type(atom) in (str, bytes) else 0
