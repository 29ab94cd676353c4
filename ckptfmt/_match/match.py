"""`match`: the rules for a graph, and the account of both sides."""

from typing import Any

from ckptfmt._files import io
from ckptfmt._match.graph.binder import Binder
from ckptfmt._match.graph.prefixes import prefix_rules
from ckptfmt._match.graph.proof import omitted_sources
from ckptfmt._match.graph.structure import ASSUMED, module_of
from ckptfmt._match.layers.match import match_frameworks
from ckptfmt._match.recipes import Weights
from ckptfmt._match.report import Matched, MatchReport
from ckptfmt._match.rule_writer import as_moves
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.graph import BOOKKEEPING, Graph, Place
from ckptfmt._rules import engine
from ckptfmt._rules.files import dumps
from ckptfmt._rules.patterns import literal
from ckptfmt._rules.rules import Rules
from ckptfmt._rules.steps import STEP_NAMES
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.checksums import tensor_digest
from ckptfmt._storage.files import Location
from ckptfmt._storage.output import WriteOptions, writing

_HEADING = """\
# Rules for `ckptfmt reset --rules`, from `ckptfmt match`. A weight that has no rule here
# goes to the tensor of its own name.

"""
_EXPORT_OPTIONS = (
    "torch.onnx.export keeps every weight under its own name with optimize=False; or, with "
    "dynamo=False, with do_constant_folding=False and keep_initializers_as_inputs=True."
)
_TO_PROVE = "To prove the rules, match the checkpoint that the graph was exported from."
_EPS = "Neither file has the BatchNorms' eps. If it isn't torch's default, pass --assume eps=VALUE."
_NOT_USED = "the graph doesn't use it"
_PINNED = "it may be folded into the graph or deleted from it, so it must not change"
_UNKNOWN = "no place was found for it, so a reset will take it for extra"
_VANISHED = "the graph may have lost it at another value, so a reset will take it for extra"


def match(
    target: Location,
    source: Location | Checkpoint,
    destination: Location | None = None,
    *,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
) -> MatchReport:
    """Work out the rules by which a checkpoint becomes a graph's weights, or another framework's.

    Args:
        source: the checkpoint that the graph was exported from, which proves the rules; or
            any other of the same model.
        destination: where to write the rules as TOML, complete or not.
    """
    assumed = Assumptions(assume)
    options: dict[str, Any] = {"ignore_manifest": ignore_manifest, "assume": assumed}
    file = io.read(target, **options)
    with file.checkpoint, io.opened(source, **options) as read:
        checkpoint = read.checkpoint
        is_graph = file.result.graph is not None
        report = None if is_graph else match_frameworks(file.checkpoint, checkpoint, assumed)
        eps = None if report else assumed.number("eps")
        assumed.check_all_used()
        report = report or _match(_graph_of(file), Checkpoint(weights=checkpoint.weights), eps)
    if destination is not None:
        with writing(destination, WriteOptions()) as output:
            output.main_file().write_at(0, (_HEADING + dumps(report.rules)).encode())
    return report


def _graph_of(file: io.Opened) -> Graph:
    """A checkpoint is matched as a graph that shows nothing but its weights."""
    weights, graph = file.checkpoint.weights, file.result.graph() if file.result.graph else None
    if graph is None:
        return Graph("", {name: Place(tensor, "weight") for name, tensor in weights.items()})
    return graph.restricted(weights)


