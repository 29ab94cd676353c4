"""Reading and writing a flax file."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptfmt._frameworks.flax.from_tree import to_checkpoint
from ckptfmt._frameworks.flax.paths import leaves
from ckptfmt._frameworks.flax.skeleton import SKELETON, tree_layout
from ckptfmt._frameworks.flax.to_tree import BuiltTree, to_target_tree, to_tree
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.options import command, option
from ckptfmt._model.tree import path_text
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import end_to_end, pump
from ckptfmt._storage.source import Source
from ckptfmt.converters.flax._encoder import encode
from ckptfmt.converters.flax.decoder import ORBAX_PLACEHOLDER, decode

# The key of the origin's layout that has the size at which a file's large arrays were cut.
_CHUNK_BYTES = "chunk_bytes"
# Where flax cuts them, unless a program changed that.
_USUAL_CHUNK_BYTES = 2**30

# How the text starts that stands for an array outside the file → the way to read that array.
_PLACEHOLDERS = {
    ORBAX_PLACEHOLDER: "name the Orbax folder that this file is in",
    "//GDAPlaceholder:": "restore it with flax, and save it with Orbax",
}


def read(source: Source) -> ReadResult:
    tree, chunk_bytes = decode(source.blob)
    _check_no_placeholders(tree)
    layout = {_CHUNK_BYTES: chunk_bytes} if chunk_bytes else {}
    result = to_checkpoint(tree, source.assumed, "flax", layout)
    return replace(result, rewrite=partial(_rewrite, tree_layout(result.checkpoint)))


def _check_no_placeholders(tree: Any) -> None:
    for path, value in leaves(tree):
        if type(value) is not str:
            continue
        for start, remedy in _PLACEHOLDERS.items():
            if value.startswith(start):
                raise UnsupportedError(f"{path_text(path)!r} is stored outside the file; {remedy}")


def write(checkpoint: Checkpoint, output: Output) -> None:
    remedy = f"{command('convert')} with {option('weights_only', True)} takes the weights alone."
    _write_tree(to_tree(checkpoint), tree_layout(checkpoint), output, remedy)


def _rewrite(layout: Mapping[str, Any], checkpoint: Checkpoint, output: Output) -> None:
    """Write the result of a reset as the target's tree."""
    _write_tree(to_target_tree(checkpoint, layout[SKELETON]), layout, output)


def _write_tree(
    built: BuiltTree, layout: Mapping[str, Any], output: Output, remedy: str = ""
) -> None:
    chunk_bytes = layout.get(_CHUNK_BYTES)
    if type(chunk_bytes) is not int or not 0 < chunk_bytes < _USUAL_CHUNK_BYTES:
        chunk_bytes = _USUAL_CHUNK_BYTES
    encoded = encode(built.tree, chunk_bytes)
    output.lose([*built.lost, *encoded.lost], remedy)
    pump(output.main_file(), end_to_end(0, encoded.parts))
