"""The JSON documents in a checkpoint's state, such as a model's config."""

import json
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.dtypes import DType
from ckptfmt._model.tensor import Tensor


def parsed(key: Any, value: Any) -> Any:
    """Return what an entry of the state holds, if it is a JSON file or object; or else None."""
    if type(value) is str and value.startswith("{"):
        text: str | bytes = value
    elif type(value) is Tensor and str(key).endswith(".json") and _is_small_file(value):
        text = value.tobytes()
    else:
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_small_file(tensor: Tensor) -> bool:
    return tensor.dtype == DType.UINT8 and tensor.ndim == 1 and tensor.nbytes <= limits.HEADER_BYTES
