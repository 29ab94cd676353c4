"""The settings that weights are written with: their dtype, and a safetensors header's metadata."""

from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType, dtype_named
from ckptfmt._model.errors import RefusedError, UsageError, quote_names
from ckptfmt._model.options import option
from ckptfmt._storage.format import Format
from ckptfmt.converters.safetensors import metadata

LORA = "lora_adapter_metadata"
# torchao lists its tensors here, and has each one's class and dtype under the tensor's name.
SUBCLASSES = "tensor_names"
_NEEDED = (LORA, SUBCLASSES, "_quantization_metadata", "quantization_map", "quantization_config")


def float_dtype(name: Any) -> DType | None:
    """Return the type that the option `dtype` names, or refuse one that is not for floats."""
    if name is None:
        return None
    dtype = dtype_named(name)
    if dtype.kind != "float":
        raise UsageError(
            f"{option('dtype')} rounds to a floating-point type, and {name} is not one"
        )
    return dtype


def lost_metadata(
    checkpoint: Checkpoint, format: Format, *, allow_loss: bool, is_published: bool = False
) -> list[str]:
    """List the metadata that a format has no room for, and refuse if the weights need it.

    What only a manifest holds is not lost to a conversion, but it is to the library that loads a
    published file.
    """
    keys = [key for key in metadata.in_origin(checkpoint.origin) if key != "format"]
    needed = [key for key in keys if key in _NEEDED]
    if format.metadata == "kept" or (format.metadata == "manifest" and not is_published):
        return []
    if needed and not allow_loss:
        raise RefusedError(
            f"the weights need the metadata {quote_names(needed)}, for which a {format.name} file "
            f"has no place; write a .safetensors file, or pass {option('allow_loss', True)}"
        )
    return [f"the metadata {key!r}" for key in (keys if format.metadata is None else needed)]
