"""snnlab's training checkpoints: a JSON manifest and an npz, tied together by digests."""

from contextlib import suppress

from ckptfmt._model import limits
from ckptfmt._model.errors import CheckpointError
from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters.snnlab import _vocabulary as words


def _detect(source: Source) -> bool:
    """Either file will do, lest the npz of a damaged folder pass for a model of its own."""
    marks = [
        (words.TENSORS, b"tensor_0000.npy", 64),
        (words.MANIFEST, words.SCHEMA.encode(), limits.HEADER_BYTES),
    ]
    for name, mark, reach in marks if source.is_folder else ():
        with suppress(CheckpointError), source.member(name) as file:
            if mark in bytes(file.blob.read(0, min(file.blob.size, reach))):
                return True
    return False


FORMAT = Format(
    name=words.FORMAT_NAME,
    suffixes=(),
    summary="snnlab's training checkpoint folders",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    holds=("weights", "slots", "step", "state"),
)
