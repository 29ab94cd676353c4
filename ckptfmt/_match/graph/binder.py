"""Choosing a recipe for each place of a graph.

A recipe that the structure suggests and the values confirm goes first, then one that the values
alone single out, and last one that the structure alone suggests.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, is_bookkeeping
from ckptfmt._match.graph import proof
from ckptfmt._match.graph.recipes import (
    FOLDED_BIAS,
    FOLDED_WEIGHT,
    Recipe,
    Weights,
    identities_read,
)
from ckptfmt._match.graph.structure import BIAS_INPUT, WEIGHT_INPUT, Structure
from ckptfmt._match.graph.values import Values
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.errors import quote_names
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.tensor import Tensor


@dataclass(frozen=True)
class Choice:
    """A place's recipe, which is proven if it rebuilt the place from this source."""

    recipe: Recipe
    proven: bool


@dataclass(frozen=True)
class _Unmatched:
    """A place for which no recipe can be trusted.

    Attributes:
        omitted: the weights that went into it besides the one that the reason asks a rule for.
    """

    reason: str
    omitted: Sequence[str] = ()


@dataclass(frozen=True)
class _Held:
    """A place that keeps its value, for which these weights must keep theirs."""

    origins: list[str]


@dataclass(frozen=True)
class _Open:
    """A place that no recipe has rebuilt.

    Attributes:
        rival: a weight that has its values, although the structure names another.
    """

    rival: str | None = None


_Verdict = Choice | _Unmatched | _Held | _Open
# By the names of places.
_Verdicts = Mapping[str, _Verdict]


@dataclass(frozen=True)
class Binding:
    """What is to become of a graph's places, in the graph's order. The others are constants.

    Attributes:
        unmatched: the name of a place → why it has no recipe.
        held: the name of a place that keeps its value → the weights that must then keep theirs.
        omitted: the weights that went into a place, and that its recipe doesn't or wouldn't read.
        is_original: whether the graph seems to have been exported from this very checkpoint.
    """

    choices: Mapping[str, Choice]
    unmatched: Mapping[str, str]
    held: Mapping[str, list[str]]
    omitted: Sequence[str]
    is_original: bool


def bind(graph: Graph, weights: Weights, values: Values, eps: float | None) -> Binding:
    """Choose a recipe for each place of a graph that owes something to the weights."""
    binder = _Binder(graph, weights, values, eps)
    verdicts = binder.prove_places()
    verdicts |= binder.overrule_structure(verdicts)
    is_original = binder.is_original(verdicts)
    verdicts |= binder.settle_open_places(verdicts, is_original)
    verdicts |= binder.check_against_exporter(verdicts, is_original)
    if is_original and not graph.parameters:
        verdicts |= binder.search_constants(verdicts)

    choices, unmatched, held = {}, {}, {}
    omitted: list[str] = []
    for name, place in graph.places.items():
        match verdicts.get(name):
            case Choice() as choice:
                choices[name] = choice
                omitted += proof.omitted_sources(choice.recipe, place, weights)
            case _Unmatched() as verdict:
                unmatched[name] = verdict.reason
                omitted += verdict.omitted
            case _Held(origins):
                held[name] = origins
    return Binding(choices, unmatched, held, omitted, is_original)


