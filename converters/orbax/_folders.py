"""The kinds of Orbax's folders: a tree, a checkpoint of several items, and a manager's run."""

import json
import os
import re

from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for

CHECKPOINT_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
# Before there was metadata, this file had the tree, and any array that was not stored apart.
AGGREGATE = "checkpoint"
OCDBT_MANIFEST = "manifest.ocdbt"
COMMITTED = "commit_success.txt"
# In the name of a folder that is still being written.
TEMPORARY = ".orbax-checkpoint-tmp"
# The file that describes an array → tensorstore's driver for it.
ZARR_METADATA = {".zarray": "zarr", "zarr.json": "zarr3"}
# The files with a tree's strings, and with what marks its random keys.
STRINGS, ARRAY_METADATA = "_strings.json", "array_metadatas/process_0"
SHARDING = "_sharding"
# How the metadata tells an index from a name.
SEQUENCE_KEY, DICT_KEY = 1, 2
# A manager's name for an item that was given none.
DEFAULT_ITEM = "default"
# The key of the origin's layout that describes the folder. `_reader` defines it.
LAYOUT_KEY = "folder"

_STORE_FOLDER = re.compile(r"d|ocdbt\.process_\d+|array_metadatas")
STEP_NAME = re.compile(r"(.*_)?\d+")


def detect(source: Source) -> bool:
    if not source.is_folder or source.path is None:
        return False
    if TEMPORARY in os.path.basename(os.path.realpath(source.path)):
        return True
    folder = Folder(source.path)
    return folder.is_checkpoint() or bool(folder.steps())


class Folder:
    """A folder's names, listed once, since in an object store each look is a request."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            entries = store_for(path).list(path)
        except OSError:
            entries = {}
        self._files = {name for name, info in entries.items() if not info.is_folder}
        self._names = sorted(name for name in entries if not name.startswith("."))

    def is_tree(self) -> bool:
        """Tell whether it holds one tree of arrays."""
        if self._files & {TREE_METADATA, OCDBT_MANIFEST}:
            return True
        if AGGREGATE not in self._files:
            return False
        return any(self.subfolder(name)._is_array() for name in self._names)

    def is_checkpoint(self) -> bool:
        """Tell whether it holds one checkpoint: a tree, or items."""
        if self._is_marked_as_checkpoint():
            return True
        # An old one has nothing but the folders of its items.
        items = [name for name in self._names if name != COMMITTED]
        if not self._files.isdisjoint(items):
            return False
        return any(self.subfolder(name).is_tree() for name in items)

    def steps(self) -> list[str]:
        """Return the names of the checkpoints in a manager's folder, finished or not."""
        if self._is_marked_as_checkpoint():
            return []
        return [name for name in self._names if self._is_step(name)]

    def checkpoint_names(self) -> set[str]:
        """Return the names of its files and sub-folders that are a checkpoint's, if it is one."""
        if not self.is_checkpoint():
            return set()
        names = {CHECKPOINT_METADATA, TREE_METADATA, OCDBT_MANIFEST, AGGREGATE, COMMITTED}
        names |= {STRINGS, SHARDING, *self._listed_items()}
        for name in set(self._names) - self._files:
            is_store = self.is_tree() and _STORE_FOLDER.fullmatch(name)
            if is_store or self.subfolder(name)._holds_arrays():
                names.add(name)
        return names

    def _listed_items(self) -> list[str]:
        """Return the items that a checkpoint's metadata names, unless that is damaged."""
        if CHECKPOINT_METADATA not in self._files:
            return []
        with Source(os.path.join(self._path, CHECKPOINT_METADATA)) as file:
            try:
                return list(json.loads(file.read(0, file.size))["item_handlers"].keys())
            except (ValueError, LookupError, TypeError, AttributeError):
                return []

    def _holds_arrays(self) -> bool:
        """Tell whether it is a tree or an array, or lies on the way to one whose name has a "/"."""
        if self.is_tree() or self._is_array():
            return True
        if self._files or os.path.islink(self._path):
            return False
        return any(self.subfolder(name)._holds_arrays() for name in self._names)

    def _is_step(self, name: str) -> bool:
        final_name, mark, _ = name.partition(TEMPORARY)
        if not STEP_NAME.fullmatch(final_name):
            return False
        return bool(mark) or self.subfolder(name).is_checkpoint()

    def _is_marked_as_checkpoint(self) -> bool:
        return CHECKPOINT_METADATA in self._files or self.is_tree()

    def _is_array(self) -> bool:
        return not self._files.isdisjoint(ZARR_METADATA)

    def subfolder(self, name: str) -> "Folder":
        return Folder(os.path.join(self._path, name))
