"""The folder of a Manager: its saves, and what their headers say."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ckptfmt._files import run_record
from ckptfmt._files.opened import Opened, open_checkpoint
from ckptfmt._files.runs.folder import RunFolder
from ckptfmt._files.runs.history import Problem, Save, as_metric
from ckptfmt._files.runs.names import ROLLBACK_NAME, SAVE_NAME, marker_name
from ckptfmt._model.errors import MissingFileError
from ckptfmt._native import folder_reader, shards
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._storage.drafts import is_draft
from ckptfmt._storage.source import Source, accessing
from ckptfmt._storage.stores import FileInfo, store_for

_MOST_ROLLBACK_BYTES = 2**27


class ManagerFolder(RunFolder):
    """A folder of native saves, each a file or a folder of shards."""

    save_format = NATIVE.name

    def open(self, path: str) -> Opened:
        return open_checkpoint(path, format=self.save_format)

    def names_of(self, step: int) -> list[str]:
        """Return the names that a step's saves have taken, without opening any."""
        matches = filter(None, map(SAVE_NAME.fullmatch, sorted(self.listing())))
        return [match[0] for match in matches if int(match["step"]) == step]

    def may_be_lost(self, save: Save) -> bool:
        path = self.path_of(save.name)
        with suppress(OSError), store_for(path).lock(path) as is_free:
            if is_free is False:
                return False
        files = list(self.files_of(save))
        if any(is_draft(name, shards.DRAFTS) for name in files):
            return False  # A killed save is no more missed than the draft of a single file.
        if MANIFEST in files or not folder_reader.is_folder(files):
            return False
        with accessing(self.name, "list"):
            marker = store_for(path).stat(self.path_of(marker_name(save.name)))
        # The marker goes last, so the work that it marked may have ended since the first look.
        return marker is None and files == list(self.files_of(save))

    def has_saves(self) -> bool:
        """Return whether there is a save, even one that has lost its manifest."""
        saves = self.listed_saves()
        return any(save.is_finished for save in saves) or any(map(self.may_be_lost, saves))

    def _find_saves(self, listing: Mapping[str, FileInfo]) -> list[Save]:
        saves = []
        # In order of step, so that a save that is found pruned has its successor found finished.
        for name, info in sorted(listing.items()):
            if (match := SAVE_NAME.fullmatch(name)) is None:
                continue
            save = Save(name=name, step=int(match["step"]), stamp=info.stamp)
            if info.is_folder:
                path = os.path.join(self.path, name, MANIFEST)
                if (manifest := store_for(path).stat(path)) is not None:
                    save = replace(save, stamp=manifest.stamp)
                else:
                    reason = f"it has no {MANIFEST}: its save did not finish, or the file was lost"
                    save = replace(save, stamp=None, problem=Problem("unfinished", reason))
            saves.append(save)
        return saves

    def _read_header(self, save: Save) -> Save:
        opened = self.open(self.path_of(save.name))
        with opened.checkpoint as checkpoint:
            if checkpoint.step != save.step:
                reason = f"it holds step {checkpoint.step}, not {save.step}"
                return replace(save, problem=Problem("foreign", reason))
            numbers = {key: as_metric(value) for key, value in checkpoint.state.items()}
        metrics = {key: number for key, number in numbers.items() if number is not None}
        if opened.record is None:
            return replace(save, metrics=metrics, sequence=0)
        return replace(
            save,
            metrics=metrics,
            record=opened.record,
            sequence=opened.record.sequence,
            health=opened.record.health,
        )

    def _is_same(self, save: Save, opened: Opened) -> bool:
        if not opened.result.has_manifest:  # The user has it read as a plain file.
            return True
        return opened.record == save.record and opened.checkpoint.step == save.step

    def _read_rollbacks(self, listing: Mapping[str, FileInfo]) -> list[run_record.SaveRecord]:
        records = []
        for name, info in listing.items():
            if ROLLBACK_NAME.fullmatch(name) and 0 < info.size <= _MOST_ROLLBACK_BYTES:
                with suppress(MissingFileError), Source(os.path.join(self.path, name)) as file:
                    records.append(run_record.decode(file.read(0, file.size)))
        return [rollback for rollback in records if rollback is not None]
