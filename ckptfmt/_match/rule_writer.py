"""From a recipe for each place to rules, which apply one after the other."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from ckptfmt._match.graph.binder import Choice
from ckptfmt._match.recipes import Recipe, Weights
from ckptfmt._model.flat import Namer
from ckptfmt._model.graph import Graph
from ckptfmt._rules.patterns import literal
from ckptfmt._rules.rules import Drop, Move, Rule
from ckptfmt._rules.steps import FoldBatchNorm


def as_moves(choices: Mapping[str, Choice], graph: Graph, weights: Weights) -> list[Rule]:
    """A weight that goes to its own name needs no rule."""
    in_place = {
        name
        for name, choice in choices.items()
        if (choice.recipe.sources, choice.recipe.steps) == ((name,), ())
        and graph.places[name].kind != "derived"
    }
    # The two results of a fold, and the places that one recipe feeds, make one rule.
    groups: dict[str, list[str]] = defaultdict(list)
    for name in graph.places:
        if name in choices and name not in in_place:
            groups[repr((choices[name].recipe.sources, choices[name].recipe.steps))].append(name)
    readers = Counter(s for names in groups.values() for s in choices[names[0]].recipe.sources)
    namer, present = Namer({*weights, *graph.places}), set(weights)
    rules: list[Rule] = []
    waiting: dict[str, str] = {}
    surplus = []
    for names in groups.values():
        recipe = choices[names[0]].recipe
        readers.subtract(recipe.sources)
        keep = any(readers[source] or source in in_place for source in recipe.sources)
        present -= set() if keep else set(recipe.sources)
        surplus += [s for s in recipe.sources if keep and s not in in_place]
        targets = []
        for name in _in_result_order(names, choices, recipe):
            # A name that is still in use is taken last.
            spare = name
            if name in present or not name:
                spare = namer.claim(f"{name or recipe.sources[0]}~new")
                waiting[spare] = name
            targets.append(spare)
        proven = all(choices[name].proven for name in names)
        evidence = f"{recipe.evidence}; {'proven' if proven else 'UNPROVEN'}"
        old, new = as_patterns(recipe.sources), as_patterns(targets)
        rules.append(Move(old, new, recipe.steps, keep=keep, evidence=evidence))
    surplus = [name for name in dict.fromkeys(surplus) if name in present]
    in_the_way = [name for name in waiting.values() if name in present]
    placeless = [spare for spare, name in waiting.items() if not name]
    if unwanted := dict.fromkeys([*surplus, *in_the_way, *placeless]):
        rules.append(Drop(as_patterns(unwanted)))
    return rules + [Move(literal(spare), literal(name)) for spare, name in waiting.items() if name]


def _in_result_order(names: list[str], choices: Mapping[str, Choice], recipe: Recipe) -> list[str]:
    """With "" for a result of a fold that has no place."""
    if not recipe.steps or not isinstance(recipe.steps[0], FoldBatchNorm):
        return names
    by_result = {choices[name].recipe.result: name for name in names}
    return [by_result.get(result, "") for result in (0, 1)]


def as_patterns(names: Collection[str]) -> str | list[str]:
    patterns = list(map(literal, names))
    return patterns[0] if len(patterns) == 1 else patterns
