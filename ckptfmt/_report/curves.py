"""The metrics and the learning rates, over the saves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ckptfmt._checks import documents
from ckptfmt._files.runs.history import as_metric
from ckptfmt._files.runs.trainer_folder import log_of
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt.converters.safetensors.model_folder import TRAINER_STATE

_RATE_KEYS = ("lr", "learning_rate")
_COUNTERS = ("step", "global_step", "epoch")

# A name → its points, each a step, or a save's number, and a value.
Lines = dict[str, list[tuple[float, float]]]


class Curves:
    """The numbers in each save's state and optimizers, and those that a Trainer logged."""

    def __init__(self) -> None:
        self._metrics: Lines = defaultdict(list)
        self._rates: Lines = defaultdict(list)
        self._log: Lines = {}

    def add(self, x: int, checkpoint: Checkpoint, known: Mapping[str, float] | None) -> None:
        """Take in a save. `known` are its metrics, if its run has read them already."""
        metrics = dict(_numbers(checkpoint.state) if known is None else known)
        if isinstance(nested := checkpoint.state.get("metrics"), Mapping):
            metrics.update(_numbers(nested))
        for name, value in metrics.items():
            if name not in _COUNTERS:
                self._metrics[str(name)].append((x, value))
        for name, value in _rates(checkpoint):
            self._rates[name].append((x, value))
        state = documents.parsed(TRAINER_STATE, checkpoint.state.get(TRAINER_STATE))
        if isinstance(state, dict):
            self._log = _logged(state)

    def metrics_and_rates(self, *, x_is_step: bool) -> tuple[Lines, Lines]:
        """Return the lines. A log has every step, and so goes before what the saves say."""
        metrics = self._metrics | self._log if x_is_step else dict(self._metrics)
        logged_rates = {key: metrics.pop(key) for key in _RATE_KEYS if key in metrics}
        is_log_finer = x_is_step and not self._log.keys().isdisjoint(_RATE_KEYS)
        return metrics, logged_rates if is_log_finer or not self._rates else self._rates


def _numbers(state: Mapping[Any, Any]) -> Iterator[tuple[str, float]]:
    for key, value in state.items():
        if not isinstance(value, bool) and (number := as_metric(value)) is not None:
            yield str(key), number


def _rates(checkpoint: Checkpoint) -> Iterator[tuple[str, float]]:
    for name, optimizer in checkpoint.optimizers.items():
        for index, group in enumerate(optimizer.groups):
            rates = [as_metric(group.hyperparameters.get(key)) for key in _RATE_KEYS]
            rate = next((rate for rate in rates if rate is not None), None)
            if rate is not None:
                yield f"{name}, group {index}" if len(optimizer.groups) > 1 else name, rate


def _logged(trainer_state: Mapping[str, Any]) -> Lines:
    lines: Lines = defaultdict(list)
    for entry in log_of(trainer_state):
        for name, value in entry.items():
            if "step" in entry and name not in _COUNTERS:
                lines[name].append((entry["step"], value))
    return lines
