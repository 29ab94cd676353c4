"""Giving a source's weights the target's dtypes, where that loses nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.quantization import quantized_parts
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.findings import Assignment, Finding, Note
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.report import counted
from ckptfmt._model.roles import Role, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._publishing.evaluation import with_masters


def widens(narrow: DType, wide: DType) -> bool:
    """Tell whether a wider type of the same kind has every value of a narrow one."""
    if narrow.kind != wide.kind or narrow.bits >= wide.bits:
        return False
    if narrow.kind == "int":
        return narrow.startswith("u") or not wide.startswith("u")
    # The type that is only an exponent has more range than float16.
    return wide.bits >= 16 and (narrow, wide) != (DType.FLOAT8_E8M0FNU, DType.FLOAT16)


def widened(
    target: Checkpoint, source: Checkpoint, feeds: Mapping[str, str]
) -> tuple[Checkpoint, list[Finding]]:
    """Return the source with wider weights where the target's are, and with slots to match.

    Args:
        feeds: the name of a source's weight → that of the target's weight that it is to fill.
    """
    dtypes = {
        name: target.weights[place].dtype
        for name, place in feeds.items()
        if widens(source.weights[name].dtype, target.weights[place].dtype)
    }
    if dtypes:  # Codes mean nothing without their scales, and the other way round.
        source_parts, target_parts = map(quantized_parts, (source.weights, target.weights))
        dtypes = {
            name: dtype
            for name, dtype in dtypes.items()
            if name not in source_parts and feeds[name] not in target_parts
        }
    if not dtypes:
        return source, []

    masters = _masters(source, dtypes)
    precise = with_masters(source, DType.FLOAT64).weights if masters else {}
    wide: dict[object, Tensor] = {}  # By identity, so that ties stay.
    for name in sorted(dtypes, key=lambda name: name not in masters):
        values = precise[name] if name in masters else source.weights[name]
        wide.setdefault(source.weights[name]._identity, cast(values, dtypes[name], name))
    weights = {name: wide.get(tensor._identity, tensor) for name, tensor in source.weights.items()}
    optimizers = {
        name: _with_wide_slots(optimizer, source, dtypes)
        for name, optimizer in source.optimizers.items()
    }
    note = f"widened {counted(len(dtypes), 'weight')} to the target's dtype"
    if masters:
        note += f", {len(masters)} of them from a master copy"
    findings: list[Finding] = [Assignment(feeds[name], slot) for name, slot in masters.items()]
    return replace(source, weights=weights, optimizers=optimizers), [*findings, Note(note)]


def _masters(source: Checkpoint, dtypes: Mapping[str, DType]) -> dict[str, str]:
    """Return each weight that has a master copy in its new dtype → that slot's flat name."""
    return {
        parameter: slot_name(name, parameter, slot)
        for name, optimizer in source.optimizers.items()
        for parameter in dtypes
        for slot, value in optimizer.slots.get(parameter, {}).items()
        if role_of(optimizer, slot) == Role.MASTER
        and type(value) is Tensor
        and (value.dtype, value.shape) == (dtypes[parameter], source.weights[parameter].shape)
    }


def _with_wide_slots(
    optimizer: Optimizer, source: Checkpoint, dtypes: Mapping[str, DType]
) -> Optimizer:
    """Widen the slots that had their weight's dtype, as an optimizer's kernels need them to."""

    def wide(parameter: str, value: Any) -> Any:
        if parameter not in dtypes or type(value) is not Tensor:
            return value
        if value.dtype != source.weights[parameter].dtype:
            return value
        return cast(value, dtypes[parameter], parameter)._tagged(value._tags)

    slots = {
        parameter: {slot: wide(parameter, value) for slot, value in values.items()}
        for parameter, values in optimizer.slots.items()
    }
    return replace(optimizer, slots=slots)
