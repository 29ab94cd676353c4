"""What a format declares."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source

PARTS = ("weights", "slots", "hyperparameters", "step", "state")


@dataclass(frozen=True, kw_only=True)
class Format:
    """A file format, and its way to and from the model.

    Attributes:
        name: what `--from`, `--to` and `format=` call it.
        suffixes: the endings of output names that choose it.
        summary: one line, which `ckptfmt formats --json` shows.
        detect: whether a source is of this format, judged by content. It must be quick.
        read: gives a source's checkpoint, whose tensors `Source.tensor` makes lazy.
        write: None if the format is only read.
        holds: the parts of a checkpoint that its files can have, of "weights", "slots",
            "hyperparameters", "step" and "state". A plug-in's `write` is given no others, and
            they count as lost.
        publish: what `weights_only` leaves of a checkpoint for a folder of this format, whose
            weights are of no use without some of the state, such as a config.
        shards: whether `write` honours `Output.max_shard_size`.
    """

    name: str
    suffixes: tuple[str, ...]
    summary: str
    detect: Callable[[Source], bool]
    read: Callable[[Source], Checkpoint]
    write: Callable[[Checkpoint, Output], None] | None = None
    holds: tuple[str, ...] = PARTS
    publish: Callable[[Checkpoint], Checkpoint] | None = None
    shards: bool = False

    def __post_init__(self) -> None:
        if unknown := [part for part in self.holds if part not in PARTS]:
            raise UsageError(
                f"a format holds some of {quote_names(PARTS)}, not {quote_names(unknown)}"
            )


def deferred(module: str, function: str) -> Callable[..., Any]:
    """A function that is imported when it is first called, to keep detection light."""
    return lambda *args: getattr(import_module(module), function)(*args)
