"""Recipes that names, node metadata and the graph's structure suggest, whatever the values."""

import re
from collections import defaultdict
from collections.abc import Iterator

from ckptfmt._frameworks.torch.layers import (
    FUSING_OPERATORS,
    ONNX_GATE_ORDERS,
    is_running_variance,
    module_of,
)
from ckptfmt._match.graph.recipes import FOLDED_BIAS, FOLDED_WEIGHT, Clue, Evidence, Recipe, Weights
from ckptfmt._model.graph import Graph, Place, Use
from ckptfmt._rules.steps import Concatenate, FoldBatchNorm, Reorder, Reshape, Transpose

_USUAL_EPS = 1e-5
_MOST_RECURRENT_LAYERS = 64
# The inputs at which a convolution or a Gemm takes its weight and its bias.
WEIGHT_INPUT, BIAS_INPUT = 1, 2
# An input of a recurrent operator → the weights that torch's exporter packs into it.
_RECURRENT_INPUTS = {1: ["weight_ih"], 2: ["weight_hh"], 3: ["bias_ih", "bias_hh"]}


class Structure:
    """What a graph's structure says about where its tensors came from."""

    def __init__(self, graph: Graph, weights: Weights, eps: float | None) -> None:
        self._graph, self._weights = graph, weights
        self._eps = _USUAL_EPS if eps is None else eps
        self._absent_norms = absent_norms(graph, weights)
        self._modules_by_ending: dict[str, set[str]] = defaultdict(set)
        for module in set(map(module_of, weights)):
            self._modules_by_ending[module].add(module)
            for dot in re.finditer(r"\.(?=.)", module):
                self._modules_by_ending[module[dot.end() :]].add(module)

    def suggestions(self, name: str, place: Place) -> list[Recipe]:
        """Return the recipes that give the place's shape and dtype, the most trustworthy first."""
        recipes = (
            recipe.cast_for(self._weights, place.tensor) for recipe in self._all(name, place)
        )
        return [recipe for recipe in recipes if recipe is not None]

    def _all(self, name: str, place: Place) -> Iterator[Recipe]:
        has_metadata = bool(self._graph.parameters)
        # Where the exporter vouches for no name, one may have survived a fusion.
        if not has_metadata:
            for use in place.uses:
                if use.op in FUSING_OPERATORS and use.index in (WEIGHT_INPUT, BIAS_INPUT):
                    yield from self._fused_by_scope(use)
        if place.kind != "derived":
            yield Recipe((name,), (), Evidence(Clue.SAME_NAME))
        for use in place.uses:
            if use.eps is not None and use.index in (WEIGHT_INPUT, BIAS_INPUT):
                yield from self._fused_by_metadata(use, use.eps)
            elif takes_packed_gates(use):
                yield from self._recurrent(place, use)
            elif use.owner is not None and use.owner in self._weights:
                yield from self._from_owner(place, use, use.owner)
            elif use.transposed and not use.parameters and not has_metadata:
                yield from self._linear(use)

    def _from_owner(self, place: Place, use: Use, owner: str) -> Iterator[Recipe]:
        """Suggest the parameter that the node's metadata names for this input."""
        weight, evidence = self._weights[owner], Evidence(Clue.METADATA)
        if use.transposed:
            yield Recipe((owner,), (Transpose(),), evidence)
        elif weight.shape == place.tensor.shape:
            yield Recipe((owner,), (), evidence)
        elif weight.ndim == 1:
            yield Recipe((owner,), (Reshape(place.tensor.shape),), evidence)

    def _module(self, scope: str | None) -> str | None:
        """Return the source's module that a node's scope names, if there is just one.

        Exporters leave the first parts of a path out, so a unique ending will do.
        """
        if scope is None:
            return None
        # A module that is called again gets a number.
        for path in (scope, re.sub(r"_\d+$", "", scope)):
            ending = f"{path}." if path else ""
            modules = self._modules_by_ending.get(ending, set())
            if ending in modules:
                return ending
            if len(modules) == 1:
                return next(iter(modules))
        return None

    def _linear(self, use: Use) -> Iterator[Recipe]:
        """Suggest the transposed weight of the module that the node, or its bias, is named for."""
        modules = [(self._module(use.scope), Clue.NODE_NAME)]
        bias = use.bias if use.op == "MatMul" else use.place_at(BIAS_INPUT)
        if bias is not None and bias.endswith("bias"):
            modules.append((module_of(bias), Clue.FOLLOWING_BIAS))
        for module, clue in modules:
            if module is not None and f"{module}weight" in self._weights:
                yield Recipe((f"{module}weight",), (Transpose(),), Evidence(clue))

    def _recurrent(self, place: Place, use: Use) -> Iterator[Recipe]:
        """Suggest a recurrent module's layer. The exporter makes a node of each, in order."""
        module = module_of(use.parameters[0]) if use.parameters else self._module(use.scope)
        if module is None:
            return
        count = sum(
            f"{module}weight_ih_l{layer}" in self._weights
            for layer in range(_MOST_RECURRENT_LAYERS)
        )
        if count:
            evidence = Evidence(Clue.NODE_NAME_AND_ORDER)
            yield packed_gates(module, use.ordinal % count, place, use, evidence)

    def _fused_by_metadata(self, use: Use, eps: float) -> Iterator[Recipe]:
        """Suggest folding the BatchNorm that the node's metadata names."""
        weight = use.place_at(WEIGHT_INPUT)
        norm = module_of(use.parameters[-1]) if use.parameters else ""
        if weight is not None and weight in self._weights:
            yield folded_norm(self._weights, weight, norm, eps, use, Evidence(Clue.METADATA))

    def _fused_by_scope(self, use: Use) -> Iterator[Recipe]:
        """Suggest folding the BatchNorm that stands beside the node's module."""
        weight = use.place_at(WEIGHT_INPUT)
        if weight is None or weight not in self._weights:
            module = self._module(use.scope)
            if module is None or f"{module}weight" not in self._weights:
                return
            weight = f"{module}weight"
        norm = self._norm_after(module_of(weight))
        if norm is not None:
            evidence = Evidence(Clue.NEIGHBOURING_NORM, assumed_eps=self._eps)
            yield folded_norm(self._weights, weight, norm, self._eps, use, evidence)

    def _norm_after(self, module: str) -> str | None:
        """Return the sibling that is next in a Sequential, has the same number, or is alone."""
        parent, name = _parent_and_name(module)
        siblings = []
        for norm in self._absent_norms:
            norm_parent, norm_name = _parent_and_name(norm)
            if norm_parent == parent and _may_follow(norm_name, name):
                siblings.append(norm)
        return siblings[0] if len(set(siblings)) == 1 else None


