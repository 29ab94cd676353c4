"""Resetting one file from another."""

from dataclasses import replace
from typing import Any

from ckptfmt._files import io, registry
from ckptfmt._files.convert import check_not_onto_wrapper
from ckptfmt._files.in_memory import as_source
from ckptfmt._files.merging import AdapterLike, input_paths, with_adapter
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.findings import Assignment, Caution, Finding, Note
from ckptfmt._model.report import Progress, counting
from ckptfmt._reset.driver import reset_target
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, OptimizerPolicy, Policy
from ckptfmt._reset.report import ResetReport
from ckptfmt._reset.samples import CheckLike
from ckptfmt._reset.target import Plan, Target, View
from ckptfmt._reset.undo import Undo
from ckptfmt._rules.files import RulesLike, as_rules
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location
from ckptfmt._storage.output import WriteOptions
from ckptfmt._storage.parallel_reads import read_through


def reset(
    target: Location,
    source: Any,
    destination: Location | None,
    *,
    optimizer: OptimizerPolicy = "carry",
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    rules: RulesLike = None,
    adapter: AdapterLike = None,
    check: CheckLike = None,
    trust_records: bool = False,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    fsync: bool = True,
    progress: Progress | None = None,
) -> ResetReport:
    """Write a file with the target's structure and the source's values.

    Args:
        source: a file, a `Checkpoint`, a torch or Keras model, or a state dict.
        destination: None for a dry run. It gets the target's format, unless its suffix
            names another.
        optimizer: "carry" the source's optimizer state over, "ignore" it and leave the
            target's alone, or make the target's "fresh".
        extra: whether a source's tensor that has no place is an "error", or one to "ignore".
        missing: whether a target's tensor that gets no value is an "error", or one to "keep".
        map: the flat name of a source's tensor → that of its place in the target.
        adapter: a LoRA to merge into the source, before the rules apply.
        rules: a rules file, or `ckptfmt.rules` objects, to apply to the source first.
        check: an .npz file or a dict of inputs and expected outputs, or a model and its inputs.
            The new graph is run in onnxruntime, and written only if its outputs agree.

    Raises:
        RefusedError: with the whole account as its `report`. Nothing was written.
    """
    policy = Policy(
        optimizer=optimizer,
        extra=extra,
        missing=missing,
        map=map,
        rules=as_rules(rules),
        check=check,
    )
    source = as_source(source)
    options = WriteOptions(
        fsync=fsync, trust_records=trust_records, sources=input_paths(source, adapter)
    )
    assumed = Assumptions(assume)
    file = io.read(target, ignore_manifest=ignore_manifest, assume=assumed)
    with (
        file.checkpoint,
        io.opened(source, ignore_manifest=ignore_manifest, assume=assumed) as base,
        with_adapter(base, adapter, ignore_manifest=ignore_manifest) as values,
    ):
        assumed.check_all_used()
        return reset_target(_FileTarget(file, destination, options, progress), values, policy)


class _FileTarget(Target):
    """An open file, of which a changed copy is written. Without a destination, it is a dry run."""

    def __init__(
        self,
        file: io.Opened,
        destination: Location | None,
        options: WriteOptions,
        progress: Progress | None,
    ) -> None:
        self._file, self._destination = file, destination
        self._options, self._progress = options, progress

    def view(self, source: Checkpoint, undo: Undo) -> View:
        read = self._file.result
        return View(read.checkpoint, source, None if read.graph is None else read.graph())

    def prepare(self, plan: Plan) -> list[Finding]:
        read = self._file.result
        notes = [*read.notes]
        assigned = (finding.target for finding in plan.findings if isinstance(finding, Assignment))
        if any(name.startswith("optimizers/") for name in assigned):
            notes += read.binding_notes
        notes += [f"the target's file {name!r} is not copied" for name in self._file.unread_files]
        return [Note(note) for note in notes]

    def write_graph(self, plan: Plan, path: str) -> None:
        format = replace(self._file.format, write=self._file.result.rewrite)
        io.write(plan.result, path, format, WriteOptions(fsync=False))

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        if self._destination is not None:
            self._write(plan.result, self._destination)
        elif plan.source is not plan.view.source:
            # Rules were applied, and a cast that overflows shows only in the values.
            read_through(plan.result.weights.values())
        return []

    def commit(self) -> None:
        """Do nothing: a write is atomic by itself, so it is staged, where it can be interrupted."""

    def _write(self, result: Checkpoint, destination: Location) -> None:
        file = self._file
        check_not_onto_wrapper(file, destination)
        format = registry.for_output(destination, None, default=file.format)
        if format is not file.format and file.result.left_out:
            raise RefusedError(
                f"the target is {file.format.name}, and as {format.name} it would lose "
                f"{file.result.left_out[0]}",
                path=file.name,
            )
        if format is file.format and file.result.rewrite is not None:
            format = replace(format, write=file.result.rewrite)
        options = replace(self._options, progress=counting(self._progress, result))
        io.write(result, destination, format, options)
