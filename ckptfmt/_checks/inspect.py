"""Describing a checkpoint."""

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
    """What `inspect --json` prints. No tensor is read for it."""
    checkpoint = file.checkpoint
    aliases, kinds = checkpoint.aliases, checkpoint.kinds
    return {
        "path": file.name,
        "format": file.format.name,
        "origin": checkpoint.origin and checkpoint.origin.format,
        "checksums": file.result.checksums,
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "weights": {
            name: {**_form(tensor), "kind": kinds.get(name), "alias_of": aliases.get(name)}
            for name, tensor in checkpoint.weights.items()
        },
        "optimizers": {name: _optimizer(own) for name, own in checkpoint.optimizers.items()},
        "state": {path_text((key,)): brief(value) for key, value in checkpoint.state.items()},
        "notes": [
            *file.result.notes,
            *file.result.binding_notes,
            *(f"it also has {item}" for item in file.left_out),
        ],
    }


def all_statistics(checkpoint: Checkpoint, progress: Progress | None) -> dict[str, Any]:
    advance, found = counting(progress, checkpoint), {}
    for entry in entries(checkpoint):
        if entry.part == "weight" or entry.tensor.ndim:
            found[entry.name] = asdict(statistics(entry.tensor))
        if advance:
            advance(entry.tensor.nbytes)
    return found


def _optimizer(optimizer: Optimizer) -> dict[str, Any]:
    return {
        "algorithm": optimizer.algorithm,
        "step": optimizer.step,
        "binding": optimizer.binding,
        "roles": dict(optimizer.roles),
        "groups": [
            {"parameters": list(group.parameters), "hyperparameters": _json(group.hyperparameters)}
            for group in optimizer.groups
        ],
        "slots": {
            parameter: {slot: _form(value) for slot, value in slots.items()}
            for parameter, slots in optimizer.slots.items()
        },
        "shared": _json(optimizer.shared),
    }


def _form(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"dtype": value.dtype.value, "shape": list(value.shape), "nbytes": value.nbytes}
    return {"dtype": type(value).__name__, "shape": [], "nbytes": 0, "value": _json(value)}


def _json(value: Any) -> Any:
    """Strict JSON: what it has no notation for is described in a string."""
    if isinstance(value, Mapping):
        return {path_text((key,)): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    is_small = isinstance(value, int) and value.bit_length() <= 64
    return value if value is None or is_small or isinstance(value, str) else brief(value)


def brief(value: Any) -> str:
    """A value in a few words."""
    if isinstance(value, Tensor):
        return describe(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Global):
        return str(value)
    if isinstance(value, Record):
        return f"{brief(value.cls) if isinstance(value.cls, Global) else 'an object'} (inert)"
    if isinstance(value, int) and value.bit_length() > 200:
        return f"an integer of {value.bit_length()} bits"
    if value is None or isinstance(value, int | float | complex | np.generic):
        return str(value)
    if isinstance(value, str):
        return repr(value) if len(value) <= 60 else f"{value[:57]!r}..."
    if value is ABSENT:
        return "absent"
    sized = isinstance(value, bytes | list | tuple | set | Mapping)
    return type(value).__name__ + (f" of {len(value):,}" if sized else "")
