"""Reading a folder. What is neither model nor optimizer is state, under its file's name."""

import os
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.flat import Namer
from ckptfmt._storage.source import Source
from ckptfmt.converters.huggingface import (
    _counters,
    _documents,
    _members,
    _models,
    _names,
    _optimizers,
)


def read(source: Source) -> Checkpoint:
    files = _names.files_in(source)
    source.expect_to_read_all(files)
    models = _read_models(source, files)
    _models.give_prefixes(models)
    weights = {
        model.layout["prefix"]: {model.layout["prefix"] + k: t for k, t in model.weights.items()}
        for model in models
    }
    state: dict[str, Any] = {name: own for model in models for name, own in model.state.items()}
    optimizers, layouts, namer = {}, {}, Namer()
    is_lone = sum(map(_names.is_optimizer, files)) == 1
    for name in files:
        if any(name in model.layout["files"] for model in models):
            continue
        if _names.is_document(name):
            state[name] = _documents.holding(source.sibling(name))
        elif _names.is_pickle(name):
            file, has_manifest = _members.read(source, name)
            found = _names.is_optimizer(name) and _optimizers.read(
                source, file, has_manifest, weights
            )
            if found:
                own = namer.claim("main" if is_lone else name.partition(".")[0])
                optimizers[own], layouts[own] = found[0], {"file": name, "layout": found[1]}
            else:
                state[name] = _members.saved_object(file)
                if name.startswith("optimizer"):
                    source.note(f"{name!r} is kept as state, and not as an optimizer")
    step, epoch = _counters.read(state.get(_names.TRAINER_STATE), optimizers.values())
    layout = {"models": [model.layout for model in models], "optimizers": layouts}
    return Checkpoint(
        weights={name: tensor for own in weights.values() for name, tensor in own.items()},
        kinds={m.layout["prefix"] + name: kind for m in models for name, kind in m.kinds.items()},
        optimizers=optimizers,
        step=step,
        epoch=epoch,
        state=state,
        origin=Origin(_names.FORMAT_NAME, layout),
    )


def _read_models(source: Source, files: list[str]) -> list[_models.Model]:
    if not source.is_folder:  # The index of shards was named, and so stands for them alone.
        return [_models.read(source, "model", os.path.basename(source.name), is_index=True)]
    found = _names.models_among(files)
    if not found:
        raise UnsupportedError(
            "this folder has no model.safetensors, pytorch_model.bin, adapter or index of shards"
        )
    return [
        _models.read(source, stem, name, is_index=name.endswith(_names.INDEX))
        for stem, name in found.items()
    ]
