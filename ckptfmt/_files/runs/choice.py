"""Choosing a save of a run, and opening it: the one for a resume, the best, or that of a step."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ckptfmt._files.opened import Opened
from ckptfmt._files.runs import manager_folder, trainer_folder
from ckptfmt._files.runs.folder import Opener, RunFolder
from ckptfmt._files.runs.history import History, Save, Scoring
from ckptfmt._files.runs.names import SAVE_NAME
from ckptfmt._model.errors import CheckpointError, InvalidFileError, MissingFileError, warn
from ckptfmt._storage.files import name_of
from ckptfmt._storage.processes import Processes

_MOST_STEPS_SHOWN = 12


def run_folder(path: str, names: list[str]) -> RunFolder | None:
    """Return the run in a folder that holds these names, or None if they are no run's."""
    if any(map(SAVE_NAME.fullmatch, names)):
        return manager_folder.ManagerFolder(path)
    if any(map(trainer_folder.SAVE_NAME.fullmatch, names)):
        return trainer_folder.TrainerFolder(path)
    return None


class ForResume:
    """Asks for the save that a resume takes. Its subclasses ask for others."""

    def __str__(self) -> str:
        return "save"

    def candidates(self, history: History) -> list[Save]:
        """Return the usable saves that would do, in order of preference."""
        return history.resume_order()

    def passed_over(self, history: History, chosen: Save | None) -> list[Save]:
        """Return the damaged and diverged saves that might have been preferred to this one."""
        return history.passed_over(chosen)


@dataclass(frozen=True)
class OfStep(ForResume):
    step: int

    def __str__(self) -> str:
        return f"save of step {self.step}"

    def candidates(self, history: History) -> list[Save]:
        return [save for save in history.resume_order() if save.step == self.step]

    def passed_over(self, history: History, chosen: Save | None) -> list[Save]:
        return [save for save in history.passed_over(chosen) if save.step == self.step]


@dataclass(frozen=True)
class Best(ForResume):
    scoring: Scoring

    def __str__(self) -> str:
        return f"save with the metric {self.scoring.metric!r}"

    def candidates(self, history: History) -> list[Save]:
        return history.best_order(self.scoring)

    def passed_over(self, history: History, chosen: Save | None) -> list[Save]:
        ranked = self.scoring.ranked(history.saves)
        better = ranked if chosen is None else ranked[: ranked.index(chosen)]
        # The score of a save whose header can't be read is unknown.
        unranked = [save for save in history.saves if save.sequence is None]
        return better + [save for save in unranked if save.is_finished]


class Choice(NamedTuple):
    """The save that is to be opened, if there is one.

    Attributes:
        skipped: name → what is wrong with it, for each save that was passed over.
    """

    save: Save | None
    skipped: dict[str, str]


def fault_of(save: Save) -> str | None:
    """Say what is wrong with a save, if anything is known to be."""
    if save.problem is not None:
        return save.problem.message
    if save.health is None or not save.diverged:
        return None
    others = f" and {save.diverged - 1} more have" if save.diverged > 1 else " has"
    return f"the weight {save.health.example!r}{others} turned NaN or infinite"


def choose(folder: RunFolder, wanted: ForResume) -> Choice:
    """Choose by what is known so far. A save that can't be read just now is never passed over."""
    history = folder.history()
    chosen = next(iter(wanted.candidates(history)), None)
    skipped = {}
    for save in wanted.passed_over(history, chosen):
        if save.problem is not None and save.problem.error is not None:
            raise save.problem.error
        if save.is_finished or folder.may_be_lost(save):
            skipped[save.name] = fault_of(save) or ""
    return Choice(chosen, skipped)


def obvious_choice(folder: RunFolder, wanted: ForResume) -> Save | None:
    """Return the wanted save if nothing but damage to its tensors can be wrong with the choice."""
    save, skipped = choose(folder, wanted)
    if save is None or skipped or save.health is None or save.diverged or save.is_abandoned:
        return None
    return save


def open_sound(
    folder: RunFolder, wanted: ForResume, processes: Processes, opener: Opener | None = None
) -> tuple[Choice, Opened | None]:
    """Open the first of the wanted saves that passes its checksums, on every rank."""
    choose_anew = partial(processes.from_first, partial(choose, folder, wanted))
    choice = choose_anew()
    while (save := choice.save) is not None:
        with ExitStack() as stack:
            opened = folder.check(save, processes, opener)
            if opened is not None:
                stack.enter_context(opened.checkpoint)
            if opened is None or save.health is None:
                # Reading it has shown its damage or its health, which may change the choice.
                choice = choose_anew()
            if opened is not None and choice.save is not None and choice.save.name == save.name:
                stack.pop_all()
                return choice, opened
    return choice, None


def open_for_resume(folder: RunFolder, opener: Opener) -> Opened:
    """Open the save that a resume takes, in this process alone, and warn of those passed over."""
    wanted = ForResume()
    return reported(folder, wanted, *open_sound(folder, wanted, Processes(), opener))


def reported(folder: RunFolder, wanted: ForResume, choice: Choice, opened: Opened | None) -> Opened:
    """Warn of what `open_sound` has passed over, and return what it opened, or raise if nothing."""
    with ExitStack() as stack:
        if opened is not None:
            stack.enter_context(opened.checkpoint)  # A warning may be made an error.
        passed_over = tuple(
            f"{name_of(folder.path_of(name))}: {reason}" for name, reason in choice.skipped.items()
        )
        for fault in passed_over:
            warn(f"skipped {fault}")
        if opened is None or choice.save is None:
            raise _nothing_to_open(folder, wanted, choice)
        if choice.save.diverged:
            warn(f"{opened.name}: {fault_of(choice.save)}, and there is no healthy {wanted}")
        elif choice.save.is_abandoned and type(wanted) is ForResume:
            warn(f"{opened.name} was abandoned by a rollback, but no other save is sound")
        stack.pop_all()
    return replace(opened, passed_over=passed_over)


def _nothing_to_open(folder: RunFolder, wanted: ForResume, choice: Choice) -> CheckpointError:
    if choice.skipped:
        return InvalidFileError(f"every {wanted} here is damaged", path=folder.name)
    steps = [str(step) for step in folder.steps()]
    if len(steps) > _MOST_STEPS_SHOWN:
        steps[2 : 3 - _MOST_STEPS_SHOWN] = ["..."]
    others = f"; the steps are {', '.join(steps)}" if steps else ""
    return MissingFileError(f"there is no {wanted} here{others}", path=folder.name)
