"""The refusal of a save after which its folder would load as something else."""

import os
import re
from collections.abc import Iterable

from ckptfmt._files import registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.tensor import same_bits
from ckptfmt._native.shards import DRAFTS
from ckptfmt._storage.files import Location, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for

# These two write into a folder among other files, and each can replace the other's model.
_HUGGING_FACE, _SAFETENSORS = "huggingface", "safetensors"
# The files that from_pretrained passes over where the same model has a safetensors file.
_SECOND_CHOICES = (".bin", ".index.json")
# Bare weights don't make a folder a model's; they do with one of these.
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
# The files of a sharded checkpoint, native or Hugging Face's, that are of no use alone.
_PART = re.compile(rf"{DRAFTS.pattern}|.*-\d+-of-\d+.*\.(safetensors|bin)")


def check_replacement(
    checkpoint: Checkpoint, destination: Location, format: Format, sources: Iterable[str]
) -> None:
    """Refuse a save that an old checkpoint's files would hide, or be mixed with, on loading."""
    path = path_of(destination)
    if path is None:
        return
    if path.endswith(_SECOND_CHOICES):
        _check_not_hidden(checkpoint, path)
    if _PART.fullmatch(os.path.basename(path)):
        _check_not_part_of(sources, path)
    info = store_for(path).stat(path)
    if info is None or not info.is_folder:
        return
    if format.name in (_HUGGING_FACE, _SAFETENSORS):
        _check_folder(checkpoint, path, format)
    if format.name != _HUGGING_FACE:  # A Trainer's folder has its final model beside its saves.
        _check_not_a_run(path)


def _check_not_part_of(sources: Iterable[str], path: str) -> None:
    """Refuse to write over a shard or the manifest of the very checkpoint that is being read."""
    folder = os.path.realpath(os.path.dirname(path))
    for source in map(os.path.realpath, sources):
        is_index_beside = source.endswith(".json") and os.path.dirname(source) == folder
        if (source == folder or is_index_beside) and os.path.exists(path):
            raise RefusedError(
                "this file is a part of the source, which would no longer load; choose another name"
            )


def _check_not_a_run(path: str) -> None:
    """Refuse to make a run's folder a checkpoint, which would load in place of its newest save."""
    from ckptfmt._files.runs.choice import run_folder

    with Source(path) as folder:
        is_run = run_folder(path, folder.listing()) is not None and registry.detect(folder) is None
    if is_run:
        raise RefusedError(
            "this folder holds a run's saves, which a checkpoint among them would hide; save "
            "through the run's Manager, or choose another name"
        )


def _check_folder(checkpoint: Checkpoint, path: str, format: Format) -> None:
    """Refuse a folder whose checkpoint the format would replace only in part, or not at all."""
    from ckptfmt._files.runs.choice import run_folder
    from ckptfmt.converters.safetensors import model_folder

    with Source(path) as folder:
        old_format, names = registry.detect(folder), folder.listing()
    if old_format is not None and old_format.name not in (_HUGGING_FACE, _SAFETENSORS):
        raise RefusedError(
            f"this folder holds a {old_format.name} checkpoint, which a {format.name} one can't "
            "replace; choose another name, or delete it first"
        )
    if format.name == _HUGGING_FACE:
        has_config = any(name in names or name in checkpoint.state for name in _CONFIGS)
        if not has_config and run_folder(path, names) is not None:
            raise RefusedError(
                f"this folder holds a run's saves, and with no {model_folder.CONFIG} it would go "
                "on loading as the last of them; choose another folder"
            )
        return
    if not model_folder.models_among(names):
        return
    left_behind = [
        name
        for name in names
        if model_folder.is_adapter(name)
        or (model_folder.is_training_state(name) and name != model_folder.TRAINING_ARGS)
    ]
    if left_behind:
        raise RefusedError(
            f"{quote_names(left_behind)} of the old checkpoint would be loaded with the new "
            f"weights; choose another name, or the format {_HUGGING_FACE}"
        )


def _check_not_hidden(checkpoint: Checkpoint, path: str) -> None:
    """Refuse a file in a model's folder if another one, with other weights, goes before it."""
    from ckptfmt.converters import safetensors
    from ckptfmt.converters.safetensors.model_folder import CONFIG, INDEX_SUFFIX, stem_of

    folder, name = os.path.split(path)
    stem = stem_of(name)
    if stem is None:
        return

    def exists(neighbour: str) -> bool:
        return store_for(path).stat(os.path.join(folder, neighbour)) is not None

    first_choices = (f"{stem}.safetensors", f"{stem}.safetensors{INDEX_SUFFIX}")
    preferred = next((other for other in first_choices if other == name or exists(other)), name)
    if preferred == name:
        return
    has_index = name.endswith(INDEX_SUFFIX) or preferred.endswith(INDEX_SUFFIX)
    if not has_index and not exists(CONFIG):  # No tool loads such a folder as a whole.
        return
    with Source(os.path.join(folder, preferred)) as source:
        old_weights = safetensors.FORMAT.read_result(source).checkpoint.weights
        is_second_copy = all(
            key in checkpoint.weights and same_bits(checkpoint.weights[key], tensor)
            for key, tensor in old_weights.items()
        )
    if not is_second_copy:
        raise RefusedError(
            f"its folder would go on loading as {preferred!r}, which has other weights; replace "
            "or delete that first, or choose another folder"
        )
