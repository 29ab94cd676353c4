"""The output folder of Hugging Face's Trainer, which has a folder checkpoint-N for each save."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._files.opened import Opened, closed_on_error
from ckptfmt._files.runs import trainer_seal
from ckptfmt._files.runs.folder import Opener, RunFolder
from ckptfmt._files.runs.history import History, Problem, Save, Scoring, as_metric
from ckptfmt._storage.processes import Processes
from ckptfmt._storage.stores import FileInfo, store_for
from ckptfmt.converters.safetensors.model_folder import TRAINER_STATE

SAVE_NAME = re.compile(r"checkpoint-(?P<step>\d{1,19})", re.ASCII)

_LOSS = "eval_loss"


class TrainerFolder(RunFolder):
    """Saves that a `Checkpointer` has sealed are in the order of their making, others by step."""

    save_format = "huggingface"

    def scoring(self, history: History) -> Scoring:
        with_state = [save for save in history.usable if save.stamp is not None]
        return _scoring_in(self._state_of(with_state[-1])) if with_state else Scoring()

    def _find_saves(self, listing: Mapping[str, FileInfo]) -> list[Save]:
        saves = []
        for name, info in listing.items():
            if info.is_folder and (match := SAVE_NAME.fullmatch(name)):
                path = os.path.join(self.path, name, TRAINER_STATE)
                state = store_for(path).stat(path)
                stamp = None if state is None else state.stamp
                saves.append(Save(name=name, step=int(match["step"]), stamp=stamp))
        if all(save.stamp is None for save in saves):  # Some loops write only the model.
            return saves
        unfinished = Problem("unfinished", f"it has no {TRAINER_STATE}, so its save did not finish")
        return [replace(save, problem=unfinished) if save.stamp is None else save for save in saves]

    def _read_header(self, save: Save) -> Save:
        if save.stamp is None:
            return replace(save, sequence=0)
        state = self._state_of(save)
        if trainer_seal.is_unfinished(state):
            return replace(save, problem=Problem("unfinished", "its save did not finish"))
        metrics: dict[str, float] = {}
        for entry in log_of(state):
            if entry.get("step") == save.step:
                metrics |= entry
        seal = trainer_seal.read(self.path_of(save.name))
        if seal is None:
            return replace(save, metrics=metrics, sequence=0)
        record = seal.record
        return replace(
            save, metrics=metrics, record=record, sequence=record.sequence, health=record.health
        )

    def check(
        self, save: Save, processes: Processes, opener: Opener | None = None
    ) -> Opened | None:
        """Check a save as any other is checked, and also against its seal."""

        def open_verified(path: str) -> Opened:
            opened = (opener or self.open)(path)
            if opened.source.verify and processes.rank == 0:
                with closed_on_error(opened.source):
                    trainer_seal.verify(path)
            return opened

        return super().check(save, processes, open_verified)

    def _state_of(self, save: Save) -> dict[str, Any]:
        return trainer_seal.read_state(self.path_of(save.name))


def log_of(state: Mapping[str, Any]) -> list[dict[str, float]]:
    """Return the numbers of each entry that the Trainer logged."""
    log = state.get("log_history")
    entries = []
    for entry in log if isinstance(log, list) else []:
        if isinstance(entry, dict):
            numbers = {key: as_metric(value) for key, value in entry.items()}
            entries.append({key: value for key, value in numbers.items() if value is not None})
    return entries


def _scoring_in(state: Mapping[str, Any]) -> Scoring:
    """Work out what the Trainer ranked by. Its state has the best value, but not the name."""
    evaluations: dict[str, list[float]] = {}
    for entry in log_of(state):
        for key, value in entry.items():
            if key.startswith("eval_") and not math.isnan(value):
                evaluations.setdefault(key, []).append(value)
    best = state.get("best_metric")
    for metric, values in evaluations.items():
        if best in values:
            if min(values) == max(values):
                return Scoring(metric, "min" if metric.endswith("loss") else "max")
            is_nearer_min = best - min(values) < max(values) - best
            return Scoring(metric, "min" if is_nearer_min else "max")
    return Scoring(_LOSS if _LOSS in evaluations else None)
