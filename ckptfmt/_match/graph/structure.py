"""Recipes that names, node metadata and the graph's structure suggest, whatever the values."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ckptfmt._frameworks.exported import (
    Norm,
    batch_norms,
    bias_beside,
    is_layer_scale,
    is_norm_layer,
    layer_of,
)
from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, ONNX_GATE_ORDERS, module_of
from ckptfmt._match.graph.answers import Answers
from ckptfmt._match.graph.recipes import (
    FOLDED_BIAS,
    FOLDED_WEIGHT,
    Clue,
    Evidence,
    Recipe,
    Weights,
    reshaping,
)
from ckptfmt._model.graph import Graph, Place, Use
from ckptfmt._model.regularity import first_element, is_fill, is_neutral
from ckptfmt._rules.folds import FoldBatchNorm
from ckptfmt._rules.steps import (
    Activate,
    Add,
    Broadcast,
    Concatenate,
    Exp,
    Reorder,
    Reshape,
    Step,
    Transpose,
)

_USUAL_EPS = 1e-5
_MOST_RECURRENT_LAYERS = 64
# The inputs at which a convolution or a Gemm takes its weight and its bias.
WEIGHT_INPUT, BIAS_INPUT = 1, 2
# An input of a recurrent operator → the weights that torch's exporter packs into it.
_RECURRENT_INPUTS = {1: ["weight_ih"], 2: ["weight_hh"], 3: ["bias_ih", "bias_hh"]}

_NORM_WEIGHTS = {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}
# An operator that is all of a module's work → the module's weight at each of its inputs.
_ROLES = {
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _NORM_WEIGHTS),
    **dict.fromkeys(("RMSNormalization", "InstanceNormalization"), _NORM_WEIGHTS),
    **dict.fromkeys(("BatchNormalization", "PRelu"), _NORM_WEIGHTS),
    **{op: {BIAS_INPUT: "bias"} for op in FUSING_OPERATORS},
}
_AFFINE_ROLES = {"Mul": "weight", "Add": "bias"}
_RESHAPING = {"unsqueeze", "squeeze", "view", "reshape", "expand", "clone", "to", "_to_copy"}


def has_role(use: Use) -> bool:
    """Tell whether an input is one that its node's module fills with a weight, if it has one."""
    return use.index in _ROLES.get(use.op, ())


