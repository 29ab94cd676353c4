"""The order of a tensor's axes in memory, which a checkpoint keeps as a tag.

Stored bytes are always in C order. But a matrix product rounds differently for a column-major
operand, such as `eigh` and `qr` return, so an exact resume must lay it out as it was.
"""

from collections.abc import Sequence

from ckptfmt._model.tensor import Tensor

# The axes, from the one with the longest stride to the one with the shortest.
AxisOrder = tuple[int, ...]

_PREFIX = "order "


def c_order(ndim: int) -> AxisOrder:
    return tuple(range(ndim))


def order_of(shape: Sequence[int], strides: Sequence[int]) -> AxisOrder:
    """Return the order that these strides describe.

    An axis of length one has no meaningful stride, and stays where it is. An expanded or empty
    tensor counts as being in C order.
    """
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if 0 in shape or any(strides[axis] == 0 for axis in long_axes):
        return c_order(len(shape))
    order = list(range(len(shape)))
    by_stride = sorted(long_axes, key=lambda axis: -strides[axis])
    for position, axis in zip(long_axes, by_stride, strict=True):
        order[position] = axis
    return tuple(order)


def is_channels_last(shape: Sequence[int], order: AxisOrder) -> bool:
    """Tell whether this is the order of `torch.channels_last` or `torch.channels_last_3d`."""
    if len(shape) not in (4, 5):
        return False
    channels_last = (0, *range(2, len(shape)), 1)
    return [a for a in order if shape[a] > 1] == [a for a in channels_last if shape[a] > 1]


def order_tag(order: AxisOrder) -> str:
    """Spell an order as a tag: "order 1,0" for a column-major matrix."""
    return _PREFIX + ",".join(map(str, order))


def is_order_tag(tag: str) -> bool:
    return tag.startswith(_PREFIX)


def order_tags(shape: Sequence[int], strides: Sequence[int]) -> list[str]:
    """Return the tags that record these strides' order. C order needs none."""
    order = order_of(shape, strides)
    return [] if order == c_order(len(shape)) else [order_tag(order)]


def axis_order(tensor: Tensor) -> AxisOrder | None:
    """Return the order that a tensor is tagged with; None if it has no tag that fits its rank."""
    for tag in filter(is_order_tag, tensor._tags):
        axes = tag.removeprefix(_PREFIX).split(",")
        if sorted(axes) == sorted(map(str, range(tensor.ndim))):
            return tuple(map(int, axes))
    return None
