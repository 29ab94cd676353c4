"""`match` for an exported graph: its rules, and the account of both sides."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ckptfmt._frameworks.exported import is_output_layer, is_parametrizing, layer_of
from ckptfmt._match.graph.answers import Answers
from ckptfmt._match.graph.binder import Binding, bind
from ckptfmt._match.graph.recipes import Clue, Weights
from ckptfmt._match.graph.rule_writer import rules_for
from ckptfmt._match.graph.unused import Fate, fates_of_unused, with_equals
from ckptfmt._match.graph.values import Values
from ckptfmt._match.report import IN_ORDER, Matched, MatchReport, assuming
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.graph import Graph
from ckptfmt._model.options import option
from ckptfmt._model.regularity import is_fill, is_neutral
from ckptfmt._model.tensor import same_bits
from ckptfmt._reset.graph_checks import export_advice
from ckptfmt._reset.model_settings import settings_of
from ckptfmt._reset.source_forms import respelled
from ckptfmt._rules import engine
from ckptfmt._rules.patterns import literal
from ckptfmt._rules.prefixes import prefix_rules
from ckptfmt._rules.rules import Rules
from ckptfmt._rules.steps import step_names
from ckptfmt._storage.checksums import tensor_digest

_TO_PROVE = "To prove the rules, match the checkpoint that the graph was exported from."


def match_graph(graph: Graph, checkpoint: Checkpoint, answers: Answers) -> MatchReport:
    """Work out the rules by which a source's weights become a graph's."""
    source = checkpoint.weights
    if graph.digest:  # The reset of a graph does the same, so this needs no rule.
        source = respelled(Checkpoint(weights=source), graph.places).weights
    named = {name for name, place in graph.places.items() if place.kind == "weight"}
    prefixes = prefix_rules(source, graph.parameters or named or _module_names(graph))
    weights = engine.apply(Checkpoint(weights=source), Rules(prefixes)).checkpoint.weights
    values = Values(weights)
    binding = with_equals(bind(graph, weights, values, answers), weights, values)
    fates = fates_of_unused(weights, values, binding)
    pinned = _pinned(weights, values, binding, fates)
    proven = _is_proven(binding, fates)

    # A reset checks the pins before it applies any rule, so they go by the source's names.
    source_names = dict(zip(weights, source, strict=True))
    moves, same = rules_for(binding.choices, binding.held, binding.graph, weights)
    rules = Rules(
        [*prefixes, *moves],
        ignore_extra=[
            *(literal(name) for name, fate in fates.items() if fate in (Fate.IGNORED, Fate.PINNED)),
            *(literal(name) for _, *others in same for name in others),
        ],
        keep_missing=[literal(name) for name in binding.held],
        unchanged={source_names[name]: tensor_digest(weights[name]) for name in pinned},
        graph=graph.digest or None,
        proven=proven,
        same=same,
        tied=[
            [source_names[name] for name in names]
            for names in _ties(weights, values)
            if graph.digest
        ],
        config=settings_of(checkpoint) if graph.digest else {},
        # A weight that the source merely lacks is for the reset's policy to judge.
        unmatched={
            name: reason
            for name, reason in binding.unmatched.items()
            if graph.digest and (name in weights or name not in named)
        },
    )
    return MatchReport(
        rules=rules,
        proven=proven,
        matched=[
            Matched(
                target=name,
                sources=list(choice.recipe.sources),
                steps=step_names(choice.recipe.steps),
                evidence=str(choice.recipe.evidence),
                proven=choice.proven,
            )
            for name, choice in binding.choices.items()
        ],
        constants=[
            name
            for name in graph.places
            if name not in binding.choices and name not in binding.unmatched
        ],
        unmatched=dict(binding.unmatched),
        unused={name: fate.value for name, fate in fates.items()},
        advice=_advice(graph, binding, fates, pinned, answers),
    )


def _module_names(graph: Graph) -> set[str]:
    """Return the names that the weights of the graph's modules would have."""
    uses = (
        use for place in graph.places.values() if place.kind != "constant" for use in place.uses
    )
    return {f"{use.scope}.weight" for use in uses if use.scope}


