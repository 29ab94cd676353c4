"""Each parameter's master and slots, cut from the ranks' partitions of the optimizer's buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from ckptfmt._frameworks.torch.vocabulary import tensor_in
from ckptfmt._model.blob import Blob, Joined
from ckptfmt._model.compare import same
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, checked_shape

Shapes = dict[str, Shape]
# Cuts a buffer, given as the ranks' partitions, into its parameters.
Cut = Callable[[Sequence[Tensor]], dict[str, Tensor]]

_STEP = "step"


@dataclass
class Trained:
    """What an optimizer holds, by the names of its parameters.

    Attributes:
        groups: each group's settings, with the names under "params".
        uncut: the slots that have no value per element, such as quantized ones, by buffer and rank.
        is_inferred: whether the parameters' order had to settle some names.
    """

    groups: list[dict[str, Any]] = field(default_factory=list)
    masters: dict[str, Tensor] = field(default_factory=dict)
    slots: dict[str, dict[str, Any]] = field(default_factory=dict)
    uncut: dict[int, list[Any]] = field(default_factory=dict)
    is_inferred: bool = False

    def add_buffer(
        self, number: int, cut: Cut, masters: Sequence[Any], states: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add the parameters of a buffer, given each rank's masters and slots."""
        partitions = [tensor_of(master) for master in masters]
        parameters = cut(partitions)
        if not self.masters.keys().isdisjoint(parameters):
            raise ValueError("a parameter is in two buffers")
        self.masters |= parameters
        slots: dict[str, dict[str, Any]] = {name: {} for name in parameters}
        for slot in dict.fromkeys(slot for state in states for slot in state):
            values = [state.get(slot) for state in states]
            pieces: Mapping[str, Any]
            if slot != _STEP and _match(values, partitions):
                pieces = cut([tensor_of(value) for value in values])
            elif all(_is_scalar(value) and same(value, values[0]) for value in values):
                pieces = dict.fromkeys(parameters, values[0])
            elif slot == _STEP:
                raise InvalidFileError("its ranks' optimizer files are of different steps")
            else:
                self.uncut[number] = list(states)
                return
            for name, piece in pieces.items():
                slots[name][slot] = piece
        self.slots |= slots


