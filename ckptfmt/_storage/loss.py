"""What an output lacks, in words for the user and in numbers for the report."""

from dataclasses import dataclass
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import entries
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk


@dataclass(frozen=True)
class Loss:
    """Something that an output lacks. A report's totals leave out what it stands for.

    Attributes:
        text: what it is, for the user.
        weights, slots: how many weights, and how many of the optimizers' tensors, it stands for.
        step: whether it is the checkpoint's step.
    """

    text: str
    weights: int = 0
    slots: int = 0
    step: bool = False


def of_optimizer(text: str, lost: Any) -> Loss:
    """Return the loss of a whole optimizer, or of a value in one, with its tensors counted."""
    if isinstance(lost, Optimizer):
        return Loss(text, slots=tensor_count(lost))
    identities = {value._identity for _, value in walk(lost, ()) if isinstance(value, Tensor)}
    return Loss(text, slots=len(identities))


def tensor_count(optimizer: Optimizer) -> int:
    """Count an optimizer's tensors, also those that it shares with another optimizer."""
    return len(entries(Checkpoint(optimizers={"main": optimizer})))
