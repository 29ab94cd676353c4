"""Adding a save to a Manager's folder, and deleting what that makes needless."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from ckptfmt._files import run_record
from ckptfmt._files.run_record import Health
from ckptfmt._files.runs import health
from ckptfmt._files.runs.choice import fault_of
from ckptfmt._files.runs.health import Fault
from ckptfmt._files.runs.history import History, Save, as_metric
from ckptfmt._files.runs.manager_folder import ManagerFolder
from ckptfmt._files.runs.names import rollback_name, save_name
from ckptfmt._files.runs.sightings import Sighting
from ckptfmt._live.manager import leftovers, lineage, shared_shards
from ckptfmt._live.manager.frozen import FrozenWeights, Survey
from ckptfmt._live.manager.lineage import Head
from ckptfmt._live.manager.retention import Pruning, Retention
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError, MissingFileError, warn
from ckptfmt._native import folder_writer
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._native.sharing import Sharing
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.stores.exclusive import TakenError, creating

# Where there are no locks, another process may take a save's name first.
_ATTEMPTS = 8


class RunWriter:
    """A Manager's work on its folder, for one thread at a time.

    Every rank writes its part of a save. The first also decides, and keeps the folder.

    Attributes:
        head: the point in a run that the next save continues.
    """

    def __init__(
        self, folder: ManagerFolder, retention: Retention, shard_size: int | None, *, shares: bool
    ) -> None:
        self._folder, self._retention, self._shard_size = folder, retention, shard_size
        self._frozen = FrozenWeights() if shares else None
        self.head: Head | None = None

    def begin(
        self, checkpoint: Checkpoint, step: int, sightings: list[Sighting], ranks: Ranks
    ) -> str:
        """Settle what a save continues, and return the name that it will have if it is healthy.

        This is the first rank's, and comes before `write`. As a rule it only lists the folder,
        since a background save keeps training waiting for it.
        """
        head = self.head
        is_next = head is not None and not head.is_restored and head.position.step <= step
        if is_next and not self._folder.names_of(step):
            return save_name(step)
        history = self._folder.history()
        may_precede = partial(self._may_precede, checkpoint, ranks)
        parent = lineage.parent_of(step, history, head, sightings, may_precede)
        if parent is None:
            self._warn_of_new_run(step, history, sightings)
        self.head = parent or Head(run=os.urandom(8).hex())
        return self._name_for(checkpoint, step, history, self.head, Health())

    def _may_precede(self, checkpoint: Checkpoint, ranks: Ranks, save: Save) -> bool:
        try:
            with self._folder.open(self._folder.path_of(save.name)).checkpoint as old:
                return lineage.is_successor(checkpoint, old, is_whole=ranks.size == 1)
        except (InvalidFileError, MissingFileError):  # It was sound when it was restored.
            return True

    def _warn_of_new_run(self, step: int, history: History, sightings: list[Sighting]) -> None:
        """Warn if the user may have meant to continue the saves that are there."""
        start = f"step {step} starts a new run in {self._folder.name}"
        furthest = max((save.step for save in history.usable), default=-1)
        if step < furthest:
            warn(
                f"{start}, which has saves up to step {furthest}. They are kept, but a resume will "
                "take the new run's"
            )
        elif not self._retention.keeps_all and any(not seen.is_restored for seen in sightings):
            warn(
                f"{start}, so the older saves there are never pruned. To continue their run, open "
                "them with the Manager's load(), and not by their path"
            )

    def write(self, checkpoint: Checkpoint, step: int, ranks: Ranks) -> tuple[str, list[str]]:
        """Add a save and prune the run. Return the save's name, and any warnings."""
        parent = self.head
        for attempt in range(_ATTEMPTS - 1):
            with suppress(TakenError):
                return self._write(checkpoint, step, ranks, may_replace=not attempt)
            self.head = parent
        return self._write(checkpoint, step, ranks, may_replace=False)

    def _write(
        self, checkpoint: Checkpoint, step: int, ranks: Ranks, *, may_replace: bool
    ) -> tuple[str, list[str]]:
        with ExitStack() as stack:
            with ranks.together() as agree:
                survey = self._survey(checkpoint)
                reports = agree((survey.faults, bool(survey.groups)))
                new, earlier, is_new = None, None, False
                if ranks.rank == 0:
                    stack.enter_context(self._locked())
                    history, parent = self._folder.history(), self.head
                    faults = [fault for part, _ in reports for fault in part]
                    new = self._plan(checkpoint, step, faults, history)
                    if not may_replace:  # The writer that came first may still be tidying up.
                        new = replace(new, name=lineage.free_name(step, history))
                    is_new = all(old.name != new.name for old in history.saves if old.is_finished)
                    if any(has_frozen for _, has_frozen in reports):
                        earlier = shared_shards.on_offer(self._folder, history, parent, new)
                    if earlier is not None or self._shard_size or ranks is not ALONE:
                        stack.enter_context(leftovers.marked(self._folder, new.name))
                new, earlier, is_new = agree((new, earlier, is_new))[0]
                stored = run_record.with_record(checkpoint, new.record)
            sharing = None if earlier is None else Sharing(survey.groups, earlier, survey.digests)
            path = self._folder.path_of(new.name)
            with creating(path, os.path.join(path, MANIFEST)) if is_new else nullcontext():
                ranks.write(stored, path, fsync=True, shard=self._shard_size, sharing=sharing)
            warnings = []
            if sharing is not None and any(ranks.gather(sharing.found_damage)):
                warnings += shared_shards.mend(self._folder, checkpoint.weights, ranks)
            warnings += self._prune(new, ranks)
        return new.name, warnings

    def _survey(self, checkpoint: Checkpoint) -> Survey:
        if self._frozen is not None and store_for(self._folder.path).can_share:
            return self._frozen.survey(checkpoint)
        return Survey({}, {}, health.find_faults(checkpoint))

    def delete(self, saves: list[Save]) -> None:
        with self._locked():
            for save in saves:
                self._remove(save)
            self._update_rollbacks(self._folder.history())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Make the folder, and have writers in other processes wait, where there are locks."""
        path = self._folder.path
        with ExitStack() as stack:
            with accessing(self._folder.name, "manage the folder"):
                store_for(path).make_folders(path)
                stack.enter_context(store_for(path).lock(path, wait=True))
            yield

    def _plan(
        self, checkpoint: Checkpoint, step: int, faults: list[Fault], history: History
    ) -> Save:
        """Return the name and the record of a new save, and move the head to it."""
        parent = self.head
        assert parent is not None
        leftovers.clear(self._folder, history)
        verdict = self._judge(faults, history, parent)
        scoring = self._retention.scoring
        new_record = lineage.record_for(step, history, parent, verdict, scoring, time.time())
        new = Save(
            name=self._name_for(checkpoint, step, history, parent, verdict),
            step=step,
            record=new_record,
            sequence=new_record.sequence,
            health=verdict,
        )
        # Training has got this far whether or not the write succeeds.
        self.head = lineage.head_at(new)
        return new

    def _name_for(
        self, checkpoint: Checkpoint, step: int, history: History, parent: Head, verdict: Health
    ) -> str:
        scoring = history.scoring(self._retention.scoring)
        new = Save(name="", step=step, health=verdict)
        value = as_metric(checkpoint.state.get(scoring.metric))
        if scoring.metric is not None and value is not None:
            new = replace(new, metrics={scoring.metric: value})
        return lineage.name_for(new, history, parent, scoring, self._folder.may_be_lost)

    def _judge(self, faults: list[Fault], history: History, parent: Head) -> Health:
        """Judge a save's faults by the last healthy save, which is of its own run if it has one."""
        candidates = history.resume_order() if faults else []
        same_run = [save for save in candidates if save.run == parent.run]
        baseline = next(iter(same_run or candidates), None)
        if baseline is None:
            return health.judge_alone(faults)
        return health.judge(
            faults, baseline.health or Health(), partial(self._folder.faults_since, baseline)
        )

    def _prune(self, new: Save, ranks: Ranks) -> list[str]:
        """Delete the surplus, once the saves that are kept in its place are known to be sound."""
        ranks.from_first(partial(self._folder.note_written, new))
        while True:
            doubtful, warnings = ranks.from_first(partial(self._prune_unless_in_doubt, new))
            if doubtful is None:
                return warnings
            if (opened := self._folder.check(doubtful, ranks)) is not None:
                opened.checkpoint.close()

    def _prune_unless_in_doubt(self, new: Save) -> tuple[Save | None, list[str]]:
        """Return a save that must be checked first, or else prune and return the warnings."""
        folder = self._folder
        history = folder.history()
        self._update_rollbacks(history)
        written = next(save for save in [*history.saves, new] if save.name == new.name)
        if written.problem is not None:
            raise written.problem.error or InvalidFileError(
                f"the new save can't be read back: {written.problem.message}", path=folder.name
            )
        pruning = self._retention.pruning(history, new.run)
        if pruning.surplus:
            for save in pruning.recent:
                if save.health is None or folder.has_changed(save):
                    return save, []
            for save in pruning.best:
                if not folder.was_checked(save) or folder.has_changed(save):
                    return save, []
        for save in pruning.surplus:
            self._remove(save)
        if any(save.is_abandoned for save in pruning.surplus):
            self._update_rollbacks(folder.history())
        return None, self._warnings(new, history, pruning)

    def _warnings(self, new: Save, history: History, pruning: Pruning) -> list[str]:
        warnings = []
        if pruning.lacks_metric:
            metric, folder = self._retention.scoring.metric, self._folder.name
            warnings.append(
                f"no save in {folder} has a number as state[{metric!r}], so none is pruned"
            )
        resumed = next(iter(history.resume_order()), new)
        if new.diverged > resumed.diverged:
            warnings.append(
                f"step {new.step} is saved, but {fault_of(new)}; a resume would take step "
                f"{resumed.step}"
            )
        return warnings

    def _update_rollbacks(self, history: History) -> None:
        """Keep a copy of a rollback's record, lest damage to its save undo the rollback."""
        needed = lineage.needed_rollbacks(history)
        for run, last in needed.items():
            kept = history.rollbacks.get(run)
            if kept is None or kept.abandoned != last.abandoned:
                with writing(self._folder.path_of(rollback_name(run)), WriteOptions()) as output:
                    output.write([run_record.encode(last)])
        # A save that can't be read just now may be one of the abandoned.
        if not any(save.problem is not None and save.problem.error for save in history.saves):
            for run in history.rollbacks.keys() - needed.keys():
                path = self._folder.path_of(rollback_name(run))
                with accessing(self._folder.name, "manage the folder"):
                    store_for(path).remove(path)

    def _remove(self, save: Save) -> None:
        path = self._folder.path_of(save.name)
        with accessing(self._folder.name, "manage the folder"):
            info = store_for(path).stat(path)
            # What a link leads to belongs to someone else.
            if info is not None and info.is_folder and not os.path.islink(path):
                with leftovers.marked(self._folder, save.name):
                    folder_writer.remove(path)
            else:
                store_for(path).remove(path)
