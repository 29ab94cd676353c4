"""What --weights-only keeps for a folder: the files that from_pretrained needs, and no others."""

import re
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _documents, _models, _names

_PUBLIC = re.compile(
    r"((adapter|generation|tokenizer|(video_)?preprocessor|processor|quantize|quantization"
    r"|scheduler|sentence_bert)_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|normalizer|tekken|chat_template|modules"
    r"|model_index|config_sentence_transformers)\.json"
    r"|(.*[-_])?vocab([-_].*)?\.(json|txt)|merges\.txt|(LICEN[CS]E|NOTICE)(\.txt|\.md)?"
    r"|.*\.(jinja|model(\.v\d+)?|spm|tiktoken|bpe|codes|vocab|tokenizer)"
    r"|(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_.*\.py"
)
_LOCAL_PATH = re.compile(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def publish(checkpoint: Checkpoint) -> Checkpoint:
    state = {
        name: _without_paths(name, value) if name.endswith(_names.CONFIG) else value
        for name, value in checkpoint.state.items()
        if _documents.is_document(name, value) and _PUBLIC.fullmatch(name.rpartition("/")[2])
    }
    with parsing("the folder's layout that the checkpoint records"):
        models = list(map(_bare, layout_of(checkpoint, _names.FORMAT_NAME).get("models", ())))
    origin = Origin(_names.FORMAT_NAME, {"models": models})
    return Checkpoint(
        weights=checkpoint.weights, kinds=checkpoint.kinds, state=state, origin=origin
    )


def _bare(layout: _models.Layout) -> _models.Layout:
    """A model's place and its shards, in safetensors and without any metadata."""
    bare = _models.new_layout(layout["stem"], layout["prefix"])
    if layout["index"] is not None and not any(name.endswith(".bin") for name in layout["files"]):
        bare["index"] = {"name": layout["index"]["name"], "metadata": {}}
        bare["files"] = {name: {**file, "origin": None} for name, file in layout["files"].items()}
    return bare


def _without_paths(name: str, document: Tensor) -> Tensor:
    """A config records where it was loaded from, which loading it doesn't need."""
    config = _documents.parse(document, name)
    with parsing(name):
        return _documents.encode(config) if _remove_paths(config) else document


def _remove_paths(config: dict[str, Any]) -> bool:
    private = [
        key
        for key, value in config.items()
        if key.endswith(("name_or_path", "_file")) and _LOCAL_PATH.match(str(value))
    ]
    for key in private:
        del config[key]
    nested = [_remove_paths(value) for value in config.values() if type(value) is dict]
    return bool(private) or any(nested)
