"""`match`: open both sides, choose the way to match them, and write the rules."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ckptfmt._files import io
from ckptfmt._files.in_memory import as_source, parsed_graph
from ckptfmt._files.opened import Opened
from ckptfmt._files.text_outputs import check_not_a_checkpoint
from ckptfmt._match.graph.answers import Answers
from ckptfmt._match.graph.match import match_graph
from ckptfmt._match.layers.match import match_layers
from ckptfmt._match.report import MatchReport
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.options import option
from ckptfmt._rules.files import dumps
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, name_of
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import errors_at

# A stored file reads the same whichever interface wrote it.
_HEADING = (
    f"# Rules for `ckptfmt reset {option('rules').command_line}`, from `ckptfmt match`. "
    "A weight that has no rule here\n# goes to the tensor of its own name.\n\n"
)


def match(
    target: Any,
    source: Any,
    destination: Location | None = None,
    *,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
) -> MatchReport:
    """Work out the rules by which a checkpoint becomes a graph's weights, or another framework's.

    Args:
        target: a file, an `onnx.ModelProto`, an onnx_ir model or an `ONNXProgram`; or the model
            of another framework, in any form that the source can have.
        source: the checkpoint that the graph was exported from, which proves the rules; or
            any other of the same model. It may be a torch or Keras model, or a state dict.
        destination: where to write the rules as TOML, complete or not. A checkpoint that is
            there is never replaced.
    """
    if destination is not None:
        check_not_a_checkpoint(destination, "rules")
    assumed = Assumptions(assume)
    notes: list[str] = []
    with ExitStack() as stack:
        if (graph := parsed_graph(target)) is not None:
            read = graph.read
        elif isinstance(target := as_source(target), Checkpoint):
            read = ReadResult(target)
        else:
            target_file = io.read(target, ignore_manifest=ignore_manifest, assume=assumed)
            stack.enter_context(target_file.checkpoint)
            read, notes = target_file.result, _which_save(target, target_file)
        source = as_source(source)
        if isinstance(source, Checkpoint):
            checkpoint = stack.enter_context(io.opened(source, assume=assumed)).checkpoint
        else:
            source_file = io.read(source, ignore_manifest=ignore_manifest, assume=assumed)
            checkpoint = stack.enter_context(source_file.checkpoint)
            stack.enter_context(errors_at(source_file.name))
            notes += _which_save(source, source_file)
        report = _match(read, checkpoint, assumed)
    report = replace(report, advice=[*notes, *report.advice])
    if destination is not None:
        with writing(destination, WriteOptions()) as output:
            output.write([(_HEADING + dumps(report.rules)).encode()])
    return report


def _which_save(location: Location, file: Opened) -> list[str]:
    """Return the note that says which save a run's folder stood for, if it was one.

    That is the first. The reader's others are mostly about optimizers, which play no part here.
    """
    if file.name == name_of(location):
        return []
    return list(file.result.notes[:1])


def _match(target: ReadResult, source: Checkpoint, assumed: Assumptions) -> MatchReport:
    """Match by layers if the two are checkpoints of different frameworks, and else as a graph."""
    if target.graph is None:
        report = match_layers(target.checkpoint, source, assumed)
        if report is not None:
            assumed.check_all_used()
            return report
    answers = Answers.among(assumed)
    assumed.check_all_used()
    return match_graph(_graph_of(target), source, answers)


def _graph_of(target: ReadResult) -> Graph:
    """Return a target's graph. A mere checkpoint is a graph that shows nothing but its weights."""
    weights = target.checkpoint.weights
    if target.graph is None:
        return Graph("", {name: Place(tensor, "weight") for name, tensor in weights.items()})
    return target.graph().restricted(weights)
