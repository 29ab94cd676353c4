"""An ONNX model in memory as the target of a reset."""

from onnx import ModelProto

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import Caution
from ckptfmt._reset.target import Plan, Target, View
from ckptfmt._reset.undo import Undo
from ckptfmt.converters.onnx.in_memory import ParsedModel


class OnnxModelTarget(Target):
    """A ModelProto. A changed copy is staged, and replaces its contents at the commit."""

    def __init__(self, model: ModelProto) -> None:
        self._model, self._parsed = model, ParsedModel(model)
        self._updated = model

    def view(self, source: Checkpoint, undo: Undo) -> View:
        read = self._parsed.read
        return View(read.checkpoint, source, None if read.graph is None else read.graph())

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        self._updated = self._parsed.updated(plan.result)
        return []

    def commit(self) -> None:
        self._model.CopyFrom(self._updated)
