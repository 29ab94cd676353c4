"""Several checkpoints in the order of their making: those given, or a run's last or best."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckptfmt._files.runs import choice
from ckptfmt._files.runs.folder import Opener, RunFolder
from ckptfmt._files.runs.history import History, Save, Scoring
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError, warn
from ckptfmt._model.report import counted
from ckptfmt._storage.files import Location, name_of, path_of
from ckptfmt._storage.processes import Processes
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for

Sources = Location | Checkpoint | Iterable[Location | Checkpoint]


def listed(sources: Sources) -> list[Location | Checkpoint]:
    """Return one source or several as a list, which is not empty."""
    # A path and a file object can be iterated over too.
    is_one = isinstance(sources, str | bytes) or hasattr(sources, "read")
    several: list[Any] = [sources] if is_one or not isinstance(sources, Iterable) else [*sources]
    if not several:
        raise UsageError("no checkpoint was given")
    return several


def by_age(steps: Sequence[int | None], epochs: Sequence[int | None]) -> list[int]:
    """Return some checkpoints' positions by step, or else by epoch, if all of them have that."""
    for counters in (steps, epochs):
        known = [(count, at) for at, count in enumerate(counters) if count is not None]
        if len(known) == len(counters):
            return [at for _, at in sorted(known)]
    return list(range(len(steps)))


def run_at(source: Location | Checkpoint) -> RunFolder | None:
    """Return the run whose folder a source is, if it is one."""
    path = None if isinstance(source, Checkpoint) else path_of(source)
    if path is None:
        return None
    with accessing(name_of(path)):
        store = store_for(path)
        info = store.stat(path)
        if info is None or not info.is_folder:
            return None
        return choice.run_folder(path, list(store.list(path)))


def last_saves(folder: RunFolder, count: int | None, opener: Opener) -> list[Save]:
    """Return the last sound saves that a resume descends from, or all of them, oldest first."""

    def ranked(history: History) -> list[Save]:
        return [save for save in history.resume_order() if not save.is_abandoned]

    return _sound_saves(folder, choice.ForResume(), ranked, count, opener)


def best_saves(folder: RunFolder, count: int, scoring: Scoring, opener: Opener) -> list[Save]:
    """Return the sound saves of the folder's current run that score best, oldest first."""
    wanted = choice.Best(scoring)
    return _sound_saves(folder, wanted, wanted.candidates, count, opener)


def _sound_saves(
    folder: RunFolder,
    wanted: choice.ForResume,
    ranked: Callable[[History], list[Save]],
    count: int | None,
    opener: Opener,
) -> list[Save]:
    """Read the first saves of a ranking in full, until enough have proved sound and healthy."""
    while True:
        history = folder.history()
        # Another run in the folder began from other weights, and has nothing to do with these.
        current_run = [save.run for save in history.resume_order()[:1]]
        healthy = [save for save in ranked(history) if not save.diverged]
        chosen = [save for save in healthy if save.run in current_run][:count]
        unchecked = [save for save in chosen if not folder.was_checked(save)]
        if not unchecked:
            break
        for save in unchecked:
            if (opened := folder.check(save, Processes(), opener)) is not None:
                opened.checkpoint.close()
    is_cut_off = len(chosen) == count
    for save in wanted.passed_over(history, chosen[-1]) if is_cut_off else history.saves:
        if save.problem is not None and save.problem.error is not None:
            raise save.problem.error
        if (fault := choice.fault_of(save)) and (save.is_finished or folder.may_be_lost(save)):
            warn(f"skipped {name_of(folder.path_of(save.name))}: {fault}")
    if len(chosen) < (count or 1):
        raise RefusedError(
            f"{counted(count or 1, 'save')} cannot be taken: its current run has only "
            f"{len(chosen)} that can serve as a sound {wanted}",
            path=folder.name,
        )
    return sorted(chosen, key=lambda save: save.position)
