"""Hugging Face folders: what save_pretrained, Trainer, Accelerate and PEFT write."""

import re

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters.huggingface import _names
from ckptfmt.converters.safetensors import shards


def _detect(source: Source) -> bool:
    if not source.is_folder:
        return shards.detect(source) and re.search(rb':\s*"[^"]+\.bin"', source.head) is not None
    files = _names.files_in(source)
    models = list(_names.models_among(files).values())
    indexes = [name for name in models if name.endswith(_names.INDEX)]
    # An index with a manifest describes a whole checkpoint, and is the safetensors format's.
    if any(b"ckptfmt" in source.member(name).head for name in indexes):
        return False
    if any(_names.is_adapter(name) for name in models):
        return True
    has_own = any("/" not in name for name in models) or (models and "model_index.json" in files)
    return bool(has_own and (indexes or len(models) > 1 or any(map(_names.is_companion, files))))


FORMAT = Format(
    name=_names.FORMAT_NAME,
    suffixes=(),
    summary="a folder from save_pretrained, Trainer, Accelerate or PEFT",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    publish=deferred(f"{__name__}._publishing", "publish"),
    shards=True,
)
