"""`average`: the mean of the weights of several checkpoints, or of a run's saves."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ckptfmt._files import io, registry
from ckptfmt._files.convert import is_same_file, may_be_folder, needs_its_folder
from ckptfmt._files.merging import input_paths
from ckptfmt._files.opened import open_checkpoint
from ckptfmt._files.run_record import Mode
from ckptfmt._files.runs import series
from ckptfmt._files.runs.folder import Opener, RunFolder
from ckptfmt._files.runs.history import Scoring
from ckptfmt._files.runs.numbered import numbered_saves
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._model.options import option
from ckptfmt._model.report import Progress, Report, counted, counting
from ckptfmt._publishing.mean import Term, mean
from ckptfmt._publishing.settings import float_dtype
from ckptfmt._rules.patterns import Patterns
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, is_remote, name_of, path_of
from ckptfmt._storage.output import WriteOptions
from ckptfmt._storage.sizes import Size, in_bytes


@dataclass(frozen=True)
class Averaged:
    """One of the checkpoints that were averaged, and its share of the mean."""

    path: str
    step: int | None
    share: float


@dataclass(frozen=True, kw_only=True)
class AverageReport(Report):
    """What `average` wrote.

    Attributes:
        sources: oldest first.
        weights: how many weights were written.
        copied: those of them that are no floats, and were taken from the newest source.
        dropped: what the format could not hold, under `allow_loss`.
    """

    sources: list[Averaged]
    destination: str
    destination_format: str
    weights: int
    copied: list[str]
    dropped: list[str]
    notes: list[str]


class _Input(NamedTuple):
    name: str
    checkpoint: Checkpoint
    file: io.Opened | None = None


def average(
    sources: series.Sources,
    destination: Location,
    *,
    last: int | None = None,
    best: int | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    weights: Sequence[float] | None = None,
    decay: float | None = None,
    format: str | None = None,
    dtype: Any = None,
    allow_inf: str | Iterable[str] = (),
    allow_loss: bool = False,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    max_shard_size: Size | None = None,
    fsync: bool = True,
    progress: Progress | None = None,
) -> AverageReport:
    """Write the mean of the checkpoints' weights, a chunk at a time, as `convert` publishes them.

    Args:
        sources: checkpoints, or one run's folder. They are put in the order of their steps if all
            have one, and are otherwise taken to be oldest first.
        last, best: take only so many saves of the run.
        metric, mode: how to tell the best; by default, as the run itself did.
        weights: a number for each source, as they are given or a run's oldest first.
        decay: weigh them as an exponential moving average that starts from the oldest.
        dtype: round the mean to this, instead of the sources' type.
        allow_inf: patterns of the weights that may hold the same infinities in all, such as masks.

    The other arguments are those of `convert`.
    """
    _check_options(last, best, metric, mode, weights, decay)
    listed, dtype = series.listed(sources), float_dtype(dtype)
    output_format = registry.for_output(destination, format)
    masks = Patterns([allow_inf] if isinstance(allow_inf, str) else list(allow_inf))
    assumed = Assumptions(assume)
    run = series.run_at(listed[0]) if len(listed) == 1 else None
    if run is not None:
        opener = partial(open_checkpoint, ignore_manifest=ignore_manifest, assumed=assumed)
        listed = [*_saves_of(run, last, best, metric, mode, opener)]
    elif len(listed) == 1 and best is None and (numbered := numbered_saves(listed[0])):
        if last is not None and last > len(numbered):
            raise RefusedError(f"{last} saves cannot be taken: the folder has only {len(numbered)}")
        listed = [*numbered[-(last or len(numbered)) :]]
    elif last is not None or best is not None:
        raise UsageError(
            f"{option('last' if best is None else 'best')} needs one source, the folder of a "
            "Manager or a Trainer"
        )
    if weights is not None and len(weights) != len(listed):
        given = f"{option('weights')} has {counted(len(weights), 'number')}"
        raise UsageError(f"{given}, for {counted(len(listed), 'checkpoint')}")

    with ExitStack() as stack:
        inputs = [_opened(source, stack, ignore_manifest, assumed) for source in listed]
        assumed.check_all_used()
        files = [item.file for item in inputs if item.file is not None]
        if any(_is_part_of(file, path_of(destination)) for file in files):
            message = "the mean would replace one of the sources; choose another name"
            raise RefusedError(message, path=name_of(destination))
        if len(inputs) == 1 and last is None and best is None:
            message = "it stands for one checkpoint, and a mean takes several; name each of them"
            raise RefusedError(message, path=inputs[0].name)
        folders = list(filter(needs_its_folder, files))
        if folders and may_be_folder(destination):
            output_format = registry.for_output(destination, format, default=folders[-1].format)
        terms = _terms(inputs, weights, decay)
        result = mean(
            terms, output_format, dtype=dtype, allows_inf=masks.__contains__, allow_loss=allow_loss
        )
        paths = input_paths(*listed)
        options = WriteOptions(
            fsync=fsync,
            read_once=any(map(is_remote, paths)),
            allow_loss=allow_loss,
            max_shard_size=in_bytes(max_shard_size),
            sources=paths,
            progress=counting(progress, result.checkpoint),
        )
        losses = io.write(result.checkpoint, destination, output_format, options)
    notes = [f"{file.name}: {note}" for file in files for note in file.result.notes]
    return AverageReport(
        sources=[Averaged(term.name, term.checkpoint.step, term.share) for term in terms],
        destination=name_of(destination),
        destination_format=output_format.name,
        weights=len(result.checkpoint.weights) - sum(loss.weights for loss in losses),
        copied=result.copied,
        dropped=[loss.text for loss in losses],
        notes=notes + result.notes,
    )


def _check_options(
    last: int | None,
    best: int | None,
    metric: str | None,
    mode: Mode | None,
    weights: Sequence[float] | None,
    decay: float | None,
) -> None:
    if last is not None and best is not None:
        raise UsageError(f"give {option('last')} or {option('best')}, not both")
    if weights is not None and decay is not None:
        raise UsageError(f"give {option('weights')} or {option('decay')}, not both")
    for keyword, count in (("last", last), ("best", best)):
        if count is not None and count < 1:
            raise UsageError(f"{option(keyword)} must be at least 1")
    if best is None and (metric is not None or mode is not None):
        raise UsageError(f"{option('metric')} and {option('mode')} need {option('best')}")
    if mode not in (None, "min", "max"):
        raise UsageError(f"{option('mode')} must be min or max")
    if decay is not None and not 0 <= decay <= 1:
        raise UsageError(f"{option('decay')} must be between 0 and 1")
    if weights is not None and not (0 < sum(weights) < math.inf and min(weights) >= 0):
        raise UsageError(f"{option('weights')} must be finite, none negative, and not all zero")


def _saves_of(
    run: RunFolder,
    last: int | None,
    best: int | None,
    metric: str | None,
    mode: Mode | None,
    opener: Opener,
) -> list[str]:
    """Return the paths of the saves that are asked for, oldest first."""
    if best is None:
        return [run.path_of(save.name) for save in series.last_saves(run, last, opener)]
    scoring = run.scoring(run.history())
    if metric is not None and metric != scoring.metric:
        if mode is None and not metric.endswith("loss"):
            raise UsageError(f"say with {option('mode')} whether min or max {metric!r} is the best")
        scoring = Scoring(metric)
    if scoring.metric is None:
        raise UsageError(f"the run ranks its saves by nothing; name a {option('metric')}")
    scoring = Scoring(scoring.metric, mode or scoring.mode)
    return [run.path_of(save.name) for save in series.best_saves(run, best, scoring, opener)]


def _opened(
    source: Location | Checkpoint, stack: ExitStack, ignore_manifest: bool, assumed: Assumptions
) -> _Input:
    if isinstance(source, Checkpoint):
        read = stack.enter_context(io.opened(source, assume=assumed))
        return _Input("<checkpoint>", read.checkpoint)
    file = io.read(source, ignore_manifest=ignore_manifest, assume=assumed)
    return _Input(file.name, stack.enter_context(file.checkpoint), file)


def _is_part_of(file: io.Opened, path: str | None) -> bool:
    """Tell whether a path is a source, or one of the files that were read in its folder."""
    if is_same_file(file.source.given_path, path):
        return True
    if path is None or not file.source.is_folder:
        return False
    folder, name = os.path.split(path)
    if not is_same_file(file.source.given_path, folder or os.curdir):
        return False
    return name in file.source.listing() and name not in file.unread_files


def _terms(
    inputs: list[_Input], weights: Sequence[float] | None, decay: float | None
) -> list[Term]:
    """Put the inputs oldest first, and give each its share."""
    checkpoints = [item.checkpoint for item in inputs]
    order = series.by_age([c.step for c in checkpoints], [c.epoch for c in checkpoints])
    if decay is not None:
        ages = reversed(range(len(inputs) - 1))
        numbers = [decay ** (len(inputs) - 1), *((1 - decay) * decay**age for age in ages)]
    elif weights is not None:
        numbers = [float(weights[index]) for index in order]
    else:
        numbers = [1.0] * len(inputs)
    total = math.fsum(numbers)
    return [
        Term(inputs[index].name, inputs[index].checkpoint, number / total)
        for index, number in zip(order, numbers, strict=True)
    ]
