"""Writing an Orbax folder: of the kind that the checkpoint came in, or else a manager's."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptfmt._frameworks.flax.skeleton import SKELETON, tree_layout
from ckptfmt._frameworks.flax.to_tree import BuiltTree, to_target_tree, to_tree
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.options import command, option
from ckptfmt._storage.files import is_url
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt._storage.source import parsing
from ckptfmt._storage.stores import store_for
from ckptfmt.converters.orbax._folders import (
    CHECKPOINT_METADATA,
    COMMITTED,
    DEFAULT_ITEM,
    LAYOUT_KEY,
    STEP_NAME,
    Folder,
)
from ckptfmt.converters.orbax._tree_writer import TreeFiles, as_json

_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
_PLAIN_NAME = re.compile(r"[^./\\\0][^/\\\0]*")


def write(checkpoint: Checkpoint, output: Output) -> None:
    _write(to_tree(checkpoint), tree_layout(checkpoint), checkpoint, output)


def rewrite(layout: Mapping[str, Any], checkpoint: Checkpoint, output: Output) -> None:
    """Write the result of a reset as the target's tree."""
    _write(to_target_tree(checkpoint, layout[SKELETON]), layout, checkpoint, output)


def _write(
    built: BuiltTree, layout: Mapping[str, Any], checkpoint: Checkpoint, output: Output
) -> None:
    is_step = os.path.basename(os.path.abspath(output.path or "")).isdigit()
    contents = _Contents(checkpoint)
    with parsing("the Orbax layout that the checkpoint records"):
        folder = layout.get(LAYOUT_KEY) or _new_layout(checkpoint, is_step=is_step)
        step = None if is_step else _step_name(folder, checkpoint)
        tree = {DEFAULT_ITEM: built.tree} if folder.get("is_unnamed") else built.tree
        if not _fits(tree, folder["item"]):  # Rules have changed it, so it is one item now.
            folder, tree = _new_layout(checkpoint, is_step=True), {DEFAULT_ITEM: built.tree}
        contents.add_checkpoint(tree, folder["item"], "" if step is None else f"{step}/")
    remedy = f"{command('convert')} with {option('weights_only', True)} takes the weights alone."
    output.lose([*built.lost, *contents.lost], remedy)
    if is_step and output.path is not None and not output.options.dry_run:
        store_for(output.path).make_folders(os.path.dirname(output.path.rstrip("/")) or ".")
    _begin_folder(output, step)
    for name, data in contents.files.items():
        with output.member(name) as member:
            pump(member.main_file(), [(0, data)])


def _new_layout(checkpoint: Checkpoint, *, is_step: bool) -> dict[str, Any]:
    """Return the layout of a manager's step or, for a checkpoint that has none, of a bare tree."""
    if checkpoint.step is None and not is_step:
        return {"item": {"kind": "tree", "tree": {}}}
    items = {DEFAULT_ITEM: {"kind": "tree", "tree": {}, "handler": _TREE_HANDLER}}
    return {"step": "0", "is_unnamed": True, "item": {"kind": "items", "items": items}}


def _step_name(folder: Mapping[str, Any], checkpoint: Checkpoint) -> str | None:
    """Return the name of a step's folder, with the prefix and the padding of the recorded one."""
    recorded: str | None = folder.get("step")
    if recorded is None:
        return None
    if not STEP_NAME.fullmatch(_plain(recorded)):
        raise ValueError(f"{recorded!r} is no step")
    if checkpoint.step in (None, folder.get("count")):
        return recorded
    prefix = recorded.rstrip("0123456789")
    digits = recorded.removeprefix(prefix)
    return prefix + str(checkpoint.step).zfill(len(digits) if digits.startswith("0") else 0)


def _plain(name: str) -> str:
    """Return a name from a layout, which may have come from any file, if it is one file's."""
    if not _PLAIN_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no name of a file")
    return name


def _fits(tree: Any, item: Mapping[str, Any]) -> bool:
    if item["kind"] != "items":
        return True
    if type(tree) is not dict or tree.keys() != item["items"].keys():
        return False
    return all(_fits(tree[name], inner) for name, inner in item["items"].items())


class _Contents:
    """The files of a folder, in the order in which they are to be written."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.files: dict[str, Blob] = {}
        self.lost: list[Loss] = []
        self._weights = {weight._identity for weight in checkpoint.weights.values()}

    def add_checkpoint(self, tree: Any, item: Mapping[str, Any], prefix: str) -> None:
        self._add(tree, item, prefix)
        handlers = item.get("handler", _TREE_HANDLER)
        if item["kind"] == "items":
            inner = item["items"].items()
            handlers = {name: part["handler"] for name, part in inner if "handler" in part}
        if handlers:  # These let a manager restore with no arguments.
            self.files[prefix + CHECKPOINT_METADATA] = as_json({"item_handlers": handlers})
        self.files[prefix + COMMITTED] = InMemory(b"")

    def _add(self, value: Any, item: Mapping[str, Any], prefix: str) -> None:
        match item["kind"]:
            case "tree":
                if not isinstance(value, dict | list | tuple):
                    raise RefusedError("Orbax stores a tree, and this is a single value")
                tree = TreeFiles(value, item["tree"], self._weights)
                self.files |= {prefix + name: data for name, data in tree.files.items()}
                self.lost += tree.lost
            case "json":
                self.files[prefix + _plain(item["file"])] = as_json(value)
            case _:
                for name, inner in item["items"].items():
                    is_file = inner.get("file") == name and inner.get("is_beside")
                    self._add(value[name], inner, prefix if is_file else f"{prefix}{_plain(name)}/")


def _begin_folder(output: Output, step: str | None) -> None:
    """Start a folder that replaces one checkpoint. A manager's other steps are never touched."""
    if output.path is None or is_url(output.path):
        output.as_folder(owns=_no_file)
        return
    old = Folder(output.path)
    if others := [name for name in old.steps() if name != step]:
        raise RefusedError(
            f"this is a manager's folder, with the step {others[-1]}; to add a step, name its "
            "folder, such as 100, inside this one"
        )
    is_replaced = step in old.steps() if step else old.is_checkpoint()
    prefix = f"{step}/" if step else ""
    owned = old.subfolder(step).checkpoint_names() if step else old.checkpoint_names()
    output.as_folder(owns=partial(_is_among, prefix, owned), keeps=lambda _: is_replaced)


def _no_file(name: str) -> bool:
    return False


def _is_among(prefix: str, owned: set[str], name: str) -> bool:
    return name.startswith(prefix) and name.removeprefix(prefix).partition("/")[0] in owned
