"""The saves that this process has opened by path, which tell a Manager what a run continues."""

import itertools
import os
from typing import NamedTuple

from ckptfmt._files.runs.names import SAVE_NAME
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._storage.files import Location, is_url, path_of


class Sighting(NamedTuple):
    """A save that was opened.

    Attributes:
        name: its name in the run's folder; None if the folder itself was named.
        is_restored: whether a live run took it over, or it was merely loaded.
        moment: when, as `now` counts.
    """

    name: str | None
    is_restored: bool
    moment: int


now = itertools.count().__next__

# No lock, which a signal handler might find held: each use is one operation on a dict.
_BY_FOLDER: dict[str, dict[tuple[str | None, bool], int]] = {}


def note_restored(location: Location) -> None:
    """Note that a live run has been restored from here, if that may be a save of a Manager."""
    _note(location, is_restored=True)


def note_loaded(location: Location) -> None:
    """Note that `load` has opened this, if it may be a save of a Manager."""
    _note(location, is_restored=False)


def take(folder: str) -> list[Sighting]:
    """Return what was opened in a folder since this was last asked, and forget it."""
    if not _BY_FOLDER:
        return []
    moments = _BY_FOLDER.pop(_resolved(folder), {})
    return [Sighting(*key, moment) for key, moment in moments.items()]


def _note(location: Location, *, is_restored: bool) -> None:
    if (given := path_of(location)) is None:
        return
    # A link such as "latest" may lead to a save, and a save may be a link to somewhere else.
    for path in (given.rstrip("/"), _resolved(given)):
        folder, name = os.path.split(path.removesuffix(f"/{MANIFEST}"))
        if SAVE_NAME.fullmatch(name):
            _BY_FOLDER.setdefault(_resolved(folder), {})[name, is_restored] = now()
            return
    if is_url(given) or os.path.isdir(given):
        _BY_FOLDER.setdefault(_resolved(given), {})[None, is_restored] = now()


def _resolved(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.realpath(path)
