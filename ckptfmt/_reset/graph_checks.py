"""What pairing by name gets wrong in an exported graph, whatever the policies say."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, is_bookkeeping, is_running_variance
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import (
    Assignment,
    Caution,
    Conflict,
    Constant,
    Doubt,
    Finding,
    Remedy,
    Unfilled,
)
from ckptfmt._model.graph import Graph
from ckptfmt._model.options import Spelling, option
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset.decision import Excuses
from ckptfmt._rules.outcome import Outcome
from ckptfmt._rules.patterns import literal
from ckptfmt._rules.rules import Rules, listed

_MOST_LISTED = 12
_DELETED = "a tool may have deleted arithmetic that had no effect only at its value"
_MATCH = Spelling("`ckptfmt match TARGET SOURCE -o rules.toml`", "ckptfmt.match(target, source)")


def export_advice(graph: Graph) -> str:
    """Say how to make a graph that keeps every weight under its own name."""
    steps = []
    if graph.exporter == "dynamo":
        steps.append("export with optimize=False")
    elif graph.exporter == "legacy":
        steps.append("export with do_constant_folding=False and keep_initializers_as_inputs=True")
    else:
        return "export it again from trained weights, or with constant folding turned off"
    if graph.is_optimized:
        steps.append("run the optimizer after each reset, not before")
    return ", and ".join(steps)


def with_spares(graph: Graph, source: Checkpoint, rules: Rules) -> Graph:
    """Add the spare places that the rules fill, or that they hold at the old value by name."""
    held = set(listed(rules.keep_missing))
    wanted = {
        name: place
        for name, place in graph.spares.items()
        if name in source.weights or literal(name) in held
    }
    return replace(graph, places={**graph.places, **wanted})


def with_merged_places(target: Checkpoint, graph: Graph) -> Checkpoint:
    """Add the weights that the exporter merged away, which get a tensor if they come to differ."""
    merged = {name: place.tensor for name, place in graph.places.items() if place.is_merged}
    return replace(target, weights={**target.weights, **merged})


def checked_against(
    graph: Graph, paired: Sequence[Finding], outcome: Outcome, rules: Rules, excuses: Excuses
) -> list[Finding]:
    """Return a pairing's findings with the graph's constants told apart, and its objections."""
    constants = {name for name, place in graph.places.items() if place.kind == "constant"}
    findings = [
        Constant(finding.name)
        if isinstance(finding, Unfilled) and finding.name in constants
        else finding
        for finding in paired
    ]
    return [*findings, *_GraphCheck(graph, findings, outcome, rules, excuses).findings()]


class _GraphCheck:
    """A pairing as a graph sees it. Names that the rules excuse are left to the user's word."""

    def __init__(
        self,
        graph: Graph,
        paired: Sequence[Finding],
        outcome: Outcome,
        rules: Rules,
        excuses: Excuses,
    ) -> None:
        self._rules, self._chosen = rules, outcome.chosen
        self._graph, self._places, self._excuses = graph, graph.places, excuses
        self._weights = outcome.checkpoint.weights
        # A place → the name of the source's tensor that it takes.
        self._feeders = {
            finding.target: finding.source
            for finding in paired
            if isinstance(finding, Assignment) and finding.target in graph.places
        }
        self._paired_by_name = [
            name
            for name, feeder in self._feeders.items()
            if name == feeder and name not in outcome.chosen
        ]
        self._unfilled = [
            finding.name
            for finding in paired
            if isinstance(finding, Unfilled)
            and finding.name in graph.places
            and not excuses.may_keep(finding.name)
        ]
        self._constants = [finding.name for finding in paired if isinstance(finding, Constant)]
        self._unvouched_constants = [name for name in self._constants if not excuses.may_keep(name)]
        used = {
            self._weights[name]._identity
            for name in self._feeders.values()
            if name in self._weights
        }
        self._unused = {
            name: tensor
            for name, tensor in self._weights.items()
            if tensor._identity not in used
            and not is_bookkeeping(name)
            and not excuses.may_ignore(name)
        }

    def findings(self) -> list[Finding]:
        """Return the objections, followed by the way out of them."""
        doubts = self._doubts()
        # `match` has accounted for all else that such arithmetic could have left in the graph.
        is_checkable = self._rules.graph is not None and all(
            doubt == _DELETED and self._graph.always_runs(name) for name, doubt in doubts.items()
        )
        findings: list[Finding] = [
            (Doubt if is_checkable else Conflict)(f"{name!r} can't be renewed: {doubt}")
            for name, doubt in list(doubts.items())[:_MOST_LISTED]
        ]
        findings += self._not_finite()
        suspects = {
            reason: undoubted
            for reason, names in self._suspects().items()
            if (undoubted := [name for name in names if name not in doubts])
        }
        findings += [Conflict(_listing(reason, names)) for reason, names in suspects.items()]
        if stale := self._stale_quantized():
            remedy = Remedy("reset the graph that it was quantized from, and quantize that again")
            reason = _listing("are quantized in the graph", stale)
            findings.append(Conflict(reason, (remedy,), explains_leftovers=True))
        elif self._rules.graph is not None and (suspects or doubts):
            keep = "list a constant under keep_missing, " if self._may_lack_a_constant() else ""
            remedy = Remedy(f"add one, {keep}or {export_advice(self._graph)}")
            kind = Doubt if is_checkable and not suspects else Conflict
            findings.append(kind("No rule accounts for this", (remedy,), explains_leftovers=True))
        elif suspects or doubts:
            remedy = Remedy(f"works out the rules for {option('rules')}", (_MATCH,))
            reason = "Pairing by name would give a wrong graph"
            findings.append(Conflict(reason, (remedy,), explains_leftovers=True))
        if named := [name for name in self._unvouched_constants if self._places[name].is_named]:
            findings.append(
                Caution(f"the source has no {quote_names(named)}, taken to be constant")
            )
        return findings

    def _may_lack_a_constant(self) -> bool:
        """Tell whether a place that gets no value is one number, of no known origin."""
        places = (self._places[name] for name in self._unfilled)
        return any(not place.folded_from and is_uniform(place.tensor) for place in places)

    def _doubts(self) -> dict[str, str]:
        """Return the places whose new or old value may be wrong, each with the reason."""
        doubts = {
            name: reason
            for name, reason in self._rules.unmatched.items()
            if name not in self._chosen
            and self._feeders.get(name, name) == name
            and not self._excuses.may_keep(name)
        }
        for name in self._feeders:
            doubt = None if self._excuses.may_keep(name) else self._doubt(name)
            if doubt is not None and self._changes(name):
                doubts[name] = doubt
        return doubts

    def _doubt(self, name: str) -> str | None:
        """Return why a place can't take another value, if there is a reason."""
        graph, place = self._graph, self._places[name]
        if name in graph.doubts:
            return graph.doubts[name]
        if graph.may_hide_arithmetic(place):
            return _DELETED
        is_parted = name in self._chosen or any(use.spare in self._places for use in place.uses)
        is_accounted = graph.parameters and all(use.stands_for(name) for use in place.uses)
        if graph.may_serve_another(place) and not is_parted and not is_accounted:
            return "a tool may have merged it with another tensor of the same value"
        return None

    def _not_finite(self) -> list[Conflict]:
        """Object to new values that are NaN, or infinite where the graph had none such."""
        names = [
            feeder
            for name, feeder in self._feeders.items()
            if feeder in self._weights
            and (kinds := _non_finite(self._weights[feeder]))
            and not kinds <= _non_finite(self._places[name].tensor)
        ]
        if not names:
            return []
        remedy = Remedy("take a checkpoint from before the run diverged")
        return [Conflict(_listing("would bring NaN or infinity into the graph", names), (remedy,))]

    def _suspects(self) -> dict[str, list[str]]:
        """Return each thing that an exporter does, with the tensors that it may have hit."""
        parameters = self._graph.parameters
        return {
            "were computed from weights by the exporter, and would keep their old values": [
                *(name for name in self._unfilled if self._places[name].kind == "derived"),
                *self._unjudged_scalars(),
            ],
            "have a weight's name, but the exporter folded more into them": [
                name
                for name in self._paired_by_name
                if name in parameters and self._places[name].kind == "derived"
            ],
            "may have had a BatchNorm of the source folded into them": self._fused(),
            "went into the export, and may be folded into the graph or have been deleted": [
                name for name in self._unused if name in parameters
            ],
            "may be in the graph as constants": self._shaped_like_constants(),
            "are constants that equal a weight, and may be a fixed copy of it or the weight "
            "itself": [
                name for name in self._unvouched_constants if self._equals_a_changing_weight(name)
            ],
            "may have been merged or folded when the graph was optimized": self._optimized_away(),
            "may belong in tensors that the rules keep as they are": self._kept_out(),
        }

    def _unjudged_scalars(self) -> list[str]:
        """Return the scalars that an optimizer computed, unless `match` has weighed them."""
        scalars = self._graph.folded_scalars if self._rules.graph is None else ()
        return [name for name in scalars if not self._excuses.may_keep(name)]

    def _changes(self, name: str) -> bool:
        """Tell whether a place gets another value than it has."""
        new = self._weights.get(self._feeders[name])
        return new is None or not same_bits(new, self._places[name].tensor)

    def _stale_quantized(self) -> list[str]:
        """Return the quantized places that get no value, or one that isn't quantized."""
        unfilled, stale = set(self._unfilled), []
        for name, place in self._places.items():
            if place.kind != "quantized":
                continue
            new = self._weights.get(self._feeders[name]) if name in self._feeders else None
            if name in unfilled or (new is not None and new.dtype != place.tensor.dtype):
                stale.append(name)
        return stale

    def _fused(self) -> list[str]:
        """Return the kernels as wide as an unused BatchNorm, if the exporter left no record."""
        if self._graph.parameters:
            return []
        widths = {tensor.size for name, tensor in self._unused.items() if is_running_variance(name)}
        return [
            name
            for name in self._paired_by_name
            if widths & set(self._places[name].tensor.shape[:2])
            and any(
                use.op in FUSING_OPERATORS and use.index == 1 for use in self._places[name].uses
            )
        ]

    def _shaped_like_constants(self) -> list[str]:
        """Return the unused weights that a constant of the graph has the size or shape of.

        The legacy exporter makes a constant of a parameter that is read by `.data` or `.item()`.
        """
        if self._graph.parameters or not self._unused:
            return []
        tensors = [self._places[name].tensor for name in self._constants]
        floats = [tensor for tensor in tensors if tensor.dtype.inexact]
        shapes = {tensor.shape for tensor in floats}
        sizes = {tensor.size for tensor in floats if tensor.size == 1 or not is_uniform(tensor)}
        if self._graph.scalars:
            sizes.add(1)
        return [
            name
            for name, tensor in self._unused.items()
            if tensor.dtype.inexact and (tensor.size in sizes or tensor.shape in shapes)
        ]

    def _equals_a_changing_weight(self, constant: str) -> bool:
        tensor = self._places[constant].tensor
        if self._graph.parameters or not tensor.dtype.inexact or is_uniform(tensor):
            return False
        return any(
            same_bits(self._places[name].tensor, tensor) and self._changes(name)
            for name in self._feeders
        )

    def _optimized_away(self) -> list[str]:
        if not self._graph.is_optimized:
            return []
        weights = [name for name in self._unfilled if self._places[name].kind == "weight"]
        return [*weights, *self._unused]

    def _kept_out(self) -> list[str]:
        """Return the unused weights, if the rules of `match` hold a tensor that was computed."""
        places = self._places.items()
        holds = any(
            place.kind == "derived" and self._excuses.may_keep(name) for name, place in places
        )
        return list(self._unused) if holds and self._rules.graph is not None else []


def _non_finite(tensor: Tensor) -> set[str]:
    """Return the kinds of value in a tensor that are not finite."""
    kinds = set()
    for run in runs(tensor) if tensor.dtype.inexact else ():
        if not np.isfinite(run).all():
            kinds |= {str(value) for value in np.unique(run[~np.isfinite(run)])}
    return kinds


def _listing(reason: str, names: list[str]) -> str:
    return f"Tensors that {reason}: {quote_names(names, _MOST_LISTED)}"
