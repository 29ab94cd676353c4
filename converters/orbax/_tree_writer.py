"""The files of one Orbax tree: its metadata, its strings, and a folder for each array."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptfmt._frameworks.flax.paths import joined
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.dtypes import from_numpy
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text
from ckptfmt._storage.loss import Loss
from ckptfmt.converters.orbax import _folders, _zarr_writer
from ckptfmt.converters.orbax._folders import ARRAY_METADATA, DICT_KEY, SEQUENCE_KEY, STRINGS

_LONGEST_FILE_NAME = 255
_RESERVED_NAMES = {
    _folders.TREE_METADATA,
    _folders.CHECKPOINT_METADATA,
    _folders.OCDBT_MANIFEST,
    _folders.COMMITTED,
    ARRAY_METADATA.partition("/")[0],
    STRINGS,
    _folders.SHARDING,
}


def as_json(value: Any) -> Blob:
    return InMemory(json.dumps(value).encode())


class TreeFiles:
    """A tree, laid out as files.

    Args:
        layout: what `_reader` recorded of the tree; empty for one from elsewhere.
        weights: the identities of the weights, so that a lost one is counted as such.

    Attributes:
        files: each file's contents by its name, with the metadata last.
    """

    def __init__(self, tree: Any, layout: Mapping[str, Any], weights: set[object]) -> None:
        self.files: dict[str, Blob] = {}
        self.lost: list[Loss] = []
        self._layout, self._weights = layout, weights
        self._sequences = set(layout.get("sequences", ()))
        self._entries: dict[str, Any] = {}
        self._strings: dict[str, str] = {}
        self._names: set[str] = set()
        self._visit(tree, (), ())

        if self._strings:
            self.files[STRINGS] = as_json(self._strings)
        keys = [key for key in layout.get("random_keys", ()) if key["param_name"] in self._names]
        if keys:
            entries = [{"array_metadata": key} for key in keys]
            self.files[ARRAY_METADATA] = as_json({"array_metadatas": entries})
        metadata = {
            "tree_metadata": self._entries,
            "use_ocdbt": False,
            "use_zarr3": False,
            # Otherwise a chunk that has gone missing would be restored as zeros.
            "store_array_data_equal_to_fill_value": True,
        }
        self.files[_folders.TREE_METADATA] = as_json(metadata)

    def _visit(self, value: Any, path: Path, key_types: tuple[int, ...]) -> None:
        if isinstance(value, dict) and (value or not path):
            key_type = SEQUENCE_KEY if self._is_sequence(value, path) else DICT_KEY
            for key, child in value.items():
                self._visit(child, (*path, str(key)), (*key_types, key_type))
        elif type(value) in (list, tuple) and value:
            for index, child in enumerate(value):
                self._visit(child, (*path, str(index)), (*key_types, SEQUENCE_KEY))
        elif why := self._add_leaf(value, path, key_types):
            text = f"{path_text(path)!r}, {why}"
            is_weight = type(value) is Tensor and value._identity in self._weights
            self.lost.append(Loss(text, weights=int(is_weight)))

    def _is_sequence(self, node: dict[Any, Any], path: Path) -> bool:
        """Tell whether a dict stands for a sequence, as flax has it: with the keys "0", "1"..."""
        is_numbered = set(node) == set(map(str, range(len(node))))
        return is_numbered and (path in self._sequences or not self._layout)

    def _add_leaf(self, value: Any, path: Path, key_types: tuple[int, ...]) -> str | None:
        """Add a value that has none inside it, or else say why it has no place."""
        name = joined(path)
        if not all(map(is_name, path)) or name in self._names:
            return "whose name is taken or is no text"
        is_empty = value is None or (isinstance(value, dict | list | tuple) and not value)
        if is_empty:
            value_type = self._empty_type(value, path)
        elif type(value) is str:
            value_type, self._strings[name] = "string", value
        elif (tensor := _as_tensor(value)) is None or not _zarr_writer.can_hold(tensor.dtype):
            return "which is of a type that Orbax doesn't store"
        elif not _can_be_folder(name):
            return "which can't be the name of a folder"
        else:
            value_type = "np.ndarray" if isinstance(value, Tensor | np.ndarray) else "scalar"
            self.files |= {f"{name}/{file}": data for file, data in _zarr_writer.files_of(tensor)}
        self._names.add(name)
        keys = zip(path, key_types, strict=True)
        self._entries[str(path)] = {
            "key_metadata": [{"key": key, "key_type": key_type} for key, key_type in keys],
            "value_metadata": {"value_type": value_type, "skip_deserialize": is_empty},
        }
        return None

    def _empty_type(self, value: Any, path: Path) -> str:
        """Return Orbax's name for an empty node. It calls optax's empty states None."""
        if recorded := self._layout.get("empty", {}).get(path):
            return str(recorded)
        if value is None or path[-1].isdigit() or any("opt" in key for key in path):
            return "None"
        return "Dict" if isinstance(value, dict) else type(value).__name__.capitalize()


def _as_tensor(value: Any) -> Tensor | None:
    if type(value) is Tensor:
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        return None
    array = np.asarray(value)
    return None if from_numpy(array.dtype) is None else Tensor(array)


def _can_be_folder(name: str) -> bool:
    """Tell whether a leaf's name stays inside its tree's folder. A slash makes a sub-folder."""
    steps = name.split("/")
    if steps[0] in _RESERVED_NAMES or "\0" in name or "\\" in name:
        return False
    return all(step.strip(".") and len(step.encode()) <= _LONGEST_FILE_NAME for step in steps)
