"""How far a tensor has moved between two checkpoints, relative to its size."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckptfmt._model.dtypes import Array

# Each is ranked apart. A running variance or a second moment grows with the square of a weight
# that diverges, and would hide it.
Part = Literal["weight", "buffer", "slot", "state"]
PARTS: tuple[Part, ...] = ("weight", "buffer", "slot", "state")


@dataclass
class Movement:
    """The norms of a tensor's old values and of their change, over those that are finite in both.

    Attributes:
        non_finite: how many values have turned NaN or infinite.
    """

    size: int = 0
    old_norm: float = 0.0
    change_norm: float = 0.0
    non_finite: int = 0

    def add(self, old: Array, new: Array) -> None:
        """Take in one more run of the values."""
        self.size += old.size
        was_finite, is_finite = np.isfinite(old), np.isfinite(new)
        if not (was_finite.all() and is_finite.all()):
            self.non_finite += int((was_finite & ~is_finite).sum())
            old, new = old[was_finite & is_finite], new[was_finite & is_finite]
        old = old.astype(np.result_type(old, new, float))
        self.old_norm = math.hypot(self.old_norm, norm(old))
        with np.errstate(over="ignore"):
            old -= new
        self.change_norm = math.hypot(self.change_norm, norm(old))

    def relative(self, typical_rms: float) -> float:
        """Return the change's norm over the old values' norm, which is always a finite number.

        A tensor that was all zero, as a new bias is, is measured as if it had been a typical one.
        """
        if not self.change_norm:
            return 0.0
        ratio = self.change_norm / (self.old_norm or typical_rms * math.sqrt(self.size))
        return ratio if math.isfinite(ratio) else sys.float_info.max


def typical_rms(movements: Iterable[Movement]) -> float:
    """Return the median root mean square of the tensors that were not zero, or else 1."""
    sizes = sorted(item.old_norm / math.sqrt(item.size) for item in movements if item.old_norm)
    return sizes[len(sizes) // 2] if sizes else 1.0


def norm(values: Array) -> float:
    """Return the Euclidean norm of double-precision values, even if their squares overflow."""
    with np.errstate(all="ignore"):
        squares = float(np.vdot(values, values).real)
        if math.isfinite(squares):
            return math.sqrt(squares)
        scale = float(np.abs(values).max())
        return scale * norm(values / scale) if math.isfinite(scale) else math.inf
