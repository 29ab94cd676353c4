"""From any optimizer's slots to the state that PopART stores."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model import variant
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.file_names import file_names
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.options import assumption
from ckptfmt._model.roles import AVERAGING
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import path_text
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt.converters.onnx.popart import names
from ckptfmt.converters.onnx.popart.algorithms import ALGORITHMS, algorithm_of
from ckptfmt.converters.onnx.popart.encodings import (
    ADVANCING_SETTINGS,
    Encoding,
    Encodings,
    is_read_from,
)
from ckptfmt.converters.onnx.popart.names import ADVANCED, FRAMEWORK, NESTEROV, STEP

_STATE_DTYPES = (DType.FLOAT32, DType.FLOAT16)


def pack(checkpoint: Checkpoint, carrier: Carrier) -> tuple[Packing, list[Loss]]:
    """Lay a checkpoint out as PopART's initializers, and return also what they can't hold.

    Weights and accumulators alone are tensors, since PopART refuses any that it doesn't know.
    """
    losses: list[Loss] = []
    chosen, optimizers = _choose_optimizer(checkpoint), {}
    for name, optimizer in checkpoint.optimizers.items():
        obstacle = _obstacle(optimizer) if name == chosen else "a file holds one optimizer"
        if obstacle is not None:
            losses.append(of_optimizer(f"optimizer {name!r}: {obstacle}", optimizer))
        elif names.is_stored(optimizer):
            optimizers[name] = optimizer
        else:
            optimizers[name], optimizer_losses = _encode(name, optimizer, checkpoint.weights)
            losses += optimizer_losses
    state, with_tensors = _split_off_tensors(checkpoint.state)
    losses += [Loss(_has_tensors_text("state", key)) for key in with_tensors]
    checkpoint = replace(checkpoint, optimizers=optimizers, state=state, origin=None)
    for name in optimizers:
        checkpoint = names.with_file_names(checkpoint, name, {})
    initializer_names = file_names(checkpoint)

    def key_for(flat_name: str) -> str:
        return carrier.key(initializer_names.get(flat_name, flat_name))

    return Packing(checkpoint, replace(carrier, key=key_for)), losses


def changed_state(
    tensors: Mapping[str, Tensor], checkpoint: Checkpoint
) -> Iterator[tuple[str, Tensor]]:
    """Yield the new values of those accumulators among a model's tensors that a reset changed."""
    old_optimizer = names.stored_optimizer(tensors)
    if old_optimizer is None:
        return
    optimizer = checkpoint.optimizers[names.OPTIMIZER_NAME]
    decoded_as = {
        stored: slot for slot, stored in optimizer.variant.get(variant.STORED_AS, {}).items()
    }
    encodings = Encodings(optimizer, checkpoint.weights)
    for parameter, old_slots in old_optimizer.slots.items():
        new_slots = optimizer.slots.get(parameter, {})
        for stored_slot, old in old_slots.items():
            new = new_slots.get(decoded_as.get(stored_slot, stored_slot))
            if isinstance(new, Tensor) and is_read_from(new, old):
                continue
            if new is None:  # Pending gradients may be gone, and then none has been summed up.
                new = 0
            if stored_slot == STEP and (count := as_counter(new)) is not None:
                new = count
            if not isinstance(new, Tensor):
                new = filled(old.dtype, old.shape, new)
            if stored_slot in decoded_as:
                encoding = encodings.of(parameter, stored_slot)
            else:
                encoding = Encoding(names.initializer_name(old_optimizer, parameter, stored_slot))
            yield encoding.name, encoding.encode(new, old.dtype)
    for name, old in old_optimizer.shared.items():
        if optimizer.shared[name]._blob is not old._blob:
            yield name, optimizer.shared[name]


def _choose_optimizer(checkpoint: Checkpoint) -> str | None:
    """Return the name of the one optimizer that the file gets. An average of weights is none."""
    candidates = [
        name
        for name, optimizer in checkpoint.optimizers.items()
        if optimizer.algorithm != AVERAGING
    ]
    return "main" if "main" in candidates else next(iter(candidates), None)


def _obstacle(optimizer: Optimizer) -> str | None:
    """Return why PopART can't store an optimizer, or None if it can."""
    if names.is_stored(optimizer):
        return None
    if optimizer.algorithm not in ALGORITHMS:
        return f"PopART has no {optimizer.algorithm or 'such algorithm'}"
    if optimizer.binding == "unbound" and any(optimizer.slots.values()):
        return f"it is unbound; {assumption('order')} supplies the weights' names"
    if ADVANCED in _stored_names(optimizer).values():
        with_settings = {
            parameter
            for group in optimizer.groups
            if all(key in group.hyperparameters for key in ADVANCING_SETTINGS)
            for parameter in group.parameters
        }
        if optimizer.slots.keys() - with_settings:
            settings = ", ".join(ADVANCING_SETTINGS)
            return f"advancing its momentum takes the hyperparameters {settings}"
    return None


