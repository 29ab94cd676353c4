"""The saves in a Trainer's output folder: choosing, finding, committing and deleting them."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptfmt._files.opened import Opened, open_checkpoint
from ckptfmt._files.run_record import Health, SaveRecord
from ckptfmt._files.runs import choice, health, trainer_seal
from ckptfmt._files.runs.history import UNRECORDED, History, Save
from ckptfmt._files.runs.trainer_folder import TrainerFolder
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, UnsupportedError, warn
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.processes import Processes
from ckptfmt._storage.source import Source, accessing
from ckptfmt._storage.stores import FileInfo, store_for
from ckptfmt.converters.huggingface import FORMAT
from ckptfmt.converters.safetensors.model_folder import TRAINER_STATE

# A save that `latest` has given → its files as they were then. A callback is not told which
# folder the Trainer resumes from.
_given: dict[str, dict[str, FileInfo]] = {}


def latest(output_dir: str | os.PathLike[str]) -> str | None:
    """Return the newest checkpoint in a Trainer's output folder that verifies, or None.

    It passes over a save that did not finish and, with a warning, one that is damaged or whose
    weights have turned NaN.
    """
    folder = TrainerFolder(os.fspath(output_dir))
    chosen = _newest_sound(folder)
    for name, reason in chosen.skipped.items():
        warn(f"skipped {folder.path_of(name)}: {reason}")
    if chosen.save is None:
        return None
    path = folder.path_of(chosen.save.name)
    if chosen.save.diverged:
        warn(f"{path}: {choice.fault_of(chosen.save)}, and there is no healthy save")
    _given[os.path.abspath(path)] = folder.files_of(chosen.save)
    return path


class _ForTrainer(choice.ForResume):
    """Asks for a save that a Trainer can resume from, which a model alone is not."""

    def candidates(self, history: History) -> list[Save]:
        return [save for save in history.resume_order() if save.stamp is not None]


def _newest_sound(folder: TrainerFolder) -> choice.Choice:
    chosen, opened = choice.open_sound(folder, _ForTrainer(), Processes(), _open)
    if opened is not None:
        opened.checkpoint.close()
    return chosen


def _open(path: str) -> Opened:
    """Open a save. One that we can't read, such as FSDP's shards, is judged by its seal alone."""
    try:
        return open_checkpoint(path, format=FORMAT.name)
    except UnsupportedError:
        source = Source(path)
        return Opened(path, FORMAT, source, ReadResult(Checkpoint()._closing(source.close)), ())


def path_of(output_dir: str, step: int) -> str:
    return os.path.abspath(os.path.join(output_dir, f"checkpoint-{step}"))


def resumed_folder(output_dir: str, state: Any) -> str | None:
    """Return the save that a TrainerState was read from, if it can be found."""
    paths = [*reversed(_given), path_of(output_dir, state.global_step)]
    if (original := trainer_seal.original_folder(vars(state))) is not None:
        paths.append(os.path.abspath(original))
    for path in paths:
        with suppress(CheckpointError):
            if _identity(trainer_seal.read_state(path)) == _identity(vars(state)):
                return path
    return None


def _identity(state: Mapping[str, Any]) -> str:
    """Return what tells one save's state from another's. It is text, since a loss may be NaN."""
    return repr([state.get(key) for key in ("global_step", "log_history", "stateful_callbacks")])


def verify(path: str) -> None:
    """Raise if a save is damaged. One that `latest` has just read is not read again."""
    if _given.pop(path, None) != store_for(path).list(path):
        trainer_seal.verify(path)


def weight_names(path: str) -> set[str]:
    with _open(path).checkpoint as checkpoint:
        return set(checkpoint.weights)


@dataclass(frozen=True)
class NewSave:
    """A save whose files the Trainer has written.

    Attributes:
        limit: how many saves the output folder is to keep; None for all.
        best: the path of the best one, which is kept.
    """

    path: str
    step: int
    limit: int | None
    best: str | None

    def finish(self) -> None:
        """Commit the save, and only then delete those that are beyond the limit."""
        folder = TrainerFolder(os.path.dirname(self.path))
        trainer_seal.commit(self.path, self._record(folder.history()))
        if self.limit is not None and self.limit > 0:
            for save in self._surplus(folder, self.limit):
                _delete(folder.path_of(save.name))

    def _record(self, history: History) -> SaveRecord:
        unsealed = [save.step for save in history.usable if save.record is None]
        return SaveRecord(
            run=UNRECORDED,  # A Trainer takes all the saves in its folder for one run's.
            sequence=history.last_sequence + 1,
            time=time.time(),
            health=self._health(),
            highest_unrecorded=max(unsealed, default=-1),
        )

    def _health(self) -> Health:
        with _open(self.path).checkpoint as checkpoint:
            return health.judge_alone(health.find_faults(checkpoint))

    def _surplus(self, folder: TrainerFolder, limit: int) -> list[Save]:
        history = folder.history()
        name = os.path.basename(self.path)
        kept = {name} if self.best is None else {name, Path(self.best).name}
        for save in reversed(history.usable):
            if len(kept) < limit:
                kept.add(save.name)
        has_diverged = any(save.diverged for save in history.usable if save.name == name)
        if has_diverged and (sound := _newest_sound(folder).save) is not None:
            kept.add(sound.name)
        # A later step that seems unsound may be the one that the Trainer is writing now.
        return [
            save
            for save in history.saves
            if save.name not in kept and (save.problem is None or save.step < self.step)
        ]


def _delete(path: str) -> None:
    """Delete a save, in such an order that what a kill leaves of it counts as unfinished."""
    if os.path.islink(path):  # The user has put it there, and a Trainer leaves it too.
        return
    with accessing(path, "delete"):
        Path(path, TRAINER_STATE).unlink(missing_ok=True)
        shutil.rmtree(path)
