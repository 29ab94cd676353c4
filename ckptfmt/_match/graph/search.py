"""Judging a place by the recipes that its values lead to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ckptfmt._match.graph import named_folds, proof
from ckptfmt._match.graph.recipes import FOLDED_WEIGHT, Clue, Recipe, Weights, identities_read
from ckptfmt._match.graph.structure import Structure, fold_sources
from ckptfmt._match.graph.values import Values
from ckptfmt._match.graph.verdicts import Choice, Held, Open, Unmatched, Verdict
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.errors import quote_names
from ckptfmt._model.graph import Graph, Place

# With more explanations than this, the weights are pinned instead of compared at each reset.
_MOST_EXPLANATIONS = 8


def explanations(place: Place, weights: Weights, values: Values) -> list[Recipe]:
    """Return the recipes of the plainest kind that rebuild a place."""
    for candidates in values.searches(place):
        if recipes := _rebuilding(place, candidates, weights):
            return recipes
    return []


def _rebuilding(place: Place, candidates: Iterable[Recipe], weights: Weights) -> list[Recipe]:
    """Return the candidates that rebuild a place; of those that differ in eps alone, the best."""
    best: dict[str, tuple[float, Recipe]] = {}
    for candidate in candidates:
        steps = candidate.steps[1:] if candidate.fold else candidate.steps
        key = repr((candidate.sources, candidate.result, steps))
        least = best[key][0] if key in best else np.inf
        recipe = candidate.cast_for(weights, place.tensor) if least else None
        if recipe is not None:
            error = recipe.error(weights, place.tensor)
            if error <= 1 and error < least and not proof.is_about_a_copy(recipe, place, weights):
                best[key] = error, recipe
    return [recipe for _, recipe in best.values()]


class Search:
    """The search for a place's values, with the structure to choose among what it finds."""

    def __init__(
        self, graph: Graph, weights: Weights, values: Values, structure: Structure
    ) -> None:
        self._graph, self._weights = graph, weights
        self._values, self._structure = values, structure

    def judge(self, place: Place, suggested: Sequence[Recipe]) -> Verdict:
        """Judge a place by the plainest kind of recipe that rebuilds it."""
        if recipes := explanations(place, self._weights, self._values):
            return self._choose_among(place, recipes, suggested)
        # This must not pass for a constant, nor for a copy of a weight that was trained on.
        for recipe in self._values.in_proportion(place):
            attending = named_folds.with_attention_scale(recipe, place, self._graph)
            if attending and (fitting := _rebuilding(place, [attending], self._weights)):
                return Choice(fitting[0], proven=True)
            scaled = proof.scaled_to(recipe, place, self._weights)
            if scaled is not None and proof.has_a_fixed_factor(recipe, place):
                return Choice(scaled, proven=True)
            if scaled is not None:
                return Unmatched(
                    f"it is {quote_names(recipe.sources)} times a factor that may depend on the "
                    "weights; if that is fixed, give it a rule with a scale step",
                    proof.omitted_sources(recipe, place, self._weights),
                )
        return Open()

    def confirmed(self, place: Place, recipe: Recipe) -> Choice:
        """Choose a suggestion that rebuilds a place, with any BatchNorm that does so too."""
        recipe, rivals = self._with_best_eps(place, recipe), []
        if recipe.evidence.clue is Clue.NEIGHBOURING_NORM:
            kernel = recipe.sources[0]
            for norm in self._structure.norms_after(kernel)[1:]:
                rivals.append(replace(recipe, sources=fold_sources(self._weights, kernel, norm)))
        others = _rebuilding(place, rivals, self._weights)
        return Choice(recipe, proven=True, others=tuple(others))

    def _with_best_eps(self, place: Place, recipe: Recipe) -> Recipe:
        """Return a recipe that rebuilds a place, with the best eps if the graph has none."""
        is_eps_recorded = any(use.eps is not None for use in place.uses)
        if recipe.fold and recipe.result == FOLDED_WEIGHT and not is_eps_recorded:
            return proof.with_best_eps(recipe, place, self._weights)
        return recipe

    def _choose_among(
        self, place: Place, recipes: list[Recipe], suggested: Sequence[Recipe]
    ) -> Verdict:
        """Keep all the recipes that rebuild a place, less those that the structure rules out."""
        allowed = [recipe for recipe in recipes if not self._contradicts(recipe, suggested)]
        if not allowed:
            return Open(rival=recipes[0].sources[-1])
        for is_favoured in self._preferences(place, allowed, suggested):
            allowed = list(filter(is_favoured, allowed)) or allowed
        if len(allowed) > _MOST_EXPLANATIONS:
            return Held([name for recipe in allowed for name in recipe.sources])
        first, *others = (self._with_best_eps(place, recipe) for recipe in allowed)
        return Choice(first, proven=True, others=tuple(others))

    def _preferences(
        self, place: Place, recipes: list[Recipe], suggested: Sequence[Recipe]
    ) -> Iterator[Callable[[Recipe], bool]]:
        """Yield the tests by which the structure tells recipes apart, the surest first."""
        # Of equal results that it merged, the exporter gives the origin of only one.
        if len(recipes) == 1 or len(place.uses) > 1:
            return
        hints = {*place.folded_from, *(name for recipe in suggested for name in recipe.sources)}
        yield lambda recipe: hints.issuperset(recipe.sources)
        yield lambda recipe: self._structure.is_in_scope(recipe.sources[0], place)
        yield lambda recipe: named_folds.is_leading_token(recipe, place, self._graph)
        if len({recipe.sources[0] for recipe in recipes}) == 1:
            norms = self._structure.norms_after(recipes[0].sources[0])
            yield lambda recipe: any(norm.variance in recipe.sources for norm in norms)
        if not self._graph.is_optimized:
            # An exporter gives a new name to what it computed, and not to a mere copy.
            yield lambda recipe: bool(recipe.steps) or not self._is_elsewhere(recipe, recipes)

    def _is_elsewhere(self, copy: Recipe, recipes: list[Recipe]) -> bool:
        """Tell whether a weight is accounted for without this copy of it."""
        is_rearranged = any(other.sources == copy.sources and other.steps for other in recipes)
        return is_rearranged or copy.sources[0] in self._graph.places

    def _contradicts(self, recipe: Recipe, suggested: Sequence[Recipe]) -> bool:
        """Tell whether a recipe reads other weights than those that the structure names.

        Equal values are no reason to: the named weight may have been trained on, and its twin not.
        """
        if not suggested:
            return False
        named = identities_read(suggested, self._weights)
        sources = [self._weights[name] for name in recipe.sources]
        if sources[0]._identity not in named:
            return True
        # Any untrained BatchNorm can stand in for the one that was folded before it was trained.
        others = [tensor for tensor in sources if tensor._identity not in named]
        suggests_fold = any(suggestion.fold for suggestion in suggested)
        return suggests_fold and bool(others) and all(map(is_uniform, others))
