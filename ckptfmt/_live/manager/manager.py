"""The Manager."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from ckptfmt._files import io
from ckptfmt._live.manager.background import Background
from ckptfmt._live.manager.retention import Mode, Retention
from ckptfmt._live.manager.saves import Save, Saves
from ckptfmt._live.manager.snapshot import Snapshots
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import (
    CheckpointError,
    InvalidFileError,
    MissingFileError,
    UsageError,
    warn,
)
from ckptfmt._model.flat import entries
from ckptfmt._storage.files import is_url, name_of, path_of
from ckptfmt._storage.parallel_reads import read_through
from ckptfmt._storage.sizes import Size, in_bytes


class Manager:
    """Numbered saves in a folder, of which it keeps those that any rule asks for.

    With no rule, all are kept. The newest always is.

    Args:
        folder: a path or a URL.
        keep_last: keep this many of the newest.
        keep_best: keep this many with the best `metric`.
        metric: the entry of a checkpoint's state that holds its score.
        mode: whether the best score is the "min" or the "max".
        keep_every: keep those whose step is a multiple of this.
        background: let `save` return once it has copied the tensors in memory.
        max_shard_size: make each save a folder of shards of at most this size.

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
    ) -> None:
        path = path_of(folder) or ""
        self.folder = path if is_url(path) else Path(path).absolute()
        self.skipped: dict[Path | str, str] = {}
        self._saves, self._shard_size = Saves(str(self.folder)), in_bytes(max_shard_size)
        self._retention = Retention(
            last=keep_last, best=keep_best, every=keep_every, metric=metric, mode=mode
        )
        self._snapshots = Snapshots() if background else None
        self._background = Background()
        self._scores: dict[Save, float | None] = {}
        self._unusable: set[Save] = set()

    def path(self, step: int) -> Path | str:
        return type(self.folder)(self._saves.path(step))

    def steps(self) -> list[int]:
        """The steps that have a save, oldest first."""
        self.wait()
        return [save.step for save in self._saves.committed()]

    def save(self, checkpoint: Checkpoint) -> Path | str:
        """Save under the checkpoint's step, and then delete what is no longer to be kept."""
        return self._save(checkpoint, ALONE)

    def load(self) -> Checkpoint:
        """Open the newest save that verifies in full, with a warning for each that doesn't."""
        return self._load(ALONE)

    def load_best(self) -> Checkpoint:
        """Open the save with the best metric that verifies in full."""
        self.wait()
        saves = {save.step: save for save in self._saves.committed()}
        ranked = [saves[step] for step in self._retention.ranked(self._usable()) if step in saves]
        return self._first_sound(ranked, f"save with the metric {self._retention.metric!r}", ALONE)

    def wait(self) -> None:
        """Return once a background save is durable, or raise its error."""
        self._background.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.wait()

    def _save(self, checkpoint: Checkpoint, ranks: Ranks) -> Path | str:
        """Every rank writes its part, and the first keeps the folder."""
        with ranks.together():
            self.wait()
            if not isinstance(checkpoint, Checkpoint) or checkpoint.step is None:
                raise UsageError(
                    "a Manager saves a Checkpoint that has a step, by which it is numbered"
                )
            step = checkpoint.step
            if ranks.rank == 0:
                self._warn_of_surprises(step, self._retention.score(checkpoint))
            copy = None if self._snapshots is None else self._snapshots.copy_values(checkpoint)
        if copy is None:
            self._write(lambda: checkpoint, step, ranks)
        else:
            aside = ranks.side_channel(self)
            self._background.start(lambda: self._write(copy, step, aside))
        return self.path(step)

    def _load(self, ranks: Ranks) -> Checkpoint:
        with ranks.together() as agree:
            self.wait()
            saves = agree(self._saves.committed() if ranks.rank == 0 else None)[0]
        return self._first_sound(reversed(saves), "save", ranks)

    @contextmanager
    def _restoring(self, ranks: Ranks, step: int | None) -> Iterator[Checkpoint]:
        """Yield the save that a resume takes, or that of `step`, and close it afterwards."""
        if step is None:
            checkpoint = self._load(ranks)
        else:
            with ranks.together():
                self.wait()
            checkpoint = self._first_sound([Save(step, None)], f"save of step {step}", ranks)
        with checkpoint:
            yield checkpoint

    def _has_saves(self, ranks: Ranks) -> bool:
        """Return whether there is anything to restore. Every rank gets the first one's answer."""
        with ranks.together() as agree:
            self.wait()
            return bool(agree(ranks.rank == 0 and bool(self.steps()))[0])

    def _warn_of_surprises(self, step: int, score: float | None) -> None:
        scores, metric, folder = self._usable(), self._retention.metric, self._saves.name
        if (latest := max(scores, default=0)) > step:
            warn(f"saving step {step} in {folder}, where a resume would take step {latest}")
        if score is None and scores.get(step) is not None:
            warn(f"step {step} was saved with {metric!r}, and is replaced by a save without it")
        scores[step] = score
        if self._retention.lacks_metric(scores) and self._retention.surplus(scores, step):
            warn(f"no save in {folder} has a number as state[{metric!r}], so none is pruned")

    def _write(self, made: Callable[[], Checkpoint], step: int, ranks: Ranks) -> None:
        with ranks.together():
            if ranks.rank == 0:
                self._saves.prepare()
            checkpoint = made()
        ranks.write(checkpoint, self._saves.path(step), fsync=True, shard=self._shard_size)
        with ranks.together():
            if ranks.rank == 0 and not self._retention.lacks_metric(scores := self._usable()):
                for old in self._retention.surplus(scores, step):
                    self._saves.remove(old)

    def _open(self, step: int) -> Checkpoint:
        path = self._saves.path(step)
        checkpoint = io.load(path, format="ckptfmt")
        if checkpoint.step != step:
            checkpoint.close()
            message = f"it holds step {checkpoint.step}, not {step}"
            raise InvalidFileError(message, path=name_of(path))
        return checkpoint

    def _usable(self) -> dict[int, float | None]:
        """Step → score. A file that isn't known to be ours is neither counted nor deleted."""
        scores = {}
        for save in self._saves.committed():
            if save not in self._unusable:
                with suppress(CheckpointError):
                    if save not in self._scores:
                        with self._open(save.step) as checkpoint:
                            self._scores[save] = self._retention.score(checkpoint)
                    scores[save] = self._scores[save]
        self._scores = scores
        return {save.step: score for save, score in scores.items()}

    def _first_sound(self, saves: Iterable[Save], wanted: str, ranks: Ranks) -> Checkpoint:
        self.skipped = {}
        for save in saves:
            try:
                with ExitStack() as stack:
                    with ranks.together():
                        checkpoint = stack.enter_context(self._open(save.step))
                        share = entries(checkpoint)[ranks.rank :: ranks.size]
                        read_through(entry.tensor for entry in share)
                    stack.pop_all()
                return checkpoint
            except InvalidFileError as error:
                self._unusable.add(save)
                self.skipped[self.path(save.step)] = error.message
                warn(f"skipped {error}")
        if self.skipped:
            raise InvalidFileError(f"every {wanted} here is damaged", path=self._saves.name)
        raise MissingFileError(f"there is no {wanted} here", path=self._saves.name)
