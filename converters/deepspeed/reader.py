"""The checkpoint in a DeepSpeed save."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch.optimizers import ParsedOptimizer
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.compare import same
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.flat import entries
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.deepspeed import (
    _files,
    _optimizer,
    _partitions,
    _universal,
    _unpartitioned,
    _weights,
    tags,
)
from ckptfmt.converters.deepspeed._files import SaveFiles
from ckptfmt.converters.deepspeed._partitions import Trained
from ckptfmt.converters.deepspeed._weights import Module

SCHEDULER = "lr_scheduler"

# The entries of a model file that are taken apart, or that only describe its layout.
_LAYOUT_KEYS = {
    "module",
    "optimizer",
    "buffer_names",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "global_steps",
    "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
}
# DeepSpeed saves None for each of these that a run doesn't use.
_OPTIONAL_KEYS = {SCHEDULER, "data_sampler", "random_ltd"}
_SCALER, _CLIPPING = "loss_scaler", "clip_grad"


class _Parts(NamedTuple):
    """A save's module and optimizer, and what the optimizer's wrapper adds to the state."""

    module: Module
    optimizer: ParsedOptimizer | None
    state: dict[str, Any]


def read(source: Source) -> ReadResult:
    if not source.is_folder:
        raise _files.refusal_of_part(source)
    all_tags = tags.tags_in(source)
    if not all_tags:
        raise UnsupportedError("this folder holds no DeepSpeed checkpoint")
    source.expect_to_read_all([name for name in source.listing() if name not in tags.SCRIPTS])
    return read_tag(source, tags.newest(source, all_tags))


def read_tag(source: Source, tag: str) -> ReadResult:
    """Read one of the saves in a folder."""
    folder = source if tag == tags.HERE else source.member(tag)
    if folder is not source:
        folder.expect_to_read_all()
    with errors_at(folder.name), parsing("this DeepSpeed checkpoint"):
        files = SaveFiles(folder)
        model = files.model
        parts = _read_partitioned(files) if model.get("param_shapes") else _read_whole(files)
        checkpoint = _to_checkpoint(model, parts)
    files.torch_files.expect_expansion(sum(entry.tensor.nbytes for entry in entries(checkpoint)))
    unread = [] if folder is source else folder.unread_files
    return ReadResult(
        checkpoint,
        notes=_notes(files, checkpoint),
        binding_notes=() if parts.optimizer is None else parts.optimizer.binding_notes,
        left_out=tuple(f"the file {f'{tag}/{name}'!r}" for name in unread),
        checksums="crc32",
    )


def _read_partitioned(files: SaveFiles) -> _Parts:
    """Read a save whose optimizer is shared among the ranks, or a universal one made from that."""
    model = files.model
    buffers = [_partitions.shapes_in(shapes) for shapes in model["param_shapes"]]
    if _universal.FOLDER in files.folder.listing():
        wrapper = files.torch_files.load(_universal.SETTINGS)
        trained = _universal.read(files, buffers, wrapper)
    else:
        partitions = files.partitions()
        wrapper = partitions[0]
        trained = _partitions.read(buffers, partitions, splits_weights=files.splits_weights)

    module = _weights.stored_in(model)
    stored, models = dict(module.weights), [model]
    if files.splits_weights:
        for name in _files.placeholders_in(model):
            del stored[name]
        models = files.models(_files.rank_count(wrapper))
        module = _weights.gathered(models, trained.masters)
    else:
        _check_has_values(model)
        trained = _without_round_robin(trained, _files.rank_count(wrapper), module)
    optimizer = _optimizer.from_trained(
        trained, stored, module.weights, model.get("ds_config"), files.folder.name
    )
    state = {key: wrapper[key] for key in (_SCALER, _CLIPPING) if key in wrapper}
    if type(state.get(_SCALER)) is Record:  # As an object, torch.load would need DeepSpeed for it.
        state[_SCALER] = state[_SCALER].state
    return _Parts(module, optimizer, state | _state_of_other_ranks(models))


def _state_of_other_ranks(models: list[Any]) -> dict[str, Any]:
    """Return the entries of the program's state in which the ranks of stage 3 differ."""
    first, *others = models
    differing = {
        key: {rank: model.get(key) for rank, model in enumerate(others, 1)}
        for key, value in first.items()
        if key not in _LAYOUT_KEYS and not all(same(value, model.get(key)) for model in others)
    }
    return {"other_ranks": differing} if differing else {}


