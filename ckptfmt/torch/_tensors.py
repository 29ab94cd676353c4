"""torch's tensors and values, to and from a checkpoint's.

Throughout, `live` is a tensor of torch's, and `tensor` one of a checkpoint.
"""

import copy
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from ckptfmt._frameworks.torch import memory_order
from ckptfmt._frameworks.torch.memory_order import AxisOrder
from ckptfmt._frameworks.torch.vocabulary import DTYPE_NAMES
from ckptfmt._model.blob import InMemory
from ckptfmt._model.blob import allocate as allocate_bytes
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, UnsupportedError
from ckptfmt._model.pieces import Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text
from ckptfmt._storage import kernel
from ckptfmt._storage.parallel_reads import Reader, read_all
from ckptfmt.torch import _sharding, _subclasses
from ckptfmt.torch._memory import blob_of, is_plain, memory_of, using_device
from ckptfmt.torch._trees import Builder, Storer

# The tag of a tensor that was on a device.
ON_ACCELERATOR = "accelerator"
# The tag of a slot that was in CPU memory, though its parameter was on a device.
ON_HOST = "host"
# The tag of a slot that was an ordinary tensor, though its parameter was sharded.
UNSHARDED = "unsharded"

# Values that are to go into live tensors, once nothing more can be refused.
Writes = list[tuple[Tensor, torch.Tensor]]

CPU = torch.device("cpu")
_HUGE_PAGE = 2**21

_TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for dtype, name in DTYPE_NAMES.items() if hasattr(torch, name)
}
_DTYPES = {torch_type: dtype for dtype, torch_type in _TORCH_DTYPES.items()}


def is_dense(value: Any) -> bool:
    """Tell whether a value is a tensor whose elements lie in its own memory, or its ranks'."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    if _subclasses.is_ordinary(value):
        return not value.is_quantized
    return not _subclasses.is_wrapper(value)


def torch_dtype(dtype: DType) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise UnsupportedError(f"torch has no dtype {dtype}")
    return _TORCH_DTYPES[dtype]


def dtype_of(live: torch.Tensor) -> DType | None:
    return _DTYPES.get(live.dtype)


def place_in_memory(live: torch.Tensor) -> object:
    """Return a key that is equal for two live tensors only if they are tied."""
    if not live.numel() or _sharding.is_sharded(live) or not _has_address(live):
        return id(live)
    return live.device, live.data_ptr(), live.dtype, live.shape, live.stride()


def alias_key(live: torch.Tensor) -> object:
    """Return a key that is equal for two live tensors if a write to one would overwrite the other.

    Without addresses, that shows only in their sharing a whole storage. It doesn't make them ties,
    since a lazy transpose has the storage and the strides of its original.
    """
    if _sharding.is_sharded(live) or _has_address(live) or not torch._C._has_storage(live):
        return place_in_memory(live)
    storage = live.untyped_storage()
    if storage.nbytes() != live.nbytes:
        return id(live)
    return storage._cdata, live.dtype, live.shape


def _has_address(live: torch.Tensor) -> bool:
    """Tell whether a tensor's storage has an address. On lazy and XLA devices, all are null."""
    return live.data_ptr() not in (0, live.storage_offset() * live.element_size())


def order_in_memory(live: torch.Tensor) -> AxisOrder:
    if live.is_contiguous():
        return memory_order.c_order(live.ndim)
    return memory_order.order_of(live.shape, live.stride())


def same_values(a: Any, b: Any) -> bool:
    """Tell whether two live values agree in every bit."""
    return same(*to_tree((a, b), ("state",)))


# From live tensors


def lazy(live: torch.Tensor, name: str) -> Tensor:
    """Return a view of a live tensor, which is copied from its device only as it is read."""
    is_ordinary = _subclasses.is_ordinary(live)
    if live.is_meta or (not is_ordinary and torch.nn.parameter.is_lazy(live)):
        raise UnsupportedError(f"{name!r} has no storage yet; materialise the model first")
    if not is_ordinary and _sharding.is_sharded(live):
        return _lazy_sharded(live, name)
    dtype = _DTYPES.get(live.dtype)
    if dtype is None or live.is_nested or not _subclasses.is_ordinary(_subclasses.plain_view(live)):
        raise UnsupportedError(
            f"{name!r} is a {type(live).__name__} of {live.dtype}, which can't be stored"
        )
    live = _subclasses.plain_view(live)
    shape = tuple(live.shape)
    if dtype.bits == 4:  # torch counts pairs.
        shape = (*shape[:-1], 2 * shape[-1])
    return Tensor._unchecked(dtype, shape, blob_of(live))


