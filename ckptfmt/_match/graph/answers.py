"""The user's answers to what a graph leaves open, which come as assumptions."""

from dataclasses import dataclass
from typing import Self

from ckptfmt._match.report import IN_ORDER
from ckptfmt._model.errors import UsageError
from ckptfmt._storage.assumptions import Assumptions


@dataclass(frozen=True)
class Answers:
    """What the user says of a model's BatchNorms.

    Attributes:
        eps: the BatchNorms' epsilon, if it was given.
        is_in_order: whether each follows the layer of its own number, as `bn2` does `conv2`.
    """

    eps: float | None
    is_in_order: bool

    @classmethod
    def among(cls, assumed: Assumptions) -> Self:
        pairs = assumed.get("pairs")
        if pairs not in (None, IN_ORDER, [IN_ORDER]):
            raise UsageError(f"for a graph, the assumed pairs must be {IN_ORDER}, not {pairs!r}")
        return cls(assumed.number("eps"), is_in_order=pairs is not None)
