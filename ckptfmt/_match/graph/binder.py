"""Choosing a recipe for each place of a graph.

A recipe that the structure suggests and the values confirm goes first, then one that the values
alone single out, and last one that the structure alone suggests.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ckptfmt._frameworks.exported import bias_beside, has_magnitudes, is_adapter
from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, is_bookkeeping
from ckptfmt._match.graph import proof
from ckptfmt._match.graph.answers import Answers
from ckptfmt._match.graph.named_folds import scaled_bias
from ckptfmt._match.graph.omissions import gates_beside_folds, initial_states, placeless_shifts
from ckptfmt._match.graph.origins import Origins
from ckptfmt._match.graph.recipes import (
    FOLDED_BIAS,
    Clue,
    Evidence,
    Recipe,
    Weights,
    identities_read,
    reshaping,
)
from ckptfmt._match.graph.search import Search, explanations
from ckptfmt._match.graph.sharing import separated
from ckptfmt._match.graph.structure import BIAS_INPUT, WEIGHT_INPUT, Structure
from ckptfmt._match.graph.values import Values
from ckptfmt._match.graph.verdicts import (
    Choice,
    Held,
    Open,
    Unmatched,
    Verdict,
    Verdicts,
    choices_among,
)
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.errors import quote_names
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.regularity import is_fill


@dataclass(frozen=True)
class Binding:
    """What is to become of a graph's places, in the graph's order. The others are constants.

    Attributes:
        graph: the graph with its merged tensors taken apart, whose places these are.
        unmatched: the name of a place → why it has no recipe.
        held: the name of a place that keeps its value → the weights that must then keep theirs.
        omitted: the weights that went into a place, and that its recipe doesn't or wouldn't read.
        is_original: whether the graph seems to have been exported from this very checkpoint.
    """

    graph: Graph
    choices: Mapping[str, Choice]
    unmatched: Mapping[str, str]
    held: Mapping[str, Sequence[str]]
    omitted: Sequence[str]
    is_original: bool


def bind(graph: Graph, weights: Weights, values: Values, answers: Answers) -> Binding:
    """Choose a recipe for each place of a graph that owes something to the weights."""
    whole = graph
    graph, origins = separated(graph, lambda place: len(explanations(place, weights, values)) > 1)
    binder = _Binder(graph, weights, values, origins, answers)
    verdicts = binder.prove_places()
    verdicts |= binder.overrule_structure(verdicts)
    if not graph.parameters:
        verdicts |= binder.search_constants(verdicts)
    is_original = binder.is_original(verdicts)
    verdicts |= binder.settle_open_places(verdicts, is_original)
    verdicts |= binder.check_against_exporter(verdicts, is_original)
    verdicts |= binder.restore_biases(verdicts)

    choices = choices_among(verdicts)
    if answers.eps is None and (usual := _eps_of_the_others(choices.values())) is not None:
        return bind(whole, weights, values, replace(answers, eps=usual))
    unmatched, held = {}, {}
    omitted = [*placeless_shifts(choices.values()), *gates_beside_folds(graph, choices)]
    for name, place in graph.places.items():
        match verdicts.get(name):
            case Choice() as choice:
                lacking = proof.omitted_sources(choice.recipe, place, weights)
                omitted += [each for each in lacking if each not in initial_states(graph, place)]
                if graph.may_hide_arithmetic(place):
                    omitted += choice.recipe.sources
            case Unmatched() as verdict:
                unmatched[name] = verdict.reason
                omitted += verdict.omitted
            case Held(sources):
                omitted += sources
                # A further use follows its tensor, so it needs holding only if that changes.
                is_constant = place.kind == "constant" or name in whole.spares
                if not is_constant or isinstance(verdicts.get(origins.get(name, "")), Choice):
                    held[name] = sources
    sources_of = Origins(graph, weights, choices)
    for name, scalar in graph.folded_scalars.items():
        if (reduced := sources_of.of_scalar(scalar)) is None:
            unmatched[name] = _origin(scalar, scalar.operations)
        else:
            omitted += reduced
    choices = {name: choices[name] for name in graph.places if name in choices}
    return Binding(graph, choices, unmatched, held, omitted, is_original)


def _eps_of_the_others(choices: Iterable[Choice]) -> float | None:
    """Return the one eps that folds have shown, if another is assumed for those that show none."""
    recipes = [choice.recipe for choice in choices]
    assumed = {recipe.evidence.assumed_eps for recipe in recipes} - {None}
    shown = {each.fold.eps for each in recipes if each.fold and each.evidence.assumed_eps is None}
    return shown.pop() if len(shown) == 1 and assumed - shown else None


class _Binder:
    """The steps of `bind`. Each returns the verdicts that it has reached or changed."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        values: Values,
        origins: Mapping[str, str],
        answers: Answers,
    ) -> None:
        self._graph, self._weights, self._origins = graph, weights, origins
        self._absent_biases = {
            name: place
            for name, place in graph.places.items()
            if name in graph.spares and name not in origins
        }
        # A constant that has a weight's name is that weight.
        self._constants = {
            name: place
            for name, place in graph.places.items()
            if place.kind == "constant" and name not in weights and name not in origins
        }
        self._places = {
            name: place
            for name, place in graph.places.items()
            if name not in self._absent_biases
            and (name not in self._constants or (not graph.parameters and _may_be_learnt(place)))
        }
        self._weight_of_node = {
            use.node: name
            for name, place in self._places.items()
            for use in place.uses
            if use.op in (*FUSING_OPERATORS, "MatMul") and use.index == WEIGHT_INPUT
        }
        self._name_counts = Counter(tensor._identity for tensor in weights.values())
        structure = Structure(graph, weights, origins, answers)
        self._search = Search(graph, weights, values, structure)
        self._suggested = {
            name: structure.suggestions(name, place) for name, place in self._places.items()
        }

    def prove_places(self) -> dict[str, Verdict]:
        """Look for a recipe that rebuilds each place."""
        verdicts: dict[str, Verdict] = {}
        # A bias goes with its weight, so that must be settled first.
        for name in sorted(self._places, key=lambda name: bool(self._weight_beside(name))):
            place = self._places[name]
            if place.kind == "quantized" and not self._suggested[name]:
                verdicts[name] = Unmatched("it is quantized")
            elif name in self._graph.doubts:
                verdicts[name] = Unmatched(self._graph.doubts[name])
            elif folded := self._folded_bias(name, verdicts):
                is_proven = folded.recipe.rebuilds(self._weights, place.tensor)
                verdicts[name] = folded if is_proven else self._prove(place, [])
                self._suggested[name] = []
            else:
                suggested = [*self._suggested[name], *self._layers_bias(name, verdicts)]
                verdicts[name] = self._prove(place, suggested)
        return verdicts

    def overrule_structure(self, verdicts: Verdicts) -> Verdicts:
        """Let a rival have a place, if the weights that the structure names are proven elsewhere.

        Those have then not been trained on, so it was the structure that misled.
        """
        unread = self._unread(_chosen(verdicts).values())
        changed = {}
        for name, verdict in verdicts.items():
            if not isinstance(verdict, Open) or verdict.rival is None:
                continue
            if all(unread.isdisjoint(recipe.sources) for recipe in self._suggested[name]):
                changed[name] = self._search.judge(self._places[name], suggested=[])
        return changed

    def is_original(self, verdicts: Verdicts) -> bool:
        """Tell whether the graph seems to have been exported from this very checkpoint."""
        chosen = _chosen(verdicts)
        # Zeros and ones are the same in many checkpoints.
        if all(is_uniform(self._graph.places[name].tensor) for name in chosen):
            return False
        if self._graph.is_optimized:  # An optimizer may rewrite a weight under its own name.
            return True
        missing: dict[str, Recipe] = {}
        for name, verdict in verdicts.items():
            if not isinstance(verdict, Open):
                continue
            if verdict.rival is not None or self._is_certain_by_name(name):
                return False
            if self._suggested[name]:
                missing[name] = self._suggested[name][0]
        return not self._were_trained_on(missing, chosen.values())

    def settle_open_places(self, verdicts: Verdicts, is_original: bool) -> Verdicts:
        """Hold each place that nothing rebuilt, or give it an unproven recipe, if that is safe."""
        # The original rebuilds every place, so there a suggestion that fails is wrong. But where
        # no place has kept a weight's name, too little shows this to be the original.
        must_rebuild = is_original and (
            self._graph.is_optimized
            or any(place.kind == "weight" for place in self._graph.places.values())
        )
        choices = choices_among(verdicts)
        origins = Origins(self._graph, self._weights, choices)
        # The graph's other tensors are then the frozen model's.
        recipes = chain(_chosen(verdicts).values(), *self._suggested.values())
        is_plain_adapter = is_adapter(self._weights) and not has_magnitudes(self._weights)
        is_whole_adapter = is_plain_adapter and not self._unread(recipes)
        settled: dict[str, Verdict] = {}
        for name, verdict in verdicts.items():
            if not isinstance(verdict, Open):
                continue
            place, suggested = self._places[name], self._suggested[name]
            sources = None
            if not suggested or (must_rebuild and is_fill(place.tensor)):
                sources = origins.of(name, place, name in self._origins, is_original)
            if name in self._constants:
                settled[name] = Held([])
            elif sources is not None:
                settled[name] = Held(sources)
            elif suggested:
                settled[name] = self._settle(name, verdict.rival, must_rebuild)
            elif is_whole_adapter and self._weights.keys().isdisjoint(place.folded_from):
                settled[name] = Held([])
            else:
                settled[name] = Unmatched(_origin(place, proof.irregular_operations(place)))
        return settled

    def check_against_exporter(self, verdicts: Verdicts, is_original: bool) -> Verdicts:
        """Reject the recipes that leave out something which the exporter says it used."""
        rejected = {}
        for name, recipe in _chosen(verdicts).items():
            place = self._graph.places[name]
            if proof.is_input_mean(recipe, name, self._graph, self._weights):
                continue
            if operations := proof.omitted_operations(recipe, place, self._weights):
                rejected[name] = Unmatched(_origin(place, operations))
            # From the original, an omitted weight can be pinned at its value instead.
            elif not is_original and proof.omitted_sources(recipe, place, self._weights):
                rejected[name] = Unmatched(_origin(place))
        return rejected

    def search_constants(self, verdicts: Verdicts) -> Verdicts:
        """Look for weights among the constants.

        The legacy exporter makes a constant of a parameter that is read through `.data`.
        """
        chosen = _chosen(verdicts)
        unread = self._unread(chosen[name] for name in chosen if name not in self._constants)
        reached: dict[str, Verdict] = {}
        for name, place in self._constants.items():
            if not place.tensor.dtype.inexact or is_fill(place.tensor):
                continue
            verdict = verdicts.get(name) or self._search.judge(place, suggested=[])
            if isinstance(verdict, Open):
                continue
            if isinstance(verdict, Choice) and unread.isdisjoint(verdict.recipe.sources):
                sources = quote_names(verdict.recipe.sources)
                verdict = Unmatched(f"it may be a fixed copy of {sources}, or the weight itself")
            reached[name] = verdict
        return reached

    def restore_biases(self, verdicts: Verdicts) -> Verdicts:
        """Give a layer back the bias that a tool left out for being zeros."""
        recipes = _chosen(verdicts).values()
        unread = self._unread(recipes)
        # Some tools fold a BatchNorm's scale into the layer, and add its shift afterwards.
        shifted = {
            recipe.sources[-1]
            for name, recipe in _chosen(verdicts).items()
            if recipe.fold and recipe.result == FOLDED_BIAS and not self._weight_beside(name)
        }
        uses = Counter(recipe.sources[0] for recipe in recipes)
        restored: dict[str, Verdict] = {}
        for name, place in self._absent_biases.items():
            if folded := self._folded_bias(name, verdicts):
                sources = folded.recipe.sources
                if sources[-1] in shifted:
                    restored[name] = Held(
                        [each for each in sources if each == bias_beside(sources[0])]
                    )
                elif not folded.proven or folded.recipe.rebuilds(self._weights, place.tensor):
                    restored[name] = folded
                else:
                    restored[name] = Held(sources[1:])
            elif (owner := place.uses[0].owner) is not None and owner in self._weights:
                owned = Recipe((owner,), (), Evidence(Clue.METADATA)).cast_for(
                    self._weights, place.tensor
                )
                if owned is not None:
                    restored[name] = Choice(owned, owned.rebuilds(self._weights, place.tensor))
            elif self._graph.is_optimized and (weight := self._choice_beside(name, verdicts)):
                for recipe in self._layers_bias(name, verdicts):
                    is_lost = recipe.sources[0] in unread and uses[weight.recipe.sources[0]] == 1
                    if is_lost and recipe.rebuilds(self._weights, place.tensor):
                        restored[name] = Choice(recipe, proven=True)
        return restored

    def _weight_beside(self, name: str) -> str | None:
        """Return the place of the weight whose bias this is."""
        for use in self._graph.places[name].uses:
            if use.op in FUSING_OPERATORS and use.index == BIAS_INPUT:
                return self._weight_of_node.get(use.node)
            if use.follows is not None:
                return self._weight_of_node.get(use.follows)
        return None

    def _choice_beside(self, name: str, verdicts: Verdicts) -> Choice | None:
        verdict = verdicts.get(self._weight_beside(name) or "")
        return verdict if isinstance(verdict, Choice) else None

    def _folded_bias(self, name: str, verdicts: Verdicts) -> Choice | None:
        """Return the bias that goes with the weight beside a place, if that is a fold."""
        weight = self._choice_beside(name, verdicts)
        if weight is None:
            return None
        tensor, biases = self._graph.places[name].tensor, []
        for recipe in weight.recipes:
            bias = scaled_bias(recipe, self._weights)
            if recipe.fold is not None:
                bias = replace(recipe, steps=(recipe.fold,), result=FOLDED_BIAS)
            if bias is None:
                return None
            biases.append(bias.cast_for(self._weights, tensor))
        first, *others = biases
        return None if first is None else Choice(first, weight.proven, tuple(filter(None, others)))

    def _layers_bias(self, name: str, verdicts: Verdicts) -> list[Recipe]:
        """Suggest, for a fill, the bias of the layer whose weight is beside it."""
        weight, place = self._choice_beside(name, verdicts), self._graph.places[name]
        if weight is None or weight.others or not is_fill(place.tensor):
            return []
        kernel = weight.recipe.sources[0]
        bias = bias_beside(kernel)
        # A weight that serves several layers may have another bias in each.
        is_shared = len(self._places[self._weight_beside(name) or ""].uses) > 1
        if bias is None or bias not in self._weights or is_shared:
            return []
        if self._name_counts[self._weights[kernel]._identity] > 1:
            return []
        steps = reshaping(self._weights[bias].shape, place.tensor.shape)
        recipe = Recipe((bias,), steps, Evidence(Clue.NEIGHBOURING_WEIGHT))
        return list(filter(None, [recipe.cast_for(self._weights, place.tensor)]))

    def _prove(self, place: Place, suggested: list[Recipe]) -> Verdict:
        """Take the first suggestion that rebuilds a place, or else search for its values."""
        for recipe in suggested:
            if recipe.rebuilds(self._weights, place.tensor):
                return self._search.confirmed(place, recipe)
        # A fill could have come from anywhere.
        if is_fill(place.tensor) or not place.tensor.size:
            return Open()
        return self._search.judge(place, suggested)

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

    def _settle(self, name: str, rival: str | None, must_rebuild: bool) -> Verdict:
        """Judge a place that nothing rebuilt, by what the structure suggests."""
        recipe = self._suggested[name][0]
        if must_rebuild or proof.is_rescaled(recipe, self._places[name], self._weights):
            sources = quote_names(recipe.sources)
            return Unmatched(f"it should come from {sources}, but has other values")
        return Choice(replace(recipe, evidence=replace(recipe.evidence, rival=rival)), proven=False)


def _may_be_learnt(place: Place) -> bool:
    """Tell whether a constant is where a layer has its weights."""
    is_at_layer = any(use.is_learnt or use.follows is not None for use in place.uses)
    is_pooled = len(place.uses) > 1 and is_fill(place.tensor)
    return is_at_layer and place.tensor.dtype.inexact and not is_pooled


def _chosen(verdicts: Verdicts) -> dict[str, Recipe]:
    """Return the recipes that have been chosen so far, by the names of their places."""
    return {name: choice.recipe for name, choice in choices_among(verdicts).items()}


def _origin(place: Place, operations: Sequence[str] = ()) -> str:
    """Say what is known of where a place that has no recipe came from."""
    if operations and not place.folded_from:
        return f"an optimizer computed it with {quote_names(operations)}"
    if not place.folded_from:
        return "nothing in the source has its name, its values or its place"
    origin = f"the exporter computed it from {quote_names(place.folded_from)}"
    return f"{origin} with {quote_names(operations)}" if operations else origin
