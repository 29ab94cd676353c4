"""The standard's optimizer nodes: what their inputs are, and what their attributes mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.roles import Role
from ckptfmt._model.variant import EPSILON, INITIAL

DOMAIN = "ai.onnx.preview.training"

# The positions of the inputs that the standard calls R and T.
RATE_INPUT, COUNT_INPUT = 0, 1

_POST_DECAY = "norm_coefficient_post"


@dataclass(frozen=True, kw_only=True)
class Operator:
    """One kind of optimizer node. Its slots and hyperparameters get torch's names.

    Attributes:
        slots: in the order of the node's inputs.
        defaults: the numeric attributes, with the values that hold if they are left out.
        count_lead: by how much the input T is ahead of the completed updates; None if it only
            tells the first update from the rest.
        variant: the facts in which it differs from torch's algorithm.
    """

    algorithm: str
    slots: Mapping[str, Role]
    defaults: Mapping[str, float]
    count_lead: int | None
    variant: Mapping[str, Any] = field(default_factory=dict)


OPERATORS = {
    "Momentum": Operator(
        algorithm="sgd",
        slots={"momentum_buffer": Role.MOMENTUM},
        defaults={"alpha": 0, "beta": 1, "norm_coefficient": 0},
        count_lead=None,
    ),
    "Adagrad": Operator(
        algorithm="adagrad",
        slots={"sum": Role.SQUARED_SUM},
        defaults={"decay_factor": 0, "epsilon": 1e-6, "norm_coefficient": 0},
        count_lead=0,
        variant={INITIAL: {"sum": 0}},
    ),
    "Adam": Operator(
        algorithm="adam",
        slots={"exp_avg": Role.FIRST_MOMENT, "exp_avg_sq": Role.SECOND_MOMENT},
        defaults={
            "alpha": 0.9,
            "beta": 0.999,
            "epsilon": 1e-6,
            _POST_DECAY: 0,
            "norm_coefficient": 0,
        },
        count_lead=1,
        variant={EPSILON: "before the bias correction"},
    ),
}

# attribute → hyperparameter, where only the name differs
_RENAMED = {"norm_coefficient": "weight_decay", "decay_factor": "lr_decay", "epsilon": "eps"}


def is_optimizer(node: NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type in OPERATORS


def algorithm_of(node: NodeProto) -> str:
    algorithm = OPERATORS[node.op_type].algorithm
    if _POST_DECAY in hyperparameters(node):
        # No other framework shrinks the weights after the update.
        return f"{algorithm}_post_decay"
    return algorithm


def slot_inputs(node: NodeProto) -> dict[str, dict[str, str]]:
    """Return weight → slot → the name of the node's input.

    After R and T come all the weights, all the gradients, and then all of each slot.
    """
    slots, inputs = OPERATORS[node.op_type].slots, node.input[2:]
    weight_count, remainder = divmod(len(inputs), 2 + len(slots))
    if remainder or not weight_count:
        raise InvalidFileError(
            f"the {node.op_type} node {node.name!r} has {len(node.input)} inputs, and not 2 and "
            f"then {2 + len(slots)} for each weight"
        )
    weights, slot_values = inputs[:weight_count], inputs[2 * weight_count :]
    return {
        weight: dict(zip(slots, slot_values[index::weight_count], strict=True))
        for index, weight in enumerate(weights)
    }


def hyperparameters(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes as the hyperparameters that torch would have."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    settings: dict[str, Any] = {}
    for name, default in OPERATORS[node.op_type].defaults.items():
        value = attributes[name].f if name in attributes else default
        settings[_RENAMED.get(name, name)] = as_written(np.float32(value))
    if node.op_type == "Momentum":
        settings["momentum"] = settings.pop("alpha")
        settings["dampening"] = round(1 - settings.pop("beta"), 15)
        settings["nesterov"] = "mode" in attributes and attributes["mode"].s == b"nesterov"
    elif node.op_type == "Adam":
        settings["betas"] = settings.pop("alpha"), settings.pop("beta")
        if not settings[_POST_DECAY]:
            del settings[_POST_DECAY]
    return settings


def set_hyperparameters(node: NodeProto, settings: Mapping[str, Any]) -> None:
    """Set those of a node's attributes that the hyperparameters change."""
    old_values = _as_attributes(node.op_type, hyperparameters(node))
    for name, value in _as_attributes(node.op_type, settings).items():
        if value == old_values.get(name):
            continue
        existing = [attribute for attribute in node.attribute if attribute.name == name]
        attribute = existing[0] if existing else node.attribute.add()
        attribute.CopyFrom(helper.make_attribute(name, value))


def _as_attributes(op_type: str, settings: Mapping[str, Any]) -> dict[str, float | str]:
    numbers = {name: settings.get(_RENAMED.get(name, name)) for name in OPERATORS[op_type].defaults}
    if op_type == "Momentum":
        numbers["alpha"], numbers["beta"] = settings["momentum"], 1 - settings["dampening"]
    elif op_type == "Adam":
        numbers["alpha"], numbers["beta"] = settings["betas"]
    attributes: dict[str, float | str] = {
        name: float(np.asarray(value)) for name, value in numbers.items() if value is not None
    }
    if op_type == "Momentum":
        attributes["mode"] = "nesterov" if settings["nesterov"] else "standard"
    return attributes


def as_written(value: np.floating[Any]) -> float:
    """Return the shortest decimal that gives these bits: 0.9, and not 0.8999999761581421."""
    return float(str(value))
