"""Choosing a recipe for each place of a graph."""

from dataclasses import dataclass, replace

from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.errors import some
from ckptfmt._model.graph import Graph, Place
from ckptfmt._ops.match.lookups import nearest_rows
from ckptfmt._ops.match.recipes import Recipe, Weights
from ckptfmt._ops.match.structure import ASSUMED, FUSING, Structure
from ckptfmt._ops.match.values import Values
from ckptfmt._ops.rules.steps import FoldBatchNorm


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    proven: bool


class Binder:
    """A recipe that the structure suggests and the values confirm goes first, then one that the
    values alone single out, and last one that the structure alone suggests.

    Attributes:
        unbound: the name of a place → why it has no recipe.
        is_original: whether the graph seems to have been exported from this very checkpoint.
    """

    def __init__(self, graph: Graph, weights: Weights, eps: float | None) -> None:
        self._graph, self._weights = graph, weights
        self._structure = Structure(graph, weights, eps)
        self.values = Values(weights, self._structure.loose_norms)
        self.choices: dict[str, Choice] = {}
        self.unbound: dict[str, str] = {}
        places = {n: p for n, p in graph.places.items() if p.kind != "constant" or n in weights}
        suggested = {name: self._structure.recipes(name, place) for name, place in places.items()}
        # A fused bias goes with its weight, so that must be settled first.
        for name in sorted(places, key=lambda name: self._fused_with(places[name]) is not None):
            if places[name].kind == "quantized" and not suggested[name]:
                self.unbound[name] = "it is quantized"
            elif name in graph.doubts:
                self.unbound[name] = graph.doubts[name]
            else:
                self._prove(name, places[name], suggested[name])
        # One that has changed where its name is certain shows this to be a later checkpoint.
        named = [
            n
            for n, p in places.items()
            if p.kind == "weight" and (n,) in [r.sources for r in suggested[n]]
        ]
        has_evidence = any(not is_uniform(places[name].tensor) for name in self.choices)
        self.is_original = has_evidence and all(name in self.choices for name in named)
        for name in [name for name in places if name not in self.choices | self.unbound]:
            self._settle_for(name, places[name], suggested[name])
        for name, place in graph.places.items():
            if name not in places and self.is_original and _may_hide_a_weight(place, graph):
                self._search(name, place)

    def _fused_with(self, place: Place) -> str | None:
        return next((u.inputs[1] for u in place.uses if u.op in FUSING and u.index == 2), None)

    def _prove(self, name: str, place: Place, suggested: list[Recipe]) -> None:
        of_weight = self.choices.get(self._fused_with(place) or "")
        if of_weight and isinstance((*of_weight.recipe.steps, None)[0], FoldBatchNorm):
            fold = replace(of_weight.recipe, steps=of_weight.recipe.steps[:1], result=1)
            suggested = [recipe for recipe in [fold.fitted(self._weights, place.tensor)] if recipe]
        for recipe in suggested:
            # An assumed eps may come near enough to pass, where the search finds the true one.
            if recipe.error(self._weights, place.tensor) <= (
                0.25 if ASSUMED in recipe.evidence else 1
            ):
                self.choices[name] = Choice(replace(recipe, evidence=_confirmed(recipe)), True)
                return
        if not is_uniform(place.tensor) or (place.tensor.size == 1 and place.folded_from):
            self._search(name, place, suggested)

    def _search(self, name: str, place: Place, suggested: list[Recipe] | None = None) -> None:
        hinted = {*place.folded_from, *(n for recipe in suggested or () for n in recipe.sources)}
        for candidates in self.values.searches(place):
            best: dict[tuple[str, ...], tuple[float, Recipe]] = {}
            for candidate in candidates:
                if best.get(candidate.sources, (1,))[0] and (
                    recipe := candidate.fitted(self._weights, place.tensor)
                ):
                    error = recipe.error(self._weights, place.tensor)
                    if error <= 1 and error < best.get(recipe.sources, (2,))[0]:
                        best[recipe.sources] = error, recipe
            agreeing = [sources for sources in best if set(sources) <= hinted]
            if len(agreeing or best) == 1 and (agreeing or place.tensor.size > 1):
                self.choices[name] = Choice(best[(agreeing or list(best))[0]][1], True)
            elif best and place.kind != "constant":
                self.unbound[name] = (
                    f"it equals each of {some([sources[0] for sources in best], 3)}"
                )
            if best:
                return

    def _settle_for(self, name: str, place: Place, suggested: list[Recipe]) -> None:
        recipe = suggested[0] if suggested else nearest_rows(place, self._weights)
        if recipe is None:
            made = (
                f"the exporter computed it from {some(place.folded_from)}"
                if place.folded_from
                else ""
            )
            self.unbound[name] = (
                made or "nothing in the source has its name, its values or its place"
            )
        elif self.is_original and any(own.kind == "weight" for own in self._graph.places.values()):
            self.unbound[name] = f"it should come from {some(recipe.sources)}, but has other values"
        else:
            self.choices[name] = Choice(recipe, False)


def _confirmed(recipe: Recipe) -> str:
    return recipe.evidence.partition(ASSUMED)[0]


def _may_hide_a_weight(place: Place, graph: Graph) -> bool:
    """The legacy exporter makes a constant of a parameter that is read through `.data`."""
    return not graph.parameters and place.tensor.dtype.inexact and not is_uniform(place.tensor)
