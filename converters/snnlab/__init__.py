"""snnlab's training checkpoints: a JSON manifest and an npz, tied together by digests."""

from contextlib import suppress

from ckptfmt._model import limits
from ckptfmt._model.errors import CheckpointError
from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source


def _detect(folder: Source) -> bool:
    """Either file will do, lest the npz of a damaged folder pass for a model of its own."""
    from ckptfmt.converters.snnlab import _vocabulary as words  # It loads hashlib.

    marks = [
        (words.TENSORS, b"tensor_0000.npy", 64),
        (words.MANIFEST, words.SCHEMA.encode(), limits.HEADER_BYTES),
    ]
    for name, mark, reach in marks:
        with suppress(CheckpointError), folder.member(name) as file:
            if mark in bytes(file.blob.read(0, min(file.blob.size, reach))):
                return True
    return False


FORMAT = Format(
    name="snnlab",
    suffixes=(),
    summary="snnlab's training checkpoint folders",
    detect=lambda source: source.is_folder and _detect(source),
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    holds=("weights", "slots", "step", "state"),
)
