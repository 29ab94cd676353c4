"""Quantized entries of a state dict, as plain tensors: the integers, scales and zero points."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._frameworks.torch.containers import changed_at, children, emptied, refilled
from ckptfmt._frameworks.torch.placeholders import NUMBER, MisfitError, filling, hole, is_hole
from ckptfmt._frameworks.torch.survey import containers
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._model.tree import Path, rebuild, walk
from ckptfmt._storage.source import parsing
from ckptfmt.converters.torch._tensors import check_steps

# A dict's path, and for each of its quantized entries the key and a template.
Templates = list[tuple[Path, dict[str, Any]]]

# These hold floats, where the quantization is to float16.
_PACKED = re.compile(r"_packed_params$|_all_weight_values\.\d+\.param$")


def spread(root: Any, note: Callable[[str], None]) -> tuple[Any, Templates]:
    found: Templates = []
    for path, container in reversed(list(containers(root))):
        if isinstance(container, dict) and any(_is_packed(*item) for item in container.items()):
            spreader = _Spreader(container)
            root = changed_at(root, path, spreader.spread)
            found.append((path, spreader.templates))
    if found:
        keys = quote_names(key for _, templates in found for key in templates)
        note(f"quantized, and read as integers beside their _scale and _zero_point: {keys}")
    return root, found


def gather(root: Any, found: Templates) -> Any:
    """An entry whose parts have been renamed or reshaped stays spread out."""
    for path, templates in reversed(found):
        try:
            root = changed_at(root, path, _Gatherer(templates).gather)
        except LookupError:
            continue
    return root


def _is_packed(key: Any, value: Any) -> bool:
    is_object = type(value) is Record and value.cls == words.SCRIPT_OBJECT
    if not is_name(key) or not (type(value) is tuple or is_object):
        return is_name(key) and words.is_quantized(value)
    if any(isinstance(part, dict) for _, part in children(value)):
        return False
    parts = [part for _, part in walk(value, ())]
    named = _PACKED.search(key) and any(type(part) is Tensor for part in parts)
    return bool(named) or any(map(words.is_quantized, parts))


class _Spreader:
    def __init__(self, container: dict[Any, Any]) -> None:
        self.templates: dict[str, Any] = {}
        self._items: list[tuple[Any, Any]] = []
        taken = {key for key, value in container.items() if not _is_packed(key, value)}
        self._namer = Namer(set(filter(is_name, taken)))
        self._views: dict[Record, Tensor] = {}

    def spread(self, container: dict[Any, Any]) -> Any:
        for key, value in container.items():
            if _is_packed(key, value):
                with parsing(f"the quantized tensor {key!r}"):
                    self.templates[key] = self._template(key, value)
            else:
                self._items.append((key, value))
        return refilled(emptied(container), self._items)

    def _template(self, key: str, entry: Any) -> Any:
        if words.is_quantized(entry):
            return self._quantized(key, entry)
        is_pair = type(entry) is tuple and len(entry) == 2 and key.endswith("_packed_params")
        made: dict[int, Any] = {}

        def change(value: Any) -> Any:
            if type(value) is not Tensor and not words.is_quantized(value):
                return value
            if id(value) not in made:
                part = ("weight", "bias")[len(made)] if is_pair and len(made) < 2 else len(made)
                lift = self._lift if type(value) is Tensor else self._quantized
                made[id(value)] = lift(f"{key}.{part}", value)
            return made[id(value)]

        return rebuild(entry, (key,), change)

    def _quantized(self, name: str, record: Record) -> Record:
        storage, offset, shape, strides, (scheme, scale, zero, *axis), *rest = record.args
        integers = words.storage_contents(storage)
        if integers is None:
            raise ValueError("it is given no storage")
        shape = checked_shape(shape, name)
        check_steps(offset, strides)
        # Elements of less than a byte stay packed, as they are in the storage.
        if storage.cls not in words.SUB_BYTE_STORAGES and np.prod(shape) <= integers.size:
            integers = self._views.setdefault(record, integers._view(offset, shape, tuple(strides)))
            offset, strides = 0, words.contiguous_strides(shape)
        storage = Record(storage.cls, (self._lift(name, integers),))
        scale, zero = self._lift(f"{name}_scale", scale), self._lift(f"{name}_zero_point", zero)
        quantizer = (scheme, scale, zero, *axis)
        return replace(record, args=(storage, offset, shape, strides, quantizer, *rest))

    def _lift(self, name: str, value: Any) -> Record:
        if type(value) is Tensor:
            tensor = value
        elif type(value) in (int, float, list):  # Before torch 1.4, a channel's were lists.
            array = np.array(value, np.int64 if np.asarray(value).dtype.kind == "i" else np.float64)
            tensor = Tensor(array)._tagged([] if array.ndim else [NUMBER])
        else:
            raise ValueError("its scale or zero point is not a number")
        name = self._namer.claim(name)
        self._items.append((name, tensor._tagged(())))
        return hole(name, tensor)


class _Gatherer:
    def __init__(self, templates: dict[str, Any]) -> None:
        self._templates = templates

    def gather(self, container: dict[Any, Any]) -> Any:
        # The name of a part → the entry that it belongs to.
        entries: dict[Any, tuple[str, Any]] = {}
        for key, template in self._templates.items():
            try:
                entry = rebuild(template, (key,), lambda value: filling(value, container))
            except MisfitError:
                continue
            parts = [value for _, value in walk(entry, ()) if type(value) is Record]
            storages = [part for part in parts if part.cls in words.STORAGE_ELEMENTS]
            if all(map(words.storage_contents, storages)):
                names = [value.args[0] for _, value in walk(template, ()) if is_hole(value)]
                entries |= dict.fromkeys(names, (key, entry))
        return refilled(emptied(container), [entries.get(k, (k, v)) for k, v in container.items()])
