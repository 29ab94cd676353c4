"""The shards that a run's saves have in common: finding them, and mending them."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from ckptfmt._files.opened import Opened
from ckptfmt._files.runs import choice
from ckptfmt._files.runs.history import History, Save
from ckptfmt._files.runs.manager_folder import ManagerFolder
from ckptfmt._live.manager.lineage import Head
from ckptfmt._live.ranks import Ranks
from ckptfmt._model.errors import CheckpointError, warn
from ckptfmt._model.report import counted
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import mending, sharing
from ckptfmt._native.sharing import Earlier
from ckptfmt._storage.files import is_url
from ckptfmt._storage.stores import store_for

LiveWeights = Callable[[], Mapping[str, Tensor]]


def on_offer(
    folder: ManagerFolder, history: History, parent: Head | None, new: Save
) -> dict[str, Earlier] | None:
    """Return the shards that a new save may take over; None if it has to be a single file.

    They are those of the save that it continues, and of the newest.
    """
    if is_url(folder.path) and new.name in folder.files_of(new):
        return None  # A bucket can't turn an object into a folder in one step.
    finished = [save for save in history.saves if save.is_finished]
    continued = [save for save in finished if parent and save.position == parent.position]
    offered: dict[str, Earlier] = {}
    for save in {save.name: save for save in finished[-1:] + continued}.values():
        files = folder.files_of(save)
        # A disk lets a file rot without a trace in its stamp.
        are_sound = store_for(folder.path).guards_content and folder.is_known_sound(save, files)
        offered |= sharing.shared_in(folder.path_of(save.name), files, are_sound=are_sound)
    return offered


def mend(folder: ManagerFolder, weights: Mapping[str, Tensor], ranks: Ranks) -> list[str]:
    """Make the damaged shared shards of all saves anew. Return a warning if there were any."""
    # The newest first: if it has just been written, the others get links to its shards.
    names = ranks.from_first(
        lambda: [save.name for save in reversed(folder.history().saves) if save.is_finished]
    )
    paths = list(map(folder.path_of, names))
    mended: set[str] = set()
    # The first rank goes first, so that the others make only what it holds no values for.
    for is_my_turn in (ranks.rank == 0, ranks.rank != 0):
        with ranks.together() as agree:
            # What a link leads to belongs to someone else.
            mine = [path for path in paths if is_my_turn and not os.path.islink(path)]
            mended.update(*agree(mending.mend(mine, weights)))
    if not mended:
        return []
    return [
        f"frozen weights were damaged in {counted(len(mended), 'save')} in {folder.name}, and have "
        "been written again from the model's equal ones"
    ]


def open_or_mend(
    folder: ManagerFolder, wanted: choice.ForResume, ranks: Ranks, live_weights: LiveWeights
) -> tuple[choice.Choice, Opened | None]:
    """Open the first sound save that is wanted. Pass over none that the live weights can mend."""
    chosen, opened = choice.open_sound(folder, wanted, ranks)
    if not chosen.skipped or not ranks.from_first(lambda: _has_damaged_folder(folder)):
        return chosen, opened
    with ExitStack() as stack:
        if opened is not None:
            stack.enter_context(opened.checkpoint)
        weights: Mapping[str, Tensor] = {}
        with ranks.together(), suppress(CheckpointError):  # A model may have no values yet.
            weights = live_weights()
        warnings = mend(folder, weights, ranks) if any(ranks.gather(bool(weights))) else []
        if not warnings:
            stack.pop_all()
            return chosen, opened
    for message in warnings:
        warn(message)
    return choice.open_sound(folder, wanted, ranks)


def _has_damaged_folder(folder: ManagerFolder) -> bool:
    saves = folder.history().saves
    damaged = (save for save in saves if save.problem and save.problem.kind == "damaged")
    return any(save.name not in folder.files_of(save) for save in damaged)
