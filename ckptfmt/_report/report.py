"""`report`: read the saves, and write the page."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from ckptfmt._checks.findings import Finding, finding_of_error
from ckptfmt._files import io
from ckptfmt._files.runs import series
from ckptfmt._files.text_outputs import check_not_a_checkpoint
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.report import Progress, Report
from ckptfmt._model.tensor import Tensor
from ckptfmt._report import highlights, page
from ckptfmt._report.curves import Curves
from ckptfmt._report.distribution import BINS
from ckptfmt._report.saves import Plan, Planned, checkpoint_of
from ckptfmt._report.survey import COLUMNS, Row, Survey
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, name_of
from ckptfmt._storage.output import WriteOptions, writing

# A save that is all NaN has a finding for every tensor, and they all say the same.
_MOST_FINDINGS_OF_A_KIND = 20


@dataclass(frozen=True, kw_only=True)
class ReportedSave:
    """One checkpoint of a report.

    Attributes:
        findings: what `validate` finds, up to 20 for each identifier.
        counts: identifier → how many such findings there are in all.
    """

    path: str
    step: int | None
    abandoned: bool
    findings: list[Finding]
    counts: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class RunReport(Report):
    """What the page that `report` wrote leads with.

    Attributes:
        saves: oldest first.
        tensors: how many weights and slots the page shows.
    """

    destination: str
    saves: list[ReportedSave]
    tensors: int
    first_non_finite: highlights.NonFinite | None
    largest_change: highlights.LargestChange | None
    notes: list[str]


def report(
    sources: series.Sources,
    destination: Location,
    *,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    progress: Progress | None = None,
) -> RunReport:
    """Write one self-contained HTML page on a checkpoint, several, or the saves in a run's folder.

    Checkpoints are put in the order of their steps, if all have one.
    """
    library = page.chart_library()
    check_not_a_checkpoint(destination, "a report")
    listed, survey, curves = series.listed(sources), Survey(), Curves()
    with ExitStack() as stack:
        plan = Plan(stack, ignore_manifest, Assumptions(assume))
        plan.add(listed)
        if all(save.error is not None for save in plan.saves):
            reason = f": {plan.saves[-1].name}: {plan.saves[-1].error}" if plan.saves else ""
            raise InvalidFileError(f"there is no save that can be read{reason}")
        plan.assumed.check_all_used()
        saves, notes = _read_all(plan, survey, curves, progress)
    result = RunReport(
        destination=name_of(destination),
        saves=saves,
        tensors=len(survey.rows),
        first_non_finite=highlights.first_non_finite(survey, plan.saves),
        largest_change=highlights.largest_change(survey, plan.saves),
        notes=notes,
    )
    facts = _facts(result, plan, survey, curves)
    with writing(destination, WriteOptions()) as output:
        output.write(page.render(facts, survey.measures, library))
    return result


def _has_steps(plan: Plan) -> bool:
    return all(save.step is not None for save in plan.saves)


def _read_all(
    plan: Plan, survey: Survey, curves: Curves, progress: Progress | None
) -> tuple[list[ReportedSave], list[str]]:
    """Read the saves into the survey and the curves, and return their findings and notes."""
    total, done, has_steps = sum(save.size for save in plan.saves), 0, _has_steps(plan)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(min(done, total), total)

    saves, notes = [], []
    earlier: dict[str, Tensor] = {}
    with ExitStack() as open_before:
        for number, save in enumerate(plan.saves, 1):
            if save.error is not None:
                survey.add_unreadable()
                saves.append(_reported(save, [finding_of_error(save.error)]))
                continue
            with ExitStack() as open_now:
                opened = open_now.enter_context(plan.opened(save))
                findings, earlier = survey.add(opened, earlier if save.follows else {}, advance)
                x = save.step if has_steps and save.step is not None else number
                curves.add(x, checkpoint_of(opened), save.metrics)
                open_before.close()
                open_before.push(open_now.pop_all())
            saves.append(_reported(save, findings))
            if isinstance(opened, io.Opened):
                notes += [*opened.result.notes, *opened.result.binding_notes]
    return saves, list(dict.fromkeys(notes))


def _reported(save: Planned, findings: list[Finding]) -> ReportedSave:
    counts: Counter[str] = Counter()
    shown = []
    for finding in findings:
        counts[finding.id] += 1
        if counts[finding.id] <= _MOST_FINDINGS_OF_A_KIND:
            shown.append(finding)
    return ReportedSave(
        path=save.name,
        step=save.step,
        abandoned=save.is_abandoned,
        findings=shown,
        counts={**counts},
    )


def _facts(result: RunReport, plan: Plan, survey: Survey, curves: Curves) -> dict[str, Any]:
    """Return all that page.js needs, besides the measures."""
    metrics, rates = curves.metrics_and_rates(x_is_step=_has_steps(plan))
    return {
        **asdict(result),
        "has_steps": _has_steps(plan),
        "rows": {name: [row[at] for row in survey.rows] for at, name in enumerate(Row._fields)},
        "ranking": highlights.ranking(survey).tolist(),
        "columns": COLUMNS,
        "bins": BINS,
        "other_bytes": [measures.other_bytes for measures in survey.measures],
        "metric": plan.metric,
        "metrics": metrics,
        "rates": rates,
    }
