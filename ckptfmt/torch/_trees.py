"""Nested live values, to and from a checkpoint's trees. The caller sees to the plain tensors."""

from collections.abc import Callable
from typing import Any

import torch

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._frameworks.torch.harmless_records import is_harmless
from ckptfmt._live import configs
from ckptfmt._live.classes import LoadedClasses
from ckptfmt._model.errors import CheckpointError, RefusedError
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import ATOMS, Path, is_leaf, path_text, rebuild
from ckptfmt.torch import _records

_CONTAINERS = (dict, list, tuple)


class Storer:
    """Turns live values into trees, with records in place of objects.

    Attributes:
        is_trusted: whether every record so far describes a live object, and none was passed in. A
            record that was passed in came from a file, and torch.load would run it.
    """

    def __init__(self, view: Callable[[torch.Tensor], Tensor]) -> None:
        self._view = view
        self._made: set[Global | Record] = set()
        self.is_trusted = True

    def store(self, value: Any, path: Path) -> Any:
        return rebuild(value, path, self._stored, atoms=False)

    def _stored(self, value: Any) -> Any:
        cls = type(value)
        if cls in ATOMS or cls in _CONTAINERS:
            return value
        if cls in (Global, Record):
            self.is_trusted &= value in self._made or is_harmless(value)
            return value
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and _records.is_mere_values(value):
            return self._view(value)
        record = _records.to_record(value) or configs.to_record(value)
        if record is None:
            return self._view(value) if is_tensor else value
        if type(record) is Record:
            self._made |= _inert_parts(record)
        return record


class Builder:
    """Turns trees into live values.

    Args:
        keep_records: whether to keep the record of an unknown object, or to refuse it.

    Attributes:
        unbuilt: the names of the classes whose records were kept, or gave only their data.
    """

    def __init__(self, read: Callable[[Tensor], torch.Tensor], *, keep_records: bool) -> None:
        self._read, self._keep_records = read, keep_records
        self._classes = LoadedClasses()
        self._built: dict[Global | Record, Any] = {}
        self.unbuilt: list[str] = []

    def build(self, tree: Any, path: Path) -> Any:
        made: set[int] = set()

        def live(value: Any) -> Any:
            if type(value) is Tensor:
                value = self._read(value)
            elif type(value) in (Global, Record):
                value = self._object(value, path)
            else:
                return value
            made.add(id(value))
            return value

        def is_final(value: Any) -> bool:
            return is_leaf(value) or id(value) in made

        return rebuild(tree, path, live, is_final=is_final, atoms=False)

    def _object(self, record: Global | Record, path: Path) -> Any:
        if record not in self._built:
            self._built[record] = record  # For where it contains itself.
            self._built[record] = self._new_object(record, path)
        return self._built[record]

    def _new_object(self, record: Global | Record, path: Path) -> Any:
        def convert(part: Any) -> Any:
            return self.build(part, path)

        name = record if isinstance(record, Global) else record.cls
        attempts: list[Callable[..., Any]] = [_records.from_record]
        if isinstance(record, Record):
            attempts.append(configs.from_record)
            if self._keep_records:
                attempts.append(self._data_alone)
        for attempt in attempts:
            try:
                return attempt(record, convert, self._classes)
            except CheckpointError:
                raise
            except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
                continue
        if not self._keep_records:
            raise RefusedError(f"{path_text(path)} holds {record!r}, which is never instantiated")
        self.unbuilt.append(str(name))
        return record

    def _data_alone(self, record: Record, convert: _records.Convert, classes: LoadedClasses) -> Any:
        data = record if classes.get(record.cls) else configs.without_class(record, convert)
        self.unbuilt.append(str(_class_of(record)))
        return data


def _inert_parts(record: Record) -> set[Global | Record]:
    """Return the names in a new record, and the storage among its arguments if it has one."""
    parts: set[Global | Record] = {p for p in (record.cls, *record.args) if type(p) is Global}
    if record.cls in (vocabulary.REBUILD_V3, vocabulary.REBUILD_QUANTIZED):
        parts |= {record.args[0], record.args[0].cls}
    return parts


def _class_of(record: Record) -> Any:
    """Return the class that a record is an instance of. A tensor's subclass is an argument."""
    is_subclass = record.cls == vocabulary.FROM_TYPE and len(record.args) > 1
    return record.args[1] if is_subclass else record.cls
