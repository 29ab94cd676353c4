"""From the variables of a Saver to a Checkpoint. Only their names tell what they are."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckptfmt._frameworks.tensorflow import NAME
from ckptfmt._frameworks.tensorflow.algorithms import AVERAGE_SUFFIX, BERT_SLOTS, NUMBERED_SLOTS
from ckptfmt._frameworks.tensorflow.optimizers import Slots, v1_optimizer
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.format import ReadResult

_SLOT = re.compile(
    rf"(?P<owner>.+)/(?P<slot>(?P<maker>{'|'.join(NUMBERED_SLOTS)})(_\d+)?"
    rf"|{'|'.join(BERT_SLOTS)}|{AVERAGE_SUFFIX})"
)
_POWER = re.compile(r"(.*/)?(?P<name>beta[12]_power)(_\d+)?")
_BERT = "bert"


def to_checkpoint(
    tensors: Mapping[str, Tensor], strings: Mapping[str, Any], assumed: Assumptions
) -> ReadResult:
    """Sort variables into weights, optimizers, the step and state."""
    weights, slots_by_maker = _take_slots(tensors)
    counters = [name for name in weights if name.rpartition("/")[2] == "global_step"]
    step = as_counter(weights[counters[0]]) if len(counters) == 1 else None
    if step is not None:
        del weights[counters[0]]
    powers = {name: weights.pop(name) for name in list(weights) if _POWER.fullmatch(name)}

    averages = slots_by_maker.pop(AVERAGE_SUFFIX, None)
    # Several Adams share their slots' names. Each may have made any share of the steps.
    is_lone = len(slots_by_maker) == 1 and len(powers) <= 2
    optimizers, notes = {}, []
    for maker, slots in slots_by_maker.items():
        algorithm, slots = _with_slot_names(maker, slots)
        shared = {}
        if maker == "Adam" and len(powers) == 2:
            shared = {_POWER.sub(r"\g<name>", name): powers.pop(name) for name in list(powers)}
        name = "main" if len(slots_by_maker) == 1 else maker.lower()
        optimizers[name] = v1_optimizer(
            algorithm, slots, shared, step if is_lone else None, assumed
        )
        if algorithm is not None:
            notes.append(f"optimizer {name!r} is taken to be {algorithm}, by its slots' names")
    if step is None:
        step = shared_counter(optimizer.step for optimizer in optimizers.values())
    kinds = {name: "parameter" for optimizer in optimizers.values() for name in optimizer.slots}
    if averages:
        optimizers[AVERAGING] = _averaging(averages)
    checkpoint = Checkpoint(
        weights=weights,
        kinds=kinds,
        optimizers=optimizers,
        step=step,
        state={**powers, **strings},
        origin=Origin(NAME),
    )
    return ReadResult(checkpoint, binding_notes=tuple(notes))


def _take_slots(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Slots]]:
    """Return the variables that are no slots, and the slots by the name of what made them."""
    matches = {name: _SLOT.fullmatch(name) for name in tensors}
    owners = {name: tensor for name, tensor in tensors.items() if matches[name] is None}
    others = {}
    slots_by_maker: dict[str, Slots] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = matches[name]
        owner = match and _owner(match["owner"], tensor, owners)
        if match and owner:
            maker = match["maker"] or (_BERT if match["slot"] in BERT_SLOTS else AVERAGE_SUFFIX)
            slots = slots_by_maker[maker].setdefault(owner, {})
            if match["slot"] not in slots:
                slots[match["slot"]] = tensor
                continue
        others[name] = tensor
    return others, slots_by_maker


def _owner(name: str, slot: Tensor, owners: Mapping[str, Tensor]) -> str | None:
    """Return the variable that a slot is named after. The optimizer's scopes may precede that."""
    for _ in range(limits.NESTING):
        if name in owners:
            return name if owners[name].shape == slot.shape else None
        name = name.partition("/")[2]
    return None


def _with_slot_names(maker: str, slots: Slots) -> tuple[str | None, Slots]:
    """Return the algorithm, and the slots under the names that it has for them, if they fit it."""
    algorithm, choices = NUMBERED_SLOTS.get(maker, (None, []))
    for slot_names in choices:
        suffixes = [maker, *(f"{maker}_{number}" for number in range(1, len(slot_names)))]
        names = dict(zip(suffixes, slot_names, strict=True))
        if all(values.keys() == names.keys() for values in slots.values()):
            return algorithm, {
                owner: {names[suffix]: tensor for suffix, tensor in values.items()}
                for owner, values in slots.items()
            }
    return None, slots


def _averaging(averages: Slots) -> Optimizer:
    slot = Role.AVERAGE.value
    slots = {owner: {slot: values[AVERAGE_SUFFIX]} for owner, values in averages.items()}
    return Optimizer(algorithm=AVERAGING, slots=slots, roles={slot: Role.AVERAGE})
