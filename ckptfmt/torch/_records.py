"""torch's values besides plain tensors, to and from the records that torch itself pickles.

So a torch file that is written here loads in torch, and the other way round.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ckptfmt._frameworks.torch import subclasses, vocabulary
from ckptfmt._live import omega
from ckptfmt._live.classes import LoadedClasses, attributes_in, name_of, set_attributes
from ckptfmt._model import plain
from ckptfmt._model.records import Global, Record
from ckptfmt.torch import _subclasses

_SIZE = Global("torch", "Size")
_DEVICE = Global("torch", "device")
_GENERATOR = Global("torch._C", "Generator")
_LAYOUT = Global("torch.serialization", "_get_layout")
_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme)
_QUANTIZED_STORAGES = {
    torch.qint8: Global("torch", "QInt8Storage"),
    torch.quint8: Global("torch", "QUInt8Storage"),
    torch.qint32: Global("torch", "QInt32Storage"),
}
_PLAIN_DTYPES = {getattr(torch, name, None) for name in vocabulary.DTYPE_NAMES.values()}
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)

Convert = Callable[[Any], Any]


def is_mere_values(live: torch.Tensor) -> bool:
    """Tell whether a checkpoint's tensor can stand for all that a live one is."""
    if live.layout != torch.strided or live.dtype not in _PLAIN_DTYPES or live.is_meta:
        return False
    return _subclasses.is_ordinary(live)


def _may_be_named(cls: type) -> bool:
    """Tell whether a class is one that configs name, and whose call does no harm."""
    name = name_of(cls)
    if name in plain.TYPES or name in (omega.DICT, omega.LIST):
        return True
    return name.module.startswith(("torch.nn.modules.", "torch.optim."))


def to_record(value: Any) -> Record | Global | None:
    """Take one of torch's values apart, one level deep; None for any other value."""
    if isinstance(value, torch.Tensor):
        return _tensor_record(value)
    if isinstance(value, torch.Size):
        return Record(_SIZE, (tuple(value),))
    if isinstance(value, torch.device):
        return Record(_DEVICE, (str(value),))
    if isinstance(value, torch.Generator):
        offset = None if value.device.type == "cpu" else value.get_offset()
        state = (value.initial_seed(), offset, value.get_state())
        return Record(_GENERATOR, (value.device,), state=state)
    if isinstance(value, torch.layout):
        return Record(_LAYOUT, (str(value),))
    if isinstance(value, _CONSTANTS):
        return Global("torch", str(value).removeprefix("torch."))
    return name_of(value) if isinstance(value, type) and _may_be_named(value) else None


def _tensor_record(live: torch.Tensor) -> Record | None:
    if live.is_nested or torch.nn.parameter.is_lazy(live):
        return None
    if live.layout != torch.strided:
        return Record(subclasses.REBUILD_SPARSE, (live.layout, _sparse_parts(live)))
    if not _subclasses.is_ordinary(live):
        return _subclass_record(live)
    shape = tuple(live.shape)
    if live.is_meta:
        return Record(vocabulary.META, (live.dtype, shape, live.stride(), live.requires_grad))
    view = (0, shape, vocabulary.contiguous_strides(shape))
    if not live.is_quantized:  # It has a dtype that only torch knows, such as complex32.
        data = live.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
        storage = Record(vocabulary.UNTYPED_STORAGE, (data,))
        rest: Any = (live.requires_grad, OrderedDict(), live.dtype)
        return Record(vocabulary.REBUILD_V3, (storage, *view, *rest))
    if live.dtype not in _QUANTIZED_STORAGES:
        return None
    storage = Record(_QUANTIZED_STORAGES[live.dtype], (live.int_repr().reshape(-1),))
    return Record(
        vocabulary.REBUILD_QUANTIZED, (storage, *view, _quantizer(live), False, OrderedDict())
    )


def _sparse_parts(live: torch.Tensor) -> tuple[Any, ...]:
    live = live.detach()
    if live.is_sparse:
        return live._indices(), live._values(), live.shape, live.is_coalesced()
    if live.layout in _BY_COLUMN:
        return live.ccol_indices(), live.row_indices(), live.values(), live.shape
    return live.crow_indices(), live.col_indices(), live.values(), live.shape


def _quantizer(live: torch.Tensor) -> tuple[Any, ...]:
    if live.qscheme() == torch.per_tensor_affine:
        return torch.per_tensor_affine, live.q_scale(), live.q_zero_point()
    scales, zero_points = live.q_per_channel_scales(), live.q_per_channel_zero_points()
    return torch.per_channel_affine, scales, zero_points, live.q_per_channel_axis()


