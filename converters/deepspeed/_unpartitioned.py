"""The optimizer of stage 0, which lies whole in the model file, with no names for its parameters.

In half precision it has masters, and their values tell which weights they belong to.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from ckptfmt._model.dtypes import DType
from ckptfmt._model.tensor import Tensor
from ckptfmt.converters.deepspeed._partitions import (
    Shapes,
    Trained,
    cut_in_turn,
    named_groups,
    tensor_of,
)
from ckptfmt.converters.deepspeed.masters import elements, rounds_to

STATE_DICT = "optimizer_state_dict"
# A master for each parameter, or else a flat one for each group.
_MASTERS, _FLAT_MASTERS = "fp32_groups", "fp32_groups_flat"
KEYS = (STATE_DICT, _MASTERS, _FLAT_MASTERS)

_COMPARISONS_FREE, _COMPARISONS_PER_WEIGHT = 50_000, 8


def masters_in(wrapper: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that the wrapped optimizer trains, in its order."""
    if _FLAT_MASTERS in wrapper:
        return [tensor_of(master) for master in wrapper[_FLAT_MASTERS]]
    return [tensor_of(master) for group in wrapper.get(_MASTERS, ()) for master in group]


def read(wrapper: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> Trained | None:
    """Name the masters and slots of a wrapped optimizer; None if a master is no weight's."""
    masters, saved, is_flat = masters_in(wrapper), wrapper[STATE_DICT], _FLAT_MASTERS in wrapper
    finder = _WeightFinder(parameters)
    buffers = []
    for master in masters:
        shapes = finder.weights_in(master, is_flat=is_flat)
        if shapes is None:
            return None
        buffers.append(shapes)
    trained = Trained(named_groups(saved["param_groups"], buffers), is_inferred=finder.has_guessed)
    for number, (master, shapes) in enumerate(zip(masters, buffers, strict=True)):
        state = saved["state"].get(number, {})
        if is_flat:
            trained.add_buffer(number, cut_in_turn(shapes), [master], [state])
        else:
            [name] = shapes
            trained.masters[name], trained.slots[name] = master, dict(state)
    return trained


class _WeightFinder:
    """Finds weights by their values, and each only once.

    Attributes:
        has_guessed: whether several weights were equal, so that the model's order decided.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.has_guessed = False
        self._parameters = parameters
        self._positions = {name: position for position, name in enumerate(parameters)}
        self._last_position = -1
        self._comparisons = _COMPARISONS_FREE + _COMPARISONS_PER_WEIGHT * len(parameters)
        # dtype → a first element's bytes → the weights that begin with it, and are still free.
        self._free: dict[DType, dict[bytes, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, weight in parameters.items():
            if weight.size and weight.dtype.kind == "float" and weight.dtype.bits >= 8:
                self._free[weight.dtype][elements(weight, 0, 1).tobytes()].append(name)

    def weights_in(self, master: Tensor, *, is_flat: bool) -> Shapes | None:
        """Return the weights that a master is made of, in turn; None if some part is no weight."""
        shapes: Shapes = {}
        offset = 0
        while offset < master.size:
            name = self._take(master, offset, is_flat=is_flat)
            if name is None:
                return None
            shapes[name] = self._parameters[name].shape
            offset += self._parameters[name].size
        return shapes or None

    def _take(self, master: Tensor, offset: int, *, is_flat: bool) -> str | None:
        first = elements(master, offset, 1).real
        with np.errstate(all="ignore"):
            lists = [free[first.astype(d.numpy()).tobytes()] for d, free in self._free.items()]
        names = [name for names in lists for name in names]
        self._comparisons -= len(names)
        if self._comparisons < 0:
            return None
        if not is_flat:
            names = [name for name in names if self._parameters[name].shape == master.shape]
        names.sort(key=self._distance)
        fitting = (name for name in names if rounds_to(master, self._parameters[name], offset))
        found = list(islice(fitting, 2))
        if not found:
            return None
        self.has_guessed |= len(found) > 1
        self._last_position = self._positions[found[0]]
        next(names for names in lists if found[0] in names).remove(found[0])
        return found[0]

    def _distance(self, name: str) -> int:
        """Return how far a weight comes after the last one found, going round the model's end."""
        return (self._positions[name] - self._last_position - 1) % len(self._positions)
