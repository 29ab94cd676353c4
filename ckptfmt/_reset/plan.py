"""From rules, policies and two checkpoints to a reset's result and its account."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.graph import Graph
from ckptfmt._model.variant import FIXED_SLOTS
from ckptfmt._optimizers.cross_framework import translate
from ckptfmt._reset.graph_checks import check_against_graph
from ckptfmt._reset.pairing import pair
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import Item, ResetReport, excuse
from ckptfmt._rules import engine
from ckptfmt._rules.patterns import Patterns, literal
from ckptfmt._rules.rules import Rules, listed
from ckptfmt._storage.checksums import tensor_digest


def plan(
    target: Checkpoint, source: Checkpoint, policy: Policy, graph: Graph | None = None
) -> tuple[Checkpoint, ResetReport]:
    """The target as it would be, which is of use only if the report shows nothing in the way."""
    rules = policy.rules
    if rules.graph is not None and (graph is None or graph.digest != rules.graph):
        raise RefusedError("the rules were made for another graph; run `ckptfmt match` on this one")
    if graph is not None:
        merged = {name: place.tensor for name, place in graph.places.items() if place.is_merged}
        target = replace(target, weights={**target.weights, **merged})
        graph = graph.restricted(target.weights)
    outcome = engine.apply(source, rules)
    report = ResetReport()
    values = outcome.checkpoint
    if policy.optimizer == "carry":
        values = translate(target, _training_all(values), report)
    if policy.extra == "ignore":
        report.ignored.extend(report.extra)
        report.extra.clear()
    result = pair(target, values, policy, report)
    report.changes.extend(outcome.changes)
    report.ignored.extend(Item(name, "dropped") for name in outcome.dropped)
    _settle_stranded(outcome.stranded, policy, report)
    if rules.proven is False:
        report.warnings.append(
            "the rules are unproven; compare the result's outputs with the model's"
        )
    if result.optimizers:
        report.warnings.extend(rules._caveats())
    _check_unchanged(rules, source, report)
    # What a rule left of a tied weight has been used, under its other name.
    spent = [
        literal(n) for n, t in outcome.checkpoint.weights.items() if t._identity in outcome.spent
    ]
    may_ignore = _excuser([*listed(rules.ignore_extra), *spent])
    may_keep = _excuser(rules.keep_missing)
    excuse(report, extra=may_ignore, missing=may_keep)
    if graph is not None:
        check_against_graph(graph, outcome, report, may_ignore, may_keep)
    return result, report


def _training_all(source: Checkpoint) -> Checkpoint:
    """Plain SGD has no slots, so the files of Keras and optax don't tell what it trains."""
    optimizers = dict(source.optimizers)
    for name, own in optimizers.items():
        if own.variant.get(FIXED_SLOTS) and not own.parameters and len(own.groups) == 1:
            group = replace(own.groups[0], parameters=list(source.weights))
            optimizers[name] = replace(own, groups=[group])
    return replace(source, optimizers=optimizers)


def _excuser(names: str | Sequence[str]) -> Callable[[str], bool]:
    """A pattern that matches a weight matches its slots too."""
    patterns = Patterns(listed(names))

    def is_excused(name: str) -> bool:
        slot = re.fullmatch(r"(?s)optimizers/[^/]*/(.*?)(/[^/]*)?", name)
        return name in patterns or (slot is not None and slot[1] in patterns)

    return is_excused


def _settle_stranded(stranded: dict[str, str], policy: Policy, report: ResetReport) -> None:
    items = [Item(name, "accumulator") for name in stranded]
    is_excused = policy.optimizer != "carry" or policy.extra == "ignore"
    (report.ignored if is_excused else report.extra).extend(items)
    if policy.optimizer == "carry":
        report.warnings.extend(
            f"slots stay behind at {why}" for why in dict.fromkeys(stranded.values())
        )


def _check_unchanged(rules: Rules, source: Checkpoint, report: ResetReport) -> None:
    for name, expected in rules.unchanged.items():
        if name not in source.weights or tensor_digest(source.weights[name]) != expected:
            report.conflicts.append(
                f"{name!r} has changed since the export, and the graph may hold it in a form that "
                "can't be renewed. Export again; or, if the graph doesn't use it, take it out of "
                "the rules' [unchanged]."
            )
