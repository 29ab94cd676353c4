"""What `report` wrote, as lines of text."""

from collections.abc import Iterator

from ckptfmt._cli.difference import percent
from ckptfmt._model.report import counted
from ckptfmt._report.report import RunReport


def lines(report: RunReport) -> Iterator[str]:
    """Yield what the page covers, and what it leads with."""
    saves = report.saves
    extent = f"{counted(len(saves), 'checkpoint')}, {counted(report.tensors, 'tensor')}"
    yield f"wrote {report.destination}: {extent}"
    if first := report.first_non_finite:
        yield f"  first NaN or infinity: {first.tensor}, in {saves[first.save].path}"
    if largest := report.largest_change:
        change = f"{largest.tensor}, by {percent(largest.relative)}"
        yield f"  largest change: {change} in {saves[largest.save].path}"
    failed = sum(any(item.severity == "error" for item in save.findings) for save in saves)
    if failed:
        yield f"  errors in {counted(failed, 'checkpoint')}"
