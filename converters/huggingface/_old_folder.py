"""What becomes of the files in a folder that a new checkpoint is written to."""

import re
from collections.abc import Collection

from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for
from ckptfmt.converters.huggingface import _names
from ckptfmt.converters.safetensors import model_folder, shards

# Accelerate numbers the further models of one checkpoint, and always saves the generators.
_NUMBERED_STEM = re.compile(r"model_\d+")
_ACCELERATE_MARK = "random_states_0.pkl"
_GENERATION_CONFIG = "generation_config.json"


class OldFolder:
    """The verdict on each old file that no new file takes the place of.

    A file is deleted if it is a part of the old checkpoint that the new one replaces. It stays if
    it does not change what the folder loads as. Any other, such as a second model that would load
    along with the new one, makes the write refuse.
    """

    def __init__(self, path: str | None, new_files: Collection[str]) -> None:
        self._new_files = new_files
        self._files = _files_at(path)
        old_stems = model_folder.models_among(self._files).keys()
        self._had_model = bool(old_stems)
        self._replaced_stems = set(model_folder.models_among(new_files))
        if _ACCELERATE_MARK in self._files:
            self._replaced_stems.update(filter(_NUMBERED_STEM.fullmatch, old_stems))
        self._replaced_shards: set[str] = set()
        self._other_shards: set[str] = set()
        for name in self._files:
            if path is None or not name.endswith(model_folder.INDEX_SUFFIX):
                continue
            if model_folder.stem_of(name) in self._replaced_stems:
                self._replaced_shards |= shards.listed_by(path, [name])
            else:
                self._other_shards |= shards.listed_by(path, [name])

    def is_replaced(self, name: str) -> bool:
        """Tell whether a file is to be deleted, as it would be stale beside the new ones."""
        if model_folder.is_training_state(name) or name == model_folder.TRAINER_SEAL:
            return self._had_model
        if name in self._other_shards:
            return False
        if (stem := model_folder.stem_of(name) or model_folder.stem_of_shard(name)) is not None:
            return stem in self._replaced_stems
        if name in self._replaced_shards:
            return name.endswith((".safetensors", ".bin"))
        return self._had_model and self._is_outdated_document(name)

    def may_stay(self, name: str) -> bool:
        """Tell whether the folder loads as the new checkpoint with this file left in it."""
        if model_folder.is_training_state(name):
            return False
        if name == _names.ADAPTER_CONFIG:  # It sends from_pretrained to look for an adapter.
            return any(map(model_folder.is_adapter, self._new_files))
        return (
            model_folder.stem_of(name) in (None, model_folder.LORA_STEM) or name not in self._files
        )

    def _is_outdated_document(self, name: str) -> bool:
        """Tell whether a file belongs with documents that the new checkpoint brings anew."""
        if name == _GENERATION_CONFIG:
            return model_folder.CONFIG in self._new_files
        if _names.is_tokenizer(name):
            return any(map(_names.is_tokenizer, self._new_files))
        return False


def _files_at(path: str | None) -> set[str]:
    """Return the files that a reader would consider, if there is a folder at the path."""
    info = None if path is None else store_for(path).stat(path)
    if path is None or info is None or not info.is_folder:
        return set()
    with Source(path) as folder:
        return set(_names.files_in(folder))