def _lazy_sharded(live: torch.Tensor, name: str) -> Tensor:
    """Return a tensor of a DTensor's whole shape, of which only this rank's box can be read."""
    box = _sharding.box_of(live, repr(name))
    local = lazy(_sharding.local(live), name)
    if local.dtype.bits < 8:
        raise UnsupportedError(f"{name!r} is sharded, and {local.dtype} can be stored only whole")
    shape = tuple(live.shape)
    is_unique = _sharding.is_on_every_rank(live)
    part = Part(local.dtype.nbytes(shape), box, local._blob, is_unique=is_unique)
    return Tensor._lazy(local.dtype, shape, part)


def placement_tags(live: torch.Tensor) -> list[str]:
    """Return the tags that tell on what kind of device a tensor is, and in which memory order."""
    tags = [] if live.is_cpu else [ON_ACCELERATOR]
    if not live.is_contiguous() and not _sharding.is_sharded(live):
        tags += memory_order.order_tags(live.shape, live.stride())
    return tags


def to_tree(
    value: Any, path: Path, tags_of: Callable[[torch.Tensor], list[str]] = placement_tags
) -> Any:
    """Return a live value as a checkpoint holds it. Its tensors are views, tagged by `tags_of`."""
    return storer(path, tags_of).store(value, path)


def storer(path: Path, tags_of: Callable[[torch.Tensor], list[str]] = placement_tags) -> Storer:
    """Return what `to_tree` stores a value with."""
    name = path_text(path)

    def view(live: torch.Tensor) -> Tensor:
        tensor, tags = lazy(live, name), tags_of(live)
        return tensor._tagged(tags) if tags else tensor

    return Storer(view)


# Into new tensors


def allocate(tensor: Tensor) -> torch.Tensor:
    """Return new CPU memory for a tensor, in C order."""
    live = torch.empty(_live_shape(tensor), dtype=torch_dtype(tensor.dtype), device=CPU)
    if tensor.nbytes >= _HUGE_PAGE:  # As NumPy does, to spare most of the page faults.
        kernel.use_huge_pages(memory_of(live))
    return live


