"""From any optimizer's slots to the state that PopART stores."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.file_names import FILE_NAMES
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import AVERAGING
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import path_text
from ckptfmt._model.variant import FIXED_SLOTS, UNEXPLAINED
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt.converters.onnx.popart import names as _names
from ckptfmt.converters.onnx.popart.algorithms import ALGORITHMS, STORED_AS
from ckptfmt.converters.onnx.popart.arithmetic import ADVANCING, Encoding, Encodings, is_read_from
from ckptfmt.converters.onnx.popart.names import ADVANCED, FRAMEWORK, STEP, STORED_ROLES

_STATE_DTYPES = (DType.FLOAT32, DType.FLOAT16)


def packed(
    checkpoint: Checkpoint, carrier: Carrier, lose: Callable[[list[str | Loss]], None]
) -> Packing:
    """Weights and accumulators alone are tensors, since PopART refuses any that it doesn't know."""
    lost: list[str | Loss] = []
    trainers = [n for n, own in checkpoint.optimizers.items() if own.algorithm != AVERAGING]
    chosen = "main" if "main" in trainers else next(iter(trainers), None)
    optimizers = {}
    for name, optimizer in checkpoint.optimizers.items():
        obstacle = _obstacle(optimizer) if name == chosen else "a file holds one optimizer"
        if obstacle:
            lost.append(of_optimizer(f"optimizer {name!r}: {obstacle}", optimizer))
        else:
            optimizers[name] = _stored(name, optimizer, checkpoint.weights, lost)
    state = _plain(checkpoint.state, "state", lost, is_state=True)
    lose(lost)
    checkpoint = replace(checkpoint, optimizers=optimizers, state=state, origin=None)
    for name in optimizers:
        checkpoint = _names.with_file_names(checkpoint, name, {})
    names = layout_of(checkpoint, FRAMEWORK).get(FILE_NAMES, {})
    return Packing(checkpoint, replace(carrier, key=lambda n: carrier.key(names.get(n, n))))


