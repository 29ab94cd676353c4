"""The parts of a tensor that this process's devices hold."""

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import jax
import numpy as np

from ckptfmt._model.blob import Generated
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError
from ckptfmt._model.pieces import Box
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor


def sharding_of(template: Any) -> Any:
    """Return the sharding that a template's new array is to have.

    That is None if JAX is free to move the template. It must stay so, to meet the sharded ones.
    """
    if not getattr(template, "committed", True):
        return None
    sharding: Any = getattr(template, "sharding", None)
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    # `jax.eval_shape` gives such a mesh, which has axes and no devices.
    mesh = jax.sharding.get_mesh()
    if mesh.shape_tuple != sharding.mesh.shape_tuple:
        raise UsageError(
            f"the template is sharded over an abstract mesh, {dict(sharding.mesh.shape)}; "
            "restore under jax.set_mesh with such a mesh, or give it shardings that have devices"
        )
    return sharding.update(mesh=mesh)


def shard_reader(tensor: Tensor, shape: Shape, sharding: Any) -> Callable[[Any], Array]:
    """Read this process's shards, and return a function from a shard's index to its values.

    `shape` is the array's. A key's data has more axes.
    """
    indices = sharding.addressable_devices_indices_map(shape).values()
    boxes = {_box(index, shape) for index in indices}
    blocks = {block: np.asarray(tensor[block.slices]) for block in _blocks(tensor, shape, boxes)}

    def read(index: Any) -> Array:
        box = _box(index, shape)
        if box in blocks:
            return blocks[box]
        [(block, values)] = blocks.items()
        return values[box.intersection(block).slices]

    return read


def _blocks(tensor: Tensor, shape: Shape, boxes: Collection[Box]) -> Collection[Box]:
    """Return what to read: the boxes one by one, or the one block that they make up."""
    if boxes and isinstance(tensor._blob, Generated):
        return [Box.whole(shape)]  # A part costs the whole, which would then stay in memory.
    if len(boxes) < 2:
        return boxes
    starts = np.array([box.corner for box in boxes])
    stops = starts + [box.shape for box in boxes]
    corner = starts.min(0)
    around = Box(tuple(corner.tolist()), tuple((stops.max(0) - corner).tolist()))
    # Columns share the chunks of a file, and each would read and verify them again.
    return [around] if prod(around.shape) == sum(prod(box.shape) for box in boxes) else boxes


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    ranges = [range(length)[part] for part, length in zip(index, shape, strict=True)]
    return Box(tuple(axis.start for axis in ranges), tuple(map(len, ranges)))
