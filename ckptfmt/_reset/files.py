"""Resetting one file from another."""

from dataclasses import replace

from ckptfmt._files import io, registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.report import Progress, counting
from ckptfmt._reset.plan import plan
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, OptimizerPolicy, Policy
from ckptfmt._reset.report import ResetReport, add_notes, require_success
from ckptfmt._rules.files import RulesLike, as_rules
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location
from ckptfmt._storage.output import WriteOptions
from ckptfmt._storage.parallel_reads import read_through


def reset(
    target: Location,
    source: Location | Checkpoint,
    destination: Location | None,
    *,
    optimizer: OptimizerPolicy = "carry",
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    rules: RulesLike = None,
    trust_records: bool = False,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    fsync: bool = True,
    progress: Progress | None = None,
) -> ResetReport:
    """Write a file with the target's structure and the source's values.

    Args:
        destination: None for a dry run. It gets the target's format, unless its suffix
            names another.
        optimizer: "carry" the source's optimizer state over, "ignore" it and leave the
            target's alone, or make the target's "fresh".
        extra: whether a source's tensor that has no place is an "error", or one to "ignore".
        missing: whether a target's tensor that gets no value is an "error", or one to "keep".
        map: the flat name of a source's tensor → that of its place in the target.
        rules: a rules file, or `ckptfmt.rules` objects, to apply to the source first.

    Raises:
        RefusedError: with the whole account as its `report`. Nothing was written.
    """
    policy = Policy(
        optimizer=optimizer, extra=extra, missing=missing, map=map, rules=as_rules(rules)
    )
    assumed = Assumptions(assume)
    file = io.read(target, ignore_manifest=ignore_manifest, assume=assumed)
    with (
        file.checkpoint,
        io.opened(source, ignore_manifest=ignore_manifest, assume=assumed) as read,
    ):
        values, notes = read.checkpoint, [*read.notes, *read.binding_notes]
        assumed.check_all_used()
        result, report = plan(
            file.checkpoint, values, policy, file.result.graph() if file.result.graph else None
        )
        add_notes(report, dict.fromkeys([*notes, *file.result.notes, *file.result.binding_notes]))
        report.notes.extend(f"the target's file {n!r} is not copied" for n in file.unread_files)
        require_success(report)
        if destination is None:
            if report.changes:  # A cast that overflows shows only in the values.
                read_through(result.weights.values())
            return report
        options = WriteOptions(
            fsync=fsync, trust_records=trust_records, progress=counting(progress, result)
        )
        format = registry.for_output(destination, None, default=file.format)
        if format is file.format:
            options = replace(options, template=file.source)
            if file.result.rewrite is not None:
                format = replace(format, write=file.result.rewrite)
        elif file.result.left_out:
            raise RefusedError(
                f"the target is {file.format.name}, and as {format.name} it would lose "
                f"{file.result.left_out[0]}",
                path=file.name,
            )
        io.write(result, destination, format, options)
    return report
