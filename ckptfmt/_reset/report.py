"""The account of a reset: what becomes of every tensor on both sides."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ckptfmt._model.errors import RefusedError, printable
from ckptfmt._model.report import Change, Report, counted
from ckptfmt._optimizers.verdict import Handover
from ckptfmt._storage.notes import relevant

# The ways out of what an export did to a graph, which no policy excuses.
TO_MATCH = "`ckptfmt match TARGET SOURCE -o rules.toml` works out the rules for --rules."
TO_REQUANTIZE = "Reset the graph that it was quantized from, and quantize that again."


@dataclass(frozen=True)
class Item:
    """A tensor by its flat name, and what it is, such as "weight" or "momentum"."""

    name: str
    role: str


@dataclass(frozen=True)
class Assignment:
    target: str
    source: str


@dataclass(frozen=True, kw_only=True)
class ResetReport(Report):
    """Every tensor of the source is in `assigned`, `ignored` or `extra`.

    Attributes:
        assigned: the target's tensors that take a value from the source.
        ignored: the source's tensors that are not used, as was asked.
        kept: the target's tensors that keep their value, as was asked.
        extra: the source's tensors that have no place in the target.
        missing: the target's tensors that the source has no value for.
        constants: the graph's tensors that owe nothing to the weights, and stay.
        changes: what the rules made of the source, before it was paired.
        handovers: the verdict on each optimizer that goes to another framework.
        conflicts: whatever else stands in the way.
    """

    assigned: list[Assignment] = field(default_factory=list)
    ignored: list[Item] = field(default_factory=list)
    kept: list[Item] = field(default_factory=list)
    extra: list[Item] = field(default_factory=list)
    missing: list[Item] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def excuse(
    report: ResetReport, *, extra: Callable[[str], bool], missing: Callable[[str], bool]
) -> None:
    """Ignore the extra tensors, and keep the missing ones, whose names these accept."""
    for refused, allowed, is_excused in (
        (report.extra, report.ignored, extra),
        (report.missing, report.kept, missing),
    ):
        allowed.extend(item for item in refused if is_excused(item.name))
        refused[:] = [item for item in refused if not is_excused(item.name)]


def add_notes(report: ResetReport, notes: Iterable[str]) -> None:
    """Add those of the readers' notes that bear on what was taken."""
    changed = [name for change in report.changes for name in change.sources]
    report.notes.extend(relevant(notes, [*changed, *(own.source for own in report.assigned)]))


def require_success(report: ResetReport) -> None:
    lines = []
    options_help = TO_MATCH not in report.conflicts and TO_REQUANTIZE not in report.conflicts
    if report.extra:
        lines += [f"The target has no place for {counted(len(report.extra), 'extra tensor')}:"]
        lines += _listed(report.extra)
    if report.extra and options_help:
        optimizer = "--optimizer ignore or " if _has_optimizer_state(report.extra) else ""
        lines += [
            f"Leave them out with {optimizer}--extra ignore, or place one with --map OLD=NEW."
        ]
    if report.missing:
        lines += [f"The source has no value for {counted(len(report.missing), 'missing tensor')}:"]
        lines += _listed(report.missing)
    if report.missing and options_help:
        options = "--optimizer ignore, --optimizer fresh or "
        optimizer = options if _has_optimizer_state(report.missing) else ""
        lines += [
            f"Go without them with {optimizer}--missing keep, or fill one with --map OLD=NEW."
        ]
    if lines or report.conflicts:
        warnings = (f"Note that {warning}." for warning in report.warnings)
        opening = "refused; nothing was changed."
        error = RefusedError("\n".join([opening, *lines, *report.conflicts, *warnings]))
        error.report = report
        raise error


def _has_optimizer_state(items: list[Item]) -> bool:
    return any(item.role not in ("weight", "buffer", "state") for item in items)


def _listed(items: list[Item]) -> list[str]:
    width = min(60, max(len(item.name) for item in items))
    return [f"  {printable(item.name):{width}}  {printable(item.role)}" for item in items]
