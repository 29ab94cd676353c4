"""One saved tree, in the form that flax gives it: sequences are dicts keyed "0", "1" and so on."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from ckptfmt._frameworks.flax.paths import children, is_branch, joined, nested, node_at
from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.tree import Path
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.flax.decoder import Decoder
from ckptfmt.converters.orbax._arrays import Arrays
from ckptfmt.converters.orbax._folders import AGGREGATE, TREE_METADATA

_PLACEHOLDER = "PLACEHOLDER://"
_STRINGS = "_strings.json"
_EMPTY = ("Dict", "List", "Tuple", "NamedTuple")


def read_json(folder: Source, name: str) -> Any:
    with folder.member(name) as file, parsing(name):
        if file.blob.size > limits.HEADER_BYTES:
            raise UnsupportedError(f"{name} is over the limit of {limits.HEADER_BYTES:,} bytes")
        return json.loads(bytes(file.blob.read()))


def read_tree(folder: Source, left_out: list[str]) -> Any:
    names = folder.listing()
    if TREE_METADATA not in names and AGGREGATE not in names:
        raise InvalidFileError(f"it lacks {TREE_METADATA}, which says what its arrays are")
    metadata = read_json(folder, TREE_METADATA) if TREE_METADATA in names else {}
    with parsing(TREE_METADATA):
        is_dense = bool(metadata.get("store_array_data_equal_to_fill_value"))
        arrays = Arrays(folder, stores_every_chunk=is_dense)
        strings = read_json(folder, _STRINGS) if _STRINGS in names else {}

        def fetch(name: str) -> Any:
            return strings[name] if name in strings else arrays.open(name)

        @cache
        def aggregate() -> Any:
            return _resolved(Decoder(folder.sibling(AGGREGATE)).tree(), fetch)

        if TREE_METADATA in names:
            entries = list(metadata["tree_metadata"].values())
            values = {_path(entry): _value(entry, fetch, aggregate) for entry in entries}
            tree = nested(values) if len(values) == len(entries) else None
            if tree is None:
                raise InvalidFileError(f"{TREE_METADATA} has two values in one place")
        else:
            tree = aggregate()
    if metadata.get("custom_metadata"):
        left_out.append("Orbax's custom metadata")
    left_out += [f"the array {name!r}, which is not in the tree" for name in sorted(arrays.unread)]
    return tree


def _path(entry: Any) -> Path:
    return tuple(str(part["key"]) for part in entry["key_metadata"])


def _value(entry: Any, fetch: Callable[[str], Any], aggregate: Callable[[], Any]) -> Any:
    path, facts = _path(entry), entry["value_metadata"]
    kind = facts["value_type"]
    if kind == "None" or kind in _EMPTY:
        return None if kind == "None" else {}
    if facts.get("skip_deserialize"):
        return node_at(aggregate(), path)
    value = fetch(joined(path))
    if kind != "scalar" or value.ndim:
        return value
    number = value.numpy()[()]
    return number.item() if value.dtype in ("bool", "int64", "float64") else number


def _resolved(node: Any, fetch: Callable[[str], Any]) -> Any:
    if is_branch(node):
        return {str(key): _resolved(child, fetch) for key, child in children(node).items()}
    if type(node) is str and node.startswith(_PLACEHOLDER):
        return fetch(node.removeprefix(_PLACEHOLDER))
    return node
