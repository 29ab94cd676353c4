"""snnlab's training checkpoints: a JSON manifest and an npz, tied together by digests.

The digests cover the tensors, three sections of the manifest and `selected/`, but not the other
entries, such as the step. Parameters become the weights, `completed_updates` the step, and the rest
of the manifest state under the same keys, which a reset leaves alone. An unchanged folder is
written back byte for byte, given the Python and the zlib that snnlab had.
"""

from ckptfmt._model import limits
from ckptfmt._model.errors import CheckpointError
from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source


def _detect(source: Source) -> bool:
    """Look for either file, lest the npz of a damaged folder pass for a model by itself."""
    if not source.is_folder:
        return False
    from ckptfmt.converters.snnlab._vocabulary import MANIFEST, SCHEMA, TENSORS  # Loads hashlib.

    if _file_has(source, TENSORS, b"tensor_0000.npy", within=64):
        return True
    return _file_has(source, MANIFEST, SCHEMA.encode(), within=limits.HEADER_BYTES)


def _file_has(folder: Source, name: str, mark: bytes, *, within: int) -> bool:
    """Tell whether a folder has a file with a mark among its first bytes."""
    try:
        with folder.member(name) as file:
            return mark in file.read(0, min(file.size, within))
    except CheckpointError:
        return False


FORMAT = Format(
    name="snnlab",
    suffixes=(),
    summary="snnlab's training checkpoint folders",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    holds=("weights", "slots", "step", "state"),
)
