"""A module's tensors, under the names that it would have without wrappers."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptfmt.torch._tensors import is_dense


class LiveModule:
    """One module's state dict.

    Attributes:
        tensors: name → tensor. Most are the module's own, but a hook may derive one.
        others: name → any other entry, such as extra state.
    """

    def __init__(self, module: nn.Module) -> None:
        self.live = module
        wrappers = {f"{path}.".lstrip("."): inner for path, inner in _wrappers(module)}
        saved = module.state_dict(keep_vars=True)
        self._metadata = getattr(saved, "_metadata", None)
        self._keys = {_unwrapped(key, wrappers): key for key in saved}
        entries = {name: saved[key] for name, key in self._keys.items()}
        self.tensors = {name: value for name, value in entries.items() if is_dense(value)}
        self.others = {name: v for name, v in entries.items() if name not in self.tensors}
        self._parameters = {id(parameter) for parameter in module.parameters()}
        self._buffers = {id(buffer) for buffer in module.buffers()}

    def kind(self, tensor: torch.Tensor) -> str | None:
        """None for a derived tensor, which only `load` can set."""
        if id(tensor) in self._parameters:
            return "parameter"
        return "buffer" if id(tensor) in self._buffers else None

    def load(self, entries: Mapping[str, Any]) -> None:
        """Set entries by way of the module's own loading code."""
        whole: Any = OrderedDict(self.live.state_dict())
        whole.update({self._keys[name]: value for name, value in entries.items()})
        whole._metadata = self._metadata
        self.live.load_state_dict(whole)


def _wrappers(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Each wrapper's path, and its name for what it wraps. A "module" of the user's stays."""
    for path, inner in module.named_modules(remove_duplicate=False):
        if isinstance(
            inner, nn.DataParallel | DistributedDataParallel | torch.optim.swa_utils.AveragedModel
        ):
            yield path, "module"
        elif "_orig_mod" in inner._modules:
            yield path, "_orig_mod"


def _unwrapped(key: str, wrappers: Mapping[str, str]) -> str:
    kept, path = [], ""
    for part in key.split(".") if wrappers else [key]:
        kept += [part] * (wrappers.get(path) != part)
        path += f"{part}."
    return ".".join(kept)
