"""torch's tensors as NumPy's arrays. NumPy alone takes only some, and torch is not imported."""

import sys
from typing import Any

import numpy as np

from ckptfmt._model.dtypes import BY_NAME, Array, DType, unpack_bits

_FLOAT4_PAIR = "float4_e2m1fn_x2"


def is_torch_tensor(value: Any) -> bool:
    if type(value) is np.ndarray:  # The usual case, and asking torch's metaclass is slow.
        return False
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(tensor: Any) -> Array:
    """Return a tensor's values, in its own memory if that is the CPU's. Else raise TypeError."""
    library = sys.modules["torch"]
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).rpartition(".")[2]
    if name == _FLOAT4_PAIR:
        codes = unpack_bits(tensor.view(library.uint8).numpy().ravel(), 4)
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1])
        return codes.view(DType.FLOAT4_E2M1FN.numpy()).reshape(shape)
    dtype = BY_NAME.get(name)
    if dtype is None or dtype.bits < 8:
        raise TypeError(f"only torch has the dtype {name}; ckptfmt.torch.dump stores it")
    if not dtype.in_numpy:
        tensor = tensor.view(library.uint8 if dtype.bits == 8 else library.int16)
    values: Array = np.asarray(tensor).view(dtype.numpy())
    return values


def tie_key(value: Any) -> object:
    """Return a key that is equal for two arrays only if they are one weight.

    A state dict has a tensor object of its own for each name of a tied weight.
    """
    is_plain = is_torch_tensor(value) and str(value.layout).endswith(".strided")
    if not is_plain or not value.numel() or not value.data_ptr() or value.storage_offset():
        return id(value)
    flags = value.is_conj(), value.is_neg()
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), flags
