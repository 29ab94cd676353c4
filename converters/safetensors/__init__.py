"""safetensors: one file, or shards and their index."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._storage.format import Format
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source
from ckptfmt.converters.safetensors import _shards, _single


def _read(source: Source) -> Checkpoint:
    return _shards.read(source) if _shards.detect(source) else _single.read(source)


def _write(checkpoint: Checkpoint, output: Output) -> None:
    (_shards if _shards.is_wanted(output) else _single).write(checkpoint, output)


FORMAT = Format(
    name="safetensors",
    suffixes=(".safetensors", _shards.INDEX_SUFFIX),
    summary="one file, or a folder of shards with an index",
    detect=lambda source: _single.detect(source) or _shards.detect(source),
    read=_read,
    write=_write,
    shards=True,
)
