"""The names that PopART gives an optimizer's state, by which it is told from the weights."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model import variant
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.file_names import FILE_NAMES
from ckptfmt._model.flat import entries
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor

FRAMEWORK = "popart"
OPTIMIZER_NAME = "main"

# Slots as they are stored. Most are named after their prefix.
ADVANCED, STEP, NESTEROV = "Accl", "step", "nesterovGrad"
_STORED_ROLES = {ADVANCED: "advanced_momentum", NESTEROV: Role.GRADIENT, "Accum": Role.GRADIENT}

_STEP_PREFIX = "Step"
_SLOT = re.compile(
    r"(?P<prefix>Accl[123]?|Step|Accum|Counter|AcclInto(?:Reduce|Update)|AcclOutOfAcclUpdate)"
    r"___(?P<rest>.+)",
    re.DOTALL,
)
_LOSS_SCALE = "PreviousLossScaling_"
# Early releases name SGD's accumulator after the gradient. A variant fact records that.
_EARLY_INFIX = "Gradient___"


def is_state(name: str) -> bool:
    """Tell whether an initializer belongs to the optimizer."""
    return name.startswith(_LOSS_SCALE) or _SLOT.fullmatch(name) is not None


def is_stored(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer's slots are as a PopART file has them, and not yet decoded."""
    is_popart = variant.Variant.of(optimizer).framework == FRAMEWORK
    return is_popart and variant.UNEXPLAINED in optimizer.variant


def has_nesterov(optimizer: Optimizer) -> bool:
    return any(NESTEROV in slots for slots in optimizer.slots.values())


def stored_optimizer(tensors: Mapping[str, Tensor]) -> Optimizer | None:
    """Return the state among a model's tensors, as it is stored; None if there is none."""
    if not any(map(is_state, tensors)):
        return None
    matches = [match for match in map(_SLOT.fullmatch, tensors) if match]
    advanced = {match["rest"] for match in matches if match["prefix"] == ADVANCED}
    facts: dict[str, Any] = {
        variant.FRAMEWORK: FRAMEWORK,
        variant.FIXED_SLOTS: True,
        variant.SESSION_SETTINGS: True,
    }
    infix = ""
    if advanced and all(rest.startswith(_EARLY_INFIX) and rest not in tensors for rest in advanced):
        infix = facts[variant.NAME_INFIX] = _EARLY_INFIX
    facts[variant.UNEXPLAINED] = []

    slots: dict[str, dict[str, Tensor]] = {}
    for match in matches:
        slot, parameter = match["prefix"], match["rest"]
        if slot == _STEP_PREFIX:
            slot = STEP
        elif slot == ADVANCED:
            base = parameter.removesuffix(f"_{NESTEROV}")
            if base != parameter and base in advanced and parameter not in tensors:
                slot, parameter = NESTEROV, base
            parameter = parameter.removeprefix(infix)
        slots.setdefault(parameter, {})[slot] = tensors[match.string]
    # PopART appends its state in no useful order, so the weights' order goes first.
    slots = {name: slots[name] for name in tensors if name in slots} | slots
    steps = [as_counter(values[STEP]) for values in slots.values() if STEP in values]
    return Optimizer(
        variant=facts,
        groups=[Group(list(slots))],
        step=shared_counter(steps),
        slots=slots,
        roles=stored_roles(slots),
        shared={name: tensor for name, tensor in tensors.items() if name.startswith(_LOSS_SCALE)},
    )


def stored_roles(slots: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return the roles of those stored slots that mean the same under every algorithm."""
    present = {slot for values in slots.values() for slot in values}
    return {slot: role for slot, role in _STORED_ROLES.items() if slot in present}


def initializer_name(optimizer: Optimizer, parameter: str, stored_slot: str) -> str:
    infix = optimizer.variant.get(variant.NAME_INFIX, "")
    if stored_slot == ADVANCED:
        return f"{ADVANCED}___{infix}{parameter}"
    if stored_slot == NESTEROV:
        return f"{ADVANCED}___{infix}{parameter}_{NESTEROV}"
    prefix = _STEP_PREFIX if stored_slot == STEP else stored_slot
    return f"{prefix}___{parameter}"


def loss_scales(optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the loss scales among an optimizer's shared state, by their initializers' names."""
    return {
        key: value
        for key, value in optimizer.shared.items()
        if isinstance(key, str) and key.startswith(_LOSS_SCALE) and isinstance(value, Tensor)
    }


def with_file_names(
    checkpoint: Checkpoint, optimizer_name: str, stored_as: Mapping[str, str]
) -> Checkpoint:
    """Record the initializer of each of an optimizer's tensors, given each slot's stored name."""
    optimizer = checkpoint.optimizers[optimizer_name]
    scale_names = {tensor._identity: key for key, tensor in loss_scales(optimizer).items()}
    names = {}
    for entry in entries(checkpoint):
        if entry.part == "slot" and entry.optimizer == optimizer_name:
            stored_slot = stored_as.get(entry.slot, entry.slot)
            names[entry.name] = initializer_name(optimizer, entry.parameter, stored_slot)
        elif entry.tensor._identity in scale_names:
            names[entry.name] = scale_names[entry.tensor._identity]
    return replace(checkpoint, origin=Origin(FRAMEWORK, {FILE_NAMES: names}))
