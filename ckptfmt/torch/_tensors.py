"""torch's tensors and values, to and from the model's."""

from typing import Any

import torch

from ckptfmt._frameworks.torch.vocabulary import DTYPE_NAMES
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, UnsupportedError
from ckptfmt._model.pieces import Part
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import ATOMS, Path, is_leaf, path_text, rebuild
from ckptfmt._storage.parallel_reads import read_all, read_through
from ckptfmt.torch import _sharding
from ckptfmt.torch._memory import blob_of, is_plain, memory_of

ON_ACCELERATOR = "accelerator"
# The tag of a slot that is an ordinary tensor, though its parameter is sharded.
UNSHARDED = "unsharded"

# Values that are to go into live tensors, once nothing more can be refused.
Writes = list[tuple[Tensor, torch.Tensor]]

_TORCH_DTYPES = {d: getattr(torch, name) for d, name in DTYPE_NAMES.items() if hasattr(torch, name)}
_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}

# As torch pickles them, so that a torch file of ours loads in torch, and one of torch's here.
_SIZE, _DEVICE = Global("torch", "Size"), Global("torch", "device")
_SPARSE = Global("torch._utils", "_rebuild_sparse_tensor")
_LAYOUT = Global("torch.serialization", "_get_layout")
_COO = "torch.sparse_coo"


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def lazy(live: torch.Tensor, name: str) -> Tensor:
    """A view of a live tensor, which is copied from its device only as it is read."""
    is_ordinary = type(live) is torch.Tensor or type(live) is torch.nn.Parameter
    if live.is_meta or (not is_ordinary and torch.nn.parameter.is_lazy(live)):
        raise UnsupportedError(f"{name!r} has no storage yet; materialise the model first")
    if not is_ordinary and _sharding.is_sharded(live):
        return _part(live, name)
    dtype, shape = _DTYPES.get(live.dtype), tuple(live.shape)
    if dtype is None or not (is_ordinary or type(live.detach()) is torch.Tensor):
        raise UnsupportedError(
            f"{name!r} is a {type(live).__name__} of {live.dtype}, which can't be stored"
        )
    if dtype.bits == 4:
        shape = (*shape[:-1], 2 * shape[-1])
    return Tensor._unchecked(dtype, shape, blob_of(live))


def _part(live: torch.Tensor, name: str) -> Tensor:
    box, own = _sharding.box_of(live, repr(name)), lazy(_sharding.local(live), name)
    if own.dtype.bits < 8:
        raise UnsupportedError(f"{name!r} is sharded, and {own.dtype} can be stored only whole")
    part = Part(
        own.dtype.nbytes(tuple(live.shape)),
        box,
        own._blob,
        is_unique=_sharding.is_on_every_rank(live),
    )
    return Tensor._lazy(own.dtype, tuple(live.shape), part)


def place_in_memory(live: torch.Tensor) -> object:
    """Equal for two tensors that are tied."""
    if not live.numel() or _sharding.is_sharded(live):
        return id(live)
    return live.device, live.data_ptr(), live.dtype, live.shape, live.stride()


def can_hold(live: Any, tensor: Tensor) -> bool:
    if not is_dense(live) or _is_expanded(live):
        return False
    return (_DTYPES.get(live.dtype), live.shape) == (tensor.dtype, tensor.shape)


def _is_expanded(live: torch.Tensor) -> bool:
    strides = live.stride()
    return 0 in strides and any(
        not stride and size > 1 for stride, size in zip(strides, live.shape, strict=True)
    )


def _stored_part(live: torch.Tensor) -> tuple[slice, ...]:
    """An expanded tensor has memory for only the first element along some axes."""
    return tuple(slice(None if stride else 1) for stride in live.stride())


def same_values(a: Any, b: Any) -> bool:
    """Whether two live values agree in every bit."""
    return same(*to_tree((a, b), ("state",)))


def check_writes(writes: Writes) -> None:
    """Raise whatever `write` would raise halfway."""
    writes = _local(writes)
    read_through(tensor for tensor, _ in writes)
    for tensor, live in writes:
        if _is_expanded(live):
            _check_repeats(live, read(tensor))


def _local(writes: Writes) -> Writes:
    """Of a sharded tensor, only this rank's box is read."""
    return [
        (tensor._box(_sharding.box_of(live)), _sharding.local(live))
        if _sharding.is_sharded(live)
        else (tensor, live)
        for tensor, live in writes
        if _sharding.local(live).numel()
    ]


def _check_repeats(live: torch.Tensor, value: torch.Tensor) -> None:
    if not same_values(value[_stored_part(live)].expand_as(value), value):
        raise RefusedError(
            f"a live tensor of shape {list(live.shape)} was made by expand(), and can't hold the "
            "saved values, which don't repeat; clone() it first. Nothing was changed."
        )


