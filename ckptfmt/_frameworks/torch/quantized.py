"""Quantized entries of a state dict, as plain tensors: the integers, scales and zero points.

A tensor subclass, such as torchao's, is spread out likewise, into the tensors that it holds.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._frameworks.torch import subclasses, vocabulary
from ckptfmt._frameworks.torch.containers import changed_at, children, emptied, refilled
from ckptfmt._frameworks.torch.placeholders import (
    NUMBER,
    MisfitError,
    is_placeholder,
    placeholder,
    resolved,
)
from ckptfmt._frameworks.torch.survey import is_state_dict_entry, searchable_containers
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._model.tree import Path, rebuild, walk
from ckptfmt._storage.source import parsing

# A dict's path, and for each of its quantized entries the key and a template.
Templates = list[tuple[Path, dict[str, Any]]]

# These hold floats, where the quantization is to float16.
_PACKED = re.compile(r"_packed_params$|_all_weight_values\.\d+\.param$")
# The parts of a quantized linear layer's pair.
_LINEAR_PARTS = ("weight", "bias")


class SpreadTree(NamedTuple):
    """A tree without quantized entries, the templates that give them back, and notes on that."""

    root: Any
    templates: Templates
    notes: tuple[str, ...]


def spread(root: Any) -> SpreadTree:
    """Replace each quantized entry of a dict by several entries that are plain tensors."""
    templates: Templates = []
    # Children come first, so that the paths of those that are yet to come stay valid.
    for path, container in reversed(list(searchable_containers(root))):
        if isinstance(container, dict) and (packed_keys := _packed_keys(container)):
            spreader = _Spreader(container, packed_keys)
            root = changed_at(root, path, spreader.spread)
            templates.append((path, spreader.templates))
    if not templates:
        return SpreadTree(root, templates, ())
    keys = quote_names(key for _, entries in templates for key in entries)
    note = (
        f"quantized or of a tensor subclass, and read as the tensors that they are made of: {keys}"
    )
    return SpreadTree(root, templates, (note,))


def gather(root: Any, templates: Templates) -> Any:
    """Undo `spread`. An entry whose parts have been renamed or reshaped stays spread out."""
    for path, entries in reversed(templates):
        try:
            root = changed_at(root, path, partial(gathered, templates=entries))
        except LookupError:
            continue
    return root


def _packed_keys(container: dict[Any, Any]) -> set[str]:
    """Return the keys of the entries that are to be spread out."""
    return {
        key
        for key, value in container.items()
        if _is_packed(key, value)
        or (subclasses.parts_of(value) and is_state_dict_entry(container, key))
    }


def _is_packed(key: Any, value: Any) -> bool:
    """Tell whether an entry is a quantized tensor, or a quantized layer's packed parameters."""
    if not is_name(key):
        return False
    is_script_object = type(value) is Record and value.cls == vocabulary.SCRIPT_OBJECT
    if type(value) is not tuple and not is_script_object:
        return vocabulary.is_quantized(value)
    if any(isinstance(part, dict) for _, part in children(value)):
        return False
    parts = [part for _, part in walk(value, ())]
    if _PACKED.search(key) and any(type(part) is Tensor for part in parts):
        return True
    return any(map(vocabulary.is_quantized, parts))


