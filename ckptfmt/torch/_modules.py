"""A module's tensors, under the names that it would have without wrappers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptfmt._frameworks.torch.survey import longest_prefix
from ckptfmt.torch._subclasses import is_wrapper, parts_of
from ckptfmt.torch._tensors import is_dense

_WRAPPERS = (nn.DataParallel, DistributedDataParallel, torch.optim.swa_utils.AveragedModel)


class LiveModule:
    """One module's state dict.

    Attributes:
        live: the module.
        entries: name → each entry.
        tensors: name → dense tensor: a parameter, a buffer, a part of one, or a derived tensor.
        subclassed: name → a parameter or buffer whose values are in parts.
        quantization: the tensors that bitsandbytes saves beside a layer's weight.
        derived: the other tensors that a hook has added, which only a hook can load.
        others: name → any other entry, such as extra state.
    """

    def __init__(self, module: nn.Module) -> None:
        self.live = module
        self._wrappers = _find_wrappers(module)
        state_dict = module.state_dict(keep_vars=True)
        self._metadata = getattr(state_dict, "_metadata", None) or {}
        self._keys = {self.name(key): key for key in state_dict}
        self.entries = {name: state_dict[key] for name, key in self._keys.items()}
        self._kinds = dict.fromkeys(map(id, module.buffers()), "buffer")
        self._kinds |= dict.fromkeys(map(id, module.parameters()), "parameter")
        self._holders: dict[int, torch.Tensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.subclassed: dict[str, torch.Tensor] = {}
        self.others: dict[str, Any] = {}
        for name, value in self.entries.items():
            if is_dense(value):
                self.tensors[name] = value
            elif is_wrapper(value) and id(value) in self._kinds:
                self._add_parts(name, value)
            else:
                self.others[name] = value
        added = {name for name, tensor in self.tensors.items() if self.kind(tensor) is None}
        self.quantization = added & self._within_bitsandbytes(added)
        self.derived = added - self.quantization

    def _add_parts(self, name: str, wrapper: torch.Tensor) -> None:
        self.subclassed[name] = wrapper
        for suffix, part in parts_of(wrapper).items():
            self.tensors[name + suffix] = part
            self._holders[id(part)] = wrapper

    def _within_bitsandbytes(self, names: set[str]) -> set[str]:
        if not names:
            return set()
        prefixes = {
            self.name(f"{path}.") if path else ""
            for path, layer in self.live.named_modules(remove_duplicate=False)
            if any(cls.__module__.startswith("bitsandbytes.") for cls in type(layer).__mro__)
        }
        return {name for name in names if longest_prefix(name, prefixes) is not None}

    def holder(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the parameter or buffer that a tensor is a part of, or else the tensor."""
        return self._holders.get(id(tensor), tensor)

    def kind(self, tensor: torch.Tensor) -> str | None:
        """Return "parameter" or "buffer"; None for a tensor that a hook has added."""
        return self._kinds.get(id(self.holder(tensor)))

    def places(self) -> dict[str, torch.Tensor]:
        """Return the parameters and buffers that torch's own loading copies into."""
        return {name: live for name, live in self.tensors.items() if id(live) in self._kinds}

    def shapes(self) -> dict[str, torch.Size]:
        """Return the shape of each tensor but the scalars, such as an average's count."""
        return {name: tensor.shape for name, tensor in self.tensors.items() if tensor.ndim}

    def name(self, key: str) -> str:
        """Return the name for a key of the state dict."""
        return _without_wrappers(key, self._wrappers)

    def key(self, name: str) -> str:
        """Return the key that a name has in the state dict, or would have."""
        if name in self._keys:
            return self._keys[name]
        key = ""
        for part in name.split("."):
            while key in self._wrappers:
                key += f"{self._wrappers[key]}."
            key += f"{part}."
        return key[:-1]

    def versions(self) -> dict[str, Any]:
        """Return the state dict's `_metadata`: each submodule's path → its version and the like."""
        return {self.name(path): facts for path, facts in self._metadata.items()}

    def metadata(self, versions: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `_metadata` of a state dict with these versions."""
        known = (path for path in self._metadata if self.name(path) in versions)
        metadata = {path: dict(versions[self.name(path)]) for path in known}
        for facts in metadata.values():  # It is left behind by `load_state_dict(assign=True)`.
            facts.pop("assign_to_params_buffers", None)
        return metadata

    def treat_as_state(self, name: str) -> None:
        """Move a tensor that is no weight to `others`."""
        self.others[name] = self.tensors.pop(name)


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
