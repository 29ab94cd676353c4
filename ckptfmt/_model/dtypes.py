"""The one table of element types."""

import re
from enum import StrEnum
from functools import cache
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ckptfmt._model.errors import UsageError

Array = NDArray[Any]


class DType(StrEnum):
    """An element type. It equals its name, which is NumPy's or ml_dtypes' name for it."""

    bits: int
    kind: str
    in_numpy: bool

    def __new__(cls, name: str, bits: int = 0, kind: str = "", in_numpy: bool = True) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.bits, member.kind, member.in_numpy = bits, kind, in_numpy
        return member

    BOOL = "bool", 8, "bool"
    INT2 = "int2", 2, "int", False
    INT4 = "int4", 4, "int", False
    INT8 = "int8", 8, "int"
    INT16 = "int16", 16, "int"
    INT32 = "int32", 32, "int"
    INT64 = "int64", 64, "int"
    UINT2 = "uint2", 2, "int", False
    UINT4 = "uint4", 4, "int", False
    UINT8 = "uint8", 8, "int"
    UINT16 = "uint16", 16, "int"
    UINT32 = "uint32", 32, "int"
    UINT64 = "uint64", 64, "int"
    FLOAT4_E2M1FN = "float4_e2m1fn", 4, "float", False
    FLOAT8_E4M3FN = "float8_e4m3fn", 8, "float", False
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", 8, "float", False
    FLOAT8_E5M2 = "float8_e5m2", 8, "float", False
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", 8, "float", False
    FLOAT8_E8M0FNU = "float8_e8m0fnu", 8, "float", False
    BFLOAT16 = "bfloat16", 16, "float", False
    FLOAT16 = "float16", 16, "float"
    FLOAT32 = "float32", 32, "float"
    FLOAT64 = "float64", 64, "float"
    COMPLEX64 = "complex64", 64, "complex"
    COMPLEX128 = "complex128", 128, "complex"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def inexact(self) -> bool:
        """Whether a gradient can have this type."""
        return self.kind in ("float", "complex")

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Return the size of a tensor of this type, with elements narrower than a byte packed."""
        return (prod(shape) * self.bits + 7) // 8

    def numpy(self) -> np.dtype[Any]:
        """Return the little-endian NumPy type, which gives narrow elements a byte each."""
        return _to_numpy(self)


BY_NAME = {dtype.value: dtype for dtype in DType}


_NICKNAMES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64"}
_SHORT_KINDS = {
    "f": "float",
    "fp": "float",
    "bf": "bfloat",
    "i": "int",
    "u": "uint",
    "c": "complex",
}


def dtype_named(name: Any) -> DType:
    """Return a dtype by any usual spelling: "float16", "fp16", "F16" or "torch.float16"."""
    text = str(getattr(name, "__name__", name)).strip().lower().rpartition(".")[2]
    if short := re.fullmatch(r"(fp?|bf|i|u|c)(\d.*)", text):
        text = _SHORT_KINDS[short[1]] + short[2]
    # safetensors leaves the suffix off where one type is meant.
    for spelling in (_NICKNAMES.get(text, text), f"{text}fn"):
        if spelling in BY_NAME:
            return BY_NAME[spelling]
    raise UsageError(f"there is no dtype {name!r}; there are {', '.join(BY_NAME)}")


@cache
def _to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype.in_numpy:
        return np.dtype(dtype.value).newbyteorder("<")
    import ml_dtypes

    extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.value))
    return extension


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """Return the dtype that a NumPy type stands for in either byte order, if there is one."""
    return BY_NAME.get(dtype.name)


def pack_bits(elements: Array, bits: int) -> Array:
    """Pack elements that have a byte each, the first into the lowest bits."""
    per_byte = 8 // bits
    codes = elements.reshape(-1).view(np.uint8)
    packed = np.zeros(-(-codes.size // per_byte), np.uint8)
    for position in range(per_byte):
        lane = codes[position::per_byte]
        packed[: lane.size] |= (lane & (2**bits - 1)) << (position * bits)
    return packed


def unpack_bits(packed: Array, bits: int) -> Array:
    """Give each packed element a byte, the padding at the end included."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.ravel((packed[:, None] >> shifts) & (2**bits - 1))
