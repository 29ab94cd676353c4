"""What pairing by name gets wrong in an exported graph, whatever `--extra` and `--missing` say."""

from collections.abc import Callable, Iterable, Mapping

from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.errors import quote_names
from ckptfmt._model.graph import BOOKKEEPING, Graph
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset.report import TO_MATCH, TO_REQUANTIZE, ResetReport
from ckptfmt._rules.outcome import Outcome

# The operators into which an exporter may fold a BatchNorm.
FUSING = ("Conv", "ConvTranspose", "Gemm")


def check_against_graph(
    graph: Graph,
    outcome: Outcome,
    report: ResetReport,
    may_ignore: Callable[[str], bool],
    may_keep: Callable[[str], bool],
) -> None:
    """The two functions say which names the rules have excused, which is the user's own word."""
    places, weights = graph.places, outcome.checkpoint.weights
    constants = {name for name, place in places.items() if place.kind == "constant"}
    for listed in (report.missing, report.kept):
        report.constants.extend(item.name for item in listed if item.name in constants)
        listed[:] = [item for item in listed if item.name not in constants]
    unset = [
        i.name for i in (*report.missing, *report.kept) if i.name in places and not may_keep(i.name)
    ]
    fed = {a.target: a.source for a in report.assigned if a.target in places}
    by_name = [
        name for name, source in fed.items() if name == source and name not in outcome.chosen
    ]
    used = {weights[source]._identity for source in fed.values() if source in weights}
    unused = {
        name: tensor
        for name, tensor in weights.items()
        if tensor._identity not in used and not name.endswith(BOOKKEEPING) and not may_ignore(name)
    }
    left = [name for name in report.constants if not may_keep(name)]

    def changes(name: str) -> bool:
        return fed[name] not in weights or not same_bits(weights[fed[name]], places[name].tensor)

    quantized = [name for name, place in places.items() if place.kind == "quantized"]
    if stale := [
        n for n in quantized if n in unset or (n in fed and _is_cast(n, fed[n], graph, weights))
    ]:
        report.conflicts.extend([_listing("are quantized in the graph", stale), TO_REQUANTIZE])
    unset_weights = [name for name in unset if places[name].kind == "weight"]
    optimized_away = [*unset_weights, *unused] if graph.is_optimized else []
    reasons = {
        "were computed from weights by the exporter, and would keep their old values": [
            name for name in unset if places[name].kind == "derived"
        ],
        "have a weight's name, but the exporter folded more into them": [
            name for name in by_name if name in graph.parameters and places[name].kind == "derived"
        ],
        "may have had a BatchNorm of the source folded into them": _fused(graph, by_name, unused),
        "went into the export, and may be folded into the graph or have been deleted": [
            name for name in unused if name in graph.parameters
        ],
        "may be in the graph as constants": _shaped_like_constants(graph, report.constants, unused),
        "are constants that equal a weight, and may be a fixed copy of it or the weight itself": [
            name for name in left if any(map(changes, _equals(graph, name, fed)))
        ],
        "may have been merged or folded when onnxruntime optimized the graph": optimized_away,
    }
    doubts = [
        f"{name!r} can't be renewed: {graph.doubts[name]}."
        for name in fed
        if name in graph.doubts and not may_keep(name) and changes(name)
    ]
    if named := [name for name in left if places[name].is_named]:
        report.warnings.append(f"the source has no {quote_names(named)}, taken to be constant")
    found = [_listing(reason, names) for reason, names in reasons.items() if names]
    report.conflicts.extend([*doubts, *found])
    if found and not stale:
        report.conflicts.append(TO_MATCH)


def _listing(reason: str, names: list[str]) -> str:
    return f"Tensors that {reason}: {quote_names(names, 100)}."


def _is_cast(name: str, source: str, graph: Graph, weights: Mapping[str, Tensor]) -> bool:
    return source in weights and weights[source].dtype != graph.places[name].tensor.dtype


def _fused(graph: Graph, by_name: list[str], unused: Mapping[str, Tensor]) -> list[str]:
    """Without the exporter's word, a BatchNorm that has no place is the only sign."""
    widths = {tensor.size for name, tensor in unused.items() if name.endswith("running_var")}
    return [
        name
        for name in by_name
        if not graph.parameters
        and widths & set(graph.places[name].tensor.shape[:2])
        and any(use.op in FUSING and use.index == 1 for use in graph.places[name].uses)
    ]


def _equals(graph: Graph, constant: str, names: Iterable[str]) -> list[str]:
    tensor = graph.places[constant].tensor
    if graph.parameters or not tensor.dtype.inexact or is_uniform(tensor):
        return []
    return [name for name in names if same_bits(graph.places[name].tensor, tensor)]


def _shaped_like_constants(
    graph: Graph, constants: list[str], unused: Mapping[str, Tensor]
) -> list[str]:
    """The legacy exporter makes a constant of a parameter that is read by `.data` or `.item()`."""
    if graph.parameters or not unused:
        return []
    tensors = [graph.places[name].tensor for name in constants]
    sizes = {t.size for t in tensors if t.dtype.inexact and (t.size == 1 or not is_uniform(t))}
    sizes |= {1} if graph.scalars else set()
    shapes = {t.shape for t in tensors if t.dtype.inexact}
    return [
        n for n, t in unused.items() if t.dtype.inexact and (t.size in sizes or t.shape in shapes)
    ]