class Structure:
    """What a graph's structure says about where its tensors came from."""

    def __init__(
        self, graph: Graph, weights: Weights, origins: Mapping[str, str], answers: Answers
    ) -> None:
        """Index a graph, in which the places of `origins` are single uses of the tensors named."""
        self._graph, self._weights, self._origins = graph, weights, origins
        self._eps = _USUAL_EPS if answers.eps is None else answers.eps
        self._is_in_order = answers.is_in_order
        # A parent module, alone or with a child's name or the numbers in it → those BatchNorms.
        self._norms: dict[tuple[str, ...], list[Norm]] = defaultdict(list)
        for norm in absent_norms(graph, weights):
            parent, name = _parent_and_name(norm.layer)
            self._norms[(parent,)].append(norm)
            self._norms[parent, "named", name].append(norm)
            self._norms[parent, "numbered", *_numbers_in(name)].append(norm)
        # A scope → the operators in it that take a place.
        self._operators: dict[str | None, Counter[str]] = defaultdict(Counter)
        self._scopes_with_gain: set[str | None] = set()
        for place in graph.places.values():
            for use in place.uses:
                if use.is_gain:
                    self._scopes_with_gain.add(use.scope)
                if place.tensor.size > 1:
                    self._operators[use.scope][use.op] += 1
        self._layer_scales = list(filter(is_layer_scale, weights))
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
        if name in self._origins:
            origin = self._origins[name]
            if any(use.stands_for(origin) for use in place.uses):
                yield Recipe((origin,), (), Evidence(Clue.METADATA))
        elif place.kind != "derived":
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
            elif not has_metadata and (len(place.uses) == 1 or not self._graph.is_optimized):
                yield from self._by_role(place, use)
            if use.op == "Mul" and len(place.uses) == 1:
                yield from self._layer_scale(place, use)
            if use.op == "PRelu" and use.index == 1 and use.scope is None:
                yield from self._only_slope(place)
            if use.is_gain and (len(place.uses) == 1 or not self._graph.is_optimized):
                yield from self._offset_gain(place, use)
        if len(place.folded_from) == 1 and is_fill(place.tensor):
            yield from self._traced_fill(place, place.folded_from[0])

    def is_in_scope(self, name: str, place: Place) -> bool:
        """Tell whether a weight is in the module whose node is the only one to use a place."""
        scope = place.uses[0].scope if len(place.uses) == 1 else None
        return bool(scope) and name.startswith(self._module(scope) or f"{scope}.")

    def _by_role(self, place: Place, use: Use) -> Iterator[Recipe]:
        """Suggest the weight that a module of a known kind has at this input."""
        module = self._module(use.scope)
        if module is None:
            return
        path = module.removesuffix(".")
        if path in self._operators and not (use.scope or "").startswith(path):
            return  # The scope only ends as that of another module does.
        operators, role = self._operators[use.scope], None
        is_group_norm = bool(operators["InstanceNormalization"])
        if use.op in _AFFINE_ROLES:
            is_norm = is_group_norm or use.scope in self._scopes_with_gain or is_norm_layer(module)
            if is_norm and operators[use.op] == 1 and is_fill(place.tensor):
                role = _AFFINE_ROLES[use.op]
        elif not (is_group_norm and (operators["Mul"] or operators["Add"])):
            role = _ROLES.get(use.op, {}).get(use.index)
        weight = self._weights.get(f"{module}{role}")
        if weight is None or weight.size not in weight.shape:
            return
        steps = reshaping(weight.shape, place.tensor.shape)
        recipe = Recipe((f"{module}{role}",), steps, Evidence(Clue.NODE_NAME))
        # A module may apply a formula first, such as 1 + weight, so the values must agree.
        fitted = recipe.cast_for(self._weights, place.tensor)
        if fitted is not None and fitted.rebuilds(self._weights, place.tensor):
            yield recipe

    def _layer_scale(self, place: Place, use: Use) -> Iterator[Recipe]:
        """Suggest, for the one factor in a module, the module's untrained layer scale."""
        factor, module = place.tensor, self._module(use.scope)
        # Zeros and ones come out of too many formulas.
        if not is_fill(factor) or is_neutral(factor) or self._operators[use.scope]["Mul"] != 1:
            return
        names = [name for name in self._layer_scales if module_of(name) == module]
        if len(names) == 1:
            steps = reshaping(self._weights[names[0]].shape, factor.shape)
            recipe = Recipe((names[0],), steps, Evidence(Clue.NODE_NAME))
            fitted = recipe.cast_for(self._weights, factor)
            if fitted is not None and fitted.rebuilds(self._weights, factor):
                yield recipe

    def _only_slope(self, place: Place) -> Iterator[Recipe]:
        """Suggest, for a PReLU's untrained slope, the one weight that has its value."""
        slope = place.tensor
        if not is_fill(slope) or is_neutral(slope):
            return
        equals = {
            weight._identity: name
            for name, weight in self._weights.items()
            if is_fill(weight) and first_element(weight) == first_element(slope)
        }
        if len(equals) == 1:
            [name] = equals.values()
            steps = reshaping(self._weights[name].shape, slope.shape)
            yield Recipe((name,), steps, Evidence(Clue.VALUES))

    def _offset_gain(self, place: Place, use: Use) -> Iterator[Recipe]:
        """Suggest `1 + weight` for a gain of ones whose norm has a weight of zeros, as Gemma's."""
        is_sum = {"add", "cast"}.issuperset(place.operations)
        name = f"{self._module(use.scope)}weight"
        if name not in self._weights or not ("add" in use.operands if use.operands else is_sum):
            return
        weight, gain = self._weights[name], place.tensor
        if (
            is_fill(weight)
            and is_fill(gain)
            and (first_element(weight), first_element(gain)) == (0, 1)
        ):
            steps = (Add(1.0), *reshaping(weight.shape, gain.shape))
            yield Recipe((name,), steps, Evidence(Clue.NODE_NAME))

    def _traced_fill(self, place: Place, source: str) -> Iterator[Recipe]:
        """Suggest the formula that the exporter names, since equal elements can show none."""
        weight, shape = self._weights.get(source), place.tensor.shape
        if weight is None or not is_fill(weight) or weight.size != max(weight.shape, default=1):
            return
        formulas: dict[tuple[str, ...], tuple[Step, ...]] = {(): (), ("exp",): (Exp(),)}
        formulas |= {(name,): (Activate(name),) for name in ("tanh", "sigmoid", "softplus")}
        if first_element(weight) == 0 and first_element(place.tensor) == 1:
            formulas["add",] = (Add(1.0),)
        steps = formulas.get(tuple(name for name in place.operations if name not in _RESHAPING))
        if steps is None:
            return
        if weight.size == place.tensor.size:
            steps += reshaping(weight.shape, shape)
        elif _RESHAPING.intersection(place.operations) == {"expand"}:
            steps += (Broadcast(shape),)
        yield Recipe((source,), steps, Evidence(Clue.METADATA))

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
        modules += [(module, Clue.NODE_NAME) for module in self._lora_factors(use.scope)]
        bias = use.bias if use.op == "MatMul" else use.place_at(BIAS_INPUT)
        if bias is not None and bias.endswith("bias"):
            modules.append((module_of(bias), Clue.FOLLOWING_BIAS))
        for module, clue in modules:
            if module is not None and f"{module}weight" in self._weights:
                yield Recipe((f"{module}weight",), (Transpose(),), Evidence(clue))

    def _lora_factors(self, scope: str | None) -> list[str]:
        """Return the two factors that a scope may stand for, if their shapes tell them apart.

        The legacy exporter names both for their adapter alone: `q_proj.default_1`.
        """
        layer, _, adapter = re.sub(r"_\d+$", "", scope or "").rpartition(".")
        for ending in (f".{adapter}", "") if adapter != "base_layer" else ():
            modules = [self._module(f"{layer}.lora_{factor}{ending}") for factor in "AB"]
            names = [f"{module}weight" for module in modules if f"{module}weight" in self._weights]
            if len({self._weights[name].shape for name in names}) == 2:
                return [module_of(name) for name in names]
        return []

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
        for norm in batch_norms(use.parameters):
            if weight is not None and weight in self._weights and norm.variance in self._weights:
                yield folded_norm(self._weights, weight, norm, eps, use, Evidence(Clue.METADATA))

    def _fused_by_scope(self, use: Use) -> Iterator[Recipe]:
        """Suggest folding the BatchNorm that stands beside the node's module."""
        weight = use.place_at(WEIGHT_INPUT)
        if weight is None or weight not in self._weights:
            module = self._module(use.scope)
            if module is None or f"{module}weight" not in self._weights:
                return
            weight = f"{module}weight"
        norm = self._norm_after(weight)
        if norm is not None:
            evidence = Evidence(Clue.NEIGHBOURING_NORM, assumed_eps=self._eps)
            yield folded_norm(self._weights, weight, norm, self._eps, use, evidence)

    def norms_after(self, weight: str) -> list[Norm]:
        """Return the BatchNorms that may follow a layer, the one that its name suggests first.

        Without the user's word, only a Sequential is sure to call its children in that order.
        """
        norm = self._norm_after(weight)
        if norm is None:
            return []
        parent, name = _parent_and_name(layer_of(weight))
        siblings = [] if name.isdecimal() or self._is_in_order else self._norms[(parent,)]
        return [norm, *(sibling for sibling in siblings if sibling != norm)]

    def _norm_after(self, weight: str) -> Norm | None:
        """Return the sibling that is next in a Sequential, has the same number, or is alone."""
        parent, name = _parent_and_name(layer_of(weight))
        if name.isdecimal():
            siblings = self._norms[parent, "named", str(int(name) + 1)]
        else:
            siblings = self._norms[parent, "numbered", *_numbers_in(name)]
        # Keras numbers each kind of layer apart, so its names say nothing.
        return siblings[0] if len(siblings) == 1 and "/" not in weight else None


