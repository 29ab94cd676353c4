"""Weights that have no memory yet: those of lazy layers, and those on the meta device.

Each gets memory before it is paired, and stays the same object, which an optimizer may hold.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.findings import Caution
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _subclasses, _tensors

# A buffer that is still all of this value has not been initialised.
_UNSET = 113


def _meta_buffers(module: nn.Module) -> list[str]:
    return [name for name, live in module.named_buffers() if live.is_meta]


def _device() -> torch.device:
    device = torch.get_default_device()
    return _tensors.CPU if device.type == "meta" else device


class UnmadeWeights:
    """Gives the modules' weights memory that is still untouched. A lazy one has no elements yet."""

    def __init__(self, modules: Iterable[nn.Module], undo: Undo) -> None:
        self._undo = undo
        self._lazy: set[int] = set()
        self._ways_back: dict[int, Callable[[], None]] = {}
        self._unsaved: list[str] = []
        for module in modules:
            for path, submodule in module.named_modules():
                prefix = f"{path}." if path else ""
                self._make_all(submodule, prefix)
            holders = {name.rpartition(".")[0] for name in _meta_buffers(module)}
            for path in holders:
                self._make_unsaved(module, path)
            self._unsaved += _meta_buffers(module)

    def _make_all(self, module: nn.Module, prefix: str) -> None:
        for name, live in (*module._parameters.items(), *module._buffers.items()):
            if live is None:
                continue
            if torch.nn.parameter.is_lazy(live):
                self._make_lazy(live)
            elif not live.is_meta or not _subclasses.is_ordinary(live):
                continue
            elif hasattr(module, "_hf_hook"):
                raise RefusedError(
                    f"{prefix + name!r} is offloaded by Accelerate, whose copy would come back; "
                    "restore the model before dispatching it"
                )
            elif name not in module._non_persistent_buffers_set:
                self._make_meta(live)

    def _make_unsaved(self, model: nn.Module, path: str) -> None:
        """Have a transformers model work out the buffers that no file has, as when it loads."""
        module = model.get_submodule(path)
        unsaved = {name: live for name, live in module.named_buffers(recurse=False) if live.is_meta}
        # It would also initialise any weight within the module, and that can't be undone.
        tensors = (*module.parameters(), *module.buffers())
        if not unsaved or not all(t.is_meta or id(t) in self._ways_back for t in tensors):
            return
        steps = path.split(".")
        holders = (model.get_submodule(".".join(steps[:end])) for end in range(len(steps), -1, -1))
        initializer: Any = next(
            (each for each in holders if hasattr(each, "all_tied_weights_keys")), None
        )
        if initializer is None:
            return
        self._undo.append(partial(module._buffers.update, unsaved))
        marks = {
            name: torch.full_like(live, _UNSET, device=_device()) for name, live in unsaved.items()
        }
        module._buffers.update({name: mark.clone() for name, mark in marks.items()})
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            initializer._init_weights(module)
        for name, mark in marks.items():
            if torch.equal(module.get_buffer(name), mark):
                module._buffers[name] = unsaved[name]

    def _make_lazy(self, live: Any) -> None:
        cls, data = type(live), live.data

        def way_back() -> None:
            live.data, live.__class__ = data, cls

        live.materialize((0,))
        self._lazy.add(id(live))
        self._note(live, way_back)

    def _make_meta(self, live: torch.Tensor) -> None:
        other = torch.empty_like(live, device=_device())
        if isinstance(live, nn.Parameter):
            other = nn.Parameter(other, live.requires_grad)
        vars(other).update(vars(live))
        swap = partial(torch.utils.swap_tensors, live, other)
        swap()
        self._note(live, swap)

    def _note(self, live: torch.Tensor, way_back: Callable[[], None]) -> None:
        self._ways_back[id(live)] = way_back
        self._undo.append(partial(self._take_back, id(live)))

    def _take_back(self, key: int) -> None:
        if way_back := self._ways_back.pop(key, None):
            way_back()

    def is_lazy(self, live: torch.Tensor) -> bool:
        return id(live) in self._lazy

    def give_shape(self, live: torch.Tensor, shape: tuple[int, ...]) -> None:
        """Give a lazy weight the shape of its value."""
        if self.is_lazy(live):
            live.data = torch.empty(shape, dtype=live.dtype, device=live.device)

    def keep_only(self, filled: Iterable[torch.Tensor], names: dict[int, str]) -> list[Caution]:
        """Leave the weights that get no value as they were, and warn of those without any."""
        unfilled = self._ways_back.keys() - set(map(id, filled))
        on_meta = [name for key, name in names.items() if key in unfilled and key not in self._lazy]
        for key in unfilled:
            self._take_back(key)
        if not (on_meta or self._unsaved):
            return []
        listed = quote_names([*on_meta, *self._unsaved])
        return [Caution(f"{listed}: still on the meta device, since the source has no values")]
