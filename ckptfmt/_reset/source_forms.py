"""Bringing a source into the form that a graph and its rules were made from.

One model may be a folder or a state dict, tied or not, in a narrower dtype, under a wrapper's
prefix, or with buffers that only some releases save.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ckptfmt._frameworks.exported import is_obsolete_buffer, is_output_layer, respellings
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.findings import Finding, Unplaced
from ckptfmt._model.graph import Graph
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.target import View
from ckptfmt._rules import engine
from ckptfmt._rules.patterns import Pattern, literal
from ckptfmt._rules.prefixes import prefix_rules
from ckptfmt._rules.rules import AddPrefix, Drop, Move, Rule, Rules, StripPrefix, listed

_HALF = (DType.FLOAT16, DType.BFLOAT16)


def conformed(view: View, policy: Policy) -> tuple[View, Policy]:
    """Return the view with its source in the expected form, and the rules that apply to that."""
    graph, rules = view.graph, policy.rules
    if graph is None or (rules.graph is None and rules.rules):
        return view, policy
    if rules.graph is None:
        return replace(view, source=respelled(view.source, graph.places)), policy

    expected = _expected_names(rules, graph)
    source, findings = _under_prefix(respelled(view.source, expected), expected)
    if spare := _spare_names(source.weights, expected):
        findings += [Unplaced(name, "weight", is_harmless=True) for name in spare]
        source = _applied(source, [Drop([literal(name) for name in spare])])
    source = replace(source, weights=_in_single_precision(_with_ties(source.weights, rules)))
    if policy.missing == "keep":
        rules = _without_absent_sources(rules, source.weights)
    view = replace(view, source=source, findings=[*view.findings, *findings])
    return view, replace(policy, rules=rules)


def respelled(source: Checkpoint, wanted: Collection[str]) -> Checkpoint:
    """Return a source without the spellings of `torch.compile` and PEFT that other names lack."""
    renamed = respellings(source.weights, wanted)
    return _applied(source, [Move(literal(old), literal(new)) for old, new in renamed.items()])


def in_dtypes_of(graph: Graph, source: Checkpoint, rules: Rules) -> Checkpoint:
    """Give weights their places' dtypes, if that loses nothing or the rules are from `match`."""
    usual = (*_HALF, DType.FLOAT32, DType.FLOAT64)
    dtypes = {}
    for name, tensor in source.weights.items():
        place = graph.places.get(name) or graph.spares.get(name)
        if place is None or tensor.dtype not in usual or place.tensor.dtype not in usual:
            continue
        if place.tensor.dtype.bits > tensor.dtype.bits or rules.graph is not None:
            dtypes[name] = place.tensor.dtype
    if all(source.weights[name].dtype == dtype for name, dtype in dtypes.items()):
        return source
    return replace(source, weights=_with_dtypes(source.weights, dtypes))


def _with_dtypes(weights: Mapping[str, Tensor], dtypes: Mapping[str, DType]) -> dict[str, Tensor]:
    """Cast some weights. Those that were tied stay so, unless they are given different dtypes."""
    of_ties = {weights[name]._identity: dtype for name, dtype in dtypes.items()}
    casts: dict[tuple[object, DType], Tensor] = {}
    result = {}
    for name, tensor in weights.items():
        dtype = dtypes.get(name) or of_ties.get(tensor._identity, tensor.dtype)
        result[name] = casts.setdefault((tensor._identity, dtype), cast(tensor, dtype, name))
    return result


