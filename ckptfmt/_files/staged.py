"""Which checkpoints the files of a commit belong to."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import PurePath

from ckptfmt._files import registry
from ckptfmt._files.lookalikes import is_failed_download
from ckptfmt._files.opened import open_checkpoint, read_source
from ckptfmt._model.errors import CheckpointError, UnsupportedError
from ckptfmt._storage.source import Source

# The formats whose folders are one checkpoint, and say which of their files are no part of it.
_FOLDER_FORMATS = ("ckptfmt", "huggingface", "safetensors", "deepspeed", "fsdp")
# A pipeline's models lie in sub-folders.
_FOLDER_DEPTH = 2
_CHECKPOINT_SUFFIXES = (".ckptfmt", ".safetensors", ".onnx", ".keras")
# Also the suffixes of Python's path files, of page templates and of pointers to a save.
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
# Mostly the suffixes of datasets.
_DATA_SUFFIXES = (".h5", ".hdf5", ".npz", ".msgpack")
_WEIGHT_NAME = re.compile(r"(?i)weight|bias|kernel|param|embed|model|layer|\b[wb]_?\d*\b")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def checkpoints_among(paths: Iterable[str]) -> list[str]:
    """Return, once each, the checkpoints that these files are or are a part of."""
    unread_in = cache(_unread_files)
    checkpoints = []
    for path in map(PurePath, paths):
        for folder in reversed(path.parents[:_FOLDER_DEPTH]):
            unread = unread_in(folder)
            if unread is not None and _is_read(path.relative_to(folder), unread):
                checkpoints.append(str(folder))
                break
        else:
            if _is_checkpoint(path):
                checkpoints.append(str(path))
    return list(dict.fromkeys(checkpoints))


def _unread_files(folder: PurePath) -> frozenset[str] | None:
    """Return the files that a checkpoint's folder has besides; None for any other folder."""
    try:
        with Source(folder) as source:
            format = registry.detect(source)
            if format is None or format.name not in _FOLDER_FORMATS:
                return None
            return frozenset(read_source(source, format).unread_files)
    except CheckpointError:
        return frozenset()  # Validating the folder says what is wrong with it.


def _is_read(relative: PurePath, unread: frozenset[str]) -> bool:
    is_hidden = any(part.startswith(".") for part in relative.parts)
    return not is_hidden and unread.isdisjoint({str(relative), relative.parts[0]})


def _is_checkpoint(path: PurePath) -> bool:
    """Tell whether a file is meant as a checkpoint. One that may be a damaged one is."""
    suffix = path.suffix.lower()
    if suffix in _CHECKPOINT_SUFFIXES:
        return True
    if suffix not in (*_TORCH_SUFFIXES, *_DATA_SUFFIXES):
        return False
    try:
        with Source(path) as source:
            if is_failed_download(source):
                return True
            if registry.detect(source) is None:
                is_text = _CONTROL_BYTE.search(source.head) is None
                # Other than MessagePack, these formats begin with a magic number.
                return not is_text and suffix != ".msgpack"
        return suffix in _TORCH_SUFFIXES or _holds_a_model(path)
    except CheckpointError:
        return True


def _holds_a_model(path: PurePath) -> bool:
    """Tell a model's arrays from a dataset's, by a manifest, an optimizer or else their names."""
    try:
        file = open_checkpoint(path)
    except UnsupportedError:  # It is sound, and holds what no checkpoint does.
        return False
    with file.checkpoint as checkpoint:
        if file.result.has_manifest or checkpoint.optimizers:
            return True
        if file.format.name not in ("hdf5", "npz"):
            return bool(checkpoint.weights)
        return any(map(_WEIGHT_NAME.search, checkpoint.weights))
