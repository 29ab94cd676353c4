"""Reading and writing a flax file."""

from ckptfmt._frameworks.flax.from_tree import to_checkpoint
from ckptfmt._frameworks.flax.paths import leaves
from ckptfmt._frameworks.flax.to_tree import to_tree
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.tree import path_text
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import end_to_end, pump
from ckptfmt._storage.source import Source
from ckptfmt.converters.flax._encoder import CHUNK_BYTES, Encoder
from ckptfmt.converters.flax.decoder import Decoder

# What stands in a tree for an array that is stored outside the file → the way out.
_ELSEWHERE = {
    "PLACEHOLDER://": "name the Orbax folder that this file is in",
    "//GDAPlaceholder:": "restore it with flax, and save it with Orbax",
}


def read(source: Source) -> Checkpoint:
    decoder = Decoder(source.blob)
    tree = decoder.tree()
    for path, value in leaves(tree):
        for mark, remedy in _ELSEWHERE.items() if type(value) is str else ():
            if value.startswith(mark):
                raise UnsupportedError(f"{path_text(path)!r} is stored outside the file; {remedy}")
    layout = {"chunk_bytes": decoder.chunk_bytes} if decoder.chunk_bytes else {}
    return to_checkpoint(tree, source, "flax", layout)


def write(checkpoint: Checkpoint, output: Output) -> None:
    layout = layout_of(checkpoint, "flax") or layout_of(checkpoint, "orbax")
    tree, lost = to_tree(checkpoint, layout, is_reset=output.options.template is not None)
    size = layout.get("chunk_bytes")
    encoder = Encoder(tree, size if type(size) is int and 0 < size < CHUNK_BYTES else CHUNK_BYTES)
    output.lose([*lost, *encoder.lost], "--weights-only leaves out all but the weights.")
    pump(output.main_file(), end_to_end(0, encoder.parts))
