"""What killed saves leave behind, and how that is told from a save that has lost its manifest."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptfmt._files.runs.history import History
from ckptfmt._files.runs.manager_folder import ManagerFolder
from ckptfmt._files.runs.names import MARKER_NAME, ROLLBACK_NAME, SAVE_NAME, marker_name
from ckptfmt._native import folder_reader, folder_writer
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for

_MANAGED_NAME = re.compile(
    "|".join(name.pattern for name in (SAVE_NAME, ROLLBACK_NAME, MARKER_NAME)), re.ASCII
)


@contextmanager
def marked(folder: ManagerFolder, name: str) -> Iterator[None]:
    """Show, while a save's folder is written or deleted, that it is meant to lack its manifest."""
    with writing(folder.path_of(marker_name(name)), WriteOptions(fsync=False)) as output:
        output.write([b"\n"])
    try:
        yield
    finally:
        with suppress(OSError):  # The next save removes it otherwise.
            _unmark_if_settled(folder, name)


def clear(folder: ManagerFolder, history: History) -> None:
    """Delete what killed saves have left: the next may need the room."""
    store = store_for(folder.path)
    last_step = max((save.step for save in history.saves if save.is_finished), default=-1)
    unfinished = [save for save in history.saves if not save.is_finished]
    lost = list(filter(folder.may_be_lost, unfinished))
    # A writer that keeps no records sets no marker either. If killed, it leaves one last folder.
    has_records = any(save.record is not None for save in history.saves)
    if not has_records and len(lost) == 1 and lost[0].step > last_step >= 0:
        lost = []
    with accessing(folder.name, "manage the folder"):
        store.remove_abandoned(folder.path, _MANAGED_NAME)
        for save in unfinished:
            path = folder.path_of(save.name)
            if save in lost or os.path.islink(path):
                continue
            with suppress(FileNotFoundError), store.lock(path) as is_free:
                # Where no lock tells, only a later save shows that this one was given up.
                if is_free or (is_free is None and save.step < last_step):
                    folder_writer.remove_unfinished(path)
        for marker in filter(None, map(MARKER_NAME.fullmatch, folder.listing())):
            _unmark_if_settled(folder, marker["save"])


def _unmark_if_settled(folder: ManagerFolder, name: str) -> None:
    """Delete a save's marker, unless the save is shards without a manifest."""
    store, path = store_for(folder.path), folder.path_of(name)
    info = store.stat(path)
    names = list(store.list(path)) if info is not None and info.is_folder else []
    if MANIFEST in names or not folder_reader.is_folder(names):
        store.remove(folder.path_of(marker_name(name)))
