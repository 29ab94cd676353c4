"""What an output lacks, in words for the user and in numbers for the report."""

from typing import Any, Self

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import entries
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk


class Loss(str):
    """The words for a loss that a report's totals must leave out. Any other loss is a plain str.

    Attributes:
        weights, slots: how many weights, and how many of the optimizers' tensors, it stands for.
        step: whether it is the checkpoint's step.
    """

    weights: int
    slots: int
    step: bool

    def __new__(cls, text: str, *, weights: int = 0, slots: int = 0, step: bool = False) -> Self:
        loss = super().__new__(cls, text)
        loss.weights, loss.slots, loss.step = weights, slots, step
        return loss


def of_optimizer(text: str, lost: Any) -> Loss:
    """The loss of a whole optimizer, or of a value in one."""
    if isinstance(lost, Optimizer):
        return Loss(text, slots=tensor_count(lost))
    found = {value._identity for _, value in walk(lost, ()) if isinstance(value, Tensor)}
    return Loss(text, slots=len(found))


def tensor_count(optimizer: Optimizer) -> int:
    """One that two optimizers share counts for each, since either may be lost alone."""
    return len(entries(Checkpoint(optimizers={"main": optimizer})))