def _subclass_record(live: torch.Tensor) -> Record | None:
    cls, state = name_of(type(live)), object.__getstate__(live) or {}
    if not _subclasses.is_wrapper_class(type(live)):
        # torch pickles no parameter's subclass either.
        if isinstance(live, torch.nn.Parameter):
            return None
        return Record(vocabulary.FROM_TYPE, (_subclasses.plain_view(live), cls, state))
    if not _subclasses.is_wrapper(live):
        return None
    view = (tuple(live.shape), live.stride(), live.storage_offset())
    description = (cls, live.dtype, *view, live.layout, live.device, live.requires_grad)
    return Record(vocabulary.FROM_TYPE, (subclasses.REBUILD_WRAPPER, cls, description, state))


def from_record(record: Global | Record, convert: Convert, classes: LoadedClasses) -> Any:
    """Build the value of torch's that a record describes. `convert` builds its parts.

    Raises:
        ValueError: it describes none. A malformed record may also raise whatever torch does.
    """
    if isinstance(record, Global):
        constant = vars(torch).get(record.name) if record.module == "torch" else None
        if isinstance(constant, _CONSTANTS):
            return constant
        cls = classes.get(record)
        if cls is not None and _may_be_named(cls):
            return cls
    elif record.cls == vocabulary.FROM_TYPE:
        return _subclass(record, convert, classes)
    elif record.cls == _GENERATOR:
        return torch.Generator(*convert(record.args)).set_state(convert(record.state)[2])
    elif record.cls in _BUILDERS:
        return _BUILDERS[record.cls](*convert(record.args))
    elif (elements := vocabulary.storage_contents(record)) is not None:
        return convert(elements)
    raise ValueError("it is none of torch's values")


def _layout(name: str) -> Any:
    layout = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(layout, torch.layout):
        raise ValueError("there is no such layout")
    return layout


def _sparse(layout: torch.layout, parts: Any) -> torch.Tensor:
    if layout != torch.sparse_coo:
        return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
    indices, values, shape, *flags = parts
    is_coalesced = flags[0] if flags else None
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
    )


def _meta(dtype: torch.dtype, shape: Any, strides: Any, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(
        shape, strides, dtype=dtype, device="meta", requires_grad=requires_grad
    )


def _of_rare_dtype(
    data: torch.Tensor, offset: int, shape: Any, strides: Any, needs_grad: bool, _: Any, dtype: Any
) -> torch.Tensor:
    if str(dtype).startswith("torch.q"):  # Without a quantizer, torch would crash on it.
        raise ValueError("it lacks its scale")
    return data.view(dtype).as_strided(shape, strides, offset).requires_grad_(needs_grad)


def _quantized(
    data: torch.Tensor, offset: int, shape: Any, strides: Any, quantizer: Any, *_: Any
) -> torch.Tensor:
    integers = data.as_strided(shape, strides, offset)
    scheme, *parameters = quantizer
    if scheme == torch.per_tensor_affine:
        return torch._make_per_tensor_quantized_tensor(integers, *parameters)
    return torch._make_per_channel_quantized_tensor(integers, *parameters)


def _with_attributes(tensor: torch.Tensor, _requires_grad: bool, _hooks: Any, state: Any) -> Any:
    set_attributes(tensor, attributes_in(state))
    return tensor


def _subclass(record: Record, convert: Convert, classes: LoadedClasses) -> Any:
    """Build a tensor of a subclass that the program has, without running any of its code."""
    cls: Any = classes.get(record.args[1])
    if cls is None or not issubclass(cls, torch.Tensor) or hasattr(cls, "__del__"):
        raise ValueError("the program lacks its class")
    if cls.__module__.startswith("torch.distributed."):
        raise ValueError("it needs its process group")
    is_wrapper = subclasses.wrapper_class(record) is not None
    if is_wrapper != _subclasses.is_wrapper_class(cls):
        raise ValueError("its class is of another kind")
    attributes = attributes_in(convert(record.args[-1]))
    if is_wrapper:
        dtype, shape, strides, offset, _, _, requires_grad = convert(record.args[2][1:])
        inner = [value for value in attributes.values() if isinstance(value, torch.Tensor)]
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            shape,
            strides,
            offset,
            dtype=dtype,
            device=inner[0].device,
            requires_grad=requires_grad,
        )
    else:
        tensor = convert(record.args[0]).as_subclass(cls)
    set_attributes(tensor, attributes)
    return tensor


_BUILDERS: dict[Any, Callable[..., Any]] = {
    _SIZE: torch.Size,
    _DEVICE: torch.device,
    _LAYOUT: _layout,
    subclasses.REBUILD_SPARSE: _sparse,
    vocabulary.META: _meta,
    vocabulary.REBUILD_V3: _of_rare_dtype,
    vocabulary.REBUILD_QUANTIZED: _quantized,
    vocabulary.PARAMETER_WITH_STATE: _with_attributes,
}
