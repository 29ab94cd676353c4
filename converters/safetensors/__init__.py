"""safetensors: one file, or shards and their index."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._native.container import HeaderTooLargeError
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source
from ckptfmt.converters.safetensors import shards, single_file
from ckptfmt.converters.safetensors.model_folder import INDEX_SUFFIX


def _detect(source: Source) -> bool:
    return single_file.detect(source) or shards.detect(source)


def _read(source: Source) -> ReadResult:
    if source.is_folder:
        source.enter(shards.file_to_load(source))
    return shards.read(source) if shards.detect(source) else single_file.read(source)


def _write(checkpoint: Checkpoint, output: Output) -> None:
    if not shards.are_wanted(output):
        try:
            single_file.write(checkpoint, output)
            return
        except HeaderTooLargeError:
            if output.path is None or shards.is_named_as_one_file(output):
                raise
    shards.write(checkpoint, output)


FORMAT = Format(
    name="safetensors",
    suffixes=(single_file.SUFFIX, INDEX_SUFFIX),
    summary="one file, or a folder of shards with an index",
    detect=_detect,
    read=_read,
    write=_write,
    metadata="kept",
    shards=True,
)
