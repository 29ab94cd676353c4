"""The output folder of Hugging Face's Trainer, which has a folder checkpoint-N for each save."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._files.runs.folder import RunFolder
from ckptfmt._files.runs.history import History, Problem, Save, Scoring, as_metric
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.source import Source, parsing
from ckptfmt._storage.stores import FileInfo, store_for

SAVE_NAME = re.compile(r"checkpoint-(?P<step>\d{1,19})", re.ASCII)

_STATE = "trainer_state.json"
_LOSS = "eval_loss"


class TrainerFolder(RunFolder):
    """A Trainer records no history, so its saves are taken in order of step, as it takes them."""

    save_format = "huggingface"

    def scoring(self, history: History) -> Scoring:
        with_state = [save for save in history.usable if save.stamp is not None]
        return _scoring_in(self._state_of(with_state[-1])) if with_state else Scoring()

    def _find_saves(self, listing: Mapping[str, FileInfo]) -> list[Save]:
        saves = []
        for name, info in listing.items():
            if info.is_folder and (match := SAVE_NAME.fullmatch(name)):
                path = os.path.join(self.path, name, _STATE)
                state = store_for(path).stat(path)
                stamp = None if state is None else state.stamp
                saves.append(Save(name=name, step=int(match["step"]), stamp=stamp))
        if all(save.stamp is None for save in saves):  # Some loops write only the model.
            return saves
        unfinished = Problem("unfinished", f"it has no {_STATE}, so its save did not finish")
        return [replace(save, problem=unfinished) if save.stamp is None else save for save in saves]

    def _read_header(self, save: Save) -> Save:
        metrics: dict[str, float] = {}
        if save.stamp is not None:
            for entry in _log_of(self._state_of(save)):
                if entry.get("step") == save.step:
                    metrics |= entry
        return replace(save, metrics=metrics, sequence=0)

    def _state_of(self, save: Save) -> dict[str, Any]:
        with Source(os.path.join(self.path_of(save.name), _STATE)) as file, parsing(_STATE):
            state = json.loads(file.read(0, file.size))
        if not isinstance(state, dict):
            raise InvalidFileError(f"{_STATE} holds no JSON object")
        return state


def _log_of(state: Mapping[str, Any]) -> list[dict[str, float]]:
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
    for entry in _log_of(state):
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