def _live_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.dtype.bits < 8:  # torch counts pairs.
        return (*tensor.shape[:-1], tensor.shape[-1] // 2)
    return tensor.shape


def read(tensor: Tensor) -> torch.Tensor:
    """Read a tensor into new CPU memory, in C order."""
    live = allocate(tensor)
    tensor._blob.read_into(memory_of(live), 0)
    return live


def read_onto(tensor: Tensor, device: torch.device, order: AxisOrder | None) -> torch.Tensor:
    """Read a tensor into new memory on a device, in this memory order or else in C order."""
    live = read(tensor)
    if order is not None and order != memory_order.c_order(live.ndim):
        live = torch.empty_permuted(live.shape, order, dtype=live.dtype, device=CPU).copy_(live)
    if device.type != "cpu":
        with using_device(device):
            live = live.to(device)
    return live


def slot_order(tensor: Tensor, parameter: torch.Tensor) -> AxisOrder:
    """Return the memory order that a saved slot or gradient is to have beside a live parameter.

    That is the order that it was saved in. But fused kernels take a slot of the parameter's shape
    to have its strides, and a model may have been changed to or from channels-last since.
    """
    saved = memory_order.axis_order(tensor)
    if tensor.shape != parameter.shape:
        return saved or memory_order.c_order(tensor.ndim)
    if saved is None or memory_order.is_channels_last(tensor.shape, saved):
        return order_in_memory(parameter)
    return saved


def allocate_like(tensor: Tensor, parameter: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return new memory for a parameter's slot or gradient, sharded and laid out to suit it."""
    dtype = torch_dtype(tensor.dtype)
    is_whole = UNSHARDED in tensor._tags or (tensor.ndim == 0 and parameter.ndim > 0)
    if _sharding.is_sharded(parameter) and not is_whole:
        return _sharding.empty_like(parameter, dtype, tensor.shape)
    order = slot_order(tensor, parameter)
    follows_parameter = tensor.shape == parameter.shape and order == order_in_memory(parameter)
    if follows_parameter and not parameter.is_contiguous():
        # Fused kernels also compare the strides of axes of length one, which an order leaves open.
        return torch.empty_like(parameter, dtype=dtype, device=device)
    if device.type == "cpu" and order == memory_order.c_order(tensor.ndim):
        return allocate(tensor)
    return torch.empty_permuted(_live_shape(tensor), order, dtype=dtype, device=device)


def fill_new(writes: Writes) -> None:
    """Read values into tensors that nothing else has yet, and so need no check beforehand."""
    with closing(Reader()) as reader:
        write(writes, reader)


def from_tree(
    tree: Any,
    path: Path,
    device: torch.device,
    *,
    keep_records: bool = False,
    default_device: torch.device = CPU,
) -> Any:
    """Return a checkpoint's value as a live one, with new tensors in their saved memory order.

    Args:
        device: where the tensors go that were on an accelerator.
        keep_records: whether to keep the record of an unknown object, or to refuse it.
        default_device: where the tensors go whose tags don't tell where they were.
    """

    def device_for(tensor: Tensor) -> torch.device:
        if ON_ACCELERATOR in tensor._tags:
            return device
        return CPU if ON_HOST in tensor._tags else default_device

    def read_one(tensor: Tensor) -> torch.Tensor:
        return read_onto(tensor, device_for(tensor), memory_order.axis_order(tensor))

    return Builder(read_one, keep_records=keep_records).build(tree, path)


def sharded_like(live: Any, state: Any) -> Any:
    """Return a saved state whose tensors are sharded wherever those of the live state are."""
    if _sharding.is_sharded(live) and is_dense(state):
        sharded = _sharding.empty_like(live, state.dtype, state.shape)
        assign(sharded, state)
        return sharded
    if isinstance(live, dict) and isinstance(state, dict):
        result = copy.copy(state)  # It may be an OrderedDict with attributes.
        for key in live.keys() & state.keys():
            result[key] = sharded_like(live[key], state[key])
        return result
    if isinstance(live, list | tuple) and type(state) in (list, tuple) and len(live) == len(state):
        return type(state)(map(sharded_like, live, state))
    return state


# Into live tensors


def can_hold(live: Any, tensor: Tensor) -> bool:
    """Tell whether a live value is a tensor with room for all of a saved one."""
    if not is_dense(live) or _is_expanded(live):
        return False
    return _DTYPES.get(live.dtype) == tensor.dtype and live.shape == tensor.shape


def held_in_memory(writes: Writes) -> Writes:
    """Read the values now, so that `write` needs their source no more."""
    local = _local_writes(writes)
    buffers = [allocate_bytes(tensor.nbytes) for tensor, _ in local]
    read_all((tensor._blob, buffer) for (tensor, _), buffer in zip(local, buffers, strict=True))
    return [
        (Tensor._lazy(tensor.dtype, tensor.shape, InMemory(buffer)), live)
        for (tensor, live), buffer in zip(local, buffers, strict=True)
    ]


def check_writes(writes: Writes, reader: Reader) -> None:
    """Raise now whatever `write` would raise halfway."""
    writes = _local_writes(writes)
    reader.check(tensor for tensor, _ in writes)
    for tensor, live in writes:
        if _is_expanded(live):
            _check_repeats(live, read(tensor))


def write(writes: Writes, reader: Reader) -> None:
    """Copy values into live tensors: straight from the file, where they are plain CPU memory."""
    direct = []
    for tensor, live in _local_writes(writes):
        if is_plain(live):
            direct.append((tensor, live))
        else:
            value = allocate(tensor)
            reader.fill([(tensor._blob, memory_of(value))])
            assign(live, value)
    reader.fill((tensor._blob, memory_of(live)) for tensor, live in direct)
    for _, live in direct:  # So that autograd refuses a graph made with the old values.
        torch.autograd.graph.increment_version(live)


def assign(live: torch.Tensor, value: torch.Tensor) -> None:
    """Copy a value into a live tensor, which may be sharded, expanded or on a device."""
    if _sharding.is_sharded(live):
        if _sharding.is_sharded(value):
            value = _sharding.local(value)
        else:
            value = value[_sharding.box_of(live).slices]
        live = _sharding.local(live)
    if _is_expanded(live):
        _check_repeats(live, value)
        stored = _stored_part(live)
        live, value = live.detach()[stored], value[stored]
    with using_device(live.device):
        live.detach().copy_(value)


def _local_writes(writes: Writes) -> Writes:
    """Cut each write into a sharded tensor down to this rank's box, and drop the empty ones."""
    local_writes = []
    for tensor, live in writes:
        local = _sharding.local(live)
        if not local.numel():
            continue
        if _sharding.is_sharded(live):
            tensor = tensor._box(_sharding.box_of(live))
        local_writes.append((tensor, local))
    return local_writes


def _is_expanded(live: torch.Tensor) -> bool:
    """Tell whether several elements share their memory, as after `expand()`."""
    strides = live.stride()
    if 0 not in strides:
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(strides, live.shape, strict=True))


def _stored_part(expanded: torch.Tensor) -> tuple[slice, ...]:
    """Return the index that takes only the first element along each axis that repeats."""
    return tuple(slice(None) if stride else slice(1) for stride in expanded.stride())


def _check_repeats(expanded: torch.Tensor, value: torch.Tensor) -> None:
    """Refuse a value that differs along an axis on which the live tensor repeats."""
    if not same_values(value[_stored_part(expanded)].expand_as(value), value):
        raise RefusedError(
            f"a live tensor of shape {list(expanded.shape)} was made by expand(), and can't hold "
            "the saved values, which don't repeat; clone() it first. Nothing was changed."
        )
