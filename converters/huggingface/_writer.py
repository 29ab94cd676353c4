"""A checkpoint as a folder, under the file names that it came with or else save_pretrained's."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._frameworks.torch.lone_values import file_of_value
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import quote_names
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text
from ckptfmt._native import container
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _documents, _members, _models, _names, _optimizers
from ckptfmt.converters.huggingface._models import Model
from ckptfmt.converters.huggingface._old_folder import OldFolder
from ckptfmt.converters.huggingface._training_args import foreign_classes
from ckptfmt.converters.safetensors import model_folder
from ckptfmt.converters.safetensors.model_folder import TRAINER_STATE, TRAINING_ARGS

# A file's name → a checkpoint for a torch or safetensors file, or a document.
Files = dict[str, Checkpoint | Tensor]


def write(checkpoint: Checkpoint, output: Output) -> None:
    files, losses = _lay_out(checkpoint, output.max_shard_size)
    foreign = foreign_classes(checkpoint.state.get(TRAINING_ARGS))
    if foreign and not output.options.trust_records:
        output.lose(
            [f"the file {TRAINING_ARGS!r}, which pickles {quote_names(foreign)}"],
            "Trainer resumes without it; if you trust the source, converting with "
            f"{option('trust_records', True)} writes it back.",
        )
        del files[TRAINING_ARGS]
    output.lose(
        losses,
        f"Converting with {option('weights_only', True)} writes a folder for from_pretrained.",
    )
    old_folder = OldFolder(output.path, new_files=files.keys())
    output.as_folder(owns=old_folder.is_replaced, keeps=old_folder.may_stay)
    for name, contents in files.items():
        if isinstance(contents, Tensor):
            with output.member(name) as member:
                pump(member.main_file(), [(0, contents._blob)])
        else:
            _members.write(name, contents, output, is_vetted=name == TRAINING_ARGS)


def _lay_out(checkpoint: Checkpoint, max_shard_size: int | None) -> tuple[Files, list[Loss]]:
    """Return the folder's files, with the weights first, and what has no place in them."""
    layout, documents = layout_of(checkpoint, _names.FORMAT_NAME), _documents.in_state(checkpoint)
    state = {key: value for key, value in checkpoint.state.items() if key not in documents}
    files: Files = {}
    with parsing(_models.RECORDED_LAYOUT):
        models, losses = _models_of(checkpoint, layout, state)
        for model in models:
            config = documents.get(_names.folder_prefix(model.layout["stem"]) + model_folder.CONFIG)
            files |= _models.lay_out(model, max_shard_size, config)
        optimizer_files, optimizer_losses = _optimizers.lay_out(
            checkpoint.optimizers, layout.get("optimizers", {})
        )
        if not all(type(name) is str for name in (*files, *optimizer_files)):
            raise TypeError("a file's name is not text")
        if TRAINING_ARGS in (*files, *optimizer_files):  # It alone is written without trust.
            raise ValueError(f"{TRAINING_ARGS} is no file for weights or an optimizer")
    losses += optimizer_losses
    in_model_files = {name for model in models for name in model.state if name in files}

    optimizers = [item for file in optimizer_files.values() for item in file.optimizers.values()]
    trainer_state = _documents.with_counters(documents.get(TRAINER_STATE), checkpoint, optimizers)
    if trainer_state is not None:
        documents[TRAINER_STATE] = trainer_state
    files |= optimizer_files | documents
    for key, value in state.items():
        if type(key) is str and model_folder.is_pickle(key) and key not in files:
            files[key] = file_of_value(value)
        elif key not in in_model_files:
            losses.append(Loss(f"state {path_text((key,))!r}"))
    return files, losses


def _models_of(
    checkpoint: Checkpoint, layout: Mapping[str, Any], state: Mapping[Any, Any]
) -> tuple[list[Model], list[Loss]]:
    """Share the weights out among the folder's models, and return also those that none takes."""
    model_layouts = layout.get("models")
    if not model_layouts:
        is_adapter = _names.ADAPTER_CONFIG in checkpoint.state
        model_layouts = [_models.new_layout("adapter_model" if is_adapter else "model")]
    models = []
    for model_layout in model_layouts:
        model_state = {name: state[name] for name in model_layout["files"] if name in state}
        models.append(Model(model_layout, state=model_state))
    losses = []
    for name, tensor in checkpoint.weights.items():
        model = _models.model_for(name, models)
        if model is None:
            why = "which has the prefix of none of the folder's models"
            losses.append(Loss(f"weight {name!r}, {why}", weights=1))
        elif not container.holds(tensor) and not _models.is_pickled(model.layout):
            # Its bits would be stored as integers, which from_pretrained would take for values.
            why = f"since safetensors has no {tensor.dtype} of its shape"
            losses.append(Loss(f"weight {name!r}, {why}", weights=1))
        else:
            key = name.removeprefix(model.layout["prefix"])
            model.weights[key] = tensor
            if name in checkpoint.kinds:
                model.kinds[key] = checkpoint.kinds[name]
    return models, losses
