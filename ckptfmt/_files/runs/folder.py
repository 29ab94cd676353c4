"""A folder of numbered saves: reading its history, and checking its saves."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptfmt._files.opened import Opened, open_checkpoint
from ckptfmt._files.run_record import Health, SaveRecord
from ckptfmt._files.runs import health
from ckptfmt._files.runs.history import History, Problem, Save, Scoring
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import (
    CheckpointError,
    InvalidFileError,
    MissingFileError,
    RefusedError,
    StorageError,
)
from ckptfmt._model.flat import entries
from ckptfmt._storage.files import name_of
from ckptfmt._storage.parallel_reads import read_through
from ckptfmt._storage.processes import Processes
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import FileInfo, store_for
from ckptfmt._storage.threads import for_each

Opener = Callable[[str], Opened]


class _Verdict(NamedTuple):
    """What came of reading a save in full, which holds while its files stay as they were."""

    files: Mapping[str, FileInfo]
    damage: Problem | None


class RunFolder(ABC):
    """A run's folder. It remembers what it has read, for as long as the files stay the same.

    Attributes:
        path: a path or a URL.
        name: what to call it in messages.
        save_format: the name of the format that its saves are in.
    """

    save_format: str

    def __init__(self, path: str) -> None:
        self.path, self.name = path, name_of(path)
        self._headers: dict[str, Save] = {}
        self._verdicts: dict[str, _Verdict] = {}

    @abstractmethod
    def _find_saves(self, listing: Mapping[str, FileInfo]) -> list[Save]:
        """Return the saves, with no more than their names, steps and stamps, if they finished."""

    @abstractmethod
    def _read_header(self, save: Save) -> Save:
        """Return the save with all that can be learnt without reading its tensors."""

    def _read_rollbacks(self, listing: Mapping[str, FileInfo]) -> list[SaveRecord]:
        return []

    def _is_same(self, save: Save, opened: Opened) -> bool:
        """Return whether what was opened is still the save whose header was read."""
        return True

    def open(self, path: str) -> Opened:
        return open_checkpoint(path)

    def scoring(self, history: History) -> Scoring:
        """Return how the run itself ranked its saves."""
        return history.scoring(Scoring())

    def may_be_lost(self, save: Save) -> bool:
        """Return whether an unfinished save may once have been whole, and so is to be reported."""
        return True

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def listing(self) -> dict[str, FileInfo]:
        with accessing(self.name, "list"):
            return store_for(self.path).list(self.path)

    def listed_saves(self) -> list[Save]:
        """Return the saves by step, without opening any."""
        return self._listed(self.listing())

    def steps(self) -> list[int]:
        """Return the steps that have a finished save, in ascending order."""
        return sorted({save.step for save in self.listed_saves() if save.is_finished})

    def _listed(self, listing: Mapping[str, FileInfo]) -> list[Save]:
        with accessing(self.name, "list"):
            return sorted(self._find_saves(listing), key=lambda save: (save.step, save.name))

    def history(self) -> History:
        """Read the history as it is now, while another process may be saving and pruning."""
        listing = self.listing()
        while True:
            listed = self._listed(listing)
            saves = self._with_headers(listed)
            if all(save.problem is None for save in saves):
                break
            # What seems damaged may have been pruned just now, in favour of a save not yet seen.
            listing = self.listing()
            if self._listed(listing) == listed:
                break
        self._headers = {save.name: save for save in saves if save.problem is None}
        names = {save.name for save in saves}
        self._verdicts = {
            name: known for name, known in list(self._verdicts.items()) if name in names
        }
        return History(map(self._with_verdict, saves), self._read_rollbacks(listing))

    def _with_headers(self, listed: list[Save]) -> list[Save]:
        """Add what the headers say. New ones are read in parallel, for an object store's sake."""
        saves, unread = {}, []
        for save in listed:
            known = self._headers.get(save.name)
            if save.problem is not None:
                saves[save.name] = save
            elif known is not None and known.stamp == save.stamp:
                saves[save.name] = known
            else:
                unread.append(save)

        def read(save: Save) -> None:
            saves[save.name] = self._header_or_problem(save)

        if unread:
            for_each(read, unread)
        return [saves[save.name] for save in listed]

    def _header_or_problem(self, save: Save) -> Save:
        try:
            return self._read_header(save)
        except (InvalidFileError, MissingFileError) as error:
            return replace(save, problem=_damage(error))
        except CheckpointError as error:
            return replace(save, problem=Problem("unreadable", error.message, error))

    def _with_verdict(self, save: Save) -> Save:
        verdict = self._verdicts.get(save.name)
        if save.problem is None and verdict and verdict.damage and not self.has_changed(save):
            return replace(save, problem=verdict.damage)
        return save

    def files_of(self, save: Save) -> dict[str, FileInfo]:
        """Return a save's one file, or the files of its folder; none if it is gone."""
        path = self.path_of(save.name)
        with accessing(name_of(path), "list"):
            store = store_for(path)
            info = store.stat(path)
            if info is None:
                return {}
            return store.list(path) if info.is_folder else {save.name: info}

    def was_checked(self, save: Save) -> bool:
        return save.name in self._verdicts

    def is_known_sound(self, save: Save, files: Mapping[str, FileInfo]) -> bool:
        """Return whether a save was written or checked here, and had just these files then."""
        return self._verdicts.get(save.name) == _Verdict(files, None)

    def has_changed(self, save: Save) -> bool:
        """Return whether any file of a save that was checked has been touched since."""
        verdict = self._verdicts.get(save.name)
        return verdict is not None and verdict.files != self.files_of(save)

    def note_written(self, save: Save) -> None:
        """Take a save that this process has just written as checked."""
        self._headers.pop(
            save.name, None
        )  # Where clocks are coarse, its stamp may be the old one's.
        self._verdicts[save.name] = _Verdict(self.files_of(save), None)

    def check(
        self, save: Save, processes: Processes, opener: Opener | None = None
    ) -> Opened | None:
        """Read a save in full, a share on each rank, and return it open.

        Return None if it is damaged, or has been pruned or replaced. The next `history` tells
        which, and also has the health of a save without a record.
        """
        files = processes.from_first(lambda: self.files_of(save))
        with ExitStack() as stack:
            try:
                with processes.together() as agree:
                    opened = (opener or self.open)(self.path_of(save.name))
                    stack.enter_context(opened.checkpoint)
                    are_same = agree(self._is_same(save, opened))
                    if not are_same[0]:
                        self._headers.pop(save.name, None)
                        return None
                    if not all(are_same):
                        raise RefusedError("the ranks see different saves here", path=opened.name)
                    faults = agree(_read_share(opened.checkpoint, processes, save.health is None))
            except (InvalidFileError, StorageError) as error:
                if processes.from_first(lambda: self.files_of(save)) != files:
                    return None
                # A file that only some ranks lack is not damaged, and an outage is no damage.
                is_lost = isinstance(error, MissingFileError) and processes.size == 1
                if isinstance(error, StorageError) and not is_lost:
                    raise
                self._verdicts[save.name] = _Verdict(files, _damage(error))
                return None
            stack.pop_all()
        self._verdicts[save.name] = _Verdict(files, None)
        header = self._headers.get(save.name)
        if save.health is None and header is not None and header.stamp == save.stamp:
            verdict = self._judge_unrecorded(save, [fault for share in faults for fault in share])
            self._headers[save.name] = replace(header, health=verdict)
        return opened

    @contextmanager
    def checked_by_use(self, save: Save, processes: Processes) -> Iterator[Checkpoint]:
        """Open a save for a block that reads all of it, and so spares it a `check`."""
        files = processes.from_first(lambda: self.files_of(save))
        with ExitStack() as stack:
            with processes.together():
                opened = self.open(self.path_of(save.name))
                stack.enter_context(opened.checkpoint)
                if not self._is_same(save, opened):
                    raise RefusedError("the save has just been replaced", path=opened.name)
            yield opened.checkpoint
        self._verdicts[save.name] = _Verdict(files, None)

    def _judge_unrecorded(self, save: Save, faults: list[health.Fault]) -> Health:
        """Judge a save without a record by the first such save, as the nearest to the start."""
        unrecorded = [other for other in self._headers.values() if other.record is None]
        first = min(unrecorded, key=lambda other: other.step, default=save)
        if first.step >= save.step:
            return health.judge_alone(faults)
        return health.judge(faults, Health(), partial(self.faults_since, first))

    def faults_since(self, baseline: Save, faults: list[health.Fault]) -> list[health.Fault]:
        """Return those of some faults that have arisen or grown since an earlier save."""
        try:
            with self.open(self.path_of(baseline.name)).checkpoint as earlier:
                return health.worse_than(earlier, faults)
        except CheckpointError:  # In doubt, the later save is not to displace an older one.
            return faults


def _damage(error: CheckpointError) -> Problem:
    return Problem("damaged", error.message + (f" [{error.rule}]" if error.rule else ""))


def _read_share(checkpoint: Checkpoint, processes: Processes, scans: bool) -> list[health.Fault]:
    """Check this rank's share of the tensors against their checksums, and scan it if asked."""
    scanned, others = [], []
    for entry in entries(checkpoint)[processes.rank :: processes.size]:
        if scans and entry.part == "weight" and health.can_diverge(entry.tensor.dtype):
            scanned.append(entry.name)
        else:
            others.append(entry.tensor)
    read_through(others)
    return health.find_faults(checkpoint, scanned) if scanned else []
