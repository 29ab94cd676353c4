"""A tensor's moments and histogram, gathered in one pass over its values."""

import math

import numpy as np

from ckptfmt._checks.movement import norm
from ckptfmt._model.dtypes import Array

BINS = 32
# A bin is at least this part of the largest value, so that its number is a small integer.
_FINEST = 2.0**-24
_SMALLEST_WIDTH = 2.0**-1000


class Distribution:
    """What is known of the finite values so far, or of their magnitudes if they are complex.

    The range is not known until the end. So the bins' width is a power of two, and their edges
    are multiples of it: when the range grows, whole bins merge, and every count stays exact.

    Attributes:
        counts: the histogram, whose first bin begins at `first_bin * width`.
    """

    def __init__(self) -> None:
        self.count = self.nans = self.infinities = 0
        self.min, self.max = math.inf, -math.inf
        self.mean = self.norm = self._deviation_norm = 0.0
        self.width, self.first_bin = _SMALLEST_WIDTH, 0
        self.counts = np.zeros(BINS, np.int64)

    @property
    def std(self) -> float:
        return self._deviation_norm / math.sqrt(self.count) if self.count else math.nan

    def add(self, run: Array) -> None:
        """Take in one more run of the values."""
        with np.errstate(all="ignore"):
            values = (np.abs(run) if run.dtype.kind == "c" else run).astype(float)
            is_finite = np.isfinite(values)
            if not is_finite.all():
                self.nans += int(np.isnan(values).sum())
                self.infinities += int(np.isinf(values).sum())
                values = values[is_finite]
            if values.size:
                self._add_to_histogram(values)
                self._add_to_moments(values)

    def _add_to_histogram(self, values: Array) -> None:
        self.min, self.max = min(self.min, float(values.min())), max(self.max, float(values.max()))
        # Two bins are spare, since the range's ends need not lie on edges.
        needed = self.max / (BINS - 2) - self.min / (BINS - 2)
        needed = max(needed, _FINEST * max(-self.min, self.max), _SMALLEST_WIDTH)
        width = 2.0 ** math.frexp(needed)[1]
        first_bin = math.floor(self.min / width)
        if self.count and (width, first_bin) != (self.width, self.first_bin):
            [filled] = self.counts.nonzero()
            doublings = math.frexp(width)[1] - math.frexp(self.width)[1]
            places = ((filled + self.first_bin) >> min(doublings, 62)) - first_bin
            # A tiny negative value over a huge width underflows to zero, and so to the next bin.
            self.counts = np.bincount(places.clip(0), self.counts[filled], BINS).astype(np.int64)
        self.width, self.first_bin = width, first_bin
        bins = np.floor(values / width).astype(np.intp)
        bins -= first_bin
        self.counts += np.bincount(bins, minlength=BINS)

    def _add_to_moments(self, values: Array) -> None:
        """Pool the run's moments with the earlier ones. The values are overwritten."""
        self.norm = math.hypot(self.norm, norm(values))
        mean, total = float(values.mean()), self.count + values.size
        values -= mean
        between = (mean - self.mean) * math.sqrt(self.count * values.size / total)
        self._deviation_norm = math.hypot(self._deviation_norm, norm(values), between)
        self.mean += (mean - self.mean) * (values.size / total)
        self.count = total
