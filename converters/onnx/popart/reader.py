"""From the state that PopART stores to slots that mean the same in any framework.

PopART saves neither its algorithm nor its settings, so the user supplies them as assumptions.
What a manifest has recorded goes before an assumption, which may be meant for another file.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import STORED_AS, UNEXPLAINED, what_to_assume
from ckptfmt._storage.assumptions import Assumptions, as_number
from ckptfmt.converters.onnx.popart import names
from ckptfmt.converters.onnx.popart.algorithms import (
    ACCUMULATORS,
    ADVANCING_ALGORITHM,
    ALGORITHMS,
    LOSS_SCALING,
    Algorithm,
    algorithm_of,
)
from ckptfmt.converters.onnx.popart.encodings import ADVANCING_SETTINGS, Encodings, saved_loss_scale
from ckptfmt.converters.onnx.popart.names import ADVANCED, STEP

_SCALED_STATE = "scaled_state"


def separate_optimizer(checkpoint: Checkpoint) -> Checkpoint:
    """Move PopART's state, as it is stored, from among a model's weights to an optimizer."""
    optimizer = names.stored_optimizer(checkpoint.weights)
    if optimizer is None:
        return checkpoint
    weights = {
        name: tensor for name, tensor in checkpoint.weights.items() if not names.is_state(name)
    }
    optimizers = {names.OPTIMIZER_NAME: optimizer}
    return replace(checkpoint, weights=weights, optimizers=optimizers, step=optimizer.step)


def decode_optimizers(
    checkpoint: Checkpoint, assumed: Assumptions
) -> tuple[Checkpoint, tuple[str, ...]]:
    """Give stored state its true values if enough is known, and otherwise leave it as it is.

    Returns:
        The checkpoint, and notes on what is still to be assumed.
    """
    notes = []
    for name, stored in checkpoint.optimizers.items():
        if not names.is_stored(stored):
            continue
        optimizer = _with_assumptions(stored, assumed)
        if needed := what_to_assume(optimizer):
            notes.append(f"PopART's accumulators are kept as stored; to read them, pass {needed}")
        else:
            optimizer = _decode(optimizer, checkpoint.weights)
        checkpoint = replace(checkpoint, optimizers={**checkpoint.optimizers, name: optimizer})
        checkpoint = names.with_file_names(checkpoint, name, optimizer.variant.get(STORED_AS, {}))
    return checkpoint, tuple(dict.fromkeys(notes))


def _decode(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> Optimizer:
    """Give the slots of a fully explained optimizer their true values and torch's names."""
    algorithm, encodings = algorithm_of(optimizer), Encodings(optimizer, weights)
    roles = {slot: role for slot, role in optimizer.roles.items() if slot not in ACCUMULATORS}
    slots: dict[str, dict[str, Any]] = {}
    stored_as = {}
    for parameter, stored_values in optimizer.slots.items():
        slots[parameter] = {STEP: 0} if algorithm.needs_idle_step else {}
        for stored_slot, value in stored_values.items():
            slot = algorithm.slots.get(stored_slot)
            if slot is not None and isinstance(value, Tensor):
                slots[parameter][slot.name] = encodings.of(parameter, stored_slot).decode(value)
                roles[slot.name] = slot.role
                stored_as[slot.name] = stored_slot
            else:
                slots[parameter][stored_slot] = value
    variant = {key: value for key, value in optimizer.variant.items() if key != UNEXPLAINED}
    return replace(optimizer, slots=slots, roles=roles, variant=variant | {STORED_AS: stored_as})


def _with_assumptions(optimizer: Optimizer, assumed: Assumptions) -> Optimizer:
    """Return stored state with what is assumed of it, and with the list of what still must be."""
    stored_slots = {
        slot
        for values in optimizer.slots.values()
        for slot, value in values.items()
        if (slot in ACCUMULATORS or slot == STEP) and isinstance(value, Tensor)
    }
    name = _algorithm_name(optimizer, stored_slots, assumed)
    if name is None:
        return replace(optimizer, variant={**optimizer.variant, UNEXPLAINED: ["algorithm"]})
    algorithm = ALGORITHMS[name]
    evident = _evident_settings(optimizer, algorithm, stored_slots)
    groups = _groups(optimizer, algorithm, evident, assumed)
    unexplained = [
        key
        for key in _needed_settings(algorithm, stored_slots)
        if any(key not in group.hyperparameters for group in groups)
    ]
    variant = {**algorithm.variant, **optimizer.variant}
    if algorithm.scaling is not None:
        scale, missing_keys = _scale(optimizer, algorithm.scaling, assumed)
        unexplained += missing_keys
        if scale is not None:
            variant[algorithm.scaling] = scale
    variant[UNEXPLAINED] = unexplained
    return replace(optimizer, algorithm=name, groups=groups, variant=variant)


