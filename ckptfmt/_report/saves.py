"""The checkpoints that a report is about, in order, with what their headers say."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from ckptfmt._files import io, registry
from ckptfmt._files.opened import closed_on_error, open_source
from ckptfmt._files.runs import series
from ckptfmt._files.runs.folder import RunFolder
from ckptfmt._files.runs.listing import in_listed_order
from ckptfmt._files.runs.numbered import numbered_saves
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UsageError
from ckptfmt._model.flat import entries
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, name_of, path_of


@dataclass(frozen=True, kw_only=True)
class Planned:
    """A checkpoint that is to be read.

    Attributes:
        source: a path, which is opened anew so that only two are open at a time, or else what is
            open already.
        size: the bytes of its tensors.
        metrics: what its run knows of it.
        follows: whether it continues the one before it, and so is compared with that.
        error: why it can't be opened, if it can't.
    """

    name: str
    source: str | io.Opened | Checkpoint
    step: int | None = None
    epoch: int | None = None
    size: int = 0
    metrics: Mapping[str, float] | None = None
    is_abandoned: bool = False
    follows: bool = True
    error: CheckpointError | None = None


@dataclass
class Plan:
    """The checkpoints, oldest first, and the means to open them.

    Attributes:
        stack: closes the file objects' checkpoints, which can be opened only once.
        metric: what a run ranked its saves by.
    """

    stack: ExitStack
    ignore_manifest: bool
    assumed: Assumptions
    saves: list[Planned] = field(default_factory=list)
    metric: str | None = None

    def add(self, sources: list[Location | Checkpoint]) -> None:
        """Add the sources. A run keeps its order, and lone checkpoints go by their steps."""
        has_run = False
        for source in sources:
            unpacked = self._unpacked(source)
            if (run := series.run_at(unpacked or source)) is None:
                members: list[Location | Checkpoint] = [*numbered_saves(unpacked or source)]
                saves = list(map(self._lone, members or [source]))
            else:
                saves, has_run = list(self._of_run(run)), True
            if unpacked and not isinstance(source, Checkpoint):
                shown = name_of(source)
                saves = [replace(save, name=save.name.replace(unpacked, shown)) for save in saves]
            self.saves += saves
        if not has_run:
            steps, epochs = [save.step for save in self.saves], [save.epoch for save in self.saves]
            self.saves = [self.saves[at] for at in series.by_age(steps, epochs)]

    @contextmanager
    def opened(self, save: Planned) -> Iterator[io.Opened | Checkpoint]:
        if not isinstance(save.source, str):
            yield save.source
            return
        file = self._read(save.source)
        with file.checkpoint:
            yield file

    def _unpacked(self, source: Location | Checkpoint) -> str | None:
        """Unpack an archive that holds several saves, and return their folder."""
        if isinstance(source, Checkpoint) or path_of(source) is None:
            return None
        archive = open_source(source, assumed=self.assumed)
        with closed_on_error(archive):
            registry.unwrap(archive)
            folder = archive.path if archive.wrappers and archive.is_folder else None
            if folder and (series.run_at(folder) or numbered_saves(folder)):
                self.stack.callback(archive.close)
                return folder
        archive.close()
        return None

    def _read(self, location: Location) -> io.Opened:
        return io.read(location, ignore_manifest=self.ignore_manifest, assume=self.assumed)

    def _lone(self, source: Location | Checkpoint) -> Planned:
        if isinstance(source, Checkpoint):
            read = self.stack.enter_context(io.opened(source, assume=self.assumed))
            return self._with_header(Planned(name="<checkpoint>", source=read.checkpoint))
        if (path := path_of(source)) is not None:
            return self._with_header(Planned(name=name_of(path), source=path))
        file = self._read(source)
        self.stack.enter_context(file.checkpoint)
        return self._with_header(Planned(name=file.name, source=file))

    def _with_header(self, save: Planned) -> Planned:
        with self.opened(save) as opened:
            checkpoint = checkpoint_of(opened)
            aliases = checkpoint.aliases
            size = sum(e.tensor.nbytes for e in entries(checkpoint) if e.name not in aliases)
        step = checkpoint.step if save.step is None else save.step
        return replace(save, size=size, step=step, epoch=checkpoint.epoch)

    def _of_run(self, run: RunFolder) -> Iterator[Planned]:
        """Yield a run's saves. One that can't be opened is a finding, and not the end of it."""
        history = run.history()
        self.metric = run.scoring(history).metric or self.metric
        before = None
        for save in in_listed_order(history.saves):
            if not (save.is_finished or run.may_be_lost(save)):
                continue
            path = run.path_of(save.name)
            planned = Planned(
                name=name_of(path),
                source=path,
                step=save.step,
                metrics=save.metrics,
                is_abandoned=save.is_abandoned,
            )
            if save.problem is not None:
                error = save.problem.error or InvalidFileError(save.problem.message)
                yield replace(planned, error=error)
                continue
            follows = (
                before is not None
                and before.run == save.run
                and (save.is_abandoned or not before.is_abandoned)
            )
            try:
                yield self._with_header(replace(planned, follows=follows))
                before = save
            except UsageError:
                raise
            except CheckpointError as failure:
                yield replace(planned, error=failure)


def checkpoint_of(opened: io.Opened | Checkpoint) -> Checkpoint:
    return opened if isinstance(opened, Checkpoint) else opened.checkpoint
