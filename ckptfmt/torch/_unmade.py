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


class UnmadeWeights:
    """Gives the modules' weights memory that is still untouched. A lazy one has no elements yet."""

    def __init__(self, modules: Iterable[nn.Module], undo: Undo) -> None:
        self._undo = undo
        self._lazy: set[int] = set()
        self._ways_back: dict[int, Callable[[], None]] = {}
        self._unsaved: list[str] = []
        for module in modules:
            for path, submodule in module.named_modules():
                self._make_all(submodule, f"{path}." if path else "")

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
            elif name in module._non_persistent_buffers_set:
                self._unsaved.append(prefix + name)
            else:
                self._make_meta(live)

    def _make_lazy(self, live: Any) -> None:
        cls, data = type(live), live.data

        def way_back() -> None:
            live.data, live.__class__ = data, cls

        live.materialize((0,))
        self._lazy.add(id(live))
        self._note(live, way_back)

    def _make_meta(self, live: torch.Tensor) -> None:
        device = torch.get_default_device()
        other = torch.empty_like(live, device=_tensors.CPU if device.type == "meta" else device)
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