def _algorithm_name(
    optimizer: Optimizer, stored_slots: set[str], assumed: Assumptions
) -> str | None:
    """Return the algorithm that is recorded, assumed or implied; None if it is unknown."""
    given = assumed.get("algorithm")
    if optimizer.algorithm in ALGORITHMS:
        return optimizer.algorithm
    if given is None:
        return ADVANCING_ALGORITHM if stored_slots == {ADVANCED} else None
    fitting = [name for name, algorithm in ALGORITHMS.items() if algorithm.fits(stored_slots)]
    if str(given).lower() not in fitting:
        alternatives = quote_names(fitting, 20) if fitting else "no algorithm of PopART"
        raise UsageError(
            f"the assumed algorithm {given!r} doesn't go with the slots "
            f"{quote_names(sorted(stored_slots))}; they fit {alternatives}"
        )
    return str(given).lower()


def _needed_settings(algorithm: Algorithm, stored_slots: set[str]) -> Sequence[str]:
    """Return the hyperparameters without which the stored slots can't be used elsewhere."""
    if ADVANCED in stored_slots:
        return ADVANCING_SETTINGS
    return ("momentum",) if _has_momentum(algorithm, stored_slots) else ()


def _has_momentum(algorithm: Algorithm, stored_slots: set[str]) -> bool:
    return any(algorithm.slots[slot].role == Role.MOMENTUM for slot in stored_slots - {STEP})


def _evident_settings(
    optimizer: Optimizer, algorithm: Algorithm, stored_slots: set[str]
) -> dict[str, Any]:
    """Return the hyperparameters that show in which slots there are."""
    settings: dict[str, Any] = {}
    if ADVANCED in stored_slots:
        settings["nesterov"] = names.has_nesterov(optimizer)
    elif algorithm.centered_by is not None:
        settings["centered"] = algorithm.centered_by in stored_slots
        if not _has_momentum(algorithm, stored_slots):
            settings["momentum"] = 0.0
    return settings


def _groups(
    optimizer: Optimizer, algorithm: Algorithm, evident: dict[str, Any], assumed: Assumptions
) -> list[Group]:
    """Return the groups with their settings, each split where its parameters differ in one."""
    given = {
        key: _per_parameter(key, assumed.get(key), optimizer.parameters)
        for key in ("lr", *algorithm.hyperparameters, "weight_decay")
    }
    groups = []
    for group in optimizer.groups:
        parameters_with: dict[tuple[tuple[str, float], ...], list[str]] = {}
        for name in group.parameters:
            settings = tuple((key, values[name]) for key, values in given.items() if name in values)
            parameters_with.setdefault(settings, []).append(name)
        for settings, parameters in parameters_with.items():
            hyperparameters = {**_join_betas(dict(settings)), **evident, **group.hyperparameters}
            groups.append(Group(parameters, hyperparameters))
    return groups


def _join_betas(settings: Mapping[str, float]) -> dict[str, Any]:
    """Return the settings with beta1 and beta2 as torch's pair."""
    joined: dict[str, Any] = dict(settings)
    betas = tuple(joined.pop(key) for key in ("beta1", "beta2") if key in settings)
    if len(betas) == 1:
        raise UsageError("beta1 and beta2 must be assumed together")
    if betas:
        joined["betas"] = betas
    return joined


def _per_parameter(key: str, given: Any, parameters: Sequence[str]) -> dict[str, float]:
    """Return each parameter's value of a setting.

    `given` is a number, or a list such as "0.01,*.bias:0", in which the last match holds.
    """
    values: dict[str, float] = {}
    if given is None:
        return values
    for item in str(given).split(","):
        pattern, _, number = item.strip().rpartition(":")
        matching = parameters
        if pattern:
            matching = [
                name for name in parameters if name == pattern or fnmatchcase(name, pattern)
            ]
            if not matching:
                raise UsageError(
                    f"in the assumed {key}, {pattern!r} matches none of {quote_names(parameters)}"
                )
        values |= dict.fromkeys(matching, _finite_number(key, number))
    return values


def _scale(optimizer: Optimizer, key: str, assumed: Assumptions) -> tuple[float | None, list[str]]:
    """Return the factor in the stored slots, or else None and the key that must be assumed."""
    # Every key is asked for before any return, so that giving it is never an error.
    assumed.get(LOSS_SCALING)
    given = assumed.get(key)
    # Loss scaling is undone before it reaches the slots, except by an option of Adam's.
    is_scaled = assumed.flag(_SCALED_STATE) if key == LOSS_SCALING else True
    if recorded := saved_loss_scale(optimizer) or optimizer.variant.get(key):
        return float(recorded), []
    if is_scaled is None:
        return None, [_SCALED_STATE]
    if not is_scaled:
        return 1.0, []
    if given is None:
        return None, [key]
    scale = _finite_number(key, given)
    if scale <= 0:
        raise UsageError(f"the assumed {key} must be above 0")
    return scale, []


def _finite_number(key: str, given: Any) -> float:
    value = as_number(key, given)
    if not math.isfinite(value):
        raise UsageError(f"the assumed {key} must be finite")
    return value
