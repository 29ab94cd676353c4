"""A live run's `restore`: opening the source, and handing the run to the reset's driver."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptfmt._files import io
from ckptfmt._files.merging import with_adapter
from ckptfmt._files.runs.sightings import note_restored
from ckptfmt._live.arguments import RestoreOptions
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError, warn
from ckptfmt._model.flat import entries
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.driver import reset_target
from ckptfmt._reset.report import ResetReport
from ckptfmt._reset.target import Plan, Target
from ckptfmt._storage.files import Location
from ckptfmt._storage.parallel_reads import read_through


@dataclass(frozen=True)
class Restored:
    """What `restore` found.

    Attributes:
        state: the saved values that no object took, such as numbers passed to `save`.
        report: what became of every tensor.
    """

    step: int | None
    epoch: int | None
    state: dict[Any, Any]
    report: ResetReport


class LiveTarget(Target):
    """One framework's live objects.

    Attributes:
        rest: once it is staged, the saved state that no object took.
    """

    prefetches = True

    def __init__(self, options: RestoreOptions, ranks: Ranks = ALONE) -> None:
        self.options, self.ranks = options, ranks
        self.rest: dict[Any, Any] = {}

    @property
    @abstractmethod
    def trains(self) -> bool:
        """Whether it has an optimizer, and so is to go on training."""

    def current_weights(self) -> Mapping[str, Tensor]:
        """Return the weights as a save would, so that a damaged shard can be made of them."""
        return {}


def restore_into(target: LiveTarget, source: Location | Checkpoint | Manager) -> Restored:
    """Put a saved run into live objects, on every rank or on none.

    A Manager of the source's folder learns that its run continues from there, unless optimizers
    were left behind or begun anew, as for an evaluation or a warm start.
    """
    options = target.options

    def continues(saved: Checkpoint) -> bool:
        return options.carries and (target.trains or not saved.optimizers)

    if isinstance(source, Manager):
        saved, report = source._restore(
            target.ranks,
            options.step,
            partial(_reset_from, target),
            continues=continues,
            live_weights=target.current_weights,
        )
    else:
        saved, report = _reset_from(target, source)
        if not isinstance(source, Checkpoint) and continues(saved):
            note_restored(source)
    for message in report.warnings:
        warn(message)
    return Restored(saved.step, saved.epoch, target.rest, report)


def has_saves(manager: Manager, ranks: Ranks = ALONE) -> bool:
    """Tell whether `resume` has anything to restore."""
    if not isinstance(manager, Manager):
        raise UsageError(f"resume takes a Manager, not a {type(manager).__name__}; use restore")
    return manager._has_saves(ranks)


def _reset_from(
    target: LiveTarget, source: Location | Checkpoint, checks_all: bool = False
) -> tuple[Checkpoint, ResetReport]:
    """Open the same checkpoint on every rank, and give its values to the target.

    Args:
        checks_all: whether damage counts even in the tensors that the target doesn't take.
    """
    options, ranks = target.options, target.ranks
    with ExitStack() as stack:
        with ranks.together() as agree:
            opening = io.opened(source, verify=options.verify, assume=options.assume)
            read = stack.enter_context(opening)
            _check_steps(agree(read.checkpoint.step), options.step)
            merged = stack.enter_context(with_adapter(read, options.adapter, verify=options.verify))
        check_rest = partial(_check_unused, read.checkpoint, ranks) if checks_all else None
        with ranks.together() as agree:
            report = reset_target(target, merged, options.policy, agree, check_rest)
    return merged.checkpoint, report


def _check_unused(source: Checkpoint, ranks: Ranks, plan: Plan) -> None:
    """Read this rank's share of the tensors that become no weight or slot just as they are."""
    used = {
        entry.tensor._blob for entry in entries(plan.result) if entry.part in ("weight", "slot")
    }
    share = entries(source)[ranks.rank :: ranks.size]
    read_through(entry.tensor for entry in share if entry.tensor._blob not in used)


def _check_steps(steps: list[int | None], wanted: int | None) -> None:
    """Refuse unless all the ranks have opened a checkpoint of one step, and of the wanted one."""
    distinct = list(dict.fromkeys(steps))
    if len(distinct) > 1:
        raise RefusedError(
            f"the ranks have opened different checkpoints, of the steps {distinct}. "
            "Nothing was changed."
        )
    if wanted is not None and distinct != [wanted]:
        raise RefusedError(
            f"it holds step {distinct[0]}, not {wanted}; step= chooses among a Manager's saves. "
            "Nothing was changed."
        )
