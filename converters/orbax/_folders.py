"""Telling Orbax's folders apart: a tree, a checkpoint of several items, a run of checkpoints."""

import os
import re

from ckptfmt._storage.source import Source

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
    folder = source.path
    is_temporary = TEMPORARY in os.path.basename(os.path.realpath(folder))
    return is_temporary or _is_checkpoint(folder) or bool(steps_in(folder))


def is_tree(folder: str) -> bool:
    if _has(folder, TREE_METADATA) or _has(folder, OCDBT):
        return True
    return _has(folder, AGGREGATE) and any(
        _has(os.path.join(folder, name), file) for name in _names(folder) for file in ZARR_METADATA
    )


def steps_in(folder: str) -> list[str]:
    """The checkpoints in a manager's folder, finished or not."""
    if _has(folder, CHECKPOINT_METADATA) or is_tree(folder):
        return []
    numbered = (name for name in _names(folder) if re.fullmatch(r"(.*_)?\d+", _final(name)))
    return [n for n in numbered if TEMPORARY in n or _is_checkpoint(os.path.join(folder, n))]


def _is_checkpoint(folder: str) -> bool:
    if _has(folder, CHECKPOINT_METADATA) or is_tree(folder):
        return True
    # An old one has nothing but its items.
    items = [os.path.join(folder, name) for name in _names(folder) if name != COMMITTED]
    return all(map(os.path.isdir, items)) and any(map(is_tree, items))


def _final(name: str) -> str:
    return name.partition(TEMPORARY)[0]


def _has(folder: str, file: str) -> bool:
    return os.path.isfile(os.path.join(folder, file))


def _names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []
