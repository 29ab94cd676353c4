"""The one procedure of every reset and restore: view, bind, rules, pair, decide, apply."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.findings import Assignment, Doubt, Finding, Note, Unplaced
from ckptfmt._model.frozen_weights import skipped_weights, without_signatures
from ckptfmt._model.options import option
from ckptfmt._optimizers.binding import bind_by_position
from ckptfmt._optimizers.cross_framework import Translated, translate
from ckptfmt._reset import graph_checks, rule_checks, source_forms
from ckptfmt._reset.decision import Excuses, decide, text_of
from ckptfmt._reset.pairing import pair
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.report import ResetReport
from ckptfmt._reset.skipped_weights import Completed, complete
from ckptfmt._reset.target import Plan, Target, View
from ckptfmt._reset.undo import undone_on_error
from ckptfmt._rules import engine
from ckptfmt._rules.outcome import Outcome
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.signals import signals_deferred
from ckptfmt._storage.stores.prefetch import prefetching

# Waits for all the ranks of a distributed run, and returns the value that each gave. It raises if
# one of them has failed.
Agree = Callable[[Any], list[Any]]


def _alone(value: Any) -> list[Any]:
    return [value]


def reset_target(
    target: Target,
    source: ReadResult,
    policy: Policy,
    agree: Agree = _alone,
    before_staging: Callable[[Plan], None] | None = None,
) -> ResetReport:
    """Give a target the values of an open source, wholly or not at all.

    Raises:
        RefusedError: if anything stands in the way. The target is then as it was.
    """
    with undone_on_error() as undo:
        skipped = skipped_weights(source.checkpoint)
        view = target.view(without_signatures(source.checkpoint), undo)
        if policy.check is not None and view.graph is None:
            raise UsageError(f"{option('check')} runs the target, which must be an ONNX graph")
        rule_checks.check_made_for(policy.rules, view.graph)
        view, policy = source_forms.conformed(view, policy)
        outcome = engine.apply(_bind(view, policy), policy.rules)
        excuses = Excuses(policy.rules, outcome, view.optional)
        translated = _translate(view, outcome, policy)
        if skipped:
            agree(None)  # The ranks may have to gather their weights.
        completed = complete(translated.checkpoint, skipped, view.target, target.signatures_of)
        plan = _plan(view, outcome, translated, completed, policy, excuses)

        findings = [*plan.findings, *target.prepare(plan)]
        findings = _among_ranks([*_reader_notes(source, outcome, findings), *findings], agree)
        if policy.check is not None:
            from ckptfmt._reset.output_check import checked  # It imports onnx.

            # What no run can settle is refused before one is made.
            certain = [finding for finding in findings if not isinstance(finding, Doubt)]
            decide(certain, policy, excuses, outcome.changes, translated.handovers)
            findings = checked(target, plan, policy.check, findings)
        report = decide(findings, policy, excuses, outcome.changes, translated.handovers)

        with _fetching_ahead(target, plan):
            if before_staging is not None:
                before_staging(plan)
            cautions = target.stage(plan, undo)
        agree(None)
        with signals_deferred():
            target.commit()
            undo.clear()  # A signal that was put off now finds the target wholly new.
    return replace(report, warnings=[*report.warnings, *map(text_of, cautions)])


def _fetching_ahead(target: Target, plan: Plan) -> AbstractContextManager[None]:
    """Have values come from a URL in bulk, if the target has room for them all."""
    if not (target.prefetches and plan.view.source._reads_over_network):
        return nullcontext()
    return prefetching(tensor._blob for tensor in plan.local_values())


def _bind(view: View, policy: Policy) -> Checkpoint:
    """Name the source's slots by position, if the user asks for that.

    It comes before the rules, so that they can move each slot along with its weight.
    """
    if policy.optimizer != "carry" or policy.bind.chosen != "position":
        return view.source
    origins = rule_checks.origins(view.source, policy.rules)
    return bind_by_position(view.target, view.source, origins)


def _translate(view: View, outcome: Outcome, policy: Policy) -> Translated:
    """Put optimizers of another framework into the terms of the target's, if they are carried."""
    if policy.optimizer != "carry":
        return Translated(outcome.checkpoint, [], [])
    return translate(view.target, outcome.checkpoint)


def _plan(
    view: View,
    outcome: Outcome,
    translated: Translated,
    completed: Completed,
    policy: Policy,
    excuses: Excuses,
) -> Plan:
    """Pair the two sides, and check the pairing against the rules and the graph."""
    target, source, graph = view.target, completed.checkpoint, view.graph
    if graph is not None:
        graph = graph_checks.with_spares(graph, source, policy.rules)
        target = graph_checks.with_merged_places(target, graph)
        source = source_forms.in_dtypes_of(graph, source, policy.rules)
    result, paired = pair(target, source, policy, view.shapeless)
    result = completed.unborrowed(result, target)
    findings = [*view.findings, *translated.findings, *completed.findings, *paired]
    findings += rule_checks.findings_of(policy, outcome, result)
    findings += rule_checks.disagreements(policy.rules, outcome, graph)
    findings += rule_checks.changed_since_export(policy.rules, view.source, outcome, graph)
    if graph is not None:
        graph = graph.restricted(target.weights)
        findings = graph_checks.checked_against(graph, findings, outcome, policy.rules, excuses)
    return Plan(view, outcome.checkpoint, result, findings, completed.skipped)


def _reader_notes(source: ReadResult, outcome: Outcome, findings: Sequence[Finding]) -> list[Note]:
    """Pass on the reader's notes. How it bound the slots matters only if they are used."""
    used = [finding.source for finding in findings if isinstance(finding, Assignment)]
    used += [name for change in outcome.changes for name in change.sources]
    notes = list(source.notes)
    if any(name.startswith("optimizers/") for name in used):
        notes += source.binding_notes
    return [Note(note) for note in notes]


def _among_ranks(findings: list[Finding], agree: Agree) -> list[Finding]:
    """Count a tensor as placed if any rank has a place for it, as among pipeline stages."""
    unplaced = {
        finding.name
        for finding in findings
        if isinstance(finding, Unplaced) and not finding.is_harmless
    }
    placed_elsewhere = unplaced - set.intersection(*agree(unplaced))
    return [
        replace(finding, is_harmless=True)
        if isinstance(finding, Unplaced) and finding.name in placed_elsewhere
        else finding
        for finding in findings
    ]
