"""Settling which weight a slot belongs to, where the file has its slots only by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ckptfmt._frameworks.torch.parameter_order import may_belong
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.findings import Conflict, Remedy
from ckptfmt._model.optimizer import Binding, Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import Variant
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._optimizers.order import how_to_bind

Bind = Literal["position", "inferred"]

_BIND_EFFECTS = {
    "position": "pairs the slots with the live parameters in order, as the framework itself does",
    "inferred": "takes the saved optimizer to have listed its parameters in the model's order",
}


@dataclass(frozen=True)
class BindChoice:
    """The user's word on slots without names.

    Attributes:
        chosen: the value of the keyword `bind`.
        offered: the values that it can have in this call; none if the call has no such keyword.
    """

    chosen: Bind | None = None
    offered: tuple[Bind, ...] = ()


def bind_by_position(
    target: Checkpoint, source: Checkpoint, origins: Mapping[str, str | None]
) -> Checkpoint:
    """Give the source's positions to the target's parameters, in the order of the target's.

    Args:
        origins: a weight that rules make → its name in the source, if it has just one.
    """
    optimizers, weights = dict(source.optimizers), {**target.weights, **source.weights}
    for target_name, source_name in counterparts(target, source).items():
        saved, live = source.optimizers[source_name], target.optimizers[target_name]
        if saved.binding == "recorded":
            continue
        names = [_source_name(parameter, origins) for parameter in live.parameters]
        if not _fits_by_position(saved, live, [weights.get(name) for name in names]):
            raise RefusedError(
                f"by position, the slots of optimizer {source_name!r} don't fit the live one"
            )
        renamed = rename_parameters(saved, dict(zip(saved.parameters, names, strict=True)))
        optimizers[source_name] = replace(renamed, binding="recorded")
    return replace(source, optimizers=optimizers)


def _source_name(parameter: str, origins: Mapping[str, str | None]) -> str:
    origin = origins.get(parameter, parameter)
    if origin is None:
        raise RefusedError(
            f"the rules join or split weights to make {parameter!r}, so no position of the "
            f"source's optimizer is its own; {how_to_bind()}"
        )
    return origin


def _fits_by_position(saved: Optimizer, live: Optimizer, weights: Sequence[Tensor | None]) -> bool:
    if _group_sizes(saved) != _group_sizes(live) or len(saved.parameters) != len(weights):
        return False
    return all(
        weight is None or may_belong(saved.slots.get(position, {}), weight.shape)
        for position, weight in zip(saved.parameters, weights, strict=True)
    )


def _group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group.parameters) for group in optimizer.groups]


def unbound_conflict(side: str, name: str, choice: BindChoice) -> Conflict:
    """Object to an optimizer of the "source" or the "target" whose slots have no names."""
    return Conflict(
        f"The {side}'s optimizer {name!r} is unbound: the file doesn't tell which weight each "
        "slot belongs to",
        (*_bind_remedies(choice, "position"), Remedy(how_to_bind())),
    )


def order_conflict(
    name: str,
    target: Optimizer,
    source: Optimizer,
    owners: Mapping[str, str],
    weights: Mapping[str, Tensor],
    choice: BindChoice,
) -> Conflict | None:
    """Object to inferred names if the other side lists the parameters in an order that fits too.

    Inference takes an optimizer to keep the model's order. An optimizer of the same program that
    doesn't is evidence against that.

    Args:
        owners: a parameter of the target → that of the source.
        weights: the target's.
    """
    if {target.binding, source.binding} != {"inferred", "recorded"} or choice.chosen == "inferred":
        return None
    frameworks = {Variant.of(target).framework, Variant.of(source).framework} - {None}
    if len(frameworks) > 1 or not any(source.slots.values()):
        return None
    positions = {parameter: position for position, parameter in enumerate(source.parameters)}
    in_target_order = [
        parameter
        for parameter in target.parameters
        if owners.get(parameter) in positions and parameter in weights
    ]
    in_source_order = sorted(in_target_order, key=lambda parameter: positions[owners[parameter]])
    shapes_agree = all(
        weights[first].shape == weights[second].shape
        for first, second in zip(in_target_order, in_source_order, strict=True)
    )
    if in_target_order == in_source_order or not shapes_agree:
        return None
    nameless, named = ("source", "target") if source.binding == "inferred" else ("target", "source")
    return Conflict(
        f"The {nameless}'s file has no parameter names for optimizer {name!r}, and two readings "
        f"fit: the model's order, and that of the {named}'s optimizer",
        _bind_remedies(choice, "position", "inferred") or (Remedy(how_to_bind()),),
    )


def _bind_remedies(choice: BindChoice, *values: Bind) -> tuple[Remedy, ...]:
    return tuple(
        Remedy(_BIND_EFFECTS[value], (option("bind", value),))
        for value in values
        if value in choice.offered
    )


def binding_after(target: Optimizer, source: Optimizer) -> Binding:
    """Return how sure the target's names are once it holds the source's slots."""
    if source.binding == "inferred" and target.binding == "recorded" and any(source.slots.values()):
        return "inferred"
    return target.binding
