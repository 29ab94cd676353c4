"""A tensor's values as ordinary numbers, a run at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ckptfmt._model.blob import CHUNK
from ckptfmt._model.dtypes import Array, unpack_bits
from ckptfmt._model.tensor import Tensor

# Every dtype's chunk is a whole number of runs, so that two tensors' runs line up.
_RUN = CHUNK // 16
BINS = 12


def runs(tensor: Tensor, advance: Callable[[int], None] | None = None) -> Iterator[Array]:
    """Yield a tensor's values, flat and a run at a time, and tell `advance` of the bytes read.

    Types that NumPy lacks, and float16, come as float32, which holds them exactly.
    """
    dtype, left = tensor.dtype, tensor.size
    is_narrow = not dtype.in_numpy or dtype == "float16"
    for chunk in tensor.chunks():
        data = np.frombuffer(chunk, np.uint8)
        if dtype.bits < 8:
            data = unpack_bits(data, dtype.bits)[:left]
        elements = data.view(dtype.numpy())
        left -= elements.size
        for start in range(0, elements.size, _RUN):
            run = elements[start : start + _RUN]
            with np.errstate(invalid="ignore"):
                run = run.astype(np.float32) if is_narrow else run
            yield run
        if advance:
            advance(len(chunk))


@dataclass(frozen=True)
class Statistics:
    """A summary of a tensor's finite values, or of their magnitudes if they are complex.

    Attributes:
        histogram: the counts in equal bins from `min` to `max`.
    """

    min: float | None
    max: float | None
    norm: float | None
    non_finite: int
    histogram: list[int]


def statistics(tensor: Tensor) -> Statistics:
    """Summarize a tensor, which is read twice."""
    low, high, count = np.inf, -np.inf, 0
    for run in _finite(tensor):
        low, high, count = min(low, run.min()), max(high, run.max()), count + run.size
    if not count:
        return Statistics(None, None, None, tensor.size, [])
    # Scaled, so that neither a square nor the range overflows.
    scale = 1.0 if low == high == 0 else max(-low, high)
    width = (high / scale - low / scale) / BINS
    if not width:  # One value throughout, which goes into the first bin.
        width = 1.0
    squares, counts = 0.0, np.zeros(BINS, int)
    for run in _finite(tensor):
        run /= scale
        squares += float(run @ run)
        counts += np.bincount(
            ((run - low / scale) / width).astype(int).clip(0, BINS - 1), minlength=BINS
        )
    norm = float(scale) * squares**0.5
    return Statistics(
        float(low),
        float(high),
        norm if np.isfinite(norm) else None,
        tensor.size - count,
        counts.tolist(),
    )


def _finite(tensor: Tensor) -> Iterator[Array]:
    """Yield the finite values or magnitudes, in double precision."""
    for run in runs(tensor):
        with np.errstate(all="ignore"):
            values = (np.abs(run) if run.dtype.kind == "c" else run).astype(float)
        if (values := values[np.isfinite(values)]).size:
            yield values