def _stored_names(optimizer: Optimizer) -> dict[str, str]:
    """Return each slot's stored name. SGD gets PopART's default, unless the state came from it."""
    by_role: dict[str, str] = {}
    for stored_slot, meaning in algorithm_of(optimizer).slots.items():
        by_role.setdefault(str(meaning.role), stored_slot)
    defaults = {slot: by_role[role] for slot, role in optimizer.roles.items() if role in by_role}
    return {**defaults, **optimizer.variant.get(variant.STORED_AS, {})}


def _encode(
    name: str, optimizer: Optimizer, weights: Mapping[str, Tensor]
) -> tuple[Optimizer, list[Loss]]:
    """Return an optimizer as PopART stores it, and what is lost of it."""
    optimizer, losses = _without_other_tensors(name, optimizer)
    slots, slot_losses = _encode_slots(name, optimizer, weights)
    facts = {key: value for key, value in optimizer.variant.items() if key != variant.STORED_AS}
    facts |= {variant.FRAMEWORK: FRAMEWORK, variant.FIXED_SLOTS: True, variant.UNEXPLAINED: []}
    if (scaling := algorithm_of(optimizer).scaling) is not None:
        facts.setdefault(scaling, 1.0)
    stored = replace(optimizer, variant=facts, slots=slots, roles=names.stored_roles(slots))
    return stored, losses + slot_losses


def _encode_slots(
    name: str, optimizer: Optimizer, weights: Mapping[str, Tensor]
) -> tuple[dict[str, dict[str, Any]], list[Loss]]:
    """Return an optimizer's slots under their stored names, and those that have no place."""
    has_step, encodings = algorithm_of(optimizer).has_step, Encodings(optimizer, weights)
    stored_names = _stored_names(optimizer)
    came_from_popart = variant.STORED_AS in optimizer.variant
    with_nesterov = {
        parameter
        for group in optimizer.groups
        if group.hyperparameters.get("nesterov")
        for parameter in group.parameters
    }
    encoded: dict[str, dict[str, Any]] = {}
    losses = []
    for parameter, slots in optimizer.slots.items():
        stored: dict[str, Any] = {}
        for slot, value in slots.items():
            stored_slot = stored_names.get(slot)
            if slot == STEP and (count := as_counter(value)) is not None:
                stored[STEP] = filled(DType.FLOAT32, (), count) if has_step else count
            elif stored_slot and isinstance(value, Tensor) and value.dtype in _STATE_DTYPES:
                dtype = value.dtype
                if stored_slot == ADVANCED and parameter in weights:
                    # It also sums up gradients, which have their weight's dtype.
                    dtype = weights[parameter].dtype
                stored[stored_slot] = encodings.of(parameter, stored_slot).encode(value, dtype)
            elif not stored_slot and (came_from_popart or not _has_tensors(value)):
                stored[slot] = value
            elif value is not None:
                why = "is neither float32 nor float16" if stored_slot else "has no place in PopART"
                text = f"{slot_name(name, parameter, slot)!r}, which {why}"
                losses.append(of_optimizer(text, value))
        if parameter in with_nesterov and ADVANCED in stored:
            stored.setdefault(NESTEROV, filled(stored[ADVANCED].dtype, stored[ADVANCED].shape, 0))
        encoded[parameter] = stored
    return encoded, losses


def _without_other_tensors(name: str, optimizer: Optimizer) -> tuple[Optimizer, list[Loss]]:
    """Return an optimizer whose only tensors are slots and loss scales, and the others as lost."""
    groups, losses = [], []
    for group in optimizer.groups:
        settings = {key: _as_plain_number(value) for key, value in group.hyperparameters.items()}
        settings, with_tensors = _split_off_tensors(settings)
        groups.append(Group(group.parameters, settings))
        for key, value in with_tensors.items():
            losses.append(of_optimizer(_has_tensors_text("the hyperparameter", key), value))
    scales = names.loss_scales(optimizer)
    shared, with_tensors = _split_off_tensors(
        {key: value for key, value in optimizer.shared.items() if key not in scales}
    )
    for key, value in with_tensors.items():
        text = _has_tensors_text(f"in optimizer {name!r}, the shared", key)
        losses.append(of_optimizer(text, value))
    return replace(optimizer, groups=groups, shared=scales | shared), losses


def _as_plain_number(value: Any) -> Any:
    return value.numpy().item() if isinstance(value, Tensor) and value.size == 1 else value


def _split_off_tensors(tree: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the entries that fit into the manifest, and those that have tensors."""
    plain = {key: value for key, value in tree.items() if not _has_tensors(value)}
    return plain, {key: value for key, value in tree.items() if key not in plain}


def _has_tensors(value: Any) -> bool:
    # Arrays and long bytes are stored as tensors too, so the packing has to tell.
    return bool(Packing(Checkpoint(state={0: value}), Carrier(name=FRAMEWORK)).tensors)


def _has_tensors_text(what: str, key: Any) -> str:
    return f"{what} {path_text((key,))!r}, which has tensors"
