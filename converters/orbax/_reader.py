"""Reading an Orbax checkpoint as one tree, whose top keys are its items.

The tree has the form that flax gives it: sequences are dicts keyed "0", "1" and so on. What that
form loses is in the origin's layout, under `LAYOUT_KEY`:

- "step": the name of the step's folder, if a manager's folder was read.
- "count": the checkpoint's step at that time, which need not be the number in that name.
- "is_unnamed": whether the tree is a manager's unnamed item.
- "item": what the folder holds. An item may name its "handler", and is of one "kind":
  - "items": a folder of further "items", by name.
  - "json": a "file" in the item's folder or, if "is_beside", among the other items.
  - "tree": arrays. Its "tree" has the paths of its "sequences", the type of each "empty" node, and
    Orbax's entries for its "random_keys".
"""

import json
import os
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from ckptfmt._frameworks.flax.from_tree import to_checkpoint
from ckptfmt._frameworks.flax.paths import children, is_branch, joined, nested, node_at
from ckptfmt._frameworks.flax.skeleton import tree_layout
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Origin
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.tree import Path
from ckptfmt._storage.files import is_url
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.flax.decoder import ORBAX_PLACEHOLDER, decode, holds_an_array
from ckptfmt.converters.orbax import _writer
from ckptfmt.converters.orbax._arrays import Arrays
from ckptfmt.converters.orbax._folders import (
    AGGREGATE,
    ARRAY_METADATA,
    CHECKPOINT_METADATA,
    COMMITTED,
    DEFAULT_ITEM,
    LAYOUT_KEY,
    SEQUENCE_KEY,
    STRINGS,
    TEMPORARY,
    TREE_METADATA,
    ZARR_METADATA,
    Folder,
    detect,
)

_UNFINISHED = "Orbax never committed this checkpoint, so parts of it may be missing"
_CUSTOM_METADATA = "Orbax's custom metadata"
# A manager's item for the metrics that it ranks steps by.
_METRICS_ITEM = "metrics"
_DEEPEST_ITEM = 4
# The types that the metadata gives to a container with nothing in it.
_EMPTY_TYPES = ("Dict", "List", "Tuple", "NamedTuple")


class _Item(NamedTuple):
    """What a folder holds, as a tree, and what else is in it."""

    tree: Any
    left_out: list[str]
    layout: dict[str, Any]


def read(source: Source) -> ReadResult:
    if not detect(source):
        raise InvalidFileError("it is not the folder of an Orbax checkpoint")
    if is_url(source.name):
        # tensorstore has clients of its own, with other settings, that pin no version.
        raise UnsupportedError("an Orbax folder is read only from a disk; copy it to one first")
    folder = _only_step(source)
    tree, left_out, item = _read_item(folder, "")
    layout: dict[str, Any] = {"item": item}
    if folder is not source:
        layout["step"] = os.path.basename(folder.name)
    if not _is_tree(folder) and tree.keys() - {_METRICS_ITEM} == {DEFAULT_ITEM}:
        if _METRICS_ITEM in tree:
            left_out.append("the manager's metrics")
        tree = tree[DEFAULT_ITEM]
        item["items"].pop(_METRICS_ITEM, None)
        layout["is_unnamed"] = True
    result = to_checkpoint(tree, source.assumed, "orbax", none_is_empty=True)
    whole_layout = tree_layout(result.checkpoint) | {
        LAYOUT_KEY: layout | {"count": result.checkpoint.step}
    }
    checkpoint = replace(result.checkpoint, origin=Origin("orbax", whole_layout))
    rewrite = partial(_writer.rewrite, whole_layout)
    return replace(result, checkpoint=checkpoint, left_out=tuple(left_out), rewrite=rewrite)


def _is_tree(folder: Source) -> bool:
    return Folder(str(folder.path)).is_tree()