def _in_single_precision(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Widen half-precision weights, so that what is computed from them is rounded only once."""
    half = [name for name, tensor in weights.items() if tensor.dtype in _HALF]
    return _with_dtypes(weights, dict.fromkeys(half, DType.FLOAT32))


def _applied(source: Checkpoint, rules: list[Rule]) -> Checkpoint:
    return engine.apply(source, Rules(rules)).checkpoint


def _exact(patterns: str | Collection[str]) -> list[str]:
    """Return the names that patterns spell out."""
    texts = [patterns] if isinstance(patterns, str) else patterns
    return [name for text in texts if (name := Pattern(text).exact) is not None]


def _expected_names(rules: Rules, graph: Graph) -> set[str]:
    """Return the names that the rules look for in a source, as it was when they were made."""
    read: set[str] = set()
    made: set[str] = set()
    for rule in rules.rules:
        if isinstance(rule, Move):
            read.update(name for name in _exact(rule.source) if name not in made)
            made.update(_exact(rule.to or ()))
    named = {name for name, place in graph.places.items() if place.kind == "weight"}
    names = read | (named - made) | (set(_exact(rules.ignore_extra)) - made)
    for rule in reversed(rules.rules):
        if isinstance(rule, AddPrefix):
            names = {name.removeprefix(f"{rule.prefix}.") for name in names}
        elif isinstance(rule, StripPrefix):
            # The names that lay outside the prefix were left as they were.
            outside = names.intersection(rules.unchanged) | (names - read - named)
            names = {f"{rule.prefix}.{name}" for name in names} | outside
    return names.union(rules.unchanged, *rules.tied)


def _under_prefix(source: Checkpoint, expected: set[str]) -> tuple[Checkpoint, list[Finding]]:
    """Give a source the expected prefix. What lies outside a task's prefix is not the model."""
    changes = prefix_rules(source.weights, expected)
    if not changes:
        return source, []
    outside = []
    if isinstance(changes[0], StripPrefix):
        prefix = f"{changes[0].prefix}."
        outside = [name for name in source.weights if not name.startswith(prefix)]
    # A head keeps its name, whatever the model below it is called.
    heads = {name: source.weights[name] for name in outside if name in expected}
    dropping: list[Rule] = [Drop([literal(name) for name in outside])] if outside else []
    source = _applied(source, [*dropping, *changes])
    findings: list[Finding] = [
        Unplaced(name, "weight", is_harmless=True) for name in outside if name not in heads
    ]
    return replace(source, weights={**heads, **source.weights}), findings


def _spare_names(weights: Mapping[str, Tensor], expected: set[str]) -> list[str]:
    """Return the obsolete buffers and the copies of a tied head that the matched source lacked."""
    tables = [weights[name] for name in expected if name in weights and weights[name].ndim == 2]
    return [
        name
        for name, tensor in weights.items()
        if name not in expected
        and (
            is_obsolete_buffer(name)
            or (is_output_layer(name) and any(same_bits(tensor, table) for table in tables))
        )
    ]


def _with_ties(weights: Mapping[str, Tensor], rules: Rules) -> dict[str, Tensor]:
    """Add the names of a tied weight that the source leaves out, as a safetensors file does."""
    added: dict[str, Tensor] = {}
    for names in rules.tied:
        if present := [name for name in names if name in weights]:
            added |= {name: weights[present[0]] for name in names if name not in weights}
    return {**weights, **added}


def _without_absent_sources(rules: Rules, weights: Collection[str]) -> Rules:
    """Leave out the rules for weights that the source lacks, whose places keep their values."""
    present, kept = set(weights), listed(rules.keep_missing)
    applicable: dict[int, Rule] = {}
    for index, rule in enumerate(rules.rules):
        if isinstance(rule, StripPrefix):
            present = {name.removeprefix(f"{rule.prefix}.") for name in present}
        elif isinstance(rule, AddPrefix):
            present = {f"{rule.prefix}.{name}" for name in present}
        elif isinstance(rule, Drop):
            absent = {literal(name) for name in _exact(rule.names) if name not in present}
            rule = Drop([text for text in listed(rule.names) if text not in absent])
        elif isinstance(rule, Move):
            sources = _exact(rule.source)
            if len(sources) < len(listed(rule.source)):  # What it makes can't be told from here.
                return rules
            if present.isdisjoint(sources):
                kept += listed(rule.to or ())
                continue
            present.difference_update(() if rule.keep else sources)
            present.update(_exact(rule.to or rule.source))
        applicable[index] = rule
    positions = [rules._position(index) for index in applicable]
    return replace(rules, rules=[*applicable.values()], keep_missing=kept, _positions=positions)
