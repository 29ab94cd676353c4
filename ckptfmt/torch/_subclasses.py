"""Subclasses of torch's tensor, as the plain tensors that have their values.

A *wrapper*, such as torchao's, has no memory of its own. Any other subclass only adds methods.
"""

from typing import Any

import torch

from ckptfmt._frameworks.torch.subclasses import TRANSPARENT
from ckptfmt.torch._sharding import is_sharded


def is_ordinary(value: Any) -> bool:
    return type(value) is torch.Tensor or type(value) is torch.nn.Parameter


def is_wrapper_class(cls: type) -> bool:
    """Tell whether a class takes over all operations on its tensors."""
    return issubclass(cls, torch.Tensor) and any(
        "__torch_dispatch__" in vars(base) for base in cls.__mro__ if base not in torch.Tensor.mro()
    )


def is_wrapper(value: Any) -> bool:
    """Tell whether a value is a tensor whose values are in tensors among its attributes."""
    if not isinstance(value, torch.Tensor) or is_ordinary(value) or is_sharded(value):
        return False
    return is_wrapper_class(type(value)) and not value.is_nested and bool(_inner_names(value))


def _inner_names(wrapper: Any) -> list[str]:
    if hasattr(wrapper, "__tensor_flatten__"):
        return list(wrapper.__tensor_flatten__()[0])
    return [name for name, value in vars(wrapper).items() if isinstance(value, torch.Tensor)]


def parts_of(live: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the tensors that have a tensor's values, each under the suffix that its name gets.

    The names are those that the tensor's parts have when they are read from a torch file.
    """
    if not is_wrapper(live):
        return {"": live}
    if name := TRANSPARENT.get(type(live).__name__):
        return parts_of(getattr(live, name))
    return {
        f".{name}{suffix}": part
        for name in _inner_names(live)
        for suffix, part in parts_of(getattr(live, name)).items()
    }


def plain_view(live: torch.Tensor) -> torch.Tensor:
    """Return a tensor's memory without the methods that its subclass adds."""
    if is_ordinary(live) or is_wrapper_class(type(live)):
        return live
    with torch._C.DisableTorchFunctionSubclass():
        return live.detach().as_subclass(torch.Tensor)
