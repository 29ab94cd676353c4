"""Telling a look at one batch, as in `next(iter(loader))`, from the loop that a run resumes in."""

import dis
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from ckptfmt._model.errors import RefusedError

# A run that begins with more passes of one batch than this trains on them.
_MOST_PEEKS = 4


@dataclass(eq=False)
class Asks:
    """How often one pass has been asked for a batch, and whether a `for` statement asked first."""

    count: int = 0
    is_by_for: bool = False


def is_in_for(frame: FrameType | None) -> bool:
    """Tell whether a frame is fetching the next item of a `for` statement."""
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]


@dataclass
class Peeks:
    """The looks at one batch with which a run began, and which its script makes again on a resume.

    Attributes:
        known: whether each was made by a `for` statement; None until the first loop is known.
        opening: the first passes that this process has asked for a batch.
    """

    known: list[bool] | None = None
    opening: list[Asks] = field(default_factory=list)

    def note(self, asks: Asks) -> None:
        """Note that a pass has been asked for a batch."""
        if asks.count == 1 and len(self.opening) <= _MOST_PEEKS:
            self.opening.append(asks)
        elif self.known is None:
            self.known = self.before(asks)

    def before(self, loop: Asks | None) -> list[bool]:
        """Return the run's peeks, if this pass is its loop."""
        if self.known is not None or loop not in self.opening:
            return self.known or []
        return [asks.is_by_for for asks in self.opening[: self.opening.index(loop)]]

    def is_repeated_by(self, asks: Asks) -> bool:
        """Tell whether a pass has done just what a peek did at the same point of the saved run."""
        return asks.count == 1 and any(
            other is asks and is_by_for == asks.is_by_for
            for other, is_by_for in zip(self.opening, self.known or [], strict=False)
        )

    @property
    def are_awaited(self) -> bool:
        return len(self.opening) < len(self.known or [])


class Resumption:
    """The first pass after a restore, for as long as it may be a mere peek.

    Attributes:
        restored: the loader's state.
        generators: the global ones, before the pass.
        has_trained: whether any optimizer has taken a step since.
        is_past_end: whether it was given a batch though the restored pass had none left.
    """

    def __init__(self, restored: Mapping[str, Any], generators: Mapping[str, Any]) -> None:
        self.restored, self.generators = restored, generators
        self.asks = Asks()
        self.has_trained = self.is_past_end = False
        self._hook = register_optimizer_step_post_hook(self._note_step)

    def _note_step(self, *_: Any) -> None:
        self.has_trained = True

    def check_fit_for_training(self) -> None:
        """Refuse to go on if the batch that the pass got was meant for a peek."""
        if self.is_past_end:
            raise RefusedError(
                "the saved run began with a look at one batch, which this run has not repeated, "
                "so its loop got a batch from past the epoch's end. Peek before the restore, "
                "whether or not there is a save"
            )

    def close(self) -> None:
        self._hook.remove()
