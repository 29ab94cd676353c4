"""What a reset has to say of its rules: what they left behind, and whether they still hold."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.findings import Caution, Conflict, Doubt, Finding, Remedy, Unplaced, Unproven
from ckptfmt._model.graph import Graph
from ckptfmt._model.options import command
from ckptfmt._model.regularity import is_real
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset import model_settings
from ckptfmt._reset.policy import Policy
from ckptfmt._rules import engine
from ckptfmt._rules.outcome import Outcome
from ckptfmt._rules.rules import Drop, Rules, listed
from ckptfmt._storage.checksums import tensor_digest

_MOST_LISTED = 8


def check_made_for(rules: Rules, graph: Graph | None) -> None:
    """Refuse rules that were worked out for another graph."""
    if rules.graph is not None and (graph is None or graph.digest != rules.graph):
        raise RefusedError(
            f"the rules were made for another graph; run {command('match')} on this one"
        )


def origins(source: Checkpoint, rules: Rules) -> dict[str, str | None]:
    """Map each name that the rules make to the source's weight; None if they join or split."""
    made_from: dict[str, str | None] = {}
    for index, rule in enumerate(rules.rules):
        alone = replace(rules, rules=[rule], _positions=[rules._position(index)])
        outcome = engine.apply(source, alone)
        source, earlier = outcome.checkpoint, dict(made_from)
        for change in outcome.changes:
            origin = None
            if len(change.sources) == len(change.targets) == 1:
                origin = earlier.get(change.sources[0], change.sources[0])
            made_from |= dict.fromkeys(change.targets, origin)
    return made_from


def findings_of(policy: Policy, outcome: Outcome, result: Checkpoint) -> list[Finding]:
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
            Unproven("the rules are unproven; compare the result's outputs with the model's")
        )
    if result.optimizers:
        findings += map(Caution, rules._caveats())
    return findings


def changed_since_export(
    rules: Rules, source: Checkpoint, outcome: Outcome, graph: Graph | None
) -> list[Conflict]:
    """Object to each weight or setting that the rules pin, and that the source has otherwise."""
    settings = model_settings.settings_of(source) if rules.config else {}
    conflicts = []
    if changes := list(model_settings.changes(rules.config, settings)):
        reason = f"The graph was made with other settings: {'; '.join(changes[:_MOST_LISTED])}"
        conflicts.append(Conflict(reason, (Remedy("export it again"),)))
    changed = [
        name
        for name, digest in rules.unchanged.items()
        if name in source.weights and not _has_digest(source.weights[name], digest)
    ]
    if changed:
        remedy = Remedy(
            "export again or, if the graph doesn't use it, take it out of the rules' [unchanged]"
        )
        verb, pronoun = ("has", "it") if len(changed) == 1 else ("have", "them")
        reason = (
            f"{quote_names(changed)} {verb} changed since the export, and the graph may hold "
            f"{pronoun} in a form that can't be renewed"
        )
        places = _places_fed_by(outcome, graph)
        is_checkable = all(_always_run(places.get(name, ()), graph) for name in changed)
        conflicts.append((Doubt if is_checkable else Conflict)(reason, (remedy,)))
    return [*conflicts, *_dropped_biases(rules, source)]


def _always_run(places: Sequence[str], graph: Graph | None) -> bool:
    return graph is not None and bool(places) and all(map(graph.always_runs, places))


def _places_fed_by(outcome: Outcome, graph: Graph | None) -> dict[str, list[str]]:
    """Return the graph's places that each of the source's weights goes into."""
    sources, places = _first_sources(outcome), defaultdict(list)
    for place in graph.places.keys() & outcome.checkpoint.weights.keys() if graph else ():
        for name in sources.get(place, {place}):
            places[name].append(place)
    return places


def _first_sources(outcome: Outcome) -> dict[str, set[str]]:
    """Return the source's weights that went into each name that the rules made."""
    sources: dict[str, set[str]] = {}
    for change in outcome.changes:
        first_sources = set().union(*(sources.get(name, {name}) for name in change.sources))
        sources |= dict.fromkeys(change.targets, first_sources)
    return sources


def _dropped_biases(rules: Rules, source: Checkpoint) -> list[Conflict]:
    """Object if stored rules drop a folded bias that the graph lacks, and it is no longer zero."""
    drops = (rule for rule in rules.rules if isinstance(rule, Drop) and rules.graph is not None)
    dropped = [name for rule in drops for name in listed(rule.names) if name.endswith("~new")]
    if not dropped:
        return []
    before = takewhile(lambda rule: not isinstance(rule, Drop), rules.rules)
    weights = engine.apply(source, Rules(list(before))).checkpoint.weights
    return [
        Conflict(
            f"The rules drop the bias that goes with {name.removesuffix('~new')!r}, which is no "
            "longer zero",
            (Remedy("makes rules that put it back", (command("match"),)),),
        )
        for name in dropped
        if name in weights and weights[name].numpy().any()
    ]


def _has_digest(tensor: Tensor, digest: str) -> bool:
    """Tell whether a tensor has a digest, in its dtype or in another that holds the same values."""
    if tensor_digest(tensor) == digest:
        return True
    for dtype in (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16) if is_real(tensor) else ():
        with suppress(RefusedError):  # It overflows.
            other = cast(tensor, dtype)
            if tensor_digest(other) == digest and same_bits(cast(other, tensor.dtype), tensor):
                return True
    return False


def disagreements(rules: Rules, outcome: Outcome, graph: Graph | None) -> list[Conflict]:
    """Object where the results that could each be the graph's tensor have come to differ."""
    weights = outcome.checkpoint.weights
    broken = []
    for names in rules.same:
        tensors = [weights[name] for name in names if name in weights]
        is_partial = 0 < len(tensors) < len(names)
        if is_partial or not all(same_bits(other, tensors[0]) for other in tensors[1:]):
            broken.append(names)
    if not broken:
        return []
    sources = _first_sources(outcome)
    rivals = set().union(*(sources.get(name, {name}) for name in broken[0]))
    reason = (
        f"The graph's {broken[0][0]!r} could be any of {quote_names(sorted(rivals))}, which were "
        "equal at the export and now differ"
    )
    if len(broken) > 1:
        reason += f", and so it is with {quote_names([names[0] for names in broken[1:]], 3)}"
    is_checkable = _always_run([names[0] for names in broken], graph)
    return [(Doubt if is_checkable else Conflict)(reason, (Remedy("export again"),))]
