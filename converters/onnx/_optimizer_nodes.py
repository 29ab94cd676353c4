"""The standard's optimizer nodes: what their inputs are, and what their attributes mean."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.roles import Role

DOMAIN = "ai.onnx.preview.training"


@dataclass(frozen=True)
class Operator:
    """`slots` are in the order of the inputs. They and the hyperparameters have torch's names.

    Attributes:
        defaults: the numeric attributes, with the values that hold if they are left out.
        lead: by how much the input T is ahead of the completed updates; None if it only
            tells the first update from the rest.
    """

    algorithm: str
    slots: Mapping[str, Role]
    defaults: Mapping[str, float]
    lead: int | None
    facts: Mapping[str, Any]


OPERATORS = {
    "Momentum": Operator(
        "sgd", {"momentum_buffer": Role.MOMENTUM}, {"alpha": 0, "beta": 1}, None, {}
    ),
    "Adagrad": Operator(
        "adagrad",
        {"sum": Role.SQUARED_SUM},
        {"decay_factor": 0, "epsilon": 1e-6},
        0,
        {"initial": {"sum": 0}},
    ),
    "Adam": Operator(
        "adam",
        {"exp_avg": Role.FIRST_MOMENT, "exp_avg_sq": Role.SECOND_MOMENT},
        {"alpha": 0.9, "beta": 0.999, "epsilon": 1e-6, "norm_coefficient_post": 0},
        1,
        {"epsilon": "before the bias correction"},
    ),
}

_RENAMED = {"norm_coefficient": "weight_decay", "decay_factor": "lr_decay", "epsilon": "eps"}


def is_optimizer(node: NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type in OPERATORS


def slot_inputs(node: NodeProto) -> dict[str, dict[str, str]]:
    """Weight → slot → input. After R and T come all weights, all gradients, then each slot's."""
    slots, inputs = OPERATORS[node.op_type].slots, node.input[2:]
    count, rest = divmod(len(inputs), 2 + len(slots))
    if rest or not count:
        raise InvalidFileError(
            f"the {node.op_type} node {node.name!r} has {len(node.input)} inputs, and not 2 and "
            f"then {2 + len(slots)} for each weight"
        )
    return {
        inputs[at]: dict(zip(slots, inputs[2 * count + at :: count], strict=True))
        for at in range(count)
    }


def hyperparameters(node: NodeProto) -> dict[str, Any]:
    given = {attribute.name: attribute for attribute in node.attribute}
    defaults = {**OPERATORS[node.op_type].defaults, "norm_coefficient": 0}
    settings: dict[str, Any] = {
        _RENAMED.get(name, name): as_written(np.float32(given[name].f if name in given else usual))
        for name, usual in defaults.items()
    }
    if node.op_type == "Momentum":
        settings["momentum"] = settings.pop("alpha")
        settings["dampening"] = round(1 - settings.pop("beta"), 15)
        settings["nesterov"] = given.get("mode", AttributeProto()).s == b"nesterov"
    elif node.op_type == "Adam":
        settings["betas"] = settings.pop("alpha"), settings.pop("beta")
        if not settings["norm_coefficient_post"]:
            del settings["norm_coefficient_post"]
    return settings


def set_hyperparameters(node: NodeProto, settings: Mapping[str, Any]) -> None:
    before, after = _attributes(node, hyperparameters(node)), _attributes(node, settings)
    for name, value in after.items():
        if value != before.get(name):
            found = [attribute for attribute in node.attribute if attribute.name == name]
            (found[0] if found else node.attribute.add()).CopyFrom(
                helper.make_attribute(name, value)
            )


def _attributes(node: NodeProto, settings: Mapping[str, Any]) -> dict[str, float | str]:
    names = (*OPERATORS[node.op_type].defaults, "norm_coefficient")
    values = {name: settings.get(_RENAMED.get(name, name)) for name in names}
    mode = {}
    if node.op_type == "Momentum":
        values |= {"alpha": settings["momentum"], "beta": 1 - settings["dampening"]}
        mode["mode"] = "nesterov" if settings["nesterov"] else "standard"
    elif node.op_type == "Adam":
        values["alpha"], values["beta"] = settings["betas"]
    return {n: float(np.asarray(v)) for n, v in values.items() if v is not None} | mode


def as_written(value: np.floating[Any]) -> float:
    """The shortest decimal that gives these bits: 0.9, and not 0.8999999761581421."""
    return float(str(value))
