"""Bringing a checkpoint's names in line with those of a model that was wrapped otherwise."""

from collections import Counter
from collections.abc import Collection
from itertools import takewhile
from operator import eq

from ckptfmt._model.graph import Graph
from ckptfmt._rules.rules import AddPrefix, Rule, StripPrefix

_SAMPLE = 40


def prefix_rules(graph: Graph, names: Collection[str]) -> list[Rule]:
    """The one change of prefix that makes most of the graph's names match, if there is one."""
    wanted = graph.parameters or {n for n, place in graph.places.items() if place.kind == "weight"}
    options = {("", "")}
    for ours in sorted(wanted)[:: max(1, len(wanted) // _SAMPLE)]:
        for theirs in names:
            a, b = ours.split("."), theirs.split(".")
            shared = sum(1 for _ in takewhile(bool, map(eq, a[::-1], b[::-1])))
            if shared >= min(2, len(a), len(b)):
                options.add((".".join(b[:-shared]), ".".join(a[:-shared])))
    scores: Counter[tuple[str, str]] = Counter()
    for strip, add in options:
        # A wrapper holds all of a model, or all but its head.
        inside = [
            name.removeprefix(f"{strip}.")
            for name in names
            if not strip or name.startswith(f"{strip}.")
        ]
        scores[strip, add] = sum((f"{add}.{name}" if add else name) in wanted for name in inside)
    ((strip, add), count), *others = scores.most_common(2)
    runner_up = others[0][1] if others else 0
    if count == runner_up or 2 * count <= len(wanted):
        return []
    rules: list[Rule] = [StripPrefix(strip)] if strip else []
    return [*rules, AddPrefix(add)] if add else rules
