"""What is published of a folder: the files that from_pretrained needs, and no others."""

from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch import state_dicts
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.privacy import public_metadata
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _code, _documents, _models, _names, configs
from ckptfmt.converters.huggingface._models import Model
from ckptfmt.converters.safetensors import metadata
from ckptfmt.converters.safetensors.model_folder import INDEX_SUFFIX
from ckptfmt.converters.safetensors.single_file import SUFFIX


def publish(checkpoint: Checkpoint) -> Checkpoint:
    """Return the weights, with the config, the tokenizer, the licence and the modelling code."""
    with parsing(_models.RECORDED_LAYOUT):
        models, _ = _models.models_of(checkpoint)
        kept = [model for model in models if model.weights]
        folders = {_names.folder_prefix(model.layout["stem"]) for model in models}
        emptied = folders - {"", *(_names.folder_prefix(model.layout["stem"]) for model in kept)}
        public = list(map(_public_model, kept))
    documents = {
        name: document
        for name, document in _documents.in_state(checkpoint).items()
        if _names.folder_prefix(name) not in emptied
    }
    model_state = {name: value for model in public for name, value in model.state.items()}
    return Checkpoint(
        weights=checkpoint.weights,
        kinds=checkpoint.kinds,
        state=model_state | _public_documents(documents),
        origin=Origin(_names.FORMAT_NAME, {"models": [model.layout for model in public]}),
    )


def _public_documents(documents: dict[str, Tensor]) -> dict[str, Tensor]:
    public: dict[str, Tensor] = {}
    settings: dict[str, Any] = {}
    for name, document in documents.items():
        if _names.is_config(name):
            public[name] = configs.without_private_entries(document, name)
            settings[name] = _documents.parse(document, name)
        elif _names.is_public(name):
            public[name] = document
        if name == _names.SENTENCE_MODULES:
            settings[name] = _documents.parse_any(document, name)
    with parsing("a config"):
        modules = _code.needed_modules(settings, documents)
    return public | {name: document for name, document in documents.items() if name in modules}


def _public_model(model: Model) -> Model:
    """Return a model's place and its shards, in safetensors unless only a pickle can hold it."""
    layout = model.layout
    public = _models.new_layout(layout["stem"], layout["prefix"])
    if any(map(state_dicts.special_entries, _models.recorded_files(model).values())):
        return _public_pickles(model)
    public[_models.METADATA] = public_metadata(_models.metadata_of(layout))
    if layout["index"] is not None and not _models.is_pickled(layout):
        # The names are those of no variant, since from_pretrained looks for one only if told to.
        stem, count = layout["stem"], len(layout["files"])
        texts = {
            key: text for key, text in layout["index"]["metadata"].items() if type(text) is str
        }
        public["index"] = {"name": stem + SUFFIX + INDEX_SUFFIX, "metadata": public_metadata(texts)}
        public["files"] = {
            _models.shard_name(stem, number, count, SUFFIX): {
                **file,
                "origin": _public_origin(file["origin"]),
            }
            for number, (_, file) in enumerate(sorted(layout["files"].items()), 1)
        }
    return replace(model, layout=public, state={})


def _public_pickles(model: Model) -> Model:
    """Return a model whose torch files have nothing but their state dicts."""
    files, state = {}, {}
    for name, file in _models.recorded_files(model).items():
        bare = state_dicts.publish(file)
        origin = None if bare.origin is None else (bare.origin.format, bare.origin.layout)
        files[name] = {**model.layout["files"][name], "origin": origin}
        if bare.state:
            state[name] = dict(bare.state)
    return replace(model, layout=model.layout | {"files": files}, state=state)


def _public_origin(origin: tuple[str, Any] | None) -> tuple[str, Any] | None:
    if origin is None:
        return None
    return metadata.FORMAT_NAME, public_metadata(metadata.in_origin(Origin(*origin)))