def assign(live: torch.Tensor, value: torch.Tensor) -> None:
    if _sharding.is_sharded(live):
        is_whole = not _sharding.is_sharded(value)
        value = value[_sharding.box_of(live).slices] if is_whole else _sharding.local(value)
        live = _sharding.local(live)
    if _is_expanded(live):
        _check_repeats(live, value)
    part = _stored_part(live)
    live.detach()[part].copy_(value[part])


def torch_dtype(dtype: DType) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise UnsupportedError(f"torch has no dtype {dtype}")
    found: torch.dtype = _TORCH_DTYPES[dtype]
    return found


def allocate(tensor: Tensor) -> torch.Tensor:
    shape = tensor.shape if tensor.dtype.bits >= 8 else (*tensor.shape[:-1], tensor.shape[-1] // 2)
    return torch.empty(shape, dtype=torch_dtype(tensor.dtype), device="cpu")


def write(writes: Writes) -> None:
    """Copy values into live tensors: straight from the file, where they are plain CPU memory."""
    direct = []
    for tensor, live in _local(writes):
        if is_plain(live):
            direct.append((tensor, live))
        else:
            assign(live, read(tensor))
    read_all((tensor._blob, memory_of(live)) for tensor, live in direct)
    for _, live in direct:  # So that autograd refuses a graph made with the old values.
        torch.autograd.graph.increment_version(live)


def read(tensor: Tensor) -> torch.Tensor:
    live = allocate(tensor)
    tensor._blob.read_into(memory_of(live), 0)
    return live


def read_like(tensor: Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A new tensor on the parameter's device and, as fused kernels expect, with its strides."""
    is_plain = UNSHARDED in tensor._tags or tensor.ndim == 0 < parameter.ndim
    if _sharding.is_sharded(parameter) and not is_plain:
        live = _sharding.empty_like(parameter, torch_dtype(tensor.dtype), tensor.shape)
        write([(tensor, live)])
        return live
    live = read(tensor)
    if parameter.shape == live.shape and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=live.dtype).copy_(live)
    return live.to(parameter.device)


def sharded_like(live: Any, state: Any) -> Any:
    """A saved state, whose tensors are sharded wherever the live state's are."""
    if _sharding.is_sharded(live) and is_dense(state):
        assign(own := _sharding.empty_like(live, state.dtype, state.shape), state)
        return own
    if isinstance(live, dict) and isinstance(state, dict):
        for key in live.keys() & state.keys():
            state[key] = sharded_like(live[key], state[key])
    elif (
        isinstance(live, list | tuple) and type(state) in (list, tuple) and len(live) == len(state)
    ):
        return type(state)(map(sharded_like, live, state))
    return state


def to_tree(value: Any, path: Path) -> Any:
    name = path_text(path)

    def stored(value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if is_dense(value):
            tensor = lazy(value, name)
            return tensor if value.is_cpu else tensor._tagged([ON_ACCELERATOR])
        if isinstance(value, torch.Tensor) and value.is_sparse:
            parts = (value._indices(), value._values(), value.shape, value.is_coalesced())
            return Record(_SPARSE, (Record(_LAYOUT, (_COO,)), parts))
        if isinstance(value, torch.Size):
            return Record(_SIZE, (tuple(value),))
        if isinstance(value, torch.device):
            return Record(_DEVICE, (str(value),))
        if isinstance(value, torch.dtype):
            return Global("torch", str(value).removeprefix("torch."))
        return value

    return rebuild(value, path, stored, atoms=False)


def from_tree(tree: Any, path: Path, device: torch.device, *, keep_records: bool = False) -> Any:
    """Tensors that were on an accelerator go to `device`."""

    def live(value: Any) -> Any:
        if type(value) is Tensor:
            return read(value).to(device if ON_ACCELERATOR in value._tags else "cpu")
        if type(value) not in (Global, Record):
            return value
        try:
            return _torch_value(value, lambda inner: from_tree(inner, path, device))
        except (TypeError, ValueError, RuntimeError):
            if keep_records:
                return value
        raise RefusedError(f"{path_text(path)} holds {value!r}, which is never instantiated")

    def is_final(value: Any) -> bool:
        return is_leaf(value) or type(value) is Record or type(value).__module__ == "torch"

    return rebuild(tree, path, live, is_final=is_final, atoms=False)


def _torch_value(value: Global | Record, convert: Any) -> Any:
    if isinstance(value, Global):
        found = vars(torch).get(value.name) if value.module == "torch" else None
        if isinstance(found, torch.dtype):
            return found
    elif value.cls in (_SIZE, _DEVICE):
        return (torch.Size if value.cls == _SIZE else torch.device)(*value.args)
    elif value.cls == _SPARSE:
        layout, parts = value.args
        if getattr(layout, "args", None) == (_COO,):
            indices, values, shape, coalesced = convert(parts)
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
    raise ValueError
