"""Reading an Orbax checkpoint. Its items are the top keys of one tree."""

import os
from typing import Any

from ckptfmt._frameworks.flax.from_tree import to_checkpoint
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._storage.files import is_url
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.flax.decoder import holds_an_array
from ckptfmt.converters.orbax._folders import (
    AGGREGATE,
    CHECKPOINT_METADATA,
    COMMITTED,
    TEMPORARY,
    ZARR_METADATA,
    detect,
    is_tree,
    steps_in,
)
from ckptfmt.converters.orbax._trees import read_json, read_tree

_UNFINISHED = "Orbax never committed this checkpoint, so parts of it may be missing"
# A manager's name for an item that was given none.
_DEFAULT = "default"
_DEEPEST_ITEM = 4


def read(source: Source) -> Checkpoint:
    if not detect(source):
        raise InvalidFileError("it is not the folder of an Orbax checkpoint")
    if is_url(source.name):
        # tensorstore has clients of its own, with other settings, that pin no version.
        raise UnsupportedError("an Orbax folder is read only from a disk; copy it to one first")
    folder = _only_step(source)
    tree = _item(folder, source.left_out, "")
    if not is_tree(str(folder.path)) and tree.keys() - {"metrics"} == {_DEFAULT}:
        source.left_out += ["the manager's metrics"] * ("metrics" in tree)
        tree = tree[_DEFAULT]
    return to_checkpoint(tree, source, "orbax", {}, none_is_empty=True)


def _only_step(source: Source) -> Source:
    steps = steps_in(str(source.path))
    finished = [name for name in steps if TEMPORARY not in name]
    if len(finished) > 1:
        raise UnsupportedError(
            f"this folder holds several checkpoints; name one of {quote_names(finished)}"
        )
    if not steps:
        return source
    source.expect_to_read_all()
    return source.member((finished or steps)[0])


def _item(folder: Source, left_out: list[str], where: str) -> Any:
    """`where` is its path within the checkpoint, with a slash at the end."""
    _check_commit(folder, left_out)
    names = [n for n in folder.listing() if n not in (CHECKPOINT_METADATA, COMMITTED)]
    is_aggregate = names == [AGGREGATE] and holds_an_array(folder.member(AGGREGATE).blob)
    if is_aggregate or is_tree(str(folder.path)):
        return read_tree(folder, left_out)
    if ZARR_METADATA.keys() & set(names):
        raise InvalidFileError(f"nothing says where in a tree the array {where[:-1]!r} belongs")
    found: dict[str, Any] = {}
    for name in (name for name in names if not name.startswith(".")):
        member = folder.member(name)
        if member.is_folder and where.count("/") < _DEEPEST_ITEM:
            found[name] = _item(member, left_out, f"{where}{name}/")
        elif where and not member.is_folder and _is_json(name):
            found[name] = read_json(folder, name)
            if len(names) == 1:
                return found[name]
        else:
            left_out.append(f"the file {where + name!r}")
    return found


def _is_json(name: str) -> bool:
    return name in ("metadata", "metrics") or name.endswith(".json")


def _check_commit(folder: Source, left_out: list[str]) -> None:
    if TEMPORARY in os.path.realpath(str(folder.path)):
        raise InvalidFileError(_UNFINISHED)
    if CHECKPOINT_METADATA not in folder.listing():
        return
    metadata = read_json(folder, CHECKPOINT_METADATA)
    with parsing(CHECKPOINT_METADATA):
        if metadata.get("commit_timestamp_nsecs", 0) is None:
            raise InvalidFileError(_UNFINISHED)
        items = metadata.get("item_handlers")
        if type(items) is dict and (absent := sorted(items.keys() - set(folder.listing()))):
            raise InvalidFileError(f"it lacks its items {quote_names(absent)}")
        if metadata.get("custom_metadata"):
            left_out.append("Orbax's custom metadata")
