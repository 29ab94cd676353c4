"""An ONNX model in memory as the target of a reset."""

from collections.abc import Callable

import onnx

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import Caution
from ckptfmt._reset.target import Plan, Target, View
from ckptfmt._reset.undo import Undo
from ckptfmt._storage.source import accessing
from ckptfmt.converters.onnx.in_memory import ParsedModel


class OnnxModelTarget(Target):
    """A model of which a changed copy is staged, which replaces its contents at the commit."""

    _replace: Callable[[], None]

    def __init__(self, parsed: ParsedModel) -> None:
        self._parsed = parsed

    def view(self, source: Checkpoint, undo: Undo) -> View:
        read = self._parsed.read
        return View(read.checkpoint, source, None if read.graph is None else read.graph())

    def write_graph(self, plan: Plan, path: str) -> None:
        with accessing(path, "write"):
            onnx.save_model(self._parsed.updated(plan.result), path, save_as_external_data=True)

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        updated = self._parsed.updated(plan.result)
        self._replace = self._parsed.replacer(updated, plan.changed_weights())
        return []

    def commit(self) -> None:
        self._replace()
