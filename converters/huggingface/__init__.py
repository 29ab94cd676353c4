"""Hugging Face folders: what save_pretrained, Trainer, Accelerate and PEFT write."""

import re

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters.deepspeed import tags
from ckptfmt.converters.huggingface import _names
from ckptfmt.converters.safetensors import model_folder, shards


def _detect(source: Source) -> bool:
    return _is_model_folder(source) if source.is_folder else _is_index_of_pickles(source)


def _is_index_of_pickles(file: Source) -> bool:
    return shards.detect(file) and re.search(rb':\s*"[^"]+\.bin"', file.head) is not None


def _is_model_folder(folder: Source) -> bool:
    """Tell whether a folder is more than a place where one model file happens to lie."""
    if tags.belongs_to_trainer(folder) and tags.tags_in(folder):
        return True
    files = _names.files_in(folder)
    models = list(model_folder.models_among(files).values())
    indexes = [name for name in models if name.endswith(model_folder.INDEX_SUFFIX)]
    # An index with a manifest describes a whole checkpoint, and is the safetensors format's.
    if any(b"ckptfmt" in folder.member(name).head for name in indexes):
        return False
    models += [names[0] for names in model_folder.lone_variants(files).values()]
    stems = map(model_folder.stem_of, models)
    if any(map(model_folder.is_adapter, models)) or model_folder.LORA_STEM in stems:
        return True
    # diffusers' training scripts save each model in a sub-folder, beside the optimizer.
    if models and any(map(_names.is_optimizer, files)):
        return True
    is_pipeline = bool(models) and _names.PIPELINE_INDEX in files
    if not is_pipeline and all("/" in name for name in models):
        return False
    has_companions = model_folder.CONFIG in files or any(map(model_folder.is_training_state, files))
    return is_pipeline or bool(indexes) or len(models) > 1 or has_companions


FORMAT = Format(
    name=_names.FORMAT_NAME,
    suffixes=(),
    summary="a folder from save_pretrained, Trainer, Accelerate or PEFT",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    publish=deferred(f"{__name__}._publishing", "publish"),
    metadata="kept",
    shards=True,
)
