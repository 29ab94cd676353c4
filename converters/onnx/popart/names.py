"""Telling an optimizer's state from the weights by name, and naming it again."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.file_names import FILE_NAMES
from ckptfmt._model.flat import entries
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import FIXED_SLOTS, SESSION_SETTINGS, UNEXPLAINED

FRAMEWORK = "popart"

# Slots as they are stored. Most are named after their prefix.
ADVANCED, STEP, NESTEROV = "Accl", "step", "nesterovGrad"
STORED_ROLES = {ADVANCED: "advanced_momentum", NESTEROV: Role.GRADIENT, "Accum": Role.GRADIENT}

_SLOT = re.compile(
    r"(Accl[123]?|Step|Accum|Counter|AcclInto(?:Reduce|Update)|AcclOutOfAcclUpdate)___(.+)", re.S
)
_LOSS_SCALE = "PreviousLossScaling_"
# Early releases name SGD's accumulator after the gradient.
_INFIX, _EARLY_INFIX = "accl_infix", "Gradient___"


def is_state(name: str) -> bool:
    return name.startswith(_LOSS_SCALE) or bool(_SLOT.fullmatch(name))


def is_stored(optimizer: Optimizer) -> bool:
    """Whether its slots are as a PopART file has them."""
    return optimizer.variant.get("framework") == FRAMEWORK and UNEXPLAINED in optimizer.variant


def has_nesterov(optimizer: Optimizer) -> bool:
    return any(NESTEROV in own for own in optimizer.slots.values())


def gathered(tensors: Mapping[str, Tensor]) -> Optimizer | None:
    """The state among a model's tensors, as it is stored."""
    if not any(map(is_state, tensors)):
        return None
    found = [(m[1], m[2], tensors[m[0]]) for m in map(_SLOT.fullmatch, tensors) if m]
    advanced = {rest for prefix, rest, _ in found if prefix == ADVANCED}
    variant: dict[str, Any] = {"framework": FRAMEWORK, FIXED_SLOTS: True, SESSION_SETTINGS: True}
    if advanced and all(n.startswith(_EARLY_INFIX) and n not in tensors for n in advanced):
        variant[_INFIX] = _EARLY_INFIX
    slots: dict[str, dict[str, Tensor]] = {}
    for slot, parameter, tensor in found:
        if slot == ADVANCED:
            owner = parameter.removesuffix(f"_{NESTEROV}")
            if owner != parameter and owner in advanced and parameter not in tensors:
                slot, parameter = NESTEROV, owner
            parameter = parameter.removeprefix(variant.get(_INFIX, ""))
        slots.setdefault(parameter, {})[STEP if slot == "Step" else slot] = tensor
    # PopART appends its state in no useful order.
    slots = {name: slots[name] for name in tensors if name in slots} | slots
    return Optimizer(
        variant={**variant, UNEXPLAINED: []},
        groups=[Group(list(slots))],
        step=shared_counter(as_counter(own[STEP]) for own in slots.values() if STEP in own),
        slots=slots,
        roles={s: r for s, r in STORED_ROLES.items() if any(s in own for own in slots.values())},
        shared={name: tensor for name, tensor in tensors.items() if name.startswith(_LOSS_SCALE)},
    )


def initializer_name(optimizer: Optimizer, parameter: str, stored_slot: str) -> str:
    if stored_slot in (ADVANCED, NESTEROV):
        ending = f"_{NESTEROV}" if stored_slot == NESTEROV else ""
        return f"{ADVANCED}___{optimizer.variant.get(_INFIX, '')}{parameter}{ending}"
    return f"{'Step' if stored_slot == STEP else stored_slot}___{parameter}"


def loss_scales(optimizer: Optimizer) -> dict[str, Tensor]:
    return {
        key: value
        for key, value in optimizer.shared.items()
        if isinstance(key, str) and key.startswith(_LOSS_SCALE) and isinstance(value, Tensor)
    }


def with_file_names(checkpoint: Checkpoint, name: str, stored: Mapping[str, str]) -> Checkpoint:
    """Record the initializer of each of an optimizer's tensors, given each slot's stored name."""
    optimizer = checkpoint.optimizers[name]
    scales = {tensor._identity: key for key, tensor in loss_scales(optimizer).items()}
    names = {}
    for entry in entries(checkpoint):
        if entry.part == "slot" and entry.optimizer == name:
            slot = stored.get(entry.slot, entry.slot)
            names[entry.name] = initializer_name(optimizer, entry.parameter, slot)
        elif entry.tensor._identity in scales:
            names[entry.name] = scales[entry.tensor._identity]
    return replace(checkpoint, origin=Origin(FRAMEWORK, {FILE_NAMES: names}))
