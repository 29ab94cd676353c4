"""What a new save continues, and where it goes. Nothing here touches a file."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckptfmt._files.run_record import Gap, Health, Position, SaveRecord
from ckptfmt._files.runs.history import History, Save, Scoring
from ckptfmt._files.runs.names import save_name
from ckptfmt._files.runs.sightings import Sighting
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.frozen_weights import skipped_weights

_START = Position(-1, 0)
# Every record has this list, so it is given up in a folder where it would be long.
_MOST_EARLIER_NAMES = 32


class Head(NamedTuple):
    """The point in a run from which training goes on. Its save may have been deleted since.

    Attributes:
        gaps: what the run had abandoned by then.
        is_restored: whether the Manager has saved nothing since it opened this save.
    """

    run: str
    position: Position = _START
    gaps: tuple[Gap, ...] = ()
    is_restored: bool = False


def head_at(save: Save, *, is_restored: bool = False) -> Head:
    gaps = () if save.record is None else save.record.abandoned
    return Head(save.run, save.position, gaps, is_restored)


def parent_of(
    step: int,
    history: History,
    head: Head | None,
    sightings: Iterable[Sighting],
    may_precede: Callable[[Save], bool],
) -> Head | None:
    """Return the point that a save of this step continues, or None if it starts a new run.

    Args:
        head: what the Manager last saved or restored.
        sightings: the saves that the process has since opened by path. That may have been for an
            evaluation, so they count only where `head` can't explain the step. One that was merely
            loaded can show a rollback within the head's run, and nothing more.
        may_precede: whether the new save can have come of training on from this one.
    """
    if head is not None and head.is_restored:
        restored = [save for save in history.usable if save.position == head.position]
        if not all(map(may_precede, restored)):
            head = None
    if head is not None and head.position.step <= step:
        return head
    newest = next(iter(history.resume_order()), None)
    by_name = {save.name: save for save in history.usable}
    for sighting in sorted(
        sightings, key=lambda seen: (seen.is_restored, seen.moment), reverse=True
    ):
        save = newest if sighting.name is None else by_name.get(sighting.name)
        if save is None or save.step > step:
            continue
        is_of_head = head is not None and save.run == head.run
        if may_precede(save) if sighting.is_restored else is_of_head:
            return head_at(save)
    if head is None or head.is_restored:
        # A counter that starts again after a restore is a warm start.
        return None
    line = [save for save in history.usable if save.run == head.run and not save.is_abandoned]
    earlier = [save for save in line if save.step < step]
    return head_at(earlier[-1]) if earlier else Head(head.run)


def is_successor(new: Checkpoint, old: Checkpoint, *, is_whole: bool) -> bool:
    """Tell whether a checkpoint may be of the same training as an older one, or is another's.

    Args:
        is_whole: False if `new` is one rank's view, which may lack the weights of others.
    """
    if new.optimizers and not old.optimizers:
        return False
    new_names, old_names = ({*side.weights, *skipped_weights(side)} for side in (new, old))
    if not (new_names == old_names if is_whole else new_names <= old_names):
        return False
    # A buffer may grow, as an observer's does.
    return all(
        tensor.shape == old.weights[name].shape or new.kinds.get(name) == "buffer"
        for name, tensor in new.weights.items()
        if name in old.weights
    )


def record_for(
    step: int, history: History, parent: Head, health: Health, scoring: Scoring, time: float
) -> SaveRecord:
    """Return the record of a new save, which abandons all of its run that came after its parent."""
    placed = [save for save in history.saves if save.sequence is not None]
    sequence = max(history.last_sequence, parent.position.sequence) + 1
    has_unread = any(save.sequence is None and save.is_finished for save in history.saves)
    if has_unread:
        # A save that can't be read now may be later, and must not then pass for the newer. Only
        # here does a clock come in, as a number that is far above any count of saves.
        sequence = max(sequence, int(time * 1e6))
    positions = [save.position for save in placed if save.run == parent.run]

    def is_needed(gap: Gap) -> bool:
        return any(map(gap.covers, positions))

    gaps = [gap for gap in parent.gaps if has_unread or is_needed(gap)]
    if is_needed(new_gap := Gap(parent.position, Position(sequence, step))):
        gaps.append(new_gap)
    names = tuple(save.name for save in history.saves)
    return SaveRecord(
        run=parent.run,
        sequence=sequence,
        time=time,
        health=health,
        abandoned=tuple(gaps),
        highest_unrecorded=max((save.step for save in placed if not save.record), default=-1),
        earlier=names if len(names) <= _MOST_EARLIER_NAMES else None,
        metric=scoring.metric,
        mode=scoring.mode,
    )


def name_for(
    new: Save, history: History, parent: Head, scoring: Scoring, may_be_lost: Callable[[Save], bool]
) -> str:
    """Return the name of a save that the new one may replace, or else one that is free."""
    same_step = {save.name: save for save in history.saves if save.step == new.step}
    for name in (save_name(new.step, copy) for copy in range(1, len(same_step) + 1)):
        old = same_step.get(name)
        if old is None or (not old.is_finished and parent.position == _START and may_be_lost(old)):
            continue
        if _may_replace(old, new, parent, scoring):
            return name
    return free_name(new.step, history)


def free_name(step: int, history: History) -> str:
    """Return the first name for a step that no save has."""
    used = {save.name for save in history.saves}
    names = (save_name(step, copy) for copy in itertools.count(1))
    return next(name for name in names if name not in used)


def _may_replace(old: Save, new: Save, parent: Head, scoring: Scoring) -> bool:
    if not old.is_finished:
        return True
    if old.sequence is None:
        # Nothing says whose it is, but a run that resumed here has reason to think it its own.
        is_damaged = old.problem is not None and old.problem.kind == "damaged"
        return is_damaged and parent.position != _START
    if old.run != parent.run:
        return False
    if old.problem is not None:
        return True
    if old.diverged != new.diverged:
        return old.diverged > new.diverged
    old_score, new_score = scoring.score(old), scoring.score(new)
    return old_score is None or (new_score is not None and new_score <= old_score)


def needed_rollbacks(history: History) -> dict[str, SaveRecord]:
    """Return, by run, the records that keep a resume from a healthy save that was abandoned."""
    runs = {save.run for save in history.usable if save.is_abandoned and not save.diverged}
    return {run: history.last_records[run] for run in runs}