def _match(graph: Graph, source: Checkpoint, eps: float | None) -> MatchReport:
    prefixes = prefix_rules(graph, source.weights)
    weights = engine.apply(source, Rules(prefixes)).checkpoint.weights
    original = dict(zip(weights, source.weights, strict=True))
    binder = Binder(graph, weights, eps)
    choices = {name: binder.choices[name] for name in graph.places if name in binder.choices}
    unused = _unused(graph, weights, binder)
    is_complete = not binder.unmatched and _VANISHED not in unused.values()
    proven = is_complete and all(choice.proven for choice in choices.values())
    pinned = [name for name, fate in unused.items() if fate == _PINNED]
    # If one was merged with its equal, a new value for that would reach both.
    pinned += [twin for name in pinned for twin in binder.values.twins(name)]
    pinned += [name for origins in binder.held.values() for name in origins]
    for name, own in choices.items():
        pinned += omitted_sources(own.recipe, graph.places[name], weights)
    rules = Rules(
        [*prefixes, *as_moves(choices, graph, weights)],
        ignore_extra=[literal(n) for n, fate in unused.items() if fate in (_NOT_USED, _PINNED)],
        keep_missing=list(map(literal, binder.held)),
        unchanged={original[name]: tensor_digest(weights[name]) for name in pinned},
        graph=graph.digest or None,
        proven=proven,
    )
    is_quantized = any(place.kind == "quantized" for place in graph.places.values())
    is_lacking = bool(binder.unmatched or rules.unchanged) and not is_quantized
    advice = {
        _TO_PROVE: (not binder.is_original or _VANISHED in unused.values()) and not is_quantized,
        _EPS: eps is None and any(ASSUMED in own.recipe.evidence for own in choices.values()),
        _EXPORT_OPTIONS: is_lacking,
    }
    return MatchReport(
        rules=rules,
        proven=proven,
        matched=[
            Matched(
                name,
                list(own.recipe.sources),
                [STEP_NAMES[type(step)] for step in own.recipe.steps],
                own.recipe.evidence,
                own.proven,
            )
            for name, own in choices.items()
        ],
        constants=[name for name in graph.places if name not in choices | binder.unmatched],
        unmatched=binder.unmatched,
        unused=unused,
        advice=[text for text, applies in advice.items() if applies],
    )


def _has_vanished(name: str, graph: Graph, weights: Weights, binder: Binder) -> bool:
    """Whether a weight could have been deleted or merged, but not with the values that it has."""
    tensor = weights[name]
    may_be_inlined = tensor.size == 1 and graph.scalars and not graph.parameters
    may_be_lost = name in graph.parameters or graph.is_optimized or may_be_inlined
    if not may_be_lost or binder.values.twins(name):
        return False
    if tensor.size and is_uniform(tensor):
        return tensor.numpy().item(0) not in {0, 1, *graph.scalars}
    shared = (place.tensor.shape for place in graph.places.values() if len(place.uses) > 1)
    return graph.is_optimized and tensor.shape in shared


def _unused(graph: Graph, weights: Weights, binder: Binder) -> dict[str, str]:
    used = {weights[n]._identity for own in binder.choices.values() for n in own.recipe.sources}
    mentioned = {
        name
        for place in graph.places.values()
        for name in (*place.folded_from, *(n for use in place.uses for n in use.parameters))
    }
    held = {name for origins in binder.held.values() for name in origins}
    fates = {}
    for name, tensor in weights.items():
        if tensor._identity in used or name.endswith("num_batches_tracked"):
            continue
        if name in held:
            fates[name] = _PINNED
        elif not tensor.dtype.inexact:
            was_given = name in graph.parameters or not graph.parameters
            fates[name] = _PINNED if was_given and not name.endswith(BOOKKEEPING) else _NOT_USED
        elif not binder.is_original:
            fates[name] = _UNKNOWN
        elif name not in mentioned and _has_vanished(name, graph, weights, binder):
            fates[name] = _VANISHED
        else:
            # An exporter deletes what has no effect, merges what is equal, and folds a scalar
            # without a trace. Anything else would have left a tensor that nothing explains.
            may_hide = is_uniform(tensor) or binder.values.twins(name) or name in mentioned
            fates[name] = _PINNED if may_hide or binder.unmatched else _NOT_USED
    # A layer whose weight is surely not there was never run, so its bias isn't there either.
    for name in fates:
        if name.endswith(".bias") and fates.get(f"{module_of(name)}weight") == _NOT_USED:
            fates[name] = _NOT_USED
    return fates