def _check_has_values(model: Mapping[Any, Any]) -> None:
    if _files.placeholders_in(model):
        raise ValueError("its model file is of stage 3, and is not named so")


def _without_round_robin(trained: Trained, ranks: int, module: Module) -> Trained:
    """Put each group back into the model's order, if round_robin_gradients has dealt it out."""
    positions = {name: position for position, name in enumerate(module.weights)}
    groups = []
    for group in trained.groups:
        names = group["params"]
        in_order = sorted(names, key=lambda name: positions.get(name, 0))
        dealt = [name for rank in range(min(ranks, len(names))) for name in in_order[rank::ranks]]
        groups.append({**group, "params": in_order if names == dealt else names})
    return replace(trained, groups=groups)


def _read_whole(files: SaveFiles) -> _Parts:
    """Read a save of stage 0, or one that has no optimizer."""
    model, config = files.model, files.model.get("ds_config")
    module = _weights.stored_in(model)
    if files.splits_weights:
        module = _weights.gathered(files.models(_files.world_size(model)), {})
    wrapper = model.get("optimizer")
    if wrapper is None:
        return _Parts(module, None, {})
    if _unpartitioned.STATE_DICT not in wrapper:
        return _Parts(module, _optimizer.from_state_dict(wrapper, module.parameters, config), {})

    state = {_SCALER: {k: v for k, v in wrapper.items() if k not in _unpartitioned.KEYS}}
    if trained := _unpartitioned.read(wrapper, module.parameters):
        # The masters were found by their values, so there is nothing left to check.
        optimizer = _optimizer.from_trained(trained, {}, module.weights, config, files.folder.name)
        return _Parts(module, optimizer, state)
    no_weights: dict[str, Tensor] = {}
    unbound = _optimizer.from_state_dict(wrapper[_unpartitioned.STATE_DICT], no_weights, config)
    masters = _unpartitioned.masters_in(wrapper)
    with_masters = _optimizer.with_masters(unbound.optimizer, masters, no_weights)
    return _Parts(module, unbound._replace(optimizer=with_masters), state)


def _to_checkpoint(model: Mapping[Any, Any], parts: _Parts) -> Checkpoint:
    """Join the parts with the rest of the model file, which includes the program's own state."""
    state = parts.state | {
        key: value
        for key, value in model.items()
        if key not in _LAYOUT_KEYS and not (key in _OPTIONAL_KEYS and value is None)
    }
    if parts.module.others:
        state["module"] = parts.module.others
    epoch = as_counter(state.get("epoch"))
    if epoch is not None:
        del state["epoch"]
    step = as_counter(model.get("global_steps"))
    if "step" in state and step is not None and as_counter(state["step"]) == step:
        del state["step"]
    return Checkpoint(
        weights=parts.module.weights,
        kinds=parts.module.kinds,
        optimizers={} if parts.optimizer is None else {"main": parts.optimizer.optimizer},
        step=step,
        epoch=epoch,
        state=state,
        origin=Origin("deepspeed"),
    )


def _notes(files: SaveFiles, checkpoint: Checkpoint) -> tuple[str, ...]:
    notes = []
    if files.splits_weights and files.model.get("frozen_param_shapes") is None:
        notes.append("DeepSpeed saved it without its frozen weights, if the model has any")
    for optimizer in checkpoint.optimizers.values():
        if not any(group.hyperparameters for group in optimizer.groups):
            notes.append(
                "DeepSpeed saves no hyperparameters with elastic_checkpoint; restore it with "
                'hyperparameters="keep"'
            )
        if _optimizer.PARTITIONS in optimizer.shared:
            notes.append("its optimizer's slots can't be cut by parameter, and are kept by rank")
    return tuple(notes)