def _ties(weights: Weights, values: Values) -> list[list[str]]:
    """Return the names of each tied weight. A head that is a copy of another weight counts."""
    ties = defaultdict(list)
    for name, tensor in weights.items():
        if is_output_layer(name) and not is_fill(tensor):
            twins = [twin for twin in values.twins(name) if same_bits(weights[twin], tensor)]
            if len(twins) == 1 and (twins[0] < name or not is_output_layer(twins[0])):
                tensor = weights[twins[0]]
        ties[tensor._identity].append(name)
    return [names for names in ties.values() if len(names) > 1]


def _is_proven(binding: Binding, fates: Mapping[str, Fate]) -> bool:
    """Tell whether the recipes rebuilt every place, and left no weight's absence unexplained."""
    if binding.unmatched or Fate.VANISHED in fates.values():
        return False
    return all(choice.proven for choice in binding.choices.values())


def _pinned(
    weights: Weights, values: Values, binding: Binding, fates: Mapping[str, Fate]
) -> list[str]:
    """Return the weights that must keep their values for the rules to hold."""
    unused = [name for name, fate in fates.items() if fate is Fate.PINNED]
    # If one was merged with its equal, a new value for that would reach both.
    equals = [equal for name in unused for equal in (*values.twins(name), *values.holders(name))]
    # A norm or a mask that had no effect has none only for these values of its layer's weight.
    layers = {
        layer_of(name)
        for name in unused
        if is_parametrizing(name) and not is_neutral(weights[name])
    }
    shaped = [name for name in weights if is_parametrizing(name) and layer_of(name) in layers]
    return list(dict.fromkeys([*unused, *equals, *shaped, *binding.omitted]))


def _advice(
    graph: Graph, binding: Binding, fates: Mapping[str, Fate], pinned: list[str], answers: Answers
) -> list[str]:
    """Say what would give better rules."""
    # Neither another checkpoint nor another export would help with a quantized graph.
    is_quantized = any(place.kind == "quantized" for place in graph.places.values())
    advice = []
    if not is_quantized and (not binding.is_original or Fate.VANISHED in fates.values()):
        advice.append(_TO_PROVE)
    evidence = [choice.recipe.evidence for choice in binding.choices.values()]
    if answers.eps is None and any(each.assumed_eps is not None for each in evidence):
        advice.append(
            "Neither file has the BatchNorms' eps. If it isn't torch's default, pass "
            f"{assuming('eps', 'VALUE')}."
        )
    advice += _advice_on_doubts(binding, pinned)
    if not is_quantized and graph.digest and (binding.unmatched or pinned):
        advice.append(f"To keep every weight renewable, {export_advice(graph)}.")
    return advice


def _advice_on_doubts(binding: Binding, pinned: list[str]) -> Iterator[str]:
    """Say at once what a later reset would refuse only for doubt, and how to settle that."""
    graph = binding.graph
    open_norms = dict.fromkeys(
        layer_of(choice.recipe.sources[0]).removesuffix(".")
        for choice in binding.choices.values()
        if choice.recipe.evidence.clue is Clue.NEIGHBOURING_NORM
        and len({recipe.sources[-1] for recipe in choice.recipes}) > 1
    )
    if open_norms:
        yield (
            f"The graph doesn't show which untrained BatchNorm follows {quote_names([*open_norms])}"
            ", so a reset is refused once the norms differ. If each follows the layer of its own "
            f"number, as in a ResNet, match again with {assuming('pairs', IN_ORDER)}."
        )
    gates = dict.fromkeys(
        source
        for name, choice in binding.choices.items()
        if graph.may_hide_arithmetic(graph.places[name]) and graph.always_runs(name)
        for source in choice.recipe.sources
        if source in pinned
    )
    if gates:
        yield (
            f"A tool may have deleted further arithmetic with {quote_names([*gates])}. To give "
            f"such a weight a new value, reset with {option('check')}, which shows whether it did."
        )
