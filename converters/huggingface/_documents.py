"""Configs, tokenizers and other files that are kept byte for byte, as tensors in the state.

One of them, trainer_state.json, also has the step and the epoch.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _names
from ckptfmt.converters.safetensors.model_folder import TRAINER_STATE


def from_blob(blob: Blob) -> Tensor:
    return Tensor._lazy(DType.UINT8, (blob.size,), blob)


def in_state(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the entries of a checkpoint's state that are documents."""
    return {
        name: value
        for name, value in checkpoint.state.items()
        if type(name) is str and _is_bytes(value) and _names.is_document(name)
    }


def _is_bytes(value: Any) -> bool:
    return type(value) is Tensor and value.dtype == DType.UINT8 and value.ndim == 1


def parse(document: Tensor, name: str) -> dict[str, Any]:
    """Return a document's JSON object."""
    value = parse_any(document, name)
    if type(value) is not dict:
        raise InvalidFileError(f"{name} is not a JSON object")
    return value


def parse_any(document: Tensor, name: str) -> Any:
    """Return a document's JSON value."""
    if document.nbytes > 2 * limits.HEADER_BYTES:
        raise InvalidFileError(f"{name} is too large to be what its name says")
    with parsing(name):
        return json.loads(document.tobytes())  # Python's parser, since a logged loss may be NaN.


def encode(value: dict[str, Any]) -> Tensor:
    """Return a JSON object as a document, in the format that the libraries give it."""
    return from_blob(InMemory(json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"))


def read_counters(
    trainer_state: Tensor | None, optimizers: Iterable[Optimizer]
) -> tuple[int | None, int | None]:
    """Return a folder's step, and the number of epochs that are complete."""
    saved = {} if trainer_state is None else parse(trainer_state, TRAINER_STATE)
    step = as_counter(saved.get("global_step"))
    if step is None:  # The "step" that Accelerate saves counts no updates, so it is of no use.
        step = shared_counter(
            optimizer.step
            for optimizer in optimizers
            if any("step" in slots for slots in optimizer.slots.values())
        )
    epoch = saved.get("epoch")
    if isinstance(epoch, float) and math.isfinite(epoch):
        epoch = math.floor(epoch)
    return step, as_counter(epoch)


def with_counters(
    trainer_state: Tensor | None, checkpoint: Checkpoint, optimizers: Iterable[Optimizer]
) -> Tensor | None:
    """Return the trainer's state, changed only if it would give other counters when read."""
    step, epoch = read_counters(trainer_state, optimizers)
    changes: dict[str, float] = {}
    if checkpoint.step is not None and checkpoint.step != step:
        changes["global_step"] = checkpoint.step
    if checkpoint.epoch is not None and checkpoint.epoch != epoch:
        changes["epoch"] = float(checkpoint.epoch)
    if not changes:
        return trainer_state
    if trainer_state is not None:
        return encode(parse(trainer_state, TRAINER_STATE) | changes)
    if checkpoint.step is not None:  # Trainer would take a missing step for zero.
        changes["global_step"] = checkpoint.step
    return encode(changes)
