"""Reading the parts of a tensor that this process's devices hold."""

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import jax
import numpy as np

from ckptfmt._model.blob import Generated
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor

# The positions that a part has along each axis. Unlike slices, ranges can be keys.
_Box = tuple[range, ...]


def sharding_of(template: Any) -> Any:
    """None for an array that JAX is free to move. It stays so, to meet the sharded ones."""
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
    """From a local device's index to its values. A key's data has more axes than `shape`."""
    boxes = {_box(i, shape) for i in sharding.addressable_devices_indices_map(shape).values()}
    blocks = {block: np.asarray(tensor[_index(block)]) for block in _blocks(tensor, shape, boxes)}

    def read(index: Any) -> Array:
        box = _box(index, shape)
        if box in blocks:
            return blocks[box]
        [(block, values)] = blocks.items()
        pairs = zip(box, block, strict=True)
        return values[tuple(slice(own.start - at.start, own.stop - at.start) for own, at in pairs)]

    return read


def _blocks(tensor: Tensor, shape: Shape, boxes: Collection[_Box]) -> Collection[_Box]:
    """What to read: the boxes one by one, or one block around them all."""
    if isinstance(tensor._blob, Generated):  # A part costs the whole, which would stay in memory.
        return [tuple(map(range, shape))]
    axes = zip(*boxes, strict=True)
    around = tuple(range(min(r.start for r in own), max(r.stop for r in own)) for own in axes)
    # Columns share the chunks of a file, and each would read and verify them again.
    return [around] if _size(around) == sum(map(_size, boxes)) else boxes


def _box(index: tuple[slice, ...], shape: Shape) -> _Box:
    return tuple(range(length)[part] for part, length in zip(index, shape, strict=True))


def _index(box: _Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in box)


def _size(box: _Box) -> int:
    return prod(map(len, box))
