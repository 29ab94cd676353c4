"""A live module as the source of a graph's weights and outputs, by its public methods alone."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ckptfmt._model.tensor import Tensor


def is_module(value: Any) -> bool:
    """Tell whether something is a torch module, which has then imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_extra_state(name: str) -> bool:
    """Tell whether an entry of a state dict is a module's own data, and no weight."""
    return name.endswith("_extra_state")


def config_files(module: Any) -> dict[str, Tensor]:
    """Return the configs that a transformers or PEFT model would save beside its weights."""
    texts = {}
    if hasattr(getattr(module, "config", None), "to_json_string"):
        texts["config.json"] = module.config.to_json_string()
    adapters = list(getattr(module, "peft_config", {}).values())
    if len(adapters) == 1:
        texts["adapter_config.json"] = json.dumps(adapters[0].to_dict(), default=str)
    return {name: Tensor(np.frombuffer(text.encode(), np.uint8)) for name, text in texts.items()}


def as_argument(module: Any, value: Any) -> Any:
    """Return a value with its arrays as tensors that a module can take, and change without harm."""
    if type(value) in (list, tuple):
        return type(value)(as_argument(module, item) for item in value)
    if type(value) is dict:
        return {key: as_argument(module, item) for key, item in value.items()}
    if not hasattr(value, "__array__"):
        return value
    floating = (parameter for parameter in module.parameters() if parameter.is_floating_point())
    like = next(floating, None)
    tensor = sys.modules["torch"].as_tensor(value, device=getattr(like, "device", None))
    if like is not None and isinstance(value, np.ndarray) and value.dtype == np.float64:
        tensor = tensor.to(like.dtype)  # NumPy's default, which is rarely a choice.
    return tensor.detach().clone()


def dtype_names(module: Any) -> set[str]:
    """Return the names of the dtypes of a module's parameters."""
    return {str(parameter.dtype).removeprefix("torch.") for parameter in module.parameters()}


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Run a block in evaluation mode, without gradients, and put each layer's mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        with sys.modules["torch"].no_grad():
            module.eval()
            yield
    finally:
        # Parents come first, and `train` is called since some layers merge weights in it.
        for layer, was_training in modes:
            if layer.training != was_training:
                layer.train(was_training)
