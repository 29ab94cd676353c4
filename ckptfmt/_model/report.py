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
    """What a command found or did."""

    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints with `--json`."""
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
    total = sum(entry.tensor.nbytes for entry in entries(checkpoint))
    lock = Lock()
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            progress(min(done, total), total)

    return advance


def counted(count: int, noun: str) -> str:
    """Spell a count with its noun, as in "1 tensor" or "1,024 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
