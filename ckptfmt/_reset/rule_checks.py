"""What a reset has to say of its rules: what they left behind, and whether they still hold."""

from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.findings import Caution, Conflict, Finding, Remedy, Unplaced
from ckptfmt._model.graph import Graph
from ckptfmt._model.options import command
from ckptfmt._reset.policy import Policy
from ckptfmt._rules import engine
from ckptfmt._rules.outcome import Outcome
from ckptfmt._rules.rules import Rules
from ckptfmt._storage.checksums import tensor_digest


def check_made_for(rules: Rules, graph: Graph | None) -> None:
    """Refuse rules that were worked out for another graph."""
    if rules.graph is not None and (graph is None or graph.digest != rules.graph):
        raise RefusedError(
            f"the rules were made for another graph; run {command('match')} on this one"
        )


def origins(source: Checkpoint, rules: Rules) -> dict[str, str | None]:
    """Map each name that the rules make to the source's weight; None if they join or split."""
    made_from: dict[str, str | None] = {}
    for rule in rules.rules:
        outcome = engine.apply(source, replace(rules, rules=[rule]))
        source, earlier = outcome.checkpoint, dict(made_from)
        for change in outcome.changes:
            origin = None
            if len(change.sources) == len(change.targets) == 1:
                origin = earlier.get(change.sources[0], change.sources[0])
            made_from |= dict.fromkeys(change.targets, origin)
    return made_from


def findings_of(
    policy: Policy, source: Checkpoint, outcome: Outcome, result: Checkpoint
) -> list[Finding]:
    """Report what the rules dropped, what they could not move, and what they don't vouch for."""
    rules = policy.rules
    findings: list[Finding] = [
        Unplaced(name, "dropped", is_harmless=True) for name in outcome.dropped
    ]
    for name in outcome.stranded:
        parameter = outcome.stranded_parameters.get(name)
        findings.append(Unplaced(name, "accumulator", parameter, is_optimizer_state=True))
    if policy.optimizer == "carry":
        findings += [Caution(f"slots stay behind at {why}") for why in outcome.stranded.values()]
    if rules.proven is False:
        findings.append(
            Caution("the rules are unproven; compare the result's outputs with the model's")
        )
    if result.optimizers:
        findings += map(Caution, rules._caveats())
    return [*findings, *_changed_since_export(rules, source)]


def _changed_since_export(rules: Rules, source: Checkpoint) -> list[Conflict]:
    remedy = Remedy(
        "export again or, if the graph doesn't use it, take it out of the rules' [unchanged]"
    )
    return [
        Conflict(
            f"{name!r} has changed since the export, and the graph may hold it in a form that "
            "can't be renewed",
            (remedy,),
        )
        for name, digest in rules.unchanged.items()
        if name not in source.weights or tensor_digest(source.weights[name]) != digest
    ]
