"""Paddle's two files. The slots in one are named after variables, whose weights the other tells."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter, step_by_powers
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.optimizer import Group, Optimizer, is_name
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import FRAMEWORK, WEIGHT_DECAY
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.format import ReadResult

WEIGHTS_SUFFIX, OPTIMIZER_SUFFIX = ".pdparams", ".pdopt"
NAMES_KEY = "StructuredToParameterName@@"

_NAME = "paddle"
_SLICES_KEY = "UnpackBigParamInfor@@"
_MASTERS_KEY = "master_weights"
_BETAS = {"beta1": 0.9, "beta2": 0.999}
_ROLES = {
    "moment1": Role.FIRST_MOMENT,
    "moment2": Role.SECOND_MOMENT,
    "moment2_max": Role.MAX_SECOND_MOMENT,
    "velocity": Role.MOMENTUM,
    "master": Role.MASTER,
}
_SLOT = re.compile(
    r"(?P<owner>.+?)(_fp32_master_\d+)?"
    r"_(?P<slot>moment[12]?|moment2_max|velocity|beta[12]_pow_acc|momentum|mean_square|mean_grad"
    r"|inf_norm|_avg_squared_grad|_avg_squared_update)_\d+"
)


def to_checkpoint(model: Any, optimizer: Any, assumed: Assumptions) -> ReadResult:
    """Return the checkpoint in the contents of the two files, of which either may be empty."""
    if type(model) is not dict or type(optimizer) is not dict:
        raise InvalidFileError("a Paddle file has no state dict")
    if _SLICES_KEY in model or _SLICES_KEY in optimizer:
        raise UnsupportedError("Paddle cut its largest arrays up; save them with protocol=4")
    names = model.pop(NAMES_KEY, {})
    optimizer.pop(NAMES_KEY, None)
    weights = {key: t for key, value in model.items() if is_name(key) and (t := _tensor(value))}
    state = {key: value for key, value in model.items() if key not in weights}
    if type(names) is not dict or not all(map(is_name, names.values())):
        raise InvalidFileError("the Paddle file's table of names is damaged")
    # Of a tied weight's names, the first one counts.
    owners = {names[key]: key for key in reversed(weights) if key in names}
    weights = {
        key: weights[owners[names[key]]] if key in names else t for key, t in weights.items()
    }

    slots = _take_slots(optimizer, owners)
    optimizers = {"main": _optimizer(slots, weights, assumed)} if slots else {}
    checkpoint = Checkpoint(
        weights=weights,
        kinds=dict.fromkeys(slots, "parameter"),
        optimizers=optimizers,
        step=optimizers["main"].step if slots else None,
        state=state | optimizer,
        origin=Origin(_NAME),
    )
    return ReadResult(checkpoint)


def nested_checkpoint(tree: Any, assumed: Assumptions) -> ReadResult | None:
    """Return the checkpoint in a dict of state dicts, if they are Paddle's."""
    entries = tree.items() if type(tree) is dict else ()
    state_dicts = {key: value for key, value in entries if _variable_names(value)}
    if not state_dicts:
        return None
    optimizers = [key for key, value in state_dicts.items() if _has_slots(value)]
    models = [key for key in state_dicts if key not in optimizers]
    model = {
        f"{key}.{name}" if len(models) > 1 else name: value
        for key in models
        for name, value in state_dicts[key].items()
    }
    # Several optimizers stay state.
    optimizer = tree.pop(optimizers[0]) if len(optimizers) == 1 else {}
    checkpoint = to_checkpoint(
        {**model, NAMES_KEY: _variable_names(model)}, optimizer, assumed
    ).checkpoint
    rest = {key: value for key, value in tree.items() if key not in models}
    notes = (f"its {len(optimizers)} optimizers are kept as state",) if len(optimizers) > 1 else ()
    return ReadResult(replace(checkpoint, state={**checkpoint.state, **rest}), notes=notes)


def _variable_names(state_dict: Any) -> dict[Any, str]:
    """Return the names that come with the tensors of a nested state dict."""
    entries = state_dict.items() if type(state_dict) is dict else ()
    return {key: value[0] for key, value in entries if type(value) is list and _tensor(value)}


def _has_slots(state_dict: dict[Any, Any]) -> bool:
    return any(map(_SLOT.fullmatch, filter(is_name, state_dict)))


def _tensor(value: Any) -> Tensor | None:
    """Return an entry's tensor, which may come with its name. Paddle has bfloat16 as uint16."""
    match value:
        case [str(), Tensor() as tensor] | (Tensor() as tensor):
            is_bfloat16 = tensor.dtype == DType.UINT16
            return (
                Tensor._lazy(DType.BFLOAT16, tensor.shape, tensor._blob) if is_bfloat16 else tensor
            )
    return None


def _take_slots(saved: dict[Any, Any], owners: Mapping[str, str]) -> dict[str, dict[str, Tensor]]:
    slots: dict[str, dict[str, Tensor]] = {}
    for key in list(filter(is_name, saved)):
        match, tensor = _SLOT.fullmatch(key), _tensor(saved[key])
        if match and tensor:
            values = slots.setdefault(owners.get(match["owner"], match["owner"]), {})
            if values.setdefault(match["slot"], tensor) is tensor:
                del saved[key]
    masters = saved.get(_MASTERS_KEY)
    if type(masters) is dict and all(is_name(key) and _tensor(masters[key]) for key in masters):
        for owner, value in saved.pop(_MASTERS_KEY).items():
            if tensor := _tensor(value):
                slots.setdefault(owners.get(owner, owner), {})["master"] = tensor
    return slots


def _optimizer(
    slots: dict[str, dict[str, Tensor]], weights: Mapping[str, Tensor], assumed: Assumptions
) -> Optimizer:
    slot_names = {slot for values in slots.values() for slot in values}
    algorithm, step, variant = None, None, {FRAMEWORK: _NAME}
    if "moment1" in slot_names:
        algorithm = assumed.get("algorithm") or "adam"
        variant[WEIGHT_DECAY] = "unknown"
        betas = {key: assumed.number(key) or default for key, default in _BETAS.items()}
        step = shared_counter(
            step_by_powers((values.get(f"{key}_pow_acc"), beta) for key, beta in betas.items())
            for values in slots.values()
        )
    elif "velocity" in slot_names:
        algorithm = "sgd"
    return Optimizer(
        algorithm=algorithm,
        variant=variant,
        groups=[Group(list(slots))],
        step=step,
        slots=slots,
        roles={slot: role for slot, role in _ROLES.items() if slot in slot_names},
        binding="recorded" if slots.keys() <= weights.keys() else "unbound",
    )
