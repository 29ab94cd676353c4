"""Telling values that a program wrote down from values that training left."""

import numpy as np

from ckptfmt._model.arithmetic import is_uniform, widened
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor

# What an attention mask adds to a hidden position is no more than this.
MASKED = -100
_SHORTEST_SERIES = 4
_LONGEST_SAMPLE = 8


def first_element(tensor: Tensor) -> float:
    """Return the first element of a floating-point tensor, without reading the rest."""
    return float(elements_at(tensor, 0, 1)[0])


def elements_at(tensor: Tensor, start: int, count: int) -> Array:
    """Return a few consecutive elements of a tensor whose dtype has whole bytes."""
    width = tensor.dtype.bits // 8
    data = tensor._blob.read(start * width, count * width)
    return widened(np.frombuffer(data, tensor.dtype.numpy())).astype(float)


def is_real(tensor: Tensor) -> bool:
    """Tell whether a tensor has elements, which are floating-point numbers of whole bytes."""
    return tensor.dtype.kind == "float" and tensor.dtype.bits >= 8 and tensor.size > 0


def is_fill(tensor: Tensor) -> bool:
    """Tell whether a tensor is one number throughout, which anything else may have too.

    A single number counts only if it is a round one.
    """
    if not is_real(tensor) or not _is_one_number(tensor):
        return False
    return tensor.size > 1 or tensor.dtype.bits < 32 or _is_round(first_element(tensor))


def is_neutral(tensor: Tensor) -> bool:
    """Tell whether a tensor is all zeros or all ones, so that arithmetic with it may be deleted."""
    return is_real(tensor) and first_element(tensor) in (0, 1) and _is_one_number(tensor)


def _is_one_number(tensor: Tensor) -> bool:
    """Tell whether all elements are equal. A product of zeros may have either sign."""
    if first_element(tensor) == 0:
        return not any(run.any() for run in runs(tensor))
    return is_uniform(tensor)


def has_round_values(tensor: Tensor) -> bool:
    """Tell whether a tensor is a fill or begins with round numbers, as no trained one does."""
    if not is_real(tensor):
        return False
    first = elements_at(tensor, 0, min(tensor.size, _LONGEST_SAMPLE))
    return all(map(_is_round, first.tolist())) or is_fill(tensor)


def reduces_to(tensor: Tensor, number: float) -> bool:
    """Tell whether a number is a tensor's sum, mean, extreme or norm."""
    if not is_real(tensor):
        return False
    parts = []
    with np.errstate(all="ignore"):
        for run in runs(tensor):
            run = run.astype(float)
            parts.append((run.min(), run.max(), run.sum(), np.abs(run).sum(), run @ run))
        lows, highs, *sums = np.transpose(parts)
        totals = np.sum(sums, axis=1)
        linear = np.array([lows.min(), highs.max(), *totals, *(totals / tensor.size)])
        results = [*np.abs(linear), np.sqrt(totals[-1]), np.sqrt(totals[-1] / tensor.size)]
        return bool(np.isclose(results, abs(number), rtol=1e-6, atol=0).any())


def _is_round(number: float) -> bool:
    """Tell whether a number is short in decimal, or a root of an integer or of its reciprocal."""
    number = abs(number)
    if not 1e-30 < number < 1e30 or np.isclose(float(f"{number:.3g}"), number, rtol=1e-7, atol=0):
        return True
    powers = [number**exponent for exponent in (1, -1, 2, -2, 4, -4)]
    return any(1 <= power <= 2**14 and abs(power / round(power) - 1) < 1e-6 for power in powers)


def is_table(tensor: Tensor) -> bool:
    """Tell whether a tensor is an attention mask, or a function of positions such as RoPE's."""
    if tensor.dtype.kind == "complex" or tensor.size < _SHORTEST_SERIES:
        return False
    values = widened(tensor.numpy()).squeeze()
    if tensor.dtype.inexact and ((values == 0) | (values <= MASKED)).all():
        return True
    if values.ndim > 1 and (values[..., 1:, 1:] == values[..., :-1, :-1]).all():  # As a band is.
        # So is a relative position bias, which was learnt.
        return not tensor.dtype.inexact or all(map(_is_by_distance, _matrices(values)))
    if tensor.dtype.kind == "bool" or not np.isfinite(values).all():
        return False
    is_falling = values.ndim == 1 and values.size >= 8 and (np.diff(values) < 0).all()
    if is_falling and 0 < 100 * values[-1] < values[0] <= 1:  # Frequencies, however rescaled.
        return True
    return any(
        _is_series(np.moveaxis(values, axis, 0).reshape(length, -1), _tolerance(tensor, length))
        for axis, length in enumerate(values.shape)
        if length >= _SHORTEST_SERIES
    )


def is_band_mask(tensor: Tensor) -> bool:
    """Tell whether a tensor has two values, with one stretch of either in each row."""
    values = widened(tensor.numpy())
    changes = np.count_nonzero(values[..., 1:] != values[..., :-1], axis=-1)
    return bool(np.all(changes <= 2)) and np.unique(values).size <= 2


def _matrices(values: Array) -> Array:
    return values.reshape(-1, *values.shape[-2:])


def _is_by_distance(band: Array) -> bool:
    """Tell whether a band's visible diagonals are round, or evenly spaced as ALiBi's are."""
    diagonals = np.concatenate([band[0], band[:, 0]]).astype(float)
    numbers = np.unique(diagonals[~(diagonals <= MASKED)])
    if all(map(_is_round, numbers.tolist())):
        return True
    steps = np.diff(numbers)
    return numbers.size >= _SHORTEST_SERIES and bool(np.allclose(steps, steps[0], 1e-3, 0))


def _tolerance(tensor: Tensor, length: int) -> float:
    """Return the error of a wave's values, whose angles were rounded and grow with the position."""
    rounding = {DType.FLOAT16: 2.0**-11, DType.BFLOAT16: 2.0**-8}.get(tensor.dtype, 2.0**-20)
    return 8 * (rounding + length * 2.0**-23)


def _is_series(columns: Array, tolerance: float) -> bool:
    """Tell whether each column is a wave, or an arithmetic or geometric progression.

    In all of these, the sum of an element's neighbours is a fixed multiple of the element.
    """
    if (columns == columns[0]).all():
        return False
    middles, sums = columns[1:-1].astype(float), columns[:-2].astype(float) + columns[2:]
    squares = np.square(middles).sum(0)
    multiples = (middles * sums).sum(0) / np.where(squares == 0, 1, squares)
    return bool((np.abs(sums - multiples * middles) <= tolerance * np.abs(columns).max(0)).all())
