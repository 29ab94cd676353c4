"""The names that torch's pickles use for tensors and their parts."""

from typing import Any

from ckptfmt._model.dtypes import DType
from ckptfmt._model.records import Global, Record
from ckptfmt._model.strides import Shape, c_strides
from ckptfmt._model.tensor import Tensor

FORMAT_NAME = "torch"

# Members of an archive.
PICKLE = "data.pkl"
BYTE_ORDER = "byteorder"
MANIFEST = "ckptfmt.json"
STORAGE_FOLDER = "data/"

# The tags of a tensor.
PARAMETER = "parameter"
REQUIRES_GRAD = "requires_grad"

# How protocol 2 spells bytes.
ENCODE = Global("_codecs", "encode")

REBUILD_V1 = Global("torch._utils", "_rebuild_tensor")
REBUILD_V2 = Global("torch._utils", "_rebuild_tensor_v2")
REBUILD_V3 = Global("torch._utils", "_rebuild_tensor_v3")
REBUILD_PARAMETER = Global("torch._utils", "_rebuild_parameter")
REBUILD_QUANTIZED = Global("torch._utils", "_rebuild_qtensor")
SCRIPT_OBJECT = Global("torch", "ScriptObject")
# Before torch 1.0, these were pickled as ordinary objects.
OLD_VARIABLES = (
    Global("torch.nn.parameter", "Parameter"),
    Global("torch.autograd.variable", "Variable"),
)
META = Global("torch._utils", "_rebuild_meta_tensor_no_storage")

# Records of these two wrap a tensor, their first argument, that has attributes or a subclass.
PARAMETER_WITH_STATE = Global("torch._utils", "_rebuild_parameter_with_state")
FROM_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")

UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
STORAGES = {
    DType.BOOL: Global("torch", "BoolStorage"),
    DType.INT8: Global("torch", "CharStorage"),
    DType.INT16: Global("torch", "ShortStorage"),
    DType.INT32: Global("torch", "IntStorage"),
    DType.INT64: Global("torch", "LongStorage"),
    DType.UINT8: Global("torch", "ByteStorage"),
    DType.BFLOAT16: Global("torch", "BFloat16Storage"),
    DType.FLOAT16: Global("torch", "HalfStorage"),
    DType.FLOAT32: Global("torch", "FloatStorage"),
    DType.FLOAT64: Global("torch", "DoubleStorage"),
    DType.COMPLEX64: Global("torch", "ComplexFloatStorage"),
    DType.COMPLEX128: Global("torch", "ComplexDoubleStorage"),
}
SUB_BYTE_STORAGES = (Global("torch", "QUInt4x2Storage"), Global("torch", "QUInt2x4Storage"))
STORAGE_ELEMENTS = {
    **{storage: dtype for dtype, storage in STORAGES.items()},
    UNTYPED_STORAGE: DType.UINT8,
    Global("torch", "QInt8Storage"): DType.INT8,
    Global("torch", "QInt32Storage"): DType.INT32,
    Global("torch", "QUInt8Storage"): DType.UINT8,
    **dict.fromkeys(SUB_BYTE_STORAGES, DType.UINT8),
}

# One element of this type is two of DType.FLOAT4_E2M1FN, along the last axis.
FLOAT4_PAIR = "float4_e2m1fn_x2"
DTYPE_NAMES = {dtype: dtype.value for dtype in DType if dtype.bits >= 8}
DTYPE_NAMES[DType.FLOAT4_E2M1FN] = FLOAT4_PAIR
DTYPES = {Global("torch", name): dtype for dtype, name in DTYPE_NAMES.items()}


def storage_contents(value: Any) -> Tensor | None:
    """Return a storage's elements, or None for any other value.

    A storage is a record of its class, whose one argument is a tensor of its elements.
    """
    if type(value) is not Record or len(value.args) != 1 or type(value.cls) is not Global:
        return None
    [contents] = value.args
    if type(contents) is Tensor and contents.dtype == STORAGE_ELEMENTS.get(value.cls):
        return contents
    return None


def check_view(offset: Any, strides: Any) -> None:
    """Raise ValueError unless these can be the offset and the strides of a view of a storage."""
    if not all(type(number) is int and number >= 0 for number in (offset, *strides)):
        raise ValueError("it has a negative offset or stride")


def contiguous_strides(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor. torch counts an empty axis as of length one."""
    return c_strides(tuple(max(length, 1) for length in shape))


def is_quantized(value: Any) -> bool:
    return type(value) is Record and value.cls == REBUILD_QUANTIZED


def tensor_in(value: Any) -> Tensor | None:
    """Return the tensor that a value is or wraps, or None."""
    if type(value) is Record and value.cls in (PARAMETER_WITH_STATE, FROM_TYPE) and value.args:
        value = value.args[0]
    return value if type(value) is Tensor else None
