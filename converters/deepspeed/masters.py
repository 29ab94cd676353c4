"""A master rounds to its weight, which proves that it and its slots were cut at the right place.

The check catches files of different saves, and what `ds_to_universal` makes of a run with
`round_robin_gradients`. Stage 3 stores no weights to check against.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ckptfmt._model.blob import CHUNK, Blob
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor

# The first few values rule out most pairs.
_FIRST_BLOCK, _BLOCK = 64, CHUNK // 4


def elements(tensor: Tensor, start: int, count: int) -> Array:
    """Read a run of a tensor's elements."""
    width = tensor.dtype.bits // 8
    return np.frombuffer(tensor._blob.read(start * width, count * width), tensor.dtype.numpy())


def rounds_to(master: Tensor, weight: Tensor, offset: int = 0) -> bool:
    """Tell whether a master's elements from `offset` on, in the weight's dtype, are the weight."""
    if offset + weight.size > master.size or weight.dtype.bits < 8:
        return False
    start, step = 0, _FIRST_BLOCK
    while count := min(step, weight.size - start):
        expected = elements(weight, start, count)
        with np.errstate(all="ignore"):
            rounded = elements(master, offset + start, count).real.astype(expected.dtype)
            if rounded.tobytes() != expected.tobytes():
                are_both_nan = (rounded != rounded) & (expected != expected)
                if not ((rounded == expected) | are_both_nan).all():
                    return False
        start, step = start + count, _BLOCK
    return True


def checked(
    slots: Mapping[str, Any], name: str, master: Tensor, weight: Tensor, path: str
) -> dict[str, Any]:
    """Return slots that can be read only if the master rounds to the weight.

    The comparison waits for the first read, so that opening a checkpoint stays quick.
    """
    check = cache(partial(_check, name, master, weight, path))
    return {
        slot: Tensor._lazy(value.dtype, value.shape, _Checked(value._blob, check))
        if type(value) is Tensor and slot != "step"
        else value
        for slot, value in slots.items()
    }


def _check(name: str, master: Tensor, weight: Tensor, path: str) -> None:
    if not rounds_to(master, weight):
        raise InvalidFileError(
            f"the optimizer's copy of {name!r} is not that weight, so its slots can't be trusted. "
            "The files are of different saves, ds_to_universal has scrambled them, or the weight "
            f"was changed outside the optimizer; {option('weights_only', True)} without "
            f"{option('dtype')} takes the weights",
            path=path,
            tensor=name,
        )


class _Checked(Blob):
    """Bytes that are handed out only after a check has passed."""

    def __init__(self, data: Blob, check: Callable[[], None]) -> None:
        self._data, self._check, self.size = data, check, data.size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check()
        self._data.read_into(buffer, offset)
