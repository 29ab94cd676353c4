"""Telling Orbax's folders apart: a tree, a checkpoint of several items, a run of checkpoints."""

import os
import re

from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for

CHECKPOINT_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
# Before there was metadata, this file had the tree, and any array that was not stored apart.
AGGREGATE = "checkpoint"
OCDBT = "manifest.ocdbt"
COMMITTED = "commit_success.txt"
TEMPORARY = ".orbax-checkpoint-tmp"
ZARR_METADATA = {".zarray": "zarr", "zarr.json": "zarr3"}


def detect(source: Source) -> bool:
    if not source.is_folder or source.path is None:
        return False
    folder = _Folder(source.path)
    is_temporary = TEMPORARY in os.path.basename(os.path.realpath(source.path))
    return is_temporary or folder.is_checkpoint() or bool(folder.steps())


def is_tree(folder: str) -> bool:
    return _Folder(folder).is_tree()


def steps_in(folder: str) -> list[str]:
    """The checkpoints in a manager's folder, finished or not."""
    return _Folder(folder).steps()


class _Folder:
    """Listed once, since in an object store each look is a request."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            found = store_for(path).listing(path)
        except OSError:
            found = {}
        self._files = {name for name, facts in found.items() if not facts.is_folder}
        self._names = sorted(name for name in found if not name.startswith("."))

    def is_tree(self) -> bool:
        if self._files & {TREE_METADATA, OCDBT}:
            return True
        return AGGREGATE in self._files and any(
            self._below(name)._files & ZARR_METADATA.keys() for name in self._names
        )

    def is_checkpoint(self) -> bool:
        if CHECKPOINT_METADATA in self._files or self.is_tree():
            return True
        # An old one has nothing but its items.
        items = [name for name in self._names if name != COMMITTED]
        return self._files.isdisjoint(items) and any(self._below(n).is_tree() for n in items)

    def steps(self) -> list[str]:
        if CHECKPOINT_METADATA in self._files or self.is_tree():
            return []
        numbered = (n for n in self._names if re.fullmatch(r"(.*_)?\d+", n.partition(TEMPORARY)[0]))
        return [n for n in numbered if TEMPORARY in n or self._below(n).is_checkpoint()]

    def _below(self, name: str) -> "_Folder":
        return _Folder(os.path.join(self._path, name))
