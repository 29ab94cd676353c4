"""`match` for an exported graph: its rules, and the account of both sides."""

from collections.abc import Mapping

from ckptfmt._match.graph.binder import Binding, bind
from ckptfmt._match.graph.prefixes import prefix_rules
from ckptfmt._match.graph.recipes import Weights
from ckptfmt._match.graph.rule_writer import rules_for
from ckptfmt._match.graph.unused import Fate, fates_of_unused
from ckptfmt._match.graph.values import Values
from ckptfmt._match.report import Matched, MatchReport, assuming
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.graph import Graph
from ckptfmt._rules import engine
from ckptfmt._rules.patterns import literal
from ckptfmt._rules.rules import Rules
from ckptfmt._rules.steps import step_names
from ckptfmt._storage.checksums import tensor_digest

_EXPORT_OPTIONS = (
    "torch.onnx.export keeps every weight under its own name with optimize=False; or, with "
    "dynamo=False, with do_constant_folding=False and keep_initializers_as_inputs=True."
)
_TO_PROVE = "To prove the rules, match the checkpoint that the graph was exported from."


def match_graph(graph: Graph, source: Weights, eps: float | None) -> MatchReport:
    """Work out the rules by which a source's weights become a graph's.

    Args:
        eps: that of the BatchNorms, if the user gave it.
    """
    prefixes = prefix_rules(graph, source)
    weights = engine.apply(Checkpoint(weights=source), Rules(prefixes)).checkpoint.weights
    values = Values(graph, weights)
    binding = bind(graph, weights, values, eps)
    fates = fates_of_unused(graph, weights, values, binding)
    pinned = _pinned(values, binding, fates)
    proven = _is_proven(binding, fates)

    # A reset checks the pins before it applies any rule, so they go by the source's names.
    source_names = dict(zip(weights, source, strict=True))
    rules = Rules(
        [*prefixes, *rules_for(binding.choices, graph, weights)],
        ignore_extra=[
            literal(name) for name, fate in fates.items() if fate in (Fate.IGNORED, Fate.PINNED)
        ],
        keep_missing=[literal(name) for name in binding.held],
        unchanged={source_names[name]: tensor_digest(weights[name]) for name in pinned},
        graph=graph.digest or None,
        proven=proven,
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
        advice=_advice(graph, binding, fates, has_pins=bool(pinned), is_eps_given=eps is not None),
    )


def _is_proven(binding: Binding, fates: Mapping[str, Fate]) -> bool:
    """Tell whether the recipes rebuilt every place, and left no weight's absence unexplained."""
    if binding.unmatched or Fate.VANISHED in fates.values():
        return False
    return all(choice.proven for choice in binding.choices.values())


def _pinned(values: Values, binding: Binding, fates: Mapping[str, Fate]) -> list[str]:
    """Return the weights that must keep their values for the rules to hold."""
    unused = [name for name, fate in fates.items() if fate is Fate.PINNED]
    # If one was merged with its equal, a new value for that would reach both.
    twins = [twin for name in unused for twin in values.twins(name)]
    held = [name for origins in binding.held.values() for name in origins]
    return list(dict.fromkeys([*unused, *twins, *held, *binding.omitted]))


def _advice(
    graph: Graph, binding: Binding, fates: Mapping[str, Fate], *, has_pins: bool, is_eps_given: bool
) -> list[str]:
    """Say what would give better rules."""
    # Neither another checkpoint nor another export would help with a quantized graph.
    is_quantized = any(place.kind == "quantized" for place in graph.places.values())
    advice = []
    if not is_quantized and (not binding.is_original or Fate.VANISHED in fates.values()):
        advice.append(_TO_PROVE)
    evidence = [choice.recipe.evidence for choice in binding.choices.values()]
    if not is_eps_given and any(each.assumed_eps is not None for each in evidence):
        advice.append(
            "Neither file has the BatchNorms' eps. If it isn't torch's default, pass "
            f"{assuming('eps', 'VALUE')}."
        )
    if not is_quantized and (binding.unmatched or has_pins):
        advice.append(_EXPORT_OPTIONS)
    return advice