def _only_step(source: Source) -> Source:
    """Return the one checkpoint in a manager's folder; any other folder as it is."""
    steps = Folder(str(source.path)).steps()
    if not steps:
        return source
    finished = [name for name in steps if TEMPORARY not in name]
    if len(finished) > 1:
        raise UnsupportedError(
            f"this folder holds several checkpoints; name one of {quote_names(finished)}"
        )
    source.expect_to_read_all()
    return source.member(finished[0] if finished else steps[0])


def _read_item(folder: Source, prefix: str) -> _Item:
    """Read a checkpoint or an item. `prefix` is its path within the checkpoint, and a slash."""
    metadata = _committed_metadata(folder)
    names = [name for name in folder.listing() if name not in (CHECKPOINT_METADATA, COMMITTED)]
    is_only_aggregate = names == [AGGREGATE] and holds_an_array(folder.member(AGGREGATE).blob)
    if is_only_aggregate or _is_tree(folder):
        item = _read_tree(folder)
    elif ZARR_METADATA.keys() & set(names):
        raise InvalidFileError(f"nothing says where in a tree the array {prefix[:-1]!r} belongs")
    else:
        item = _read_members(folder, names, prefix)
    _record_handlers(item.layout, metadata.get("item_handlers"))
    if metadata.get("custom_metadata"):
        return item._replace(left_out=[_CUSTOM_METADATA, *item.left_out])
    return item


def _record_handlers(layout: dict[str, Any], handlers: Any) -> None:
    """Add to an item's layout the names of the classes that restore it, or its items."""
    if type(handlers) is str:
        layout["handler"] = handlers
    elif type(handlers) is dict:
        for name, inner in layout.get("items", {}).items():
            _record_handlers(inner, handlers.get(name))


def _committed_metadata(folder: Source) -> dict[str, Any]:
    """Return a checkpoint's metadata, if it has any. One that is not whole is refused."""
    if TEMPORARY in os.path.realpath(str(folder.path)):
        raise InvalidFileError(_UNFINISHED)
    if CHECKPOINT_METADATA not in folder.listing():
        return {}
    metadata: dict[str, Any] = _read_json(folder, CHECKPOINT_METADATA)
    with parsing(CHECKPOINT_METADATA):
        if metadata.get("commit_timestamp_nsecs", 0) is None:
            raise InvalidFileError(_UNFINISHED)
        items = metadata.get("item_handlers")
        if type(items) is dict and (absent := sorted(items.keys() - set(folder.listing()))):
            raise InvalidFileError(f"it lacks its items {quote_names(absent)}")
    return metadata


def _read_members(folder: Source, names: list[str], prefix: str) -> _Item:
    """Read a folder of items, or an item of JSON files, as a dict."""
    tree: dict[str, Any] = {}
    left_out, layouts = [], {}
    for name in names:
        if name.startswith("."):
            continue
        member = folder.member(name)
        if member.is_folder and prefix.count("/") < _DEEPEST_ITEM:
            item = _read_item(member, f"{prefix}{name}/")
            tree[name], layouts[name] = item.tree, item.layout
            left_out += item.left_out
        elif prefix and not member.is_folder and _is_json(name):
            tree[name] = _read_json(folder, name)
            if len(names) == 1:  # The item is that value.
                return _Item(tree[name], [], {"kind": "json", "file": name})
            layouts[name] = {"kind": "json", "file": name, "is_beside": True}
        else:
            left_out.append(f"the file {prefix + name!r}")
    return _Item(tree, left_out, {"kind": "items", "items": layouts})


def _is_json(name: str) -> bool:
    return name in ("metadata", "metrics") or name.endswith(".json")


def _read_json(folder: Source, name: str) -> Any:
    with folder.member(name) as file, parsing(name):
        if file.size > limits.HEADER_BYTES:
            raise UnsupportedError(f"{name} is over the limit of {limits.HEADER_BYTES:,} bytes")
        return json.loads(file.read(0, file.size))


