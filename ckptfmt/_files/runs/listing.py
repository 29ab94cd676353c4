"""A run's saves as a table, for `ckptfmt list`."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from ckptfmt._files.run_record import Mode
from ckptfmt._files.runs import choice
from ckptfmt._files.runs.folder import RunFolder
from ckptfmt._files.runs.history import Save, Scoring
from ckptfmt._model.errors import CheckpointError, MissingFileError, UnsupportedError
from ckptfmt._model.options import command
from ckptfmt._model.report import Progress, Report
from ckptfmt._storage.files import name_of
from ckptfmt._storage.processes import Processes
from ckptfmt._storage.source import Source


@dataclass(frozen=True, kw_only=True)
class ListedSave:
    """One save of a run.

    Attributes:
        time: when it was made, in ISO 8601; for a save without a record, when its file changed.
        size: its bytes.
        metric: its value of the run's metric, unless it has none that is finite.
        run: 1 for the oldest run in the folder, and so on; None if that can't be told.
        resume: whether a resume would take it.
        diverged: whether its weights have turned NaN or infinite.
        problem: what is wrong with it, if anything.
    """

    step: int
    path: str
    time: str | None
    size: int
    metric: float | None
    run: int | None
    resume: bool
    best: bool
    abandoned: bool
    damaged: bool
    diverged: bool
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class RunListing(Report):
    """The saves in a folder, in the order in which they were made."""

    path: str
    metric: str | None
    mode: str
    saves: list[ListedSave]


def list_run(
    location: str,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
    verify: bool = True,
    progress: Progress | None = None,
) -> RunListing:
    """List the saves of a Manager or a Trainer.

    Args:
        metric, mode: how to tell the best; by default, as the run itself did.
        verify: read each save in full. Otherwise only damage to a header shows.
    """
    folder = _run_at(location)
    failures = _check_all(folder, progress) if verify else {}
    history = folder.history()
    scoring = folder.scoring(history)
    if metric is not None and metric != scoring.metric:
        scoring = Scoring(metric)
    if mode is not None:
        scoring = scoring._replace(mode=mode)
    resumed = [save.name for save in history.resume_order() if save.name not in failures][:1]
    best = [save.name for save in history.best_order(scoring) if save.name not in failures][:1]
    runs = list(dict.fromkeys(save.run for save in history.saves if save.sequence is not None))
    listed = []
    for save in in_listed_order(history.saves):
        files = folder.files_of(save).values()
        if not files or not (save.is_finished or folder.may_be_lost(save)):
            continue
        times = [file.modified for file in files if file.modified is not None]
        value = save.metrics.get(scoring.metric or "", math.nan)
        listed.append(
            ListedSave(
                step=save.step,
                path=name_of(folder.path_of(save.name)),
                time=_iso(max(times, default=None) if save.record is None else save.record.time),
                size=sum(file.size for file in files if not file.is_folder),
                metric=value if math.isfinite(value) else None,
                run=None if save.sequence is None else runs.index(save.run) + 1,
                resume=save.name in resumed,
                best=save.name in best,
                abandoned=save.is_abandoned,
                damaged=save.problem is not None or save.name in failures,
                diverged=save.diverged > 0,
                problem=failures.get(save.name) or choice.fault_of(save),
            )
        )
    return RunListing(path=folder.name, metric=scoring.metric, mode=scoring.mode, saves=listed)


def _run_at(location: str) -> RunFolder:
    with Source(location) as source:
        if not source.is_folder:
            raise UnsupportedError(
                f"this is a file, not a run's folder; {command('inspect')} shows what it holds",
                path=source.name,
            )
        folder = choice.run_folder(source.path or "", source.listing())
    if folder is None:
        raise MissingFileError(
            "there is no save of a Manager (step-N.ckptfmt) or of a Trainer (checkpoint-N) here",
            path=source.name,
        )
    return folder


def _check_all(folder: RunFolder, progress: Progress | None) -> dict[str, str]:
    """Read every save. Return, by name, the errors that kept any from being judged."""
    saves = folder.history().usable
    sizes = [sum(file.size for file in folder.files_of(save).values()) for save in saves]
    failures, done = {}, 0
    for save, size in zip(saves, sizes, strict=True):
        try:
            if (opened := folder.check(save, Processes())) is not None:
                opened.checkpoint.close()
        except CheckpointError as error:
            failures[save.name] = error.message
        done += size
        if progress is not None:
            progress(done, sum(sizes))
    return failures


def in_listed_order(saves: list[Save]) -> list[Save]:
    """Put each save whose place is unknown after the last one that has no higher step."""
    ordered = [save for save in saves if save.sequence is not None]
    for save in saves:
        if save.sequence is None:
            places = [at + 1 for at, other in enumerate(ordered) if other.step <= save.step]
            ordered.insert(max(places, default=0), save)
    return ordered


def _iso(seconds: float | None) -> str | None:
    try:
        return None if seconds is None else datetime.fromtimestamp(int(seconds), UTC).isoformat()
    except (OverflowError, OSError, ValueError):  # The number comes from a file.
        return None
