"""Running a module's own `load_state_dict` without reading or overwriting more than it looks at.

The state dict gets *blanks*: tensors whose memory is reserved and untouched, and so costs nothing.
A plain copy from a blank into a weight is only noted. Any other use of either makes it real first.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ckptfmt._model.arithmetic import cast
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.undo import Undo
from ckptfmt._reset.widening import widens
from ckptfmt.torch import _sharding, _subclasses, _tensors
from ckptfmt.torch._memory import memory_of
from ckptfmt.torch._tensors import Writes

# What can be asked of a tensor without its values.
_FACTS = frozenset(
    {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_meta", "is_cpu", "is_cuda"}
    | {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "__len__", "__hash__"}
)


@dataclass
class _Blank:
    name: str
    value: Tensor
    tensor: "weakref.ref[torch.Tensor]"
    storage: "weakref.ref[torch.UntypedStorage]"

    def fill(self) -> None:
        if (storage := self.storage()) is not None:
            data = torch.empty(0, dtype=torch.uint8, device=_tensors.CPU).set_(storage)
            self.value._blob.read_into(memory_of(data), 0)


class DeferredCopies(TorchFunctionMode):
    """The context in which a state dict of blanks is loaded.

    Attributes:
        sources: the id() of each live tensor that was set or used → the name of the blank that it
            took as it was, or else None.
    """

    def __init__(self, live_tensors: Iterable[torch.Tensor], undo: Undo) -> None:
        super().__init__()
        self._undo = undo
        # By the memory that they are in, so that a view counts as its tensor.
        self._untouched: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
        self._blanks: dict[object, _Blank] = {}
        self._pending: dict[int, tuple[Tensor, torch.Tensor]] = {}
        self.sources: dict[int, str | None] = {}
        for live in live_tensors:
            self._untouched[_memory_key(live)][id(live)] = live

    def blank(self, name: str, value: Tensor) -> torch.Tensor:
        """Return a tensor that gets this value as soon as anything looks at it."""
        tensor = _tensors.allocate(value)
        references = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self._blanks[_memory_key(tensor)] = _Blank(name, value, *references)
        return tensor

    def defer(self, value: Tensor, live: torch.Tensor) -> None:
        """Note that a live tensor is to get a value."""
        self._pending[id(live)] = value, live

    def finish(self) -> Writes:
        """Fill the blanks that a module has held on to, and return the copies still to be made."""
        for blank in self._blanks.values():
            blank.fill()
        return list(self._pending.values())

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and self._defers(args[0], args[1]):
            return args[0]
        name = getattr(func, "__name__", "")
        if name == "__get__":  # It reads an attribute.
            name = getattr(func.__self__, "__name__", "")
        if name not in _FACTS:
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, torch.Tensor):
                    self._make_real(argument)
        return func(*args, **(kwargs or {}))

    def _defers(self, live: torch.Tensor, given: Any) -> bool:
        if given is live:
            return True
        blank = self._blanks.get(_memory_key(given)) if torch.is_tensor(given) else None
        if blank is None or given.shape != live.shape or blank.tensor() is not given:
            return False
        dtype = _tensors.dtype_of(live)
        if dtype is None or not _tensors.is_dense(live):
            return False
        if id(live) not in self._untouched.get(_memory_key(live), ()):
            return False
        if dtype != blank.value.dtype and not widens(blank.value.dtype, dtype):
            return False
        self.defer(cast(blank.value, dtype), live)
        self.sources[id(live)] = blank.name
        return True

    def _make_real(self, tensor: torch.Tensor) -> None:
        for part in _subclasses.parts_of(tensor).values():
            key = _memory_key(part)
            if blank := self._blanks.pop(key, None):
                blank.fill()
            for live in self._untouched.pop(key, {}).values():
                self._undo.append(partial(_put_back, live, live.detach().clone()))
                self.sources.setdefault(id(live), None)
                if write := self._pending.pop(id(live), None):
                    _tensors.assign(live, _tensors.read(write[0]))


def _memory_key(tensor: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(tensor) or not torch._C._has_storage(tensor):
        return "tensor", id(tensor)
    return tensor.untyped_storage()._cdata


def _put_back(live: torch.Tensor, old: torch.Tensor) -> None:
    if not _sharding.is_sharded(live) and (live.shape, live.dtype) != (old.shape, old.dtype):
        live.data = old
    elif _tensors.is_dense(live):
        _tensors.assign(live, old)
    else:
        with torch.no_grad():
            live.copy_(old)