def changes(tensors: Mapping[str, Tensor], checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """The new values of those of a model's accumulators that a reset has changed."""
    old = _names.gathered(tensors)
    if old is None:
        return
    new = checkpoint.optimizers["main"]
    slot_of = {stored: slot for slot, stored in new.variant.get(STORED_AS, {}).items()}
    encodings = Encodings(new, checkpoint.weights)
    for parameter, own in old.slots.items():
        for stored, before in own.items():
            # Pending gradients may be gone, and then none has been summed up.
            value = new.slots.get(parameter, {}).get(slot_of.get(stored, stored), 0)
            if isinstance(value, Tensor) and is_read_from(value, before):
                continue
            if stored == STEP and as_counter(value) is not None:
                value = as_counter(value)
            if not isinstance(value, Tensor):
                value = filled(before.dtype, before.shape, value or 0)
            encoding = Encoding(_names.initializer_name(old, parameter, stored))
            if stored in slot_of:
                encoding = encodings.of(parameter, stored)
            yield encoding.name, encoding.encode(value, before.dtype)
    for key, before in old.shared.items():
        if new.shared[key]._blob is not before._blob:
            yield key, new.shared[key]


def _obstacle(optimizer: Optimizer) -> str | None:
    if _names.is_stored(optimizer):
        return None
    if optimizer.algorithm not in ALGORITHMS:
        return f"PopART has no {optimizer.algorithm or 'such algorithm'}"
    if optimizer.binding == "unbound" and any(optimizer.slots.values()):
        return "it is unbound; `ckptfmt.load(path).bind(names)` supplies the weights' names"
    if ADVANCED in _stored_names(optimizer).values():
        groups = [g for g in optimizer.groups if g.hyperparameters.keys() >= set(ADVANCING)]
        if optimizer.slots.keys() - {name for group in groups for name in group.parameters}:
            return f"advancing its momentum takes the hyperparameters {', '.join(ADVANCING)}"
    return None


def _stored_names(optimizer: Optimizer) -> Mapping[str, str]:
    """Slot → its stored name. For SGD that is PopART's default, unless the state came from it."""
    if _names.is_stored(optimizer):
        return {}
    slots = ALGORITHMS[optimizer.algorithm or ""].slots
    by_role = {str(slot.role): stored for stored, slot in reversed(list(slots.items()))}
    usual = {slot: by_role[role] for slot, role in optimizer.roles.items() if role in by_role}
    return {**usual, **optimizer.variant.get(STORED_AS, {})}


def _stored(
    name: str, optimizer: Optimizer, weights: Mapping[str, Tensor], lost: list[str | Loss]
) -> Optimizer:
    if _names.is_stored(optimizer):
        return optimizer
    algorithm = ALGORITHMS[optimizer.algorithm or ""]
    stored_names, is_ours = _stored_names(optimizer), STORED_AS in optimizer.variant
    variant = {key: value for key, value in optimizer.variant.items() if key != STORED_AS}
    variant |= {"framework": FRAMEWORK, FIXED_SLOTS: True, UNEXPLAINED: []}
    if algorithm.scaling:
        variant.setdefault(algorithm.scaling, 1.0)
    scales = _names.loss_scales(optimizer)
    others = {key: value for key, value in optimizer.shared.items() if key not in scales}
    optimizer = replace(
        optimizer,
        variant=variant,
        groups=[_plain_group(group, lost) for group in optimizer.groups],
        shared=scales | _plain(others, f"in optimizer {name!r}, the shared", lost),
    )
    encodings = Encodings(optimizer, weights)
    nesterov = {
        p for g in optimizer.groups if g.hyperparameters.get("nesterov") for p in g.parameters
    }
    slots: dict[str, dict[str, Any]] = {}
    for parameter, own in optimizer.slots.items():
        kept = slots[parameter] = {}
        for slot, value in own.items():
            stored = stored_names.get(slot)
            if slot == STEP and (count := as_counter(value)) is not None:
                kept[STEP] = filled(DType.FLOAT32, (), count) if algorithm.has_step else count
            elif stored and isinstance(value, Tensor) and value.dtype in _STATE_DTYPES:
                # The advanced accumulator also sums up gradients, which have their weight's dtype.
                like = weights.get(parameter, value) if stored == ADVANCED else value
                kept[stored] = encodings.of(parameter, stored).encode(value, like.dtype)
            elif not stored and (is_ours or not _has_tensors(value)):
                kept[slot] = value
            elif value is not None:
                reason = "is neither float32 nor float16" if stored else "has no place in PopART"
                flat = slot_name(name, parameter, slot)
                lost.append(of_optimizer(f"{flat!r}, which {reason}", value))
        if parameter in nesterov and ADVANCED in kept:
            kept.setdefault(_names.NESTEROV, filled(kept[ADVANCED].dtype, kept[ADVANCED].shape, 0))
    roles = {s: r for s, r in STORED_ROLES.items() if any(s in own for own in slots.values())}
    return replace(optimizer, slots=slots, roles=roles)


def _plain_group(group: Group, lost: list[str | Loss]) -> Group:
    settings = {
        key: value.numpy().item() if isinstance(value, Tensor) and value.size == 1 else value
        for key, value in group.hyperparameters.items()
    }
    return Group(group.parameters, _plain(settings, "the hyperparameter", lost))


def _plain(
    tree: Mapping[Any, Any], what: str, lost: list[str | Loss], *, is_state: bool = False
) -> dict[Any, Any]:
    """The entries that fit into the manifest."""
    plain = {key: value for key, value in tree.items() if not _has_tensors(value)}
    for key, value in tree.items():
        if key not in plain:
            text = f"{what} {path_text((key,))!r}, which has tensors"
            lost.append(text if is_state else of_optimizer(text, value))
    return plain


def _has_tensors(value: Any) -> bool:
    """Arrays and long bytes are stored as tensors too, so the packing has to tell."""
    return bool(Packing(Checkpoint(state={0: value}), Carrier(name=FRAMEWORK)).tensors)