class _Binder:
    """The steps of `bind`. Each returns the verdicts that it has reached or changed."""

    def __init__(self, graph: Graph, weights: Weights, values: Values, eps: float | None) -> None:
        self._graph, self._weights, self._values = graph, weights, values
        # A constant that has a weight's name is that weight.
        self._places = {
            name: place
            for name, place in graph.places.items()
            if place.kind != "constant" or name in weights
        }
        structure = Structure(graph, weights, eps)
        self._suggested = {
            name: structure.suggestions(name, place) for name, place in self._places.items()
        }

    def prove_places(self) -> dict[str, _Verdict]:
        """Look for a recipe that rebuilds each place."""
        verdicts: dict[str, _Verdict] = {}
        # A fused bias goes with its weight, so that must be settled first.
        for name in sorted(self._places, key=lambda name: bool(self._weight_beside(name))):
            place = self._places[name]
            if place.kind == "quantized" and not self._suggested[name]:
                verdicts[name] = _Unmatched("it is quantized")
            elif name in self._graph.doubts:
                verdicts[name] = _Unmatched(self._graph.doubts[name])
            else:
                verdicts[name] = self._prove(place, self._candidates(name, verdicts))
        return verdicts

    def overrule_structure(self, verdicts: _Verdicts) -> _Verdicts:
        """Let a rival have a place, if the weights that the structure names are proven elsewhere.

        Those have then not been trained on, so it was the structure that misled.
        """
        unread = self._unread(_chosen(verdicts).values())
        changed = {}
        for name, verdict in verdicts.items():
            if not isinstance(verdict, _Open) or verdict.rival is None:
                continue
            if all(unread.isdisjoint(recipe.sources) for recipe in self._suggested[name]):
                changed[name] = self._search(self._places[name], suggested=[])
        return changed

    def is_original(self, verdicts: _Verdicts) -> bool:
        """Tell whether the graph seems to have been exported from this very checkpoint."""
        chosen = _chosen(verdicts)
        # Zeros and ones are the same in many checkpoints.
        if all(is_uniform(self._places[name].tensor) for name in chosen):
            return False
        missing: dict[str, Recipe] = {}
        for name, verdict in verdicts.items():
            if not isinstance(verdict, _Open):
                continue
            if verdict.rival is not None or self._is_certain_by_name(name):
                return False
            if self._suggested[name]:
                missing[name] = self._suggested[name][0]
        return not self._were_trained_on(missing, chosen.values())

    def settle_open_places(self, verdicts: _Verdicts, is_original: bool) -> _Verdicts:
        """Give each place that nothing rebuilt an unproven recipe, if that can be trusted."""
        # The original rebuilds every place, so there a suggestion that fails is wrong. But where
        # no place has kept a weight's name, too little shows this to be the original.
        must_rebuild = is_original and any(
            place.kind == "weight" for place in self._graph.places.values()
        )
        return {
            name: self._settle(name, verdict.rival, must_rebuild)
            for name, verdict in verdicts.items()
            if isinstance(verdict, _Open)
        }

    def check_against_exporter(self, verdicts: _Verdicts, is_original: bool) -> _Verdicts:
        """Reject the recipes that leave out something which the exporter says it used."""
        rejected = {}
        for name, recipe in _chosen(verdicts).items():
            place = self._places[name]
            if operations := proof.omitted_operations(recipe, place):
                rejected[name] = _Unmatched(_origin(place, operations))
            # From the original, an omitted weight can be pinned at its value instead.
            elif not is_original and proof.omitted_sources(recipe, place, self._weights):
                rejected[name] = _Unmatched(_origin(place))
        return rejected

    def search_constants(self, verdicts: _Verdicts) -> _Verdicts:
        """Look for weights among the constants.

        The legacy exporter makes a constant of a parameter that is read through `.data`.
        """
        unread = self._unread(_chosen(verdicts).values())
        reached: dict[str, _Verdict] = {}
        for name, place in self._graph.places.items():
            if name in self._places or not place.tensor.dtype.inexact or is_uniform(place.tensor):
                continue
            verdict = self._search(place, suggested=[])
            if isinstance(verdict, Choice) and unread.isdisjoint(verdict.recipe.sources):
                sources = quote_names(verdict.recipe.sources)
                verdict = _Unmatched(f"it may be a fixed copy of {sources}, or the weight itself")
            reached[name] = verdict
        return reached

    def _weight_beside(self, name: str) -> str | None:
        """Return the place of the weight whose bias this is, in a node that can take a fold."""
        for use in self._places[name].uses:
            if use.op in FUSING_OPERATORS and use.index == BIAS_INPUT:
                return use.place_at(WEIGHT_INPUT)
        return None

    def _candidates(self, name: str, verdicts: _Verdicts) -> list[Recipe]:
        """Return a place's suggestions; or, for the bias of a folded weight, that same fold."""
        weight = self._weight_beside(name)
        of_weight = None if weight is None else verdicts.get(weight)
        if not isinstance(of_weight, Choice) or of_weight.recipe.fold is None:
            return self._suggested[name]
        bias = replace(of_weight.recipe, steps=(of_weight.recipe.fold,), result=FOLDED_BIAS)
        recipe = bias.cast_for(self._weights, self._places[name].tensor)
        return [] if recipe is None else [recipe]

    def _prove(self, place: Place, suggested: list[Recipe]) -> _Verdict:
        """Take the first suggestion that rebuilds a place, or else search for its values."""
        for recipe in suggested:
            if recipe.rebuilds(self._weights, place.tensor):
                return self._proven(place, recipe)
        # A fill could have come from anywhere, unless the exporter says where a scalar did.
        is_traced = place.tensor.size == 1 and bool(place.folded_from) and len(place.uses) <= 1
        if is_uniform(place.tensor) and not is_traced:
            return _Open()
        return self._search(place, suggested)

    def _proven(self, place: Place, recipe: Recipe) -> Choice:
        """Choose a recipe that rebuilds a place, with the best eps if the graph has none."""
        is_eps_recorded = any(use.eps is not None for use in place.uses)
        if recipe.fold and recipe.result == FOLDED_WEIGHT and not is_eps_recorded:
            recipe = proof.with_best_eps(recipe, place, self._weights)
        return Choice(recipe, proven=True)

    def _search(self, place: Place, suggested: Sequence[Recipe]) -> _Verdict:
        """Judge a place by the plainest kind of recipe that rebuilds it."""
        for candidates in self._values.searches(place):
            if recipes := self._rebuilding(place, candidates):
                return self._choose_among(place, recipes, suggested)
        # This must not pass for a constant, nor for a copy of a weight that was trained on.
        for recipe in self._values.in_proportion(place):
            if proof.misses_by_a_factor(recipe, place, self._weights):
                return _Unmatched(
                    f"it is {quote_names(recipe.sources)} times a factor that may depend on the "
                    "weights; if that is fixed, give it a rule with a scale step",
                    proof.omitted_sources(recipe, place, self._weights),
                )
        return _Open()

    def _rebuilding(self, place: Place, candidates: Iterable[Recipe]) -> list[Recipe]:
        """Return, for each set of sources, the candidate that rebuilds a place best, if any."""
        best: dict[tuple[str, ...], Recipe] = {}
        errors: dict[tuple[str, ...], float] = {}
        for candidate in candidates:
            least = errors.get(candidate.sources, np.inf)
            if least == 0:
                continue
            recipe = candidate.cast_for(self._weights, place.tensor)
            if recipe is None:
                continue
            error = recipe.error(self._weights, place.tensor)
            if error <= 1 and error < least:
                best[recipe.sources] = recipe
                errors[recipe.sources] = error
        return list(best.values())

    def _choose_among(
        self, place: Place, recipes: list[Recipe], suggested: Sequence[Recipe]
    ) -> _Verdict:
        """Choose one of the recipes that rebuild a place, if something singles it out."""
        allowed = [recipe for recipe in recipes if not self._contradicts(recipe, suggested)]
        if not allowed:
            return _Open(rival=recipes[0].sources[-1])
        # Of equal results that it merged, the exporter gives the origin of only one.
        may_be_merged = len(allowed) > 1 and len(place.uses) > 1
        hints = {*place.folded_from, *(name for recipe in suggested for name in recipe.sources)}
        hinted = [recipe for recipe in allowed if hints.issuperset(recipe.sources)]
        if len(hinted) == 1 and not may_be_merged:
            return self._proven(place, hinted[0])
        if len(allowed) == 1 and place.tensor.size > 1:
            return self._proven(place, allowed[0])
        if place.kind == "constant":
            return _Open()
        names = [recipe.sources[0] for recipe in allowed]
        return _Unmatched(f"it equals each of {quote_names(names, 3)}")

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

    def _unread(self, recipes: Iterable[Recipe]) -> set[str]:
        """Return the weights that none of these recipes reads, and that could matter."""
        read = identities_read(recipes, self._weights)
        return {
            name
            for name, tensor in self._weights.items()
            if tensor._identity not in read and not is_bookkeeping(name)
        }

    def _is_certain_by_name(self, name: str) -> bool:
        """Tell whether a place is a weight that the source has under the same name."""
        is_in_source = any(recipe.sources == (name,) for recipe in self._suggested[name])
        return is_in_source and self._places[name].kind == "weight"

    def _were_trained_on(self, missing: Mapping[str, Recipe], chosen: Iterable[Recipe]) -> bool:
        """Tell whether recipes miss their places because weights changed, not by being wrong."""
        if not missing:
            return False
        is_all_read = not self._unread([*chosen, *missing.values()])
        for name, recipe in missing.items():
            place = self._places[name]
            if any(use.owner == recipe.sources[0] for use in place.uses):
                continue
            if not is_all_read or not proof.looks_trained_on(recipe, place, self._weights):
                return False
        return True

    def _settle(self, name: str, rival: str | None, must_rebuild: bool) -> _Verdict:
        """Judge a place that nothing rebuilt, by what the structure suggests."""
        place = self._places[name]
        if not self._suggested[name]:
            if origins := self._origins_of_indices(place):
                return _Held(origins)
            return _Unmatched(_origin(place, proof.irregular_operations(place)))
        recipe = self._suggested[name][0]
        if must_rebuild:
            sources = quote_names(recipe.sources)
            return _Unmatched(f"it should come from {sources}, but has other values")
        return Choice(replace(recipe, evidence=replace(recipe.evidence, rival=rival)), proven=False)

    def _origins_of_indices(self, place: Place) -> list[str]:
        """Return the indices and masks that a folded integer or boolean tensor may be made of."""
        if place.kind != "derived" or place.tensor.dtype.inexact:
            return []
        if place.folded_from:
            is_untrained = set(place.folded_from).issubset(self._indices_and_masks)
            return list(place.folded_from) if is_untrained else []
        return [
            name
            for name in self._indices_and_masks
            if self._weights[name].size >= place.tensor.size
        ]

    @cached_property
    def _indices_and_masks(self) -> list[str]:
        return [
            name
            for name, tensor in self._weights.items()
            if not is_bookkeeping(name) and (not tensor.dtype.inexact or _is_mask(tensor))
        ]


def _chosen(verdicts: _Verdicts) -> dict[str, Recipe]:
    """Return the recipes that have been chosen so far, by the names of their places."""
    return {
        name: verdict.recipe for name, verdict in verdicts.items() if isinstance(verdict, Choice)
    }


def _is_mask(tensor: Tensor) -> bool:
    """Tell whether a tensor has both zeros and ones, and nothing else."""
    for chunk in tensor.chunks():
        elements = np.frombuffer(chunk, tensor.dtype.numpy())
        if not ((elements == 0) | (elements == 1)).all():
            return False
    return not is_uniform(tensor)


def _origin(place: Place, operations: Sequence[str] = ()) -> str:
    """Say what is known of where a place that has no recipe came from."""
    if not place.folded_from:
        return "nothing in the source has its name, its values or its place"
    origin = f"the exporter computed it from {quote_names(place.folded_from)}"
    return f"{origin} with {quote_names(operations)}" if operations else origin
