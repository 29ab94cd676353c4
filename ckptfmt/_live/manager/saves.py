"""The numbered saves in a folder, each a file or a folder of shards."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from ckptfmt._native import folder_writer
from ckptfmt._storage.destinations import try_lock
from ckptfmt._storage.files import is_url, name_of
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.temporary import make_folders, remove_abandoned

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,18})\.ckptfmt", re.ASCII)


class Save(NamedTuple):
    """`stamp` changes if another process replaces it."""

    step: int
    stamp: object


class Saves:
    def __init__(self, folder: str) -> None:
        self.folder, self.name = folder, name_of(folder)

    def path(self, step: int) -> str:
        return os.path.join(self.folder, f"step-{step:08}.ckptfmt")

    def committed(self) -> list[Save]:
        """Oldest first."""
        return [save for save in self._all() if save.stamp is not None]

    def prepare(self) -> None:
        """Make the folder, and clear what killed saves left: the next may need the room."""
        saves = self._all()
        newest = max((save.step for save in saves if save.stamp is not None), default=-1)
        with accessing(self.name, "manage the folder"):
            if not is_url(self.folder):
                make_folders(self.folder)
                remove_abandoned(self.folder, _NAME)
            unfinished = (save.step for save in saves if save.stamp is None)
            for step in (own for own in unfinished if not os.path.islink(self.path(own))):
                with suppress(FileNotFoundError), try_lock(self.path(step)) as is_free:
                    # Where no lock tells, only a later save shows that this one was given up.
                    if is_free or (is_free is None and step < newest):
                        folder_writer.remove_unfinished(self.path(step))

    def remove(self, step: int) -> None:
        path = self.path(step)
        with accessing(self.name, "manage the folder"):
            found = store_for(path).facts(path)
            # What a link leads to is not ours.
            if found is not None and found.is_folder and not os.path.islink(path):
                folder_writer.remove(path)
            else:
                store_for(path).remove(path)

    def _all(self) -> list[Save]:
        """A folder without a manifest has no stamp."""
        saves = []
        with accessing(self.name, "list"):
            store = store_for(self.folder)
            for name, facts in store.listing(self.folder).items():
                if numbered := _NAME.fullmatch(name):
                    manifest = os.path.join(self.folder, name, folder_writer.MANIFEST)
                    found = store.facts(manifest) if facts.is_folder else facts
                    saves.append(Save(int(numbered[1]), found and found.stamp))
        return sorted(saves, key=lambda save: save.step)
