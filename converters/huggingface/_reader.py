"""The checkpoint in a folder. What is neither model nor optimizer is state, by its file's name."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._frameworks.torch.optimizers import ParsedOptimizer
from ckptfmt._frameworks.torch.owners import Models
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.errors import UnsupportedError, quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source
from ckptfmt.converters.huggingface import _documents, _models, _names, _optimizers
from ckptfmt.converters.huggingface._deepspeed import Engines
from ckptfmt.converters.huggingface._members import MemberReader
from ckptfmt.converters.huggingface._models import Model
from ckptfmt.converters.safetensors import model_folder
from ckptfmt.converters.safetensors.metadata import with_metadata

T = TypeVar("T")


def read(source: Source) -> ReadResult:
    files = _names.files_in(source)
    source.expect_to_read_all(files)
    members = MemberReader(source)
    engines = Engines(source)
    models = _models.with_prefixes(_read_models(members, files, engines))
    weights_by_model = {model.layout["prefix"]: _prefixed(model, model.weights) for model in models}
    model_files = {name for model in models for name in model.layout["files"]}
    other_files = [name for name in files if name not in model_files]
    parsed_optimizers, other_state = _read_other_files(members, other_files, weights_by_model)
    engine_optimizers, engine_notes = engines.optimizers(models)
    parsed_optimizers |= engine_optimizers
    other_state |= engines.state()

    optimizers, optimizer_layouts, namer = {}, {}, Namer()
    has_one_optimizer = sum(map(_names.is_optimizer, [*files, *engine_optimizers])) == 1
    for file_name, parsed in parsed_optimizers.items():
        name = namer.claim("main" if has_one_optimizer else file_name.partition(".")[0])
        optimizers[name] = parsed.optimizer
        optimizer_layouts[name] = {"file": file_name, "layout": parsed.layout}

    model_state = {name: value for model in models for name, value in model.state.items()}
    trainer_state = other_state.get(model_folder.TRAINER_STATE)
    step, epoch = _documents.read_counters(trainer_state, optimizers.values())
    if trainer_state is None and engines.step is not None:
        step = engines.step
    layout = {"models": [model.layout for model in models], "optimizers": optimizer_layouts}
    headers = [_models.metadata_of(model.layout) for model in reversed(models)]
    checkpoint = Checkpoint(
        weights={
            name: tensor
            for weights in weights_by_model.values()
            for name, tensor in weights.items()
        },
        kinds={
            name: kind for model in models for name, kind in _prefixed(model, model.kinds).items()
        },
        optimizers=optimizers,
        step=step,
        epoch=epoch,
        state=model_state | other_state,
        origin=Origin(_names.FORMAT_NAME, layout),
    )
    binding_notes = [note for parsed in parsed_optimizers.values() for note in parsed.binding_notes]
    return ReadResult(
        with_metadata(checkpoint, {key: text for one in headers for key, text in one.items()}),
        notes=(*_notes(model_state, other_state), *engines.notes, *engine_notes),
        binding_notes=tuple(dict.fromkeys(binding_notes)),
        left_out=(*members.left_out, *engines.left_out),
        checksums=members.checksums,
    )


def _read_models(members: MemberReader, files: list[str], engines: Engines) -> list[Model]:
    source = members.folder
    if not source.is_folder:  # The index of shards was named, and so stands for them alone.
        return [_models.read_shards(members, model_folder.MAIN_STEM, os.path.basename(source.name))]
    models = []
    for stem, name in _model_files(files).items():
        if name.endswith(".json"):
            models.append(_models.read_shards(members, stem, name))
        else:
            models.append(_models.read_file(members, stem, name))
    models = engines.complete(models)
    if not models:
        raise UnsupportedError(
            "this folder has no model.safetensors, pytorch_model.bin, adapter or index of shards"
        )
    return models


def _model_files(files: list[str]) -> dict[str, str]:
    """Return each model's stem → its file or index, which is a variant if there is no other."""
    models = model_folder.models_among(files)
    for stem, names in model_folder.lone_variants(files).items():
        if len(names) > 1:
            raise UnsupportedError(
                f"it has only the variants {quote_names(names)} of one model; name one of those, "
                "or move the others away"
            )
        models[stem] = names[0]
    return {stem: models[stem] for stem in model_folder.in_order(models)}


def _prefixed(model: Model, values: Mapping[str, T]) -> dict[str, T]:
    return {model.layout["prefix"] + name: value for name, value in values.items()}


def _read_other_files(
    members: MemberReader, names: list[str], weights_by_model: Models
) -> tuple[dict[str, ParsedOptimizer], dict[str, Any]]:
    """Return the optimizers and the state, each by its file's name. Other files stay unread."""
    optimizers: dict[str, ParsedOptimizer] = {}
    state: dict[str, Any] = {}
    for name in names:
        if _names.is_document(name) and model_folder.stem_of_variant(name) is None:
            state[name] = _documents.from_blob(members.folder.sibling(name))
        elif model_folder.is_pickle(name):
            file = members.read(name)
            saved = assemble(file.checkpoint, objects=True)  # What torch.load would return.
            parsed = None
            if _names.is_optimizer(name):
                parsed = _optimizers.read(file, saved, weights_by_model)
            if parsed is None:
                state[name] = saved
            else:
                optimizers[name] = parsed
    return optimizers, state


def _notes(model_state: Mapping[str, Any], other_state: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a note on each file whose contents are state, although its name says otherwise."""
    notes = [
        f"what is no plain tensor in {name!r} is kept as state, and not as weights"
        for name in model_state
    ]
    notes += [
        f"{name!r} is kept as state, and not as an optimizer"
        for name in other_state
        if name.startswith("optimizer") and model_folder.is_pickle(name)
    ]
    return tuple(notes)
