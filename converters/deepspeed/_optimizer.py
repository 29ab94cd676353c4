"""DeepSpeed's optimizer as one of torch's, with its masters as slots."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.algorithms import ROLES
from ckptfmt._frameworks.torch.optimizers import BY_ORDER, ParsedOptimizer, to_optimizer
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt.converters.deepspeed._partitions import Trained
from ckptfmt.converters.deepspeed.masters import checked

# The key of the shared state that has the slots which could not be cut.
PARTITIONS = "partitions"

_STEP, _CORRECTION, _DECOUPLED = "step", "bias_correction", "decoupled_weight_decay"
# The settings that tell LAMB and the 1-bit optimizers from FusedAdam and DeepSpeedCPUAdam.
_NOT_ADAM = {"max_grad_norm", "max_coeff", "min_coeff", "grad_averaging"}


def from_trained(
    trained: Trained,
    stored: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    config: Any,
    path: str,
) -> ParsedOptimizer:
    """Return the optimizer whose parameters' names are known.

    Args:
        stored: the weights that the model file has values for, by which the masters are checked.
    """
    names = [name for group in trained.groups for name in group["params"]]
    ids = {name: position for position, name in enumerate(names)}
    saved: dict[str, Any] = {
        "state": {ids[name]: slots for name, slots in trained.slots.items() if slots},
        "param_groups": [
            {**group, "params": [ids[n] for n in group["params"]], "param_names": group["params"]}
            for group in trained.groups
        ],
    }
    if trained.uncut:
        saved[PARTITIONS] = trained.uncut
    optimizer, layout, _ = from_state_dict(saved, weights, config)
    if trained.uncut:
        optimizer = replace(optimizer, algorithm=None)
    masters = [trained.masters[name] for name in names]
    optimizer = with_masters(optimizer, masters, weights)

    slots = dict(optimizer.slots)
    for name, master in zip(optimizer.parameters, masters, strict=True):
        if name in stored and name in slots:
            slots[name] = checked(slots[name], name, master, stored[name], path)
    optimizer = replace(optimizer, slots=slots)
    if trained.is_inferred:
        return ParsedOptimizer(replace(optimizer, binding="inferred"), layout, (BY_ORDER,))
    return ParsedOptimizer(optimizer, layout, ())


def from_state_dict(
    saved: Mapping[str, Any], weights: Mapping[str, Tensor], config: Any
) -> ParsedOptimizer:
    """Read a state dict whose ids are positions, with DeepSpeed's own Adam spelt as torch's."""
    state = {id: dict(slots) for id, slots in saved["state"].items()}
    groups = [_as_torch_group(group, state, config) for group in saved["param_groups"]]
    parsed = to_optimizer({**saved, "state": state, "param_groups": groups}, {"": weights})
    optimizer = parsed.optimizer
    if any(_CORRECTION in group for group in groups):  # It only looks like torch's Adam.
        optimizer = replace(optimizer, algorithm=None)
    if optimizer.algorithm is None:  # Whatever it is, these are its moments.
        slot_names = {slot for slots in state.values() for slot in slots}
        roles = {slot: role for slot, role in ROLES["adam"].items() if slot in slot_names}
        optimizer = replace(optimizer, roles=roles if len(roles) > 1 else {})
    return parsed._replace(optimizer=optimizer)


def _as_torch_group(saved: Mapping[str, Any], state: dict[Any, Any], config: Any) -> dict[str, Any]:
    """Return a group as torch would have it, and move its count into the slots in `state`."""
    group = dict(saved)
    is_deepspeeds_adam = group.get(_CORRECTION) is True and not _NOT_ADAM & group.keys()
    if is_deepspeeds_adam or group.keys() <= {"params", "param_names", _STEP}:
        # Older releases count in the group. Newer ones leave a 0 there, and count in the slots.
        group_step = group.pop(_STEP, None)
        for slots in (state[id] for id in group["params"] if state.get(id)):
            step = slots.get(_STEP, group_step)
            if type(step) is int and as_counter(float(step)) is not None:
                slots[_STEP] = filled(DType.FLOAT32 if step < 2**24 else DType.FLOAT64, (), step)
    if is_deepspeeds_adam:
        del group[_CORRECTION]
        group["amsgrad"] = False  # Neither of its kernels looks at this setting.
    if "amsgrad" in group and (is_decoupled := _is_decoupled(config)) is not None:
        group.setdefault(_DECOUPLED, is_decoupled)
    return group


def _is_decoupled(config: Any) -> bool | None:
    """Tell whether the configured Adam is AdamW; None if the program made the optimizer itself."""
    section = config.get("optimizer") if isinstance(config, dict) else None
    if not isinstance(section, dict):
        return None
    match str(section.get("type")).lower():
        case "adamw":
            return True
        case "adam":
            return bool((section.get("params") or {}).get("adam_w_mode", True))
    return None


def with_masters(
    optimizer: Optimizer, masters: list[Tensor], weights: Mapping[str, Tensor]
) -> Optimizer:
    """Give each parameter its master as a slot, unless that is just the weight again."""
    slot = Namer({slot for slots in optimizer.slots.values() for slot in slots}).claim("master")
    slots, roles = dict(optimizer.slots), dict(optimizer.roles)
    for name, master in zip(optimizer.parameters, masters, strict=True):
        if name not in weights or weights[name].dtype != master.dtype:
            slots[name] = {**slots.get(name, {}), slot: master._tagged(())}
            roles[slot] = Role.MASTER
    return replace(optimizer, slots=slots, roles=roles)
