"""The Manager: its public calls, and how threads and signal handlers take turns with them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from ckptfmt._files.run_record import Mode
from ckptfmt._files.runs import choice, sightings
from ckptfmt._files.runs.history import Save, Scoring
from ckptfmt._files.runs.manager_folder import ManagerFolder
from ckptfmt._files.runs.names import save_name
from ckptfmt._live.manager.background import BackgroundJob
from ckptfmt._live.manager.lineage import head_at
from ckptfmt._live.manager.retention import Retention
from ckptfmt._live.manager.shared_shards import LiveWeights, open_or_mend
from ckptfmt._live.manager.snapshot import Snapshots
from ckptfmt._live.manager.writer import RunWriter
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import (
    InvalidFileError,
    MissingFileError,
    MixtureError,
    RefusedError,
    StorageError,
    UsageError,
    warn,
)
from ckptfmt._model.optimizer import checked_counter
from ckptfmt._storage.files import is_url, path_of
from ckptfmt._storage.signals import signals_deferred
from ckptfmt._storage.sizes import Size, in_bytes

T = TypeVar("T")

# What damage can make a restore raise, on every rank alike. A module's own loading code may turn
# a failed read into a refusal.
_SIGNS_OF_DAMAGE = (InvalidFileError, StorageError, RefusedError)


class Manager:
    """The saves of a training run, in a folder, of which it keeps those that any rule asks for.

    With no rule, all are kept. The newest always is. It continues the run that it last loaded or
    restored, and otherwise starts a new one; the saves of other runs are never replaced or deleted.
    Any thread may call it, and so may a signal handler.

    Args:
        folder: a path or a URL.
        keep_last: keep this many of the newest.
        keep_best: keep this many with the best `metric`.
        metric: the entry of a checkpoint's state that holds its score.
        mode: whether the best score is the "min" or the "max".
        keep_every: keep those whose step is a multiple of this.
        background: let `save` return once it has copied the tensors in memory.
        max_shard_size: make each save a folder of shards of at most this size.
        share_frozen: let the saves of a model with frozen weights be folders that have those in
            common, on a disk and in S3.

    Attributes:
        folder: a Path, or a string if it is a URL; and so are the paths of its saves.
        skipped: path → what is wrong with it, for the saves that the last `load` passed over.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Mode = "min",
        keep_every: int | None = None,
        background: bool = False,
        max_shard_size: Size | None = None,
        share_frozen: bool = True,
    ) -> None:
        path = path_of(folder) or ""
        self.folder = path if is_url(path) else Path(path).absolute()
        self.skipped: dict[Path | str, str] = {}
        self._run = ManagerFolder(str(self.folder))
        self._retention = Retention(
            last=keep_last, best=keep_best, every=keep_every, scoring=Scoring(metric, mode)
        )
        self._writer = RunWriter(
            self._run, self._retention, in_bytes(max_shard_size), shares=share_frozen
        )
        self._snapshots = Snapshots() if background else None
        self._job: BackgroundJob | None = None
        self._lock = threading.Lock()

    def path(self, step: int) -> Path | str:
        """Return where a step's save is, or will be. Of several, it is the one a resume prefers."""
        names = self._run.names_of(step)
        if len(names) > 1:
            candidates = choice.OfStep(step).candidates(self._run.history())
            names = [save.name for save in candidates] or names
        return self._path_of(names[0] if names else save_name(step))

    def steps(self) -> list[int]:
        """Return the steps that have a save, in ascending order."""
        with self._turn():
            return self._run.steps()

    def save(self, checkpoint: Checkpoint) -> Path | str:
        """Save under the checkpoint's step, and then delete what is no longer to be kept."""
        return self._save(checkpoint, ALONE)

    def load(self, step: int | None = None) -> Checkpoint:
        """Open the save that was made last, and continue the run from it.

        It passes over, with a warning, any save that is damaged or whose weights have turned NaN.

        Args:
            step: go back to this step instead. The next save abandons those that came after it.
        """
        save, checkpoint = self._open(_wanted(step), ALONE)
        self._continue_from(save)
        return checkpoint

    def load_best(self) -> Checkpoint:
        """Open the sound save with the best metric in the folder. The run goes on as it was."""
        with self._turn():
            scoring, head = self._retention.scoring, self._writer.head
            if scoring.metric is None:
                scoring = self._run.history().scoring(scoring)
        save, checkpoint = self._open(choice.Best(scoring), ALONE)
        if head is not None and save.run != head.run:
            warn(f"the best save in {self._run.name}, {save.name}, is of another run than this one")
        return checkpoint

    def delete(self, step: int) -> None:
        """Delete a step's save. If several runs have one, only that of `path`'s run goes."""
        with self._turn():
            history = self._run.history()
            saves = [save for save in history.saves if save.step == step]
            if not saves:
                raise MissingFileError(
                    f"there is no save of step {step!r} here", path=self._run.name
                )
            preferred = (choice.OfStep(step).candidates(history) or saves)[0]
            self._writer.delete([save for save in saves if save.run == preferred.run])

    def wait(self) -> None:
        """Return once a background save is durable, or raise its error."""
        with self._turn():
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.wait()

    @contextmanager
    def _turn(self, ranks: Ranks = ALONE) -> Iterator[None]:
        """Have the Manager to oneself, with no save running and no signal handler interrupting."""
        with ExitStack() as stack:
            with ranks.together():
                while True:
                    # Nothing is held during this wait, so a handler that runs in it may save.
                    if (job := self._job) is not None:
                        job.join()
                    stack.enter_context(signals_deferred(until_second_interrupt=True))
                    stack.enter_context(self._lock)
                    if self._job is None or not self._job.is_running:
                        break
                    stack.close()  # A handler or a thread has started another.
                job, self._job = self._job, None
                if job is not None:
                    job.report()
            yield

    def _path_of(self, name: str) -> Path | str:
        return type(self.folder)(self._run.path_of(name))

    def _save(self, checkpoint: Checkpoint, ranks: Ranks) -> Path | str:
        """Save on every rank. `checkpoint` is this rank's view."""
        with self._turn(ranks):
            with ranks.together() as agree:
                if not isinstance(checkpoint, Checkpoint) or checkpoint.step is None:
                    raise UsageError(
                        "a Manager saves a Checkpoint that has a step, by which it is numbered"
                    )
                step = checkpoint.step
                name = agree(self._begin(checkpoint, step, ranks) if ranks.rank == 0 else None)[0]
                # Once Python is exiting, nothing would wait for a new thread.
                snapshots = self._snapshots if threading.main_thread().is_alive() else None
                build_copy = None if snapshots is None else snapshots.copy_values(checkpoint)
            if build_copy is None:
                name, warnings = self._write(lambda: checkpoint, step, ranks)
            else:
                warnings, side_channel = [], ranks.side_channel(self)
                with signals_deferred():  # Not even a second Ctrl-C may lose track of the job.
                    self._job = BackgroundJob(
                        lambda: self._write(build_copy, step, side_channel)[1]
                    )
            for message in warnings:
                warn(message)
        return self._path_of(name)

    def _begin(self, checkpoint: Checkpoint, step: int, ranks: Ranks) -> str:
        self._retention.check_metric(checkpoint)
        return self._writer.begin(checkpoint, step, sightings.take(self._run.path), ranks)

    def _write(
        self, build: Callable[[], Checkpoint], step: int, ranks: Ranks
    ) -> tuple[str, list[str]]:
        with ranks.together():
            checkpoint = build()
        return self._writer.write(checkpoint, step, ranks)

    def _open(
        self, wanted: choice.ForResume, ranks: Ranks, live_weights: LiveWeights = dict
    ) -> tuple[Save, Checkpoint]:
        """Open the first sound save of those that are wanted, on every rank."""
        with self._turn(ranks):
            chosen, opened = open_or_mend(self._run, wanted, ranks, live_weights)
            self.skipped = {self._path_of(name): why for name, why in chosen.skipped.items()}
            checkpoint = choice.reported(self._run, wanted, chosen, opened).checkpoint
        assert chosen.save is not None
        return chosen.save, checkpoint

    def _continue_from(self, save: Save) -> None:
        with self._turn():
            sightings.take(self._run.path)
            self._writer.head = head_at(save, is_restored=True)

    def _restore(
        self,
        ranks: Ranks,
        step: int | None,
        restore: Callable[[Checkpoint, bool], T],
        *,
        continues: Callable[[Checkpoint], bool],
        live_weights: LiveWeights,
    ) -> T:
        """Restore the save that a resume takes, or that of `step`.

        A restore checks what it reads, and changes nothing if it fails. So the obvious save is
        tried at once, and only after a failure are saves read beforehand to find a sound one.

        Args:
            restore: is given the save, and whether it must also check the tensors that it skips.
            continues: whether the run then goes on from that save.
        """
        wanted = _wanted(step)

        with self._turn(ranks):
            save = ranks.from_first(lambda: choice.obvious_choice(self._run, wanted))
            self.skipped = {}
        if save is not None:
            try:
                with self._run.checked_by_use(save, ranks) as checkpoint:
                    result = restore(checkpoint, True)
            except MixtureError:
                raise
            except _SIGNS_OF_DAMAGE:
                save = None
        if save is None:
            save, checkpoint = self._open(wanted, ranks, live_weights)
            with checkpoint:
                result = restore(checkpoint, False)
        if continues(checkpoint):
            self._continue_from(save)
        return result

    def _has_saves(self, ranks: Ranks) -> bool:
        """Return whether there is anything to restore. Every rank gets the first one's answer."""
        with self._turn(ranks):
            return ranks.from_first(self._run.has_saves)


def _wanted(step: int | None) -> choice.ForResume:
    step = checked_counter(step, "step")
    return choice.ForResume() if step is None else choice.OfStep(step)
