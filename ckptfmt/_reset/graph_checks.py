"""What pairing by name gets wrong in an exported graph, whatever the policies say."""

from collections.abc import Sequence
from dataclasses import replace

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, is_bookkeeping, is_running_variance
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import (
    Assignment,
    Caution,
    Conflict,
    Constant,
    Finding,
    Remedy,
    Unfilled,
)
from ckptfmt._model.graph import Graph
from ckptfmt._model.options import Spelling, option
from ckptfmt._model.tensor import same_bits
from ckptfmt._reset.decision import Excuses
from ckptfmt._rules.outcome import Outcome

_MATCH = Spelling("`ckptfmt match TARGET SOURCE -o rules.toml`", "ckptfmt.match(target, source)")


def with_merged_places(target: Checkpoint, graph: Graph) -> Checkpoint:
    """Add the weights that the exporter merged away, which get a tensor if they come to differ."""
    merged = {name: place.tensor for name, place in graph.places.items() if place.is_merged}
    return replace(target, weights={**target.weights, **merged})


def checked_against(
    graph: Graph, paired: Sequence[Finding], outcome: Outcome, excuses: Excuses
) -> list[Finding]:
    """Return a pairing's findings with the graph's constants told apart, and its objections."""
    constants = {name for name, place in graph.places.items() if place.kind == "constant"}
    findings = [
        Constant(finding.name)
        if isinstance(finding, Unfilled) and finding.name in constants
        else finding
        for finding in paired
    ]
    return [*findings, *_GraphCheck(graph, findings, outcome, excuses).findings()]


class _GraphCheck:
    """A pairing as a graph sees it. Names that the rules excuse are left to the user's word."""

    def __init__(
        self, graph: Graph, paired: Sequence[Finding], outcome: Outcome, excuses: Excuses
    ) -> None:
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
        findings: list[Finding] = [
            Conflict(f"{name!r} can't be renewed: {self._graph.doubts[name]}")
            for name in self._feeders
            if name in self._graph.doubts
            and not self._excuses.may_keep(name)
            and self._changes(name)
        ]
        suspects = {reason: names for reason, names in self._suspects().items() if names}
        findings += [Conflict(_listing(reason, names)) for reason, names in suspects.items()]
        if stale := self._stale_quantized():
            remedy = Remedy("reset the graph that it was quantized from, and quantize that again")
            reason = _listing("are quantized in the graph", stale)
            findings.append(Conflict(reason, (remedy,), explains_leftovers=True))
        elif suspects:
            remedy = Remedy(f"works out the rules for {option('rules')}", (_MATCH,))
            reason = "Pairing by name would give a wrong graph"
            findings.append(Conflict(reason, (remedy,), explains_leftovers=True))
        if named := [name for name in self._unvouched_constants if self._places[name].is_named]:
            findings.append(
                Caution(f"the source has no {quote_names(named)}, taken to be constant")
            )
        return findings

    def _suspects(self) -> dict[str, list[str]]:
        """Return each thing that an exporter does, with the tensors that it may have hit."""
        parameters = self._graph.parameters
        return {
            "were computed from weights by the exporter, and would keep their old values": [
                name for name in self._unfilled if self._places[name].kind == "derived"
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
            "may have been merged or folded when onnxruntime optimized the graph": (
                self._optimized_away()
            ),
        }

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


def _listing(reason: str, names: list[str]) -> str:
    return f"Tensors that {reason}: {quote_names(names, 100)}"
