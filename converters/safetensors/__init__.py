"""safetensors: one file, or shards and their index."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._storage.format import Format
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source
from ckptfmt.converters.safetensors import shards, single_file


def _read(source: Source) -> Checkpoint:
    return shards.read(source) if shards.detect(source) else single_file.read(source)


def _write(checkpoint: Checkpoint, output: Output) -> None:
    (shards if shards.is_wanted(output) else single_file).write(checkpoint, output)


FORMAT = Format(
    name="safetensors",
    suffixes=(".safetensors", shards.INDEX_SUFFIX),
    summary="one file, or a folder of shards with an index",
    detect=lambda source: single_file.detect(source) or shards.detect(source),
    read=_read,
    write=_write,
    shards=True,
)