def _match(values: Sequence[Any], masters: Sequence[Tensor]) -> bool:
    """Tell whether a slot's partitions line up with the masters', which may lack the padding."""
    tensors = [tensor for tensor in map(tensor_in, values) if tensor and tensor.ndim == 1]
    sizes, master_sizes = [tensor.size for tensor in tensors], [master.size for master in masters]
    padded = -(-sum(master_sizes) // (2 * len(masters))) * 2
    return sizes in (master_sizes, [padded] * len(masters))


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if type(value) is Tensor else isinstance(value, int | float | None)


def tensor_of(value: Any) -> Tensor:
    """Return the tensor that a value is or wraps, which must have whole bytes per element."""
    tensor = tensor_in(value)
    if tensor is None or tensor.dtype.bits < 8:
        raise TypeError("a tensor is expected where it has something else")
    return tensor


def shapes_in(listed: Mapping[str, Any]) -> Shapes:
    """Return the shapes in a dict of names and torch.Size records."""
    return {name: checked_shape(size.args[0], name) for name, size in listed.items()}


def named_groups(groups: Sequence[Any], buffers: Sequence[Shapes]) -> list[dict[str, Any]]:
    """Return an optimizer's groups, with the names of parameters in place of their buffers."""
    if sorted(number for group in groups for number in group["params"]) != [*range(len(buffers))]:
        raise ValueError("the optimizer's groups are not made of the model's buffers")
    return [
        {**group, "params": [name for number in group["params"] for name in buffers[number]]}
        for group in groups
    ]


def read(buffers: list[Shapes], ranks: list[dict[str, Any]], *, splits_weights: bool) -> Trained:
    """Put the optimizer of stage 1, 2 or 3 together from what each rank saved."""
    if splits_weights:
        masters = [rank["fp32_flat_groups"] for rank in ranks]
        optimizers = [rank["optimizer_state_dict"] for rank in ranks]
        cuts = [cut_in_stripes(shapes) for shapes in buffers]
    else:
        masters = [rank["single_partition_of_fp32_groups"] for rank in ranks]
        optimizers = [_as_state_dict(rank) for rank in ranks]
        gaps = ranks[0].get("param_alignment_paddings") or [None] * len(buffers)
        cuts = [cut_in_turn(*buffer) for buffer in zip(buffers, gaps, strict=True)]
    if any(len(partitions) != len(buffers) for partitions in masters):
        raise InvalidFileError("its optimizer files and its model file are of different models")
    trained = Trained(named_groups(optimizers[0]["param_groups"], buffers))
    for number, cut in enumerate(cuts):
        states = [optimizer["state"].get(number, {}) for optimizer in optimizers]
        trained.add_buffer(number, cut, [partitions[number] for partitions in masters], states)
    return trained


def _as_state_dict(partition: Mapping[str, Any]) -> Any:
    """Return the state dict of the optimizer in stage 1 or 2. An elastic save has only slots."""
    saved = partition["base_optimizer_state"]
    if type(saved) is not list:
        return saved
    step = partition.get("base_optimizer_state_step")
    count = {} if step is None else {_STEP: step}
    groups = [{"params": [number], **count} for number in range(len(saved))]
    return {"state": dict(enumerate(saved)), "param_groups": groups}


def cut_in_turn(shapes: Shapes, gaps: Sequence[int] | None = None) -> Cut:
    """Return the cut of stages 1 and 2, where the parameters follow one another across the ranks.

    Args:
        gaps: how many elements are skipped after each parameter.
    """

    def cut(partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        [dtype] = {partition.dtype for partition in partitions}
        whole = Joined([partition._blob for partition in partitions])
        starts, end = [], 0
        for shape, gap in zip(shapes.values(), gaps or [0] * len(shapes), strict=True):
            starts.append(end)
            end += dtype.nbytes(shape) + dtype.nbytes(checked_shape([gap], "padding"))
        # A buffer is padded to a multiple of two elements for each rank.
        if not 0 <= whole.size - end < dtype.nbytes((2 * len(partitions),)):
            raise _wrong_size(shapes)
        return {
            name: Tensor._lazy(dtype, shape, whole.window(start, dtype.nbytes(shape)))
            for (name, shape), start in zip(shapes.items(), starts, strict=True)
        }

    return cut


def cut_in_stripes(shapes: Shapes) -> Cut:
    """Return the cut of stage 3, where each rank has an equal share of every parameter."""

    def cut(partitions: Sequence[Tensor]) -> dict[str, Tensor]:
        [dtype] = {partition.dtype for partition in partitions}
        blobs = [partition._blob for partition in partitions]
        tensors, start = {}, 0
        for name, shape in shapes.items():
            share = dtype.nbytes((-(-prod(shape) // len(blobs)),))
            data = _Striped(blobs, start, share, dtype.nbytes(shape))
            tensors[name] = Tensor._lazy(dtype, shape, data)
            start += share
        if any(blob.size != start for blob in blobs):
            raise _wrong_size(shapes)
        return tensors

    return cut


def _wrong_size(shapes: Shapes) -> InvalidFileError:
    return InvalidFileError(
        f"the ranks' parts don't add up to the parameters from {next(iter(shapes), '')!r} on; "
        "the files are damaged, or of different runs"
    )


class _Striped(Blob):
    """The same range of several blobs, end to end. It costs no memory for each of them."""

    def __init__(self, blobs: Sequence[Blob], start: int, share: int, size: int) -> None:
        self._blobs, self._start, self._share, self.size = blobs, start, share, size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            rank, within = divmod(offset, self._share)
            count = min(len(buffer), self._share - within)
            self._blobs[rank].read_into(buffer[:count], self._start + within)
            buffer, offset = buffer[count:], offset + count
