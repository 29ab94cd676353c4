"""What the reports have in common."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from threading import Lock
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import entries

# Told the bytes done so far, and about how many there will be.
Progress = Callable[[int, int], None]


@dataclass(frozen=True, kw_only=True)
class Report:
    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return asdict(self)


@dataclass(frozen=True)
class Change:
    """What a rule made from what."""

    targets: list[str]
    sources: list[str]
    steps: list[str]


def counting(progress: Progress | None, checkpoint: Checkpoint) -> Callable[[int], None] | None:
    """Turn a checkpoint's chunks, as they are done, into running totals."""
    if progress is None:
        return None
    total, lock, done = sum(entry.tensor.nbytes for entry in entries(checkpoint)), Lock(), 0

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            progress(min(done, total), total)

    return advance


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
