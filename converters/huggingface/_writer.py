"""Writing a folder, under the file names that it came with or else those of save_pretrained."""

from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text
from ckptfmt._native import container
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import (
    _counters,
    _documents,
    _members,
    _models,
    _names,
    _optimizers,
    _training_args,
)

Files = dict[str, Checkpoint | Tensor]


def write(checkpoint: Checkpoint, output: Output) -> None:
    layout, state = layout_of(checkpoint, _names.FORMAT_NAME), dict(checkpoint.state)
    lost: list[str | Loss] = []
    documents = {n: state.pop(n) for n, v in list(state.items()) if _documents.is_document(n, v)}
    files: Files = {}
    with parsing("the folder's layout that the checkpoint records"):
        for model in _models_of(checkpoint, layout, state, lost):
            folder, slash, _ = model.layout["stem"].rpartition("/")
            config = documents.get(folder + slash + _names.CONFIG)
            files |= _models.lay_out(model, output.options.max_shard_size, config)
            state |= model.state
        optimizers = _optimizers.lay_out(checkpoint.optimizers, layout.get("optimizers", {}), lost)
        if not all(type(name) is str for name in (*files, *optimizers)):
            raise TypeError("a file's name is not text")
    written = [file.optimizers["main"] for file in optimizers.values()]
    if counters := _counters.updated(documents.get(_names.TRAINER_STATE), checkpoint, written):
        documents[_names.TRAINER_STATE] = counters
    files |= optimizers | documents
    _vet_training_args(state, output)
    pickles = [n for n in state if type(n) is str and _names.is_pickle(n) and n not in files]
    lost += [f"state {path_text((key,))!r}" for key in state if key not in pickles]
    output.lose(lost, "--weights-only writes a folder for from_pretrained.")
    output.as_folder(_names.is_replaceable)
    for name, contents in files.items():
        if isinstance(contents, Tensor):
            _documents.write(name, contents, output)
        else:
            _members.write(name, contents, output)
    for name in pickles:
        contents = _members.of_object(state[name])
        _members.write(name, contents, output, is_vetted=name == _names.TRAINING_ARGS)


def _models_of(
    checkpoint: Checkpoint, layout: dict[str, Any], state: dict[Any, Any], lost: list[str | Loss]
) -> list[_models.Model]:
    """The weights, shared out among the models. Each takes the state of its own files."""
    stem = "adapter_model" if "adapter_config.json" in checkpoint.state else "model"
    layouts = layout.get("models") or [_models.new_layout(stem)]
    models = {
        own["prefix"]: _models.Model(
            own, state={n: state.pop(n) for n in own["files"] if n in state}
        )
        for own in layouts
    }
    for name, tensor in checkpoint.weights.items():
        own = _models.owner(name, layouts)
        if own is None:
            why = "which has the prefix of none of the folder's models"
            lost.append(Loss(f"weight {name!r}, {why}", weights=1))
        elif not container.holds(tensor) and not any(n.endswith(".bin") for n in own["files"]):
            # Its bits would be stored as integers, which from_pretrained would take for values.
            why = f"since safetensors has no {tensor.dtype} of its shape"
            lost.append(Loss(f"weight {name!r}, {why}", weights=1))
        else:
            model, key = models[own["prefix"]], name.removeprefix(own["prefix"])
            model.weights[key] = tensor
            if name in checkpoint.kinds:
                model.kinds[key] = checkpoint.kinds[name]
    return list(models.values())


def _vet_training_args(state: dict[Any, Any], output: Output) -> None:
    """Leaves it in the state only if all of it may be written."""
    foreign = _training_args.foreign_classes(state.get(_names.TRAINING_ARGS))
    if foreign and not output.options.trust_records:
        output.lose(
            [f"the file {_names.TRAINING_ARGS!r}, which pickles {quote_names(foreign)}"],
            "Trainer resumes without it; if you trust the source, --trust-records writes it back.",
        )
        del state[_names.TRAINING_ARGS]
