"""Recipes that names, node metadata and the graph's structure suggest, whatever the values."""

import re
from collections import defaultdict
from collections.abc import Iterator

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS as FUSING
from ckptfmt._match.recipes import Recipe, Weights
from ckptfmt._model.graph import Graph, Place, Use
from ckptfmt._rules.steps import Concatenate, FoldBatchNorm, Reorder, Reshape, Transpose

_USUAL_EPS = 1e-5
ASSUMED = ", with eps assumed to be "
_NORM = ("weight", "bias", "running_mean", "running_var")
# ONNX's gates, by their place among torch's.
GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


def module_of(name: str) -> str:
    """With its final dot."""
    return name[: name.rfind(".") + 1]


class Structure:
    def __init__(self, graph: Graph, weights: Weights, eps: float | None) -> None:
        self._graph, self._weights = graph, weights
        self._eps = _USUAL_EPS if eps is None else eps
        self._by_suffix: dict[str, set[str]] = defaultdict(set)
        for module in set(map(module_of, weights)):
            for start in (0, *(dot.end() for dot in re.finditer(r"\.(?=.)", module))):
                self._by_suffix[module[start:]].add(module)
        # The BatchNorms that the graph doesn't have as such.
        self.loose_norms = [
            module_of(name)
            for name in weights
            if name.endswith("running_var") and name not in graph.places
        ]

    def recipes(self, name: str, place: Place) -> list[Recipe]:
        """Those that give the place's shape, the most trustworthy first."""
        fitted = (recipe.fitted(self._weights, place.tensor) for recipe in self._all(name, place))
        return [recipe for recipe in fitted if recipe]

    def _all(self, name: str, place: Place) -> Iterator[Recipe]:
        by_name = [Recipe((name,), evidence="the same name")] * (place.kind != "derived")
        # Where the exporter vouches for no name, one may have survived a fusion.
        yield from by_name if self._graph.parameters else ()
        for use in place.uses:
            if use.op in FUSING and use.index in (1, 2) and not self._graph.parameters:
                yield from self._fused_by_scope(use)
        yield from by_name
        for use in place.uses:
            if use.eps is not None and use.index in (1, 2):
                yield from self._fused_by_metadata(use)
            elif use.op in GATES and 1 <= use.index <= 3:
                yield from self._recurrent(place, use)
            elif use.owner is not None and use.owner in self._weights:
                yield from self._owned(place, use, use.owner)
            elif use.transposed and not use.parameters and not self._graph.parameters:
                yield from self._linear(use)

    def _owned(self, place: Place, use: Use, owner: str) -> Iterator[Recipe]:
        weight, evidence = self._weights[owner], "the node's metadata"
        if use.transposed:
            yield Recipe((owner,), (Transpose(),), evidence)
        elif weight.shape == place.tensor.shape:
            yield Recipe((owner,), (), evidence)
        elif weight.ndim == 1:
            yield Recipe((owner,), (Reshape(place.tensor.shape),), evidence)

    def _module(self, scope: str | None) -> str | None:
        """Exporters leave the first parts of a path out, so a unique ending will do."""
        if scope is None:
            return None
        # A module that is called again gets a number.
        for path in dict.fromkeys((scope, re.sub(r"_\d+$", "", scope))):
            suffix = f"{path}." * bool(path)
            found = self._by_suffix.get(suffix, set())
            if suffix in found or len(found) == 1:
                return suffix if suffix in found else next(iter(found))
        return None

    def _linear(self, use: Use) -> Iterator[Recipe]:
        bias = use.bias if use.op == "MatMul" else (*use.inputs, None)[2]
        for module, evidence in (
            (self._module(use.scope), "the node's name"),
            (module_of(bias) if bias and bias.endswith("bias") else None, "the bias that follows"),
        ):
            if module is not None and f"{module}weight" in self._weights:
                yield Recipe((f"{module}weight",), (Transpose(),), evidence)

    def _recurrent(self, place: Place, use: Use) -> Iterator[Recipe]:
        module = module_of(use.parameters[0]) if use.parameters else self._module(use.scope)
        layers = sum(f"{module}weight_ih_l{layer}" in self._weights for layer in range(64))
        if module is not None and layers:
            yield recurrent(module, use.ordinal % layers, place, use, "the node's name and order")

    def _fused_by_metadata(self, use: Use) -> Iterator[Recipe]:
        weight = use.inputs[1] or ""
        norm = module_of(use.parameters[-1]) if use.parameters else ""
        if weight in self._weights and use.eps is not None:
            yield fused(self._weights, weight, norm, use.eps, use, "the node's metadata")

    def _fused_by_scope(self, use: Use) -> Iterator[Recipe]:
        weight, module = use.inputs[1] or "", self._module(use.scope)
        if weight not in self._weights:
            weight = f"{module}weight"
        if weight in self._weights and (norm := self._norm_after(module_of(weight))) is not None:
            evidence = f"the BatchNorm beside it{ASSUMED}{self._eps}"
            yield fused(self._weights, weight, norm, self._eps, use, evidence)

    def _norm_after(self, module: str) -> str | None:
        """The sibling that is next in a Sequential, that has the same number, or that is alone."""
        parent, own = module_of(module[:-1]), module[len(module_of(module[:-1])) : -1]
        siblings = {n[len(parent) : -1] for n in self.loose_norms if module_of(n[:-1]) == parent}
        if own.isdecimal():
            siblings &= {str(int(own) + 1)}
        else:
            siblings = {
                name for name in siblings if re.findall(r"\d+", name) == re.findall(r"\d+", own)
            }
        return f"{parent}{siblings.pop()}." if len(siblings) == 1 else None


def recurrent(module: str, layer: int, place: Place, use: Use, evidence: str) -> Recipe:
    parts = {1: ["weight_ih"], 2: ["weight_hh"], 3: ["bias_ih", "bias_hh"]}[use.index]
    directions = ("", "_reverse")[: (*place.tensor.shape, 1)[0]]
    sources = tuple(f"{module}{part}_l{layer}{way}" for way in directions for part in parts)
    return Recipe(
        sources, (Reorder(GATES[use.op]), Concatenate(), Reshape(place.tensor.shape)), evidence
    )


def fused(weights: Weights, weight: str, norm: str, eps: float, use: Use, evidence: str) -> Recipe:
    bias = [f"{module_of(weight)}bias"] * (f"{module_of(weight)}bias" in weights)
    fold = FoldBatchNorm(eps, int(use.op == "ConvTranspose"))
    parts = [norm + part for part in _NORM if norm + part in weights or "running" in part]
    return Recipe((weight, *bias, *parts), (fold,), evidence, use.index - 1)
