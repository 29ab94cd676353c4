"""A checkpoint as a folder, under the file names that it came with or else save_pretrained's."""

from dataclasses import replace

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
        models, homeless = _models.models_of(checkpoint)
        why = "which has the prefix of none of the folder's models"
        losses = [Loss(f"weight {name!r}, {why}", weights=1) for name in homeless]
        for model in models:
            held, unheld = _held_weights(model)
            losses += unheld
            config = documents.get(_names.folder_prefix(model.layout["stem"]) + model_folder.CONFIG)
            files |= _models.lay_out(held, max_shard_size, config)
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


def _held_weights(model: Model) -> tuple[Model, list[Loss]]:
    """Return a model less the weights that its files can't hold, and those as lost."""
    if _models.is_pickled(model.layout):
        return model, []
    weights, losses = {}, []
    for key, tensor in model.weights.items():
        if container.holds(tensor):
            weights[key] = tensor
        else:  # Its bits would be stored as integers, which from_pretrained would take for values.
            why = f"since safetensors has no {tensor.dtype} of its shape"
            losses.append(Loss(f"weight {model.layout['prefix'] + key!r}, {why}", weights=1))
    return replace(model, weights=weights), losses
