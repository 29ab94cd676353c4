"""Whether a tool left a graph that can't be refreshed, judged without ckptfmt.

One model goes through the same tools twice, untrained and trained. What both graphs hold is
constant, and what only the trained one has was deleted from the other for its values.
"""

import re
from collections import Counter
from itertools import product

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

DELETED, MERGED, FORMULA = "deleted arithmetic", "deleted a tensor", "folded an unknown formula"
# A folded result is named for its function. These can pass for a weight, or for a constant.
_DECEIVING = re.compile(
    r"clamp(_\d+)?|max_\d+|convert_element_type\w*|.*/(Clip|ReduceMax|Cast)(_\d+)?_output_0"
)


class Contents:
    """A graph's operators, and the values in its tensors and its attributes."""

    def __init__(self, path):
        graph = onnx.load(path).graph
        attributes = [each for node in graph.node for each in node.attribute]
        protos = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
        # Vectors of integers are shapes and axes.
        arrays = map(numpy_helper.to_array, protos)
        self.tensors = [each.astype("f") for each in arrays if each.dtype == "f" or each.ndim > 1]
        self.settings = {each.f for each in attributes}
        inputs = (name for node in graph.node for name in node.input)
        computed = {name for node in graph.node if node.input for name in node.output}
        self.has_deceiving_fold = any(_DECEIVING.fullmatch(name) for name in set(inputs) - computed)
        # The signs that are counted may be the same before and after training.
        self.has_deceiving_fold |= any("::ReduceSum" in each.name for each in graph.initializer)
        self.operators = Counter(node.op_type for node in graph.node)
        # The legacy exporter keeps a merged weight's name on an Identity node.
        self.count = len(self.tensors) + self.operators.pop("Identity", 0)
        del self.operators["Constant"]


@torch.no_grad()
def computed_by_rules(model):
    """Yield the result of each formula that `match` is documented to find."""
    for weight in model.state_dict().values():
        yield from (1 + weight, 1 - weight, -weight, weight.exp(), -weight.exp(), weight.tanh())
    modules = list(model.modules())
    norms = [each for each in modules if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
    layers = [
        each for each in modules if isinstance(each, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
    ]
    for layer in layers:
        if "parametrizations.weight.original0" in layer.state_dict():  # A weight norm.
            yield layer.weight
    for layer, norm in product(layers, norms):
        scale = (norm.weight if norm.affine else 1) / (norm.running_var + norm.eps).sqrt()
        shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
        yield from (scale, shift)
        if "weight" not in layer.state_dict() or layer.weight.shape[0] != len(scale):
            continue
        weight = layer.weight
        if isinstance(layer, nn.ConvTranspose2d):
            weight = weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)
        yield weight.flatten(1) * scale[:, None]
        yield shift if layer.bias is None else shift + layer.bias * scale


def is_made_of(tensor, result):
    """Tell whether each element of a tensor is about one of a result's."""
    elements, offered = tensor.reshape(-1, 1), result.detach().numpy().reshape(1, -1)
    return np.isclose(elements, offered, rtol=1e-5, atol=1e-6).any(1).all()


def has_unknown_formula(trained, untrained, model):
    """Tell whether a trained graph has a value that is no constant, copy or result of a rule.

    Args:
        untrained: all the graphs of the untrained model, since any one may have lost a constant.
    """
    if trained.has_deceiving_fold or trained.settings.difference(
        *(graph.settings for graph in untrained)
    ):
        return True
    constants = [tensor for graph in untrained for tensor in graph.tensors]
    weights = np.concatenate([[0], *(each.flatten() for each in model.state_dict().values())])
    results = list(computed_by_rules(model))
    return not all(
        np.isin(tensor, weights).all()
        or any(np.array_equal(tensor, constant) for constant in constants)
        or any(is_made_of(tensor, result) for result in results)
        for tensor in trained.tensors
    )


def lacks_a_scalar(trained, model):
    """Tell whether a gate left a trained graph, as one does that is clamped to 1."""
    held = torch.from_numpy(np.concatenate([tensor.ravel() for tensor in trained.tensors]))
    gates = [weight.detach() for weight in model.parameters() if weight.numel() == 1]
    forms = ((gate, gate.exp(), gate.tanh()) for gate in gates)
    return not all(any(is_made_of(form, held) for form in each) for each in forms)


def excuse(graph, trained_folder, untrained_folder, model):
    """Return what a tool did that allows a graph's refusal, or None if nothing does.

    Args:
        model: has the weights that the trained graphs were exported with.
    """
    untrained = {path.name: Contents(path) for path in untrained_folder.glob("*-*.onnx")}
    trained = Contents(trained_folder / graph.name)
    if has_unknown_formula(trained, untrained.values(), model):
        return FORMULA
    if lacks_a_scalar(trained, model):
        return DELETED
    if graph.parent == trained_folder:
        return None
    if trained.operators - untrained[graph.name].operators:
        return DELETED
    return MERGED if trained.count > untrained[graph.name].count else None