def _parent_and_name(module: str) -> tuple[str, str]:
    """Split a module's path: `a.b.c.` → `a.b.` and `c`."""
    path = module.removesuffix(".")
    parent = module_of(path)
    return parent, path.removeprefix(parent)


def _may_follow(norm: str, layer: str) -> bool:
    """Tell whether a norm's name goes with a layer's: `1` with `0`, or `bn2` with `conv2`."""
    if layer.isdecimal():
        return norm == str(int(layer) + 1)
    return re.findall(r"\d+", norm) == re.findall(r"\d+", layer)


def absent_norms(graph: Graph, weights: Weights) -> list[str]:
    """Return the source's BatchNorm modules that the graph doesn't have as such."""
    return [
        module_of(name)
        for name in weights
        if is_running_variance(name) and name not in graph.places
    ]


def takes_packed_gates(use: Use) -> bool:
    """Tell whether a place is the weights or the biases of a recurrent operator."""
    return use.op in ONNX_GATE_ORDERS and use.index in _RECURRENT_INPUTS


def packed_gates(module: str, layer: int, place: Place, use: Use, evidence: Evidence) -> Recipe:
    """Return the recipe for an input of a recurrent operator, from one of a module's layers."""
    shape = place.tensor.shape
    directions = ("", "_reverse") if shape and shape[0] > 1 else ("",)
    sources = tuple(
        f"{module}{part}_l{layer}{direction}"
        for direction in directions
        for part in _RECURRENT_INPUTS[use.index]
    )
    steps = (Reorder(ONNX_GATE_ORDERS[use.op]), Concatenate(), Reshape(shape))
    return Recipe(sources, steps, evidence)


def folded_norm(
    weights: Weights, weight: str, norm: str, eps: float, use: Use, evidence: Evidence
) -> Recipe:
    """Return the recipe for a node's weight or bias, with a BatchNorm module folded into it."""
    optional = [f"{module_of(weight)}bias", f"{norm}weight", f"{norm}bias"]
    sources = (
        weight,
        *(name for name in optional if name in weights),
        f"{norm}running_mean",
        f"{norm}running_var",
    )
    fold = FoldBatchNorm(eps, axis=1 if use.op == "ConvTranspose" else 0)
    result = FOLDED_WEIGHT if use.index == WEIGHT_INPUT else FOLDED_BIAS
    return Recipe(sources, (fold,), evidence, result)