def _parent_and_name(module: str) -> tuple[str, str]:
    """Split a module's path: `a.b.c.` → `a.b.` and `c`."""
    path = module.removesuffix(".")
    parent = module_of(path)
    return parent, path.removeprefix(parent)


def _numbers_in(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def absent_norms(graph: Graph, weights: Weights) -> list[Norm]:
    """Return the source's BatchNorms that the graph doesn't have as such."""
    kept = {
        use.scope
        for place in graph.places.values()
        for use in place.uses
        if use.op == "BatchNormalization"
    }
    # A tensor's name may be that of an equal one, so a node's name goes first.
    return [
        norm
        for norm in batch_norms(weights)
        if norm.layer.removesuffix(".") not in kept
        and (norm.variance not in graph.places or graph.places[norm.variance].kind != "weight")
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
    weights: Weights, weight: str, norm: Norm, eps: float, use: Use, evidence: Evidence
) -> Recipe:
    """Return the recipe for a node's weight or bias, with a BatchNorm folded into it."""
    fold = FoldBatchNorm(eps)
    if use.op == "ConvTranspose" and weights[weight].ndim > 1:
        groups = weights[norm.variance].size // max(1, weights[weight].shape[1])
        fold = FoldBatchNorm(eps, axis=1, groups=groups)
    sources = fold_sources(weights, weight, norm)
    if use.index != WEIGHT_INPUT:
        return Recipe(sources, (fold,), evidence, FOLDED_BIAS)
    steps = (fold, Transpose()) if use.transposed else (fold,)
    return Recipe(sources, steps, evidence, FOLDED_WEIGHT)


def fold_sources(weights: Weights, weight: str, norm: Norm) -> tuple[str, ...]:
    """Return the weights that the fold of a BatchNorm into a layer takes."""
    bias = bias_beside(weight)
    return (
        weight,
        *([bias] if bias is not None and bias in weights else []),
        *norm.present(weights),
    )
