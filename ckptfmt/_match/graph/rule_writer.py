"""From a recipe for each place to rules.

Recipes all read the source as it is, but rules apply one after the other. So a rule keeps the
weights that a later one reads, and a result whose name is still in use waits under a spare one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from ckptfmt._match.graph.binder import Choice
from ckptfmt._match.graph.recipes import FOLDED_BIAS, FOLDED_WEIGHT, Recipe, Weights
from ckptfmt._model.flat import Namer
from ckptfmt._model.graph import Graph
from ckptfmt._rules.patterns import literal, literals
from ckptfmt._rules.rules import Drop, Move, Rule


def rules_for(choices: Mapping[str, Choice], graph: Graph, weights: Weights) -> list[Rule]:
    """Return the rules that carry out the recipes. A weight that keeps its name needs none."""
    in_place = {name for name, choice in choices.items() if _is_in_place(name, choice, graph)}
    groups = _grouped({name: choice for name, choice in choices.items() if name not in in_place})
    readers_to_come = Counter(source for group in groups for source in _recipe_of(group).sources)
    namer = Namer({*weights, *graph.places})
    present = set(weights)  # The source's weights that no rule has taken yet.
    kept: list[str] = []
    # A spare name → the place that its tensor is for, if there is one.
    waiting: dict[str, str | None] = {}

    rules: list[Rule] = []
    for group in groups:
        recipe = _recipe_of(group)
        readers_to_come.subtract(recipe.sources)
        keep = any(readers_to_come[source] or source in in_place for source in recipe.sources)
        if keep:
            kept += [source for source in recipe.sources if source not in in_place]
        else:
            present -= set(recipe.sources)
        targets = []
        for place in _places_by_result(group):
            if place is not None and place not in present:
                targets.append(place)
                continue
            spare = namer.claim(f"{recipe.sources[0] if place is None else place}~new")
            waiting[spare] = place
            targets.append(spare)
        proven = all(choice.proven for choice in group.values())
        evidence = f"{recipe.evidence}; {'proven' if proven else 'UNPROVEN'}"
        sources = literals(recipe.sources)
        rules.append(Move(sources, literals(targets), recipe.steps, keep=keep, evidence=evidence))
    return rules + _clearing_up(present, kept, waiting)


def _is_in_place(name: str, choice: Choice, graph: Graph) -> bool:
    """Tell whether a reset would fill a place rightly by its name alone."""
    is_copy = choice.recipe.sources == (name,) and not choice.recipe.steps
    return is_copy and graph.places[name].kind != "derived"


def _grouped(choices: Mapping[str, Choice]) -> list[dict[str, Choice]]:
    """Group the places that one rule makes: both results of a fold, or all of one recipe's."""
    groups: dict[str, dict[str, Choice]] = defaultdict(dict)
    for name, choice in choices.items():
        # Steps may hold lists, which have no hash.
        groups[repr((choice.recipe.sources, choice.recipe.steps))][name] = choice
    return list(groups.values())


def _recipe_of(group: Mapping[str, Choice]) -> Recipe:
    return next(iter(group.values())).recipe


def _places_by_result(group: Mapping[str, Choice]) -> list[str | None]:
    """Return a group's places in the order of its rule's results; None where a fold's has none."""
    if _recipe_of(group).fold is None:
        return list(group)
    places = {choice.recipe.result: name for name, choice in group.items()}
    return [places.get(FOLDED_WEIGHT), places.get(FOLDED_BIAS)]


def _clearing_up(
    present: set[str], kept: list[str], waiting: Mapping[str, str | None]
) -> list[Rule]:
    """Return the rules that drop what has served, and give the waiting results their names."""
    served = [name for name in kept if name in present]
    in_the_way = [place for place in waiting.values() if place is not None and place in present]
    placeless = [spare for spare, place in waiting.items() if place is None]
    rules: list[Rule] = []
    if unwanted := dict.fromkeys([*served, *in_the_way, *placeless]):
        rules.append(Drop(literals(unwanted)))
    for spare, place in waiting.items():
        if place is not None:
            rules.append(Move(literal(spare), literal(place)))
    return rules
