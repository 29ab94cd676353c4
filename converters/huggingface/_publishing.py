"""What is published of a folder: the files that from_pretrained needs, and no others."""

import re
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _documents, _models, _names
from ckptfmt.converters.safetensors.model_folder import CONFIG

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
    """Return the weights, with the config, the tokenizer, the licence and the modelling code."""
    state = {}
    for name, document in _documents.in_state(checkpoint).items():
        if _PUBLIC.fullmatch(_names.base_name(name)):
            state[name] = _public_config(name, document) if name.endswith(CONFIG) else document
    with parsing(_models.RECORDED_LAYOUT):
        layouts = layout_of(checkpoint, _names.FORMAT_NAME).get("models", ())
        origin = Origin(_names.FORMAT_NAME, {"models": list(map(_public_layout, layouts))})
    return Checkpoint(
        weights=checkpoint.weights, kinds=checkpoint.kinds, state=state, origin=origin
    )


def _public_layout(layout: _models.Layout) -> _models.Layout:
    """Return a model's place and its shards, in safetensors and without any metadata."""
    public = _models.new_layout(layout["stem"], layout["prefix"])
    if layout["index"] is not None and not _models.is_pickled(layout):
        public["index"] = {"name": layout["index"]["name"], "metadata": {}}
        public["files"] = {name: {**file, "origin": None} for name, file in layout["files"].items()}
    return public


def _public_config(name: str, document: Tensor) -> Tensor:
    """Return a config without the paths that it was loaded from, or as it is if it has none."""
    config = _documents.parse(document, name)
    with parsing(name):
        public = _without_local_paths(config)
        return document if public == config else _documents.encode(public)


def _without_local_paths(config: dict[str, Any]) -> dict[str, Any]:
    public = {}
    for key, value in config.items():
        if type(value) is dict:
            public[key] = _without_local_paths(value)
        elif not (key.endswith(("name_or_path", "_file")) and _LOCAL_PATH.match(str(value))):
            public[key] = value
    return public
