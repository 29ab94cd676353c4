"""Descriptions of a checkpoint and of its values, for `inspect` and for messages."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import ABSENT
from ckptfmt._model.flat import entries
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.records import Global, Record
from ckptfmt._model.report import Progress, counting
from ckptfmt._model.statistics import statistics
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tree import path_text


def summary(file: io.Opened) -> dict[str, Any]:
    """Return what the command `inspect` shows, as strict JSON. No tensor is read for it."""
    checkpoint = file.checkpoint
    aliases, kinds = checkpoint.aliases, checkpoint.kinds
    return {
        "path": file.name,
        "format": file.format.name,
        "origin": checkpoint.origin.format if checkpoint.origin else None,
        "checksums": file.result.checksums,
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "weights": {
            name: {
                **_describe_value(tensor),
                "kind": kinds.get(name),
                "alias_of": aliases.get(name),
            }
            for name, tensor in checkpoint.weights.items()
        },
        "optimizers": {
            name: _describe_optimizer(optimizer)
            for name, optimizer in checkpoint.optimizers.items()
        },
        "state": {path_text((key,)): brief(value) for key, value in checkpoint.state.items()},
        "notes": [
            *file.result.notes,
            *file.result.binding_notes,
            *(f"it also has {item}" for item in file.left_out),
        ],
    }


def all_statistics(checkpoint: Checkpoint, progress: Progress | None) -> dict[str, Any]:
    """Return flat name → statistics, for each weight and each other tensor that is no scalar."""
    advance = counting(progress, checkpoint)
    by_name = {}
    for entry in entries(checkpoint):
        if entry.part == "weight" or entry.tensor.ndim:
            by_name[entry.name] = asdict(statistics(entry.tensor))
        if advance:
            advance(entry.tensor.nbytes)
    return by_name


def _describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    return {
        "algorithm": optimizer.algorithm,
        "step": optimizer.step,
        "binding": optimizer.binding,
        "roles": dict(optimizer.roles),
        "groups": [
            {
                "parameters": list(group.parameters),
                "hyperparameters": _as_json(group.hyperparameters),
            }
            for group in optimizer.groups
        ],
        "slots": {
            parameter: {slot: _describe_value(value) for slot, value in slots.items()}
            for parameter, slots in optimizer.slots.items()
        },
        "shared": _as_json(optimizer.shared),
    }


def _describe_value(value: Any) -> dict[str, Any]:
    """Describe a tensor, or under the same keys a slot that is a plain value."""
    if isinstance(value, Tensor):
        return {"dtype": value.dtype.value, "shape": list(value.shape), "nbytes": value.nbytes}
    return {"dtype": type(value).__name__, "shape": [], "nbytes": 0, "value": _as_json(value)}


def _as_json(value: Any) -> Any:
    """Return a value as strict JSON, with a string for whatever that has no notation for."""
    if isinstance(value, Mapping):
        return {path_text((key,)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, int) and value.bit_length() <= 64:
        return value
    if value is None or isinstance(value, str):
        return value
    return brief(value)


def brief(value: Any) -> str:
    """Describe any value of a checkpoint in a few words."""
    if isinstance(value, Tensor):
        return describe(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Global):
        return str(value)
    if isinstance(value, Record):
        return f"{value.cls} (inert)" if isinstance(value.cls, Global) else "an object (inert)"
    if isinstance(value, int) and value.bit_length() > 200:
        return f"an integer of {value.bit_length()} bits"
    if value is None or isinstance(value, int | float | complex | np.generic):
        return str(value)
    if isinstance(value, str):
        return repr(value) if len(value) <= 60 else f"{value[:57]!r}..."
    if value is ABSENT:
        return "absent"
    if isinstance(value, bytes | list | tuple | set | Mapping):
        return f"{type(value).__name__} of {len(value):,}"
    return type(value).__name__
