"""From a recipe for each place to rules.

Recipes all read the source as it is, but rules apply one after the other. So a rule keeps the
weights that a later one reads, and a result whose name is still in use waits under a spare one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from ckptfmt._match.graph.recipes import FOLDED_BIAS, FOLDED_WEIGHT, Recipe, Weights
from ckptfmt._match.graph.verdicts import Choice
from ckptfmt._model.flat import Namer
from ckptfmt._model.graph import Graph
from ckptfmt._rules.patterns import literal, literals
from ckptfmt._rules.rules import Drop, Move, Rule


def rules_for(
    choices: Mapping[str, Choice], held: Collection[str], graph: Graph, weights: Weights
) -> tuple[list[Rule], list[list[str]]]:
    """Return the rules that carry out the recipes, and the lists of their results that must agree.

    A weight that keeps its name needs no rule. None may go by name to a place that is `held`.
    """
    namer = Namer({*weights, *graph.places})
    results, same = dict(choices), []
    for name, choice in choices.items():
        others = {
            namer.claim(f"{name}~or"): Choice(other, choice.proven) for other in choice.others
        }
        if others:
            results |= others
            same.append([name, *others])
    in_place = {name for name, choice in choices.items() if _is_in_place(name, choice, graph)}
    groups = _grouped({name: choice for name, choice in results.items() if name not in in_place})
    readers_to_come = Counter(source for group in groups for source in _recipe_of(group).sources)
    present = set(weights)  # The source's weights that no rule has taken yet.
    kept = [name for name in held if name in weights]
    # A spare name → the place that its tensor is for, if there is one.
    waiting: dict[str, str | None] = {}

    def name_for(place: str) -> str:
        if place not in present:
            return place
        spare = namer.claim(f"{place}~new")
        waiting[spare] = place
        return spare

    rules: list[Rule] = []
    for group in groups:
        recipe = _recipe_of(group)
        readers_to_come.subtract(recipe.sources)
        keep = any(readers_to_come[source] or source in in_place for source in recipe.sources)
        if keep:
            kept += [source for source in recipe.sources if source not in in_place]
        else:
            present -= set(recipe.sources)
        proven = all(choice.proven for choice in group.values())
        evidence = f"{recipe.evidence}; {'proven' if proven else 'UNPROVEN'}"
        rule = Move(literals(recipe.sources), keep=keep, evidence=evidence)
        if recipe.fold is None:
            targets = [name_for(place) for place in group]
            rules.append(replace(rule, to=literals(targets), steps=recipe.steps))
            continue
        targets, further = [], []
        for result in (FOLDED_WEIGHT, FOLDED_BIAS):
            tails = {
                place: choice.recipe.steps[1:]
                for place, choice in group.items()
                if choice.recipe.result == result
            }
            if list(tails.values()) == [()]:
                targets.append(name_for(*tails))
                continue
            targets.append(namer.claim(f"{recipe.sources[0]}~folded"))
            waiting[targets[-1]] = None
            further += [
                Move(literal(targets[-1]), literal(name_for(place)), steps, keep=True)
                for place, steps in tails.items()
            ]
        rules += [replace(rule, to=literals(targets), steps=[recipe.fold]), *further]
    return rules + _clearing_up(present, kept, waiting), same


def _is_in_place(name: str, choice: Choice, graph: Graph) -> bool:
    """Tell whether a reset would fill a place rightly by its name alone."""
    is_copy = choice.recipe.sources == (name,) and not choice.recipe.steps
    return is_copy and graph.places[name].kind != "derived"


def _grouped(choices: Mapping[str, Choice]) -> list[dict[str, Choice]]:
    """Group the places that one rule makes: all that come of a fold, or all of one recipe's."""
    groups: dict[str, dict[str, Choice]] = defaultdict(dict)
    for name, choice in choices.items():
        recipe = choice.recipe
        # Steps may hold lists, which have no hash.
        groups[repr((recipe.sources, recipe.fold or recipe.steps))][name] = choice
    return list(groups.values())


def _recipe_of(group: Mapping[str, Choice]) -> Recipe:
    return next(iter(group.values())).recipe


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
