"""A module's tensors, under the names that it would have without wrappers."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptfmt.torch._tensors import is_dense

_WRAPPERS = (nn.DataParallel, DistributedDataParallel, torch.optim.swa_utils.AveragedModel)


class LiveModule:
    """One module's state dict.

    Attributes:
        live: the module.
        entries: name → each entry.
        tensors: name → dense tensor. Most are parameters and buffers, but a hook may derive one.
        others: name → any other entry, such as extra state.
    """

    def __init__(self, module: nn.Module) -> None:
        self.live = module
        self._wrappers = wrappers = _find_wrappers(module)
        state_dict = module.state_dict(keep_vars=True)
        self._metadata = getattr(state_dict, "_metadata", None)
        self._keys = {_without_wrappers(key, wrappers): key for key in state_dict}
        self.entries = entries = {name: state_dict[key] for name, key in self._keys.items()}
        self.tensors = {name: value for name, value in entries.items() if is_dense(value)}
        self.others = {name: value for name, value in entries.items() if name not in self.tensors}
        self._parameters = {id(parameter) for parameter in module.parameters()}
        self._buffers = {id(buffer) for buffer in module.buffers()}

    def kind(self, tensor: torch.Tensor) -> str | None:
        """Return "parameter" or "buffer"; None for a derived tensor, which only `load` can set."""
        if id(tensor) in self._parameters:
            return "parameter"
        return "buffer" if id(tensor) in self._buffers else None

    def shapes(self) -> dict[str, torch.Size]:
        """Return the shape of each tensor but the scalars, such as an average's count."""
        return {name: tensor.shape for name, tensor in self.tensors.items() if tensor.ndim}

    def versions(self) -> dict[str, Any]:
        """Return the state dict's `_metadata`: each submodule's path → its version and the like."""
        return {
            _without_wrappers(path, self._wrappers): facts
            for path, facts in (self._metadata or {}).items()
        }

    def treat_as_state(self, name: str) -> None:
        """Move a tensor that is no weight to `others`."""
        self.others[name] = self.tensors.pop(name)

    def load(self, entries: Mapping[str, Any]) -> None:
        """Set some entries by way of the module's `load_state_dict`."""
        state_dict: Any = OrderedDict(self.live.state_dict())
        state_dict.update({self._keys[name]: value for name, value in entries.items()})
        state_dict._metadata = self._metadata
        self.live.load_state_dict(state_dict)


def unwrapped(model: Any) -> Any:
    """Return the model within any wrappers, such as DataParallel and torch.compile's."""
    while isinstance(model, nn.Module) and (inner := _find_wrappers(model).get("")):
        model = getattr(model, inner)
    return model


def _find_wrappers(module: nn.Module) -> dict[str, str]:
    """Return each wrapper's key prefix → its name for what it wraps.

    They are known by their class, since a user's layer may be called "module" too.
    """
    wrappers = {}
    for path, submodule in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(submodule, _WRAPPERS):
            wrappers[prefix] = "module"
        elif "_orig_mod" in submodule._modules:  # It is from torch.compile.
            wrappers[prefix] = "_orig_mod"
    return wrappers


def _without_wrappers(key: str, wrappers: Mapping[str, str]) -> str:
    if not wrappers:
        return key
    kept, prefix = [], ""
    for part in key.split("."):
        if wrappers.get(prefix) != part:
            kept.append(part)
        prefix += f"{part}."
    return ".".join(kept)
