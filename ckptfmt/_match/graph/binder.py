"""Choosing a recipe for each place of a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS as FUSING
from ckptfmt._match.graph import proof
from ckptfmt._match.graph.lookups import nearest_rows
from ckptfmt._match.graph.structure import Structure
from ckptfmt._match.graph.values import FITTED, Values
from ckptfmt._match.recipes import Recipe, Weights
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.errors import quote_names
from ckptfmt._model.graph import BOOKKEEPING, Graph, Place
from ckptfmt._model.tensor import Tensor


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    proven: bool


class Binder:
    """A recipe that the structure suggests and the values confirm goes first, then one that the
    values alone single out, and last one that the structure alone suggests.

    Attributes:
        unmatched: the name of a place → why it has no recipe.
        held: the name of a place that keeps its value → the weights that must then keep theirs.
        is_original: whether the graph seems to have been exported from this very checkpoint.
    """

    def __init__(self, graph: Graph, weights: Weights, eps: float | None) -> None:
        self._graph, self._weights = graph, weights
        self._structure = Structure(graph, weights, eps)
        self.values = Values(weights, self._structure.loose_norms)
        self.choices: dict[str, Choice] = {}
        self.unmatched: dict[str, str] = {}
        self.held: dict[str, list[str]] = {}
        # The name of a place → a weight that has its values, though the structure names another.
        self._rivals: dict[str, str] = {}
        places = {n: p for n, p in graph.places.items() if p.kind != "constant" or n in weights}
        suggested = {name: self._structure.recipes(name, place) for name, place in places.items()}
        # A fused bias goes with its weight, so that must be settled first.
        for name in sorted(places, key=lambda name: self._fused_with(places[name]) is not None):
            if places[name].kind == "quantized" and not suggested[name]:
                self.unmatched[name] = "it is quantized"
            elif name in graph.doubts:
                self.unmatched[name] = graph.doubts[name]
            else:
                self._prove(name, places[name], suggested[name])
        # A weight that is proven elsewhere has not been trained on, so the structure misled.
        left_over = set(self._left_over())
        for name in list(self._rivals):
            if all(left_over.isdisjoint(recipe.sources) for recipe in suggested[name]):
                del self._rivals[name]
                self._search(name, places[name])
        # One that has changed where its name is certain shows this to be a later checkpoint.
        named = [
            n
            for n, p in places.items()
            if p.kind == "weight" and (n,) in [r.sources for r in suggested[n]]
        ]
        has_evidence = any(not is_uniform(places[name].tensor) for name in self.choices)
        failed = {n: suggested[n] for n in places if n not in self.choices | self.unmatched}
        self.is_original = (
            has_evidence
            and not self._rivals
            and not any(name in failed for name in named)
            and not self._were_trained_on({n: own[0] for n, own in failed.items() if own})
        )
        for name, recipes in failed.items():
            self._settle_for(name, places[name], recipes)
        self._check_against_exporter()
        if self.is_original and not graph.parameters:
            self._search_constants([name for name in graph.places if name not in places])

    def _left_over(self, more: Iterable[Recipe] = ()) -> list[str]:
        recipes = [*(choice.recipe for choice in self.choices.values()), *more]
        read = {self._weights[name]._identity for recipe in recipes for name in recipe.sources}
        return [
            name
            for name, tensor in self._weights.items()
            if tensor._identity not in read and not name.endswith(BOOKKEEPING)
        ]

    def _were_trained_on(self, failed: dict[str, Recipe]) -> bool:
        """Whether the recipes miss because their weights changed, not because they are wrong."""
        places, is_all_read = self._graph.places, not self._left_over(failed.values())
        return bool(failed) and all(
            any(use.owner == recipe.sources[0] for use in places[name].uses)
            or (is_all_read and proof.looks_trained_on(recipe, places[name], self._weights))
            for name, recipe in failed.items()
        )

    def _check_against_exporter(self) -> None:
        for name, choice in list(self.choices.items()):
            place = self._graph.places[name]
            operations = proof.omitted_operations(choice.recipe, place)
            sources = proof.omitted_sources(choice.recipe, place, self._weights)
            if operations or (sources and not self.is_original):
                del self.choices[name]
                how = f" with {quote_names(operations)}" if operations else ""
                self.unmatched[name] = _computed(place) + how

    def _search_constants(self, names: list[str]) -> None:
        """The legacy exporter makes a constant of a parameter that is read through `.data`."""
        left_over = set(self._left_over())
        for name in names:
            place = self._graph.places[name]
            if place.tensor.dtype.inexact and not is_uniform(place.tensor):
                self._search(name, place)
            if name in self.choices and left_over.isdisjoint(self.choices[name].recipe.sources):
                sources = quote_names(self.choices.pop(name).recipe.sources)
                self.unmatched[name] = f"it may be a fixed copy of {sources}, or the weight itself"

    def _fused_with(self, place: Place) -> str | None:
        return next((u.inputs[1] for u in place.uses if u.op in FUSING and u.index == 2), None)

    def _prove(self, name: str, place: Place, suggested: list[Recipe]) -> None:
        of_weight = self.choices.get(self._fused_with(place) or "")
        if of_weight and proof.is_fold(of_weight.recipe):
            fold = replace(of_weight.recipe, steps=of_weight.recipe.steps[:1], result=1)
            fitted = fold.fitted(self._weights, place.tensor)
            suggested = [fitted] if fitted else []
        for recipe in suggested:
            if recipe.error(self._weights, place.tensor) <= 1:
                self._accept(name, place, recipe)
                return
        is_lone_scalar = place.tensor.size == 1 and place.folded_from and len(place.uses) <= 1
        if not is_uniform(place.tensor) or is_lone_scalar:
            self._search(name, place, suggested)

    def _accept(self, name: str, place: Place, recipe: Recipe) -> None:
        if proof.is_fold(recipe) and not recipe.result and all(u.eps is None for u in place.uses):
            recipe = proof.with_best_eps(recipe, place, self._weights)
        self.choices[name] = Choice(recipe, recipe.evidence != FITTED)

    def _overrules(self, found: Recipe, suggested: Sequence[Recipe]) -> bool:
        """Equal values are no reason to: the weight may have been trained on, and its twin not."""
        named = {self._weights[n]._identity for recipe in suggested for n in recipe.sources}
        others = [t for n in found.sources if (t := self._weights[n])._identity not in named]
        if self._weights[found.sources[0]]._identity not in named:
            return bool(suggested)
        return bool(others) and any(map(proof.is_fold, suggested)) and all(map(is_uniform, others))

    def _search(self, name: str, place: Place, suggested: Sequence[Recipe] = ()) -> None:
        hinted = {*place.folded_from, *(n for recipe in suggested for n in recipe.sources)}
        for candidates in self.values.searches(place):
            best = self._best_by_sources(candidates, place)
            rivals = [s for s, recipe in best.items() if self._overrules(recipe, suggested)]
            if rivals and len(rivals) == len(best):
                self._rivals[name] = rivals[0][-1]
                return
            best = {sources: own for sources, own in best.items() if sources not in rivals}
            # Of equal results that it merged, the exporter gives the origin of only one.
            may_be_merged = len(best) > 1 and len(place.uses) > 1
            agreeing = [s for s in best if set(s) <= hinted and not may_be_merged]
            if len(agreeing or best) == 1 and (agreeing or place.tensor.size > 1):
                self._accept(name, place, best[(agreeing or list(best))[0]])
            elif best and place.kind != "constant":
                self.unmatched[name] = (
                    f"it equals each of {quote_names([sources[0] for sources in best], 3)}"
                )
            if best:
                return

    def _best_by_sources(
        self, candidates: Iterable[Recipe], place: Place
    ) -> dict[tuple[str, ...], Recipe]:
        """Of those that rebuild the place, the one that misses least for each set of sources."""
        best: dict[tuple[str, ...], Recipe] = {}
        errors: dict[tuple[str, ...], float] = {}
        for candidate in candidates:
            least = errors.get(candidate.sources, np.inf)
            if least and (recipe := candidate.fitted(self._weights, place.tensor)):
                error = recipe.error(self._weights, place.tensor)
                if error <= 1 and error < least:
                    best[recipe.sources], errors[recipe.sources] = recipe, error
        return best

    def _settle_for(self, name: str, place: Place, suggested: list[Recipe]) -> None:
        recipe = suggested[0] if suggested else nearest_rows(place, self._weights)
        if recipe is None and (origins := self._origins_of_indices(place)):
            self.held[name] = origins
        elif recipe is None:
            self.unmatched[name] = _computed(place)
        elif self.is_original and any(own.kind == "weight" for own in self._graph.places.values()):
            self.unmatched[name] = (
                f"it should come from {quote_names(recipe.sources)}, but has other values"
            )
        else:
            rival = (
                f", though {self._rivals[name]!r} has its values" if name in self._rivals else ""
            )
            self.choices[name] = Choice(replace(recipe, evidence=recipe.evidence + rival), False)

    def _origins_of_indices(self, place: Place) -> list[str]:
        """The indices and masks that a folded integer or boolean tensor may have come from."""
        if place.kind != "derived" or place.tensor.dtype.inexact:
            return []
        if place.folded_from:
            is_untrained = set(place.folded_from).issubset(self._untrained)
            return list(place.folded_from) if is_untrained else []
        return [name for name in self._untrained if self._weights[name].size >= place.tensor.size]

    @cached_property
    def _untrained(self) -> list[str]:
        return [
            name
            for name, tensor in self._weights.items()
            if not name.endswith(BOOKKEEPING) and (not tensor.dtype.inexact or _is_mask(tensor))
        ]


def _is_mask(tensor: Tensor) -> bool:
    chunks = (np.frombuffer(chunk, tensor.dtype.numpy()) for chunk in tensor.chunks())
    return all(((own == 0) | (own == 1)).all() for own in chunks) and not is_uniform(tensor)


def _computed(place: Place) -> str:
    if place.folded_from:
        return f"the exporter computed it from {quote_names(place.folded_from)}"
    return "nothing in the source has its name, its values or its place"
