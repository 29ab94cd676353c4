"""The weights to evaluate, where an optimizer has better ones than those that the model holds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ckptfmt._model.arithmetic import cast, rounded
from ckptfmt._model.blob import Generated, bytes_of
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.roles import Role, role_of
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._optimizers.order import how_to_bind


def with_masters(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    """Give each weight that `dtype` would widen the further digits that its master copy has."""
    precise = {}
    for optimizer in checkpoint.optimizers.values():
        for name, master in _slots_with_role(optimizer, Role.MASTER).items():
            weight = checkpoint.weights.get(name)
            if weight is None or weight.shape != master.shape or weight.dtype.kind != "float":
                continue
            if master.dtype.kind == "float" and weight.dtype.bits < min(
                dtype.bits, master.dtype.bits
            ):
                compute = partial(_master_where_current, dtype=weight.dtype)
                precise[name] = _elementwise(name, master.dtype, compute, weight, master)
    return _with_weights(checkpoint, precise)


def _master_where_current(weight: Array, master: Array, dtype: DType) -> Array:
    """Return the master's values, except where the weight has been changed without it."""
    return np.where(master.astype(dtype.numpy()).astype(weight.dtype) == weight, master, weight)


def with_averages(checkpoint: Checkpoint, *, keep_dtypes: bool) -> Checkpoint:
    """Put each average in the place of its weight, or refuse if it is not clear which is meant."""
    averages: dict[str, Tensor] = {}
    holders: dict[str, str] = {}
    for name, optimizer in checkpoint.optimizers.items():
        for parameter, average in _slots_with_role(optimizer, Role.AVERAGE).items():
            weight = _weight_for(checkpoint, name, parameter, average)
            if holders.setdefault(parameter, name) != name:
                raise RefusedError(
                    f"it has several averages, {quote_names([holders[parameter], name])}; take one "
                    f'with a rule from "optimizers/{name}/*/average" to "*" that may replace, '
                    f"and {option('weights_only', True)}"
                )
            averages[parameter] = cast(average, weight.dtype, parameter) if keep_dtypes else average
    if not averages:
        raise RefusedError(
            f"it has no average beside its weights; {option('weights_only', True)} publishes those"
        )
    return _with_weights(checkpoint, averages)


def in_eval_mode(checkpoint: Checkpoint, *, trust_mode: bool) -> Checkpoint:
    """Return a checkpoint with the weights that its schedule-free optimizers' `eval()` would give.

    Args:
        trust_mode: take an optimizer that doesn't record its mode to have been in eval mode.
    """
    evaluated = {}
    for name, optimizer in checkpoint.optimizers.items():
        for group in optimizer.groups:
            for parameter in group.parameters:
                slots = optimizer.slots.get(parameter, {})
                if type(slots.get("z")) is not Tensor:
                    continue
                if type(slots.get("x")) is Tensor and "y" in slots:  # The reference versions.
                    weight = _weight_for(checkpoint, name, parameter, slots["x"])
                    evaluated[parameter] = cast(slots["x"], weight.dtype, parameter)
                elif _is_training(name, optimizer, group, trust_mode=trust_mode):
                    weight = _weight_for(checkpoint, name, parameter, slots["z"])
                    compute = partial(
                        _interpolated, share=1 - 1 / _momentum(name, optimizer, group)
                    )
                    evaluated[parameter] = _elementwise(
                        parameter, weight.dtype, compute, weight, slots["z"]
                    )
    return _with_weights(checkpoint, evaluated)


def _is_training(name: str, optimizer: Optimizer, group: Group, *, trust_mode: bool) -> bool:
    """Tell whether the weights of a group with "z" slots are where its gradients are taken."""
    settings = group.hyperparameters
    if optimizer.shared.keys() >= {"b1", "weight_sum"}:  # optax never holds the others.
        return True
    if "train_mode" in settings:
        return settings["train_mode"] is True
    # The versions that take a closure have no modes. The wrapper has, and saves none of its own.
    if "weight_sum" in settings and "weight_lr_power" not in settings and not trust_mode:
        raise RefusedError(
            f"optimizer {name!r} is a schedule-free wrapper, which doesn't record whether the "
            f"weights are those to evaluate; if eval() was called before saving, they are, and "
            f"{option('allow_loss', True)} publishes them"
        )
    return False


def _momentum(name: str, optimizer: Optimizer, group: Group) -> float:
    match {**group.hyperparameters, **optimizer.shared}:
        case {"b1": momentum} | {"betas": [momentum, *_]} | {"momentum": momentum}:
            if type(momentum) is Tensor and momentum.size == 1:
                momentum = momentum.numpy().item()
            if isinstance(momentum, int | float) and 0 < momentum <= 1:
                return momentum
    raise RefusedError(
        f"optimizer {name!r} is schedule-free and was saved in train mode, without a momentum from "
        "which to work out the weights to evaluate; call its eval() before saving"
    )


def _interpolated(start: Array, end: Array, share: float) -> Array:
    return np.asarray(start + share * (end - start))


def _slots_with_role(optimizer: Optimizer, role: Role) -> dict[str, Tensor]:
    return {
        parameter: value
        for parameter, slots in optimizer.slots.items()
        for slot, value in slots.items()
        if type(value) is Tensor and role_of(optimizer, slot) == role
    }


def _weight_for(checkpoint: Checkpoint, optimizer: str, parameter: str, slot: Tensor) -> Tensor:
    """Return the weight that a slot is to replace, or refuse if there is none of its shape."""
    need = f"the weights to publish come from optimizer {optimizer!r}"
    if checkpoint.optimizers[optimizer].binding == "unbound":
        raise RefusedError(f"{need}, whose slots have no names; {how_to_bind()}")
    weight = checkpoint.weights.get(parameter)
    if weight is None or weight.shape != slot.shape:
        raise RefusedError(f"{need}, but there is no {parameter!r} for its {describe(slot)}")
    return weight


def _with_weights(checkpoint: Checkpoint, new: Mapping[str, Tensor]) -> Checkpoint:
    """Return a checkpoint with some weights replaced, under all the names that are tied to them."""
    if not new:
        return checkpoint
    by_identity = {checkpoint.weights[name]._identity: tensor for name, tensor in new.items()}
    weights = {
        name: by_identity.get(tensor._identity, tensor)._tagged(tensor._tags)
        for name, tensor in checkpoint.weights.items()
    }
    return replace(checkpoint, weights=weights)


def _elementwise(
    name: str, dtype: DType, compute: Callable[[Array, Array], Array], first: Tensor, second: Tensor
) -> Tensor:
    """Return a tensor that is computed from two of its shape, a run at a time."""

    def generate() -> Iterator[memoryview]:
        for pair in zip(runs(first), runs(second), strict=True):
            with np.errstate(all="ignore"):
                values = compute(*pair)
            yield bytes_of(rounded(values, dtype, name))

    return Tensor._lazy(dtype, first.shape, Generated(dtype.nbytes(first.shape), generate))
