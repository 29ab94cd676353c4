"""Reports as lines of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckptfmt._cli.fitting import table
from ckptfmt._model.report import Change, counted
from ckptfmt._storage.format import PARTS

if TYPE_CHECKING:  # One command is not to import the operations of all.
    from ckptfmt import ConvertReport, DiffReport, MatchReport, ResetReport, ValidationReport
    from ckptfmt._checks.diff import Changed
    from ckptfmt._reset.report import Item

Facts = Mapping[str, Any]


def conversion(report: ConvertReport, dry_run: bool) -> Iterator[str]:
    step = "" if report.step is None else f", step {report.step}"
    verb = "would write" if dry_run else "wrote"
    yield (
        f"{verb} {report.destination} ({report.destination_format}): "
        f"{counted(report.weights, 'weight')}, {counted(report.slots, 'optimizer tensor')}{step}"
    )
    yield from _changes(report.changes if dry_run else [])
    yield from (f"  dropped {item}" for item in report.dropped)


def reset(report: ResetReport, output: str | None) -> Iterator[str]:
    totals = f"{counted(len(report.assigned), 'tensor')} set"
    if output is None:
        yield f"would write: {totals}"
        yield from _handovers(report)
        yield from _changes(report.changes)
        yield from table(
            [
                ("set", a.target, f"from {a.source}" * (a.source != a.target))
                for a in report.assigned
            ]
            + [("ignore", item.name, item.role) for item in report.ignored]
            + [("keep", item.name, item.role) for item in report.kept]
            + [("keep", name, "constant") for name in report.constants],
            fit=False,
        )
        return
    yield f"wrote {output}: {totals}"
    yield from _handovers(report)
    for verb, items in (("ignored", report.ignored), ("kept", report.kept)):
        if items:
            yield f"  {verb} {_by_role(items)}"


def _handovers(report: ResetReport) -> Iterator[str]:
    for handover in report.handovers:
        yield f"  {handover}"
        yield f"    build it with {', '.join(f'{k}={v!r}' for k, v in handover.settings.items())}"
        yield from (f"    and {step}" for step in handover.steps)


def _changes(changes: list[Change]) -> Iterator[str]:
    for change in changes:
        steps = f" by {', '.join(change.steps)}" * bool(change.steps)
        yield f"  made {', '.join(change.targets)} from {', '.join(change.sources)}{steps}"


def matching(report: MatchReport, output: str) -> Iterator[str]:
    total = len(report.matched) + len(report.unmatched)
    proven = sum(own.proven for own in report.matched)
    yield f"wrote {output}: {len(report.matched)} of {total} weights matched, {proven} proven"
    kinds = Counter(
        (own.evidence, "proven" if own.proven else "unproven") for own in report.matched
    )
    yield from table(
        [(f"{count:4}", state, why) for (why, state), count in kinds.most_common()], "", fit=False
    )
    if report.constants:
        yield f"  {counted(len(report.constants), 'constant')} left alone"
    for title, reasons in (
        ("unmatched in the target", report.unmatched),
        ("unused in the source", report.unused),
    ):
        yield from [f"{title}:", *table(list(reasons.items()), fit=False)] if reasons else []
    yield from report.advice


def _by_role(items: list[Item]) -> str:
    roles = Counter(item.role for item in items)
    return ", ".join(counted(count, f"{role} tensor") for role, count in roles.items())


def validation(report: ValidationReport) -> Iterator[str]:
    yield f"{report.path}: {'ok' if report.ok else 'FAILED'}"
    for finding in report.findings:
        yield from f"  {finding.severity} [{finding.id}] {finding.message}".split("\n")


def formats(listed: Facts) -> list[str]:
    rows: list[tuple[str, ...]] = [("format", "suffix", "read", "write", *PARTS)]
    for name, own in listed.items():
        facts = (own["read"], own["write"], *(part in own["holds"] for part in PARTS))
        rows.append((name, (*own["suffixes"], "")[0], *("yes" if fact else "-" for fact in facts)))
    return table(rows, indent="", fit=False)


def difference(report: DiffReport) -> Iterator[str]:
    rows = [
        *(("removed", name, "") for name in report.removed),
        *(("added", name, "") for name in report.added),
        *(("reshaped", own.name, f"{own.a} -> {own.b}") for own in report.reshaped),
        *(("changed", own.name, _extent(own)) for own in report.changed),
        *(("differs", own.name, f"{own.a} -> {own.b}") for own in report.values),
    ]
    yield "equal" if report.equal else counted(len(rows), "difference")
    yield from table(rows, fit=False)


def _extent(changed: Changed) -> str:
    error = "not finite" if changed.max_error is None else f"by up to {changed.max_error:.3g}"
    return f"{changed.count:,} of {changed.size:,}, {error}"