def _read_tree(folder: Source) -> _Item:
    """Read one tree of arrays, by its metadata or else by its aggregate file."""
    names = folder.listing()
    if TREE_METADATA not in names and AGGREGATE not in names:
        raise InvalidFileError(f"it lacks {TREE_METADATA}, which says what its arrays are")
    metadata = _read_json(folder, TREE_METADATA) if TREE_METADATA in names else {}
    with parsing(TREE_METADATA):
        stores_every_chunk = bool(metadata.get("store_array_data_equal_to_fill_value"))
        arrays = Arrays(folder, stores_every_chunk=stores_every_chunk)
        values = _Values(folder, arrays)
        if TREE_METADATA in names:
            tree = values.tree_of(list(metadata["tree_metadata"].values()))
        else:
            tree = values.aggregate
        layout = _layout_of_tree(folder, metadata["tree_metadata"]) if metadata else {}
    left_out = [_CUSTOM_METADATA] if metadata.get("custom_metadata") else []
    left_out += [f"the array {name!r}, which is not in the tree" for name in sorted(arrays.unread)]
    return _Item(tree, left_out, {"kind": "tree", "tree": layout})


def _layout_of_tree(folder: Source, entries: dict[str, Any]) -> dict[str, Any]:
    sequences: dict[Path, None] = {}
    empty = {}
    for entry in entries.values():
        steps = entry["key_metadata"]
        path = tuple(str(step["key"]) for step in steps)
        for depth, step in enumerate(steps):
            if step.get("key_type") == SEQUENCE_KEY:
                sequences[path[:depth]] = None
        if (value_type := entry["value_metadata"]["value_type"]) in ("None", *_EMPTY_TYPES):
            empty[path] = value_type
    random_keys = []
    if os.path.isfile(os.path.join(str(folder.path), ARRAY_METADATA)):
        arrays = _read_json(folder, ARRAY_METADATA)["array_metadatas"]
        described = (array["array_metadata"] for array in arrays)
        random_keys = [array for array in described if array.get("ext_metadata")]
    return {"sequences": list(sequences), "empty": empty, "random_keys": random_keys}


class _Values:
    """The values of one tree, which are in its arrays, its strings and its aggregate file."""

    def __init__(self, folder: Source, arrays: Arrays) -> None:
        self._folder = folder
        self._arrays = arrays
        self._strings = _read_json(folder, STRINGS) if STRINGS in folder.listing() else {}

    def tree_of(self, entries: list[Any]) -> Any:
        """Build the tree that the metadata describes, with an entry for each leaf."""
        leaves = {}
        for entry in entries:
            path = tuple(str(step["key"]) for step in entry["key_metadata"])
            leaves[path] = self._leaf(path, entry["value_metadata"])
        tree = nested(leaves) if len(leaves) == len(entries) else None
        if tree is None:
            raise InvalidFileError(f"{TREE_METADATA} has two values in one place")
        return tree

    @cached_property
    def aggregate(self) -> Any:
        """The tree in the aggregate file, with the values that its placeholders stand for."""
        return self._resolve(decode(self._folder.sibling(AGGREGATE)).tree)

    def _leaf(self, path: Path, metadata: Any) -> Any:
        value_type = metadata["value_type"]
        if value_type == "None":
            return None
        if value_type in _EMPTY_TYPES:
            return {}
        if metadata.get("skip_deserialize"):
            return node_at(self.aggregate, path)
        value = self._stored_apart(joined(path))
        if value_type != "scalar" or value.ndim:
            return value
        number = value.numpy()[()]
        was_python_number = value.dtype in ("bool", "int64", "float64")
        return number.item() if was_python_number else number

    def _resolve(self, node: Any) -> Any:
        if is_branch(node):
            return {str(key): self._resolve(child) for key, child in children(node).items()}
        if type(node) is str and node.startswith(ORBAX_PLACEHOLDER):
            return self._stored_apart(node.removeprefix(ORBAX_PLACEHOLDER))
        return node

    def _stored_apart(self, name: str) -> Any:
        return self._strings[name] if name in self._strings else self._arrays.open(name)
