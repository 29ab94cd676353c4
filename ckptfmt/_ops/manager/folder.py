"""The Manager."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import (
    CheckpointError,
    InvalidFileError,
    MissingFileError,
    UsageError,
    storage_error,
    warn,
)
from ckptfmt._model.flat import entries
from ckptfmt._ops import io
from ckptfmt._ops.manager.background import Background
from ckptfmt._ops.manager.retention import Mode, Retention
from ckptfmt._ops.manager.snapshot import Snapshots
from ckptfmt._ops.reading import read_through
from ckptfmt._storage.temporary import make_folders, remove_abandoned

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,18})\.ckptfmt", re.ASCII)


class Manager:
    """Numbered saves in a folder, of which it keeps those that any rule asks for.

    With no rule, all are kept. The newest always is.

    Args:
        keep_last: keep this many of the newest.
        keep_best: keep this many with the best `metric`.
        metric: the entry of a checkpoint's state that holds its score.
        mode: whether the best score is the "min" or the "max".
        keep_every: keep those whose step is a multiple of this.
        background: let `save` return once it has copied the tensors in memory.

    Attributes:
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
    ) -> None:
        self.folder = Path(folder).absolute()
        self.skipped: dict[Path, str] = {}
        self._retention = Retention(
            last=keep_last, best=keep_best, every=keep_every, metric=metric, mode=mode
        )
        self._snapshots = Snapshots() if background else None
        self._background = Background()
        # Both are keyed by a file's step and its stamp, since another process may replace it.
        self._scores: dict[tuple[int, object], float | None] = {}
        self._unusable: set[tuple[int, object]] = set()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}.ckptfmt"

    def steps(self) -> list[int]:
        """The steps that have a save, oldest first."""
        self.wait()
        return [step for step, _ in self._files()]

    def save(self, checkpoint: Checkpoint) -> Path:
        """Save under the checkpoint's step, and then delete what is no longer to be kept."""
        self.wait()
        if not isinstance(checkpoint, Checkpoint) or checkpoint.step is None:
            raise UsageError(
                "a Manager saves a Checkpoint that has a step, by which it is numbered"
            )
        step = checkpoint.step
        self._warn_of_surprises(step, self._retention.score(checkpoint))
        if self._snapshots is None:
            self._write(checkpoint, step)
        else:
            copy = self._snapshots.take(checkpoint)
            self._background.start(lambda: self._write(copy, step))
        return self.path(step)

    def load(self) -> Checkpoint:
        """Open the newest save that verifies in full, with a warning for each that doesn't."""
        self.wait()
        return self._first_sound(reversed(self._files()), "save")

    def load_best(self) -> Checkpoint:
        """Open the save with the best metric that verifies in full."""
        self.wait()
        files, ranked = dict(self._files()), self._retention.ranked(self._usable())
        wanted = f"save with the metric {self._retention.metric!r}"
        return self._first_sound([(step, files[step]) for step in ranked], wanted)

    def wait(self) -> None:
        """Return once a background save is durable, or raise its error."""
        self._background.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.wait()

    def _warn_of_surprises(self, step: int, score: float | None) -> None:
        scores, metric = self._usable(), self._retention.metric
        if (latest := max(scores, default=0)) > step:
            warn(f"saving step {step} in {self.folder}, where a resume would take step {latest}")
        if score is None and scores.get(step) is not None:
            warn(f"step {step} was saved with {metric!r}, and is replaced by a save without it")
        scores[step] = score
        if self._retention.lacks_metric(scores) and self._retention.surplus(scores, step):
            warn(f"no save in {self.folder} has a number as state[{metric!r}], so none is pruned")

    def _write(self, checkpoint: Checkpoint, step: int) -> None:
        try:
            make_folders(str(self.folder))
            # Before the save, which may need the room.
            remove_abandoned(str(self.folder), _NAME)
            io.save(checkpoint, self.path(step))
            if not self._retention.lacks_metric(scores := self._usable()):
                for old in self._retention.surplus(scores, step):
                    self.path(old).unlink(missing_ok=True)
        except CheckpointError:
            raise
        except OSError as error:
            raise storage_error(error, "manage the folder", str(self.folder)) from error

    def _files(self) -> list[tuple[int, object]]:
        files = []
        try:
            with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
                for entry in listing:
                    if name := _NAME.fullmatch(entry.name):
                        with suppress(FileNotFoundError):
                            facts = entry.stat()
                            stamp = (facts.st_ino, facts.st_size, facts.st_mtime_ns)
                            files.append((int(name[1]), stamp))
        except OSError as error:
            raise storage_error(error, "list", str(self.folder)) from error
        return sorted(files)

    def _open(self, step: int) -> Checkpoint:
        path = self.path(step)
        checkpoint = io.load(path, format="ckptfmt")
        if checkpoint.step != step:
            checkpoint.close()
            raise InvalidFileError(f"it holds step {checkpoint.step}, not {step}", path=str(path))
        return checkpoint

    def _usable(self) -> dict[int, float | None]:
        """Step → score. A file that isn't known to be ours is neither counted nor deleted."""
        scores = {}
        for file in self._files():
            if file not in self._unusable:
                with suppress(CheckpointError):
                    if file not in self._scores:
                        with self._open(file[0]) as checkpoint:
                            self._scores[file] = self._retention.score(checkpoint)
                    scores[file] = self._scores[file]
        self._scores = scores
        return {step: score for (step, _), score in scores.items()}

    def _first_sound(self, files: Iterable[tuple[int, object]], wanted: str) -> Checkpoint:
        self.skipped = {}
        for file in files:
            checkpoint = None
            try:
                checkpoint = self._open(file[0])
                read_through(entry.tensor for entry in entries(checkpoint))
                return checkpoint
            except InvalidFileError as error:
                if checkpoint is not None:
                    checkpoint.close()
                self._unusable.add(file)
                self.skipped[self.path(file[0])] = error.message
                warn(f"skipped {error}")
        if self.skipped:
            raise InvalidFileError(f"every {wanted} here is damaged", path=str(self.folder))
        raise MissingFileError(f"there is no {wanted} here", path=str(self.folder))
