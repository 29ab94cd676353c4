"""From the state that PopART stores to slots that mean the same in any framework."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import UNEXPLAINED, what_to_assume
from ckptfmt._storage.source import Source
from ckptfmt.converters.onnx.popart.algorithms import ALGORITHMS, NUMBERED, STORED_AS
from ckptfmt.converters.onnx.popart.arithmetic import Encodings
from ckptfmt.converters.onnx.popart.names import STEP, is_stored, with_file_names
from ckptfmt.converters.onnx.popart.settings import completed


def explained(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Stored state becomes its true values if enough is known, and otherwise stays as it is."""
    for name, stored in checkpoint.optimizers.items():
        if not is_stored(stored):
            continue
        optimizer = completed(stored, source.assumed)
        if lacking := what_to_assume(optimizer):
            source.note(f"PopART's accumulators are kept as stored; to read them, pass {lacking}")
        else:
            optimizer = _decoded(optimizer, checkpoint.weights)
        checkpoint = replace(checkpoint, optimizers={**checkpoint.optimizers, name: optimizer})
        checkpoint = with_file_names(checkpoint, name, optimizer.variant.get(STORED_AS, {}))
    return checkpoint


def _decoded(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> Optimizer:
    algorithm, encodings = ALGORITHMS[optimizer.algorithm or ""], Encodings(optimizer, weights)
    roles = {slot: role for slot, role in optimizer.roles.items() if slot not in NUMBERED}
    slots: dict[str, dict[str, Any]] = {}
    stored_as = {}
    for parameter, own in optimizer.slots.items():
        # torch wants a count in every optimizer but SGD, even where no update depends on it.
        is_idle = optimizer.algorithm != "sgd" and not algorithm.has_step
        slots[parameter] = {STEP: 0} if is_idle else {}
        for stored, value in own.items():
            if (slot := algorithm.slots.get(stored)) and isinstance(value, Tensor):
                slots[parameter][slot.name] = encodings.of(parameter, stored).decode(value)
                roles[slot.name], stored_as[slot.name] = slot.role, stored
            else:
                slots[parameter][stored] = value
    variant = {key: value for key, value in optimizer.variant.items() if key != UNEXPLAINED}
    return replace(optimizer, slots=slots, roles=roles, variant=variant | {STORED_AS: stored_as})