class _Spreader:
    """The spreading of one dict.

    Attributes:
        templates: the key of each quantized entry → that entry, with placeholders for its parts.
    """

    def __init__(self, container: dict[Any, Any], packed_keys: set[str]) -> None:
        self.templates: dict[str, Any] = {}
        self._items: list[tuple[Any, Any]] = []
        self._packed_keys = packed_keys
        self._namer = Namer(set(filter(is_name, container)) - packed_keys)
        # So that two uses of one quantized tensor stay tied.
        self._views: dict[Record, Tensor] = {}

    def spread(self, container: dict[Any, Any]) -> Any:
        """Return the dict with the parts of each quantized entry in that entry's place."""
        for key, value in container.items():
            if key in self._packed_keys:
                with parsing(f"the quantized tensor {key!r}"):
                    self.templates[key] = self._add_entry(key, value)
            else:
                self._items.append((key, value))
        return refilled(emptied(container), self._items)

    def _add_entry(self, key: str, entry: Any) -> Any:
        """Add all the parts of an entry, and return its template."""
        if vocabulary.is_quantized(entry):
            return self._add_quantized(key, entry)
        if parts := subclasses.parts_of(entry):
            return self._add_subclass(key, entry, parts)
        is_linear = type(entry) is tuple and len(entry) == 2 and key.endswith("_packed_params")
        templates: dict[int, Any] = {}

        def to_template(value: Any) -> Any:
            if type(value) is not Tensor and not vocabulary.is_quantized(value):
                return value
            if id(value) not in templates:
                number = len(templates)
                part = _LINEAR_PARTS[number] if is_linear and number < 2 else number
                if type(value) is Tensor:
                    templates[id(value)] = self._add_part(f"{key}.{part}", value)
                else:
                    templates[id(value)] = self._add_quantized(f"{key}.{part}", value)
            return templates[id(value)]

        return rebuild(entry, (key,), to_template)

    def _add_subclass(self, key: str, entry: Record, parts: dict[str, Tensor]) -> Any:
        """Add the tensors that a subclass holds, and return its template."""
        placeholders = {
            id(tensor): self._add_part(key + suffix, tensor) for suffix, tensor in parts.items()
        }
        return rebuild(entry, (key,), lambda value: placeholders.get(id(value), value))

    def _add_quantized(self, name: str, record: Record) -> Record:
        """Add a quantized tensor's integers, scale and zero point, and return its template."""
        storage, offset, shape, strides, (scheme, scale, zero_point, *axis), *rest = record.args
        integers = vocabulary.storage_contents(storage)
        if integers is None:
            raise ValueError("it is given no storage")
        shape = checked_shape(shape, name)
        vocabulary.check_view(offset, strides)
        # Elements of less than a byte stay packed, as they are in the storage.
        if storage.cls not in vocabulary.SUB_BYTE_STORAGES and np.prod(shape) <= integers.size:
            integers = self._views.setdefault(record, integers._view(offset, shape, tuple(strides)))
            offset, strides = 0, vocabulary.contiguous_strides(shape)
        storage = Record(storage.cls, (self._add_part(name, integers),))
        scale = self._add_part(f"{name}_scale", scale)
        zero_point = self._add_part(f"{name}_zero_point", zero_point)
        quantizer = (scheme, scale, zero_point, *axis)
        return replace(record, args=(storage, offset, shape, strides, quantizer, *rest))

    def _add_part(self, name: str, value: Any) -> Record:
        """Add a tensor, a number or a list of numbers as an entry, and return its placeholder."""
        if type(value) is Tensor:
            tensor = value
        elif type(value) in (int, float, list):  # Before torch 1.4, a channel's were lists.
            is_integer = np.asarray(value).dtype.kind == "i"
            tensor = Tensor(np.array(value, np.int64 if is_integer else np.float64))
            if tensor.ndim == 0:
                tensor = tensor._tagged([NUMBER])
        else:
            raise ValueError("its scale or zero point is not a number")
        name = self._namer.claim(name)
        self._items.append((name, tensor._tagged(())))
        return placeholder(name, tensor)


def part_keys(template: Any) -> list[str]:
    """Return the keys of the plain tensors that an entry was spread out into."""
    return [part.args[0] for _, part in walk(template, ()) if is_placeholder(part)]


def gathered(container: dict[Any, Any], templates: dict[str, Any]) -> Any:
    """Return a dict with each quantized entry that still fits in place of its parts."""
    # The key of a part → the key and the value of the entry that it belongs to.
    entries: dict[Any, tuple[str, Any]] = {}
    for key, template in templates.items():
        try:
            entry = rebuild(template, (key,), partial(resolved, tensors=container))
        except MisfitError:
            continue
        if _storages_fit(entry):
            entries |= dict.fromkeys(part_keys(template), (key, entry))
    items = [entries.get(key, (key, value)) for key, value in container.items()]
    return refilled(emptied(container), items)


def _storages_fit(entry: Any) -> bool:
    """Tell whether each of an entry's storages still has elements of the dtype of its class."""
    for _, value in walk(entry, ()):
        is_storage = type(value) is Record and value.cls in vocabulary.STORAGE_ELEMENTS
        if is_storage and vocabulary.storage_contents(value) is None:
            return False
    return True
