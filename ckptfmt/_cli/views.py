"""Reports as lines of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ckptfmt._cli.tables import BYTE_UNITS, abbreviated, table, wrapped
from ckptfmt._model.report import Change, counted
from ckptfmt._storage.format import PARTS

if TYPE_CHECKING:  # One command is not to import the operations of all.
    from ckptfmt import ConvertReport, MatchReport, ResetReport, ValidationReport
    from ckptfmt._files.average import AverageReport
    from ckptfmt._files.runs.listing import ListedSave, RunListing
    from ckptfmt._reset.report import Item

# How often one reason is printed before its tensors are counted instead.
_MOST_REPEATS = 4


def conversion(report: ConvertReport, dry_run: bool) -> Iterator[str]:
    """Yield what `convert` wrote and dropped; for a dry run, also what the rules made."""
    step = "" if report.step is None else f", step {report.step}"
    verb = "would write" if dry_run else "wrote"
    yield (
        f"{verb} {report.destination} ({report.destination_format}): "
        f"{counted(report.weights, 'weight')}, {counted(report.slots, 'optimizer tensor')}{step}"
    )
    if dry_run:
        yield from _changes(report.changes)
    for item in report.dropped:
        yield f"  dropped {item}"


def averaging(report: AverageReport) -> Iterator[str]:
    """Yield what `average` wrote, and each source's share in it."""
    yield (
        f"wrote {report.destination} ({report.destination_format}): "
        f"{counted(report.weights, 'weight')}, the mean of"
    )
    rows = [(f"{source.share:.1%}", source.path) for source in report.sources]
    yield from table(rows, right={0}, fit=False)
    if report.copied:
        yield f"  with {counted(len(report.copied), 'integer tensor')} of the last"
    for item in report.dropped:
        yield f"  dropped {item}"


def reset(report: ResetReport, output: str) -> Iterator[str]:
    """Yield the totals of a reset that was written."""
    yield f"wrote {output}: {counted(len(report.assigned), 'tensor')} set"
    yield from _handovers(report)
    for verb, items in (("ignored", report.ignored), ("kept", report.kept)):
        if items:
            yield f"  {verb} {_by_role(items)}"


def planned_reset(report: ResetReport) -> Iterator[str]:
    """Yield what a reset would do with each tensor."""
    yield f"would write: {counted(len(report.assigned), 'tensor')} set"
    yield from _handovers(report)
    yield from _changes(report.changes)
    rows = []
    for assigned in report.assigned:
        is_renamed = assigned.source != assigned.target
        rows.append(("set", assigned.target, f"from {assigned.source}" if is_renamed else ""))
    rows += [("ignore", item.name, item.role) for item in report.ignored]
    rows += [("keep", item.name, item.role) for item in report.kept]
    rows += [("keep", name, "constant") for name in report.constants]
    yield from table(rows, fit=False)


def _handovers(report: ResetReport) -> Iterator[str]:
    for handover in report.handovers:
        settings = ", ".join(f"{key}={value!r}" for key, value in handover.settings.items())
        yield f"  {handover}"
        yield f"    build it with {settings}"
        for step in handover.steps:
            yield f"    and {step}"


def _changes(changes: list[Change]) -> Iterator[str]:
    for change in changes:
        steps = f" by {', '.join(change.steps)}" if change.steps else ""
        yield f"  made {', '.join(change.targets)} from {', '.join(change.sources)}{steps}"


def _by_role(items: list[Item]) -> str:
    roles = Counter(item.role for item in items)
    return ", ".join(counted(count, f"{role} tensor") for role, count in roles.items())


def matching(report: MatchReport, output: str) -> Iterator[str]:
    """Yield how many weights were matched on each kind of evidence, and those that were not."""
    total = len(report.matched) + len(report.unmatched)
    proven = sum(1 for matched in report.matched if matched.proven)
    yield f"wrote {output}: {len(report.matched)} of {total} weights matched, {proven} proven"
    kinds = Counter((matched.evidence, matched.proven) for matched in report.matched)
    rows = [
        (f"{count:4}", "proven" if is_proven else "unproven", evidence)
        for (evidence, is_proven), count in kinds.most_common()
    ]
    yield from table(rows, indent="", fit=False)
    if report.constants:
        yield f"  {counted(len(report.constants), 'constant')} left alone"
    pins = [name for name in report.rules.unchanged if name not in report.unused]
    for title, reasons in (
        ("unmatched in the target", report.unmatched),
        ("unused in the source", report.unused),
        ("pinned", dict.fromkeys(pins, "a reset is refused once it changes")),
    ):
        if reasons:
            yield f"{title}:"
            yield from table(_by_reason(reasons), fit=False)
    yield from report.advice


def _by_reason(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return a row for each tensor, but one for all of the many that share a reason."""
    counts = Counter(reasons.values())
    rows = []
    folded = set()
    for name, reason in reasons.items():
        if counts[reason] <= _MOST_REPEATS:
            rows.append((name, reason))
        elif reason not in folded:
            folded.add(reason)
            rows.append((f"{name} and {counts[reason] - 1} more", reason))
    return rows


def validation(report: ValidationReport) -> Iterator[str]:
    """Yield a file's verdict, and its findings."""
    yield f"{report.path}: {'ok' if report.ok else 'FAILED'}"
    for finding in report.findings:
        # A message's further lines are indented, so that none can pass for a verdict or a finding.
        first, *others = finding.message.split("\n")
        yield f"  {finding.severity} [{finding.id}] {first}"
        for line in others:
            yield f"    {line}"


def formats(listed: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the table of what each format can do and hold."""
    rows: list[tuple[str, ...]] = [("format", "suffix", "read", "write", *PARTS)]
    for name, format in listed.items():
        suffix = format["suffixes"][0] if format["suffixes"] else ""
        abilities = (format["read"], format["write"], *(part in format["holds"] for part in PARTS))
        rows.append((name, suffix, *("yes" if able else "-" for able in abilities)))
    return table(rows, indent="", fit=False)


def run(listing: RunListing) -> Iterator[str]:
    """Yield a row for each save of a run, and then what is wrong with any."""
    saves = listing.saves
    columns = {"step": [str(save.step) for save in saves]}
    if len({save.run for save in saves} - {None}) > 1:
        columns["run"] = ["" if save.run is None else str(save.run) for save in saves]
    columns["time"] = [_local_time(save.time) for save in saves]
    columns["size"] = [abbreviated(save.size, BYTE_UNITS) for save in saves]
    headed = [[heading, *cells] for heading, cells in columns.items()]
    if listing.metric is not None:
        values = ["" if save.metric is None else f"{save.metric:.6g}" for save in saves]
        headed.append([listing.metric, *values])
    numbers = {index for index, column in enumerate(headed) if column[0] != "time"}
    headed.append(["", *map(_marks, saves)])
    yield from table(list(zip(*headed, strict=True)), indent="", right=numbers, fit=False)
    for save in saves:
        if save.problem is not None:
            yield from wrapped(f"{save.path}: {save.problem}")


def _local_time(iso: str | None) -> str:
    return "" if iso is None else f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M:%S}"


def _marks(save: ListedSave) -> str:
    marks = ("resume", "best", "abandoned", "damaged", "diverged")
    return ", ".join(mark for mark in marks if getattr(save, mark))
