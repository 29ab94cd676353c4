"""What a live torch model, and the shapes of slots, tell of an optimizer's positions."""

import re
from collections.abc import Container, Mapping
from typing import Any

from ckptfmt._model.checkpoint import fits
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor


def trained_names(model: Any) -> list[str] | None:
    """Return a live module's trained parameters in its order; None if it is no module."""
    if not hasattr(model, "named_parameters"):
        return None
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def saved_name(live_name: str, saved_names: Container[str]) -> str:
    """Return a parameter's name in a file, where PEFT leaves out the adapter's name."""
    if live_name in saved_names:
        return live_name
    return re.sub(r"(\.lora_\w+)\.\w+", r"\1", live_name)


def may_belong(slots: Mapping[str, Any], weight: Shape) -> bool:
    """Tell whether one position's slots can be those of a weight with this shape."""
    shapes = [value.shape for value in slots.values() if type(value) is Tensor and value.ndim]
    # Only the row and column factors of Adafactor all have fewer axes than their weight.
    is_factored = any(slot.endswith(("_row", "_col")) for slot in slots)
    if shapes and not is_factored and len(weight) not in map(len, shapes):
        return False
    return all(fits(shape, weight) for shape in shapes)
