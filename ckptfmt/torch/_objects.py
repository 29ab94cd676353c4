"""torch's own kinds of values that are passed by keyword, and how each is refilled."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ckptfmt._live import configs
from ckptfmt._live.filler import Filler, check_fit, set_state
from ckptfmt._live.generators import Accessors
from ckptfmt._live.objects import ObjectKinds
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _rng, _tensors, _wrappers
from ckptfmt.torch._loader import ResumableLoader
from ckptfmt.torch._pipeline import generator_states, has_position, set_generator_states


class _TorchKinds(ObjectKinds):
    def accessors(self, value: Any) -> Accessors | None:
        if isinstance(value, DataLoader):
            return _loader_accessors(value)
        return super().accessors(value) or _rng.accessors(value)

    def is_array(self, value: Any) -> bool:
        return super().is_array(value) or _tensors.is_dense(value)

    def can_fill(self, value: Any) -> bool:
        return super().can_fill(value) or configs.is_refillable(value)

    def same_values(self, first: Any, second: Any) -> bool:
        return _tensors.same_values(first, second)


KINDS = _TorchKinds()


def _loader_accessors(loader: Any) -> Accessors:
    """Return accessors for a loader's position, if it has one, and the generators within it."""

    def get_state() -> dict[str, Any]:
        position = loader.state_dict() if has_position(loader) else {}
        return {**position, **generator_states(loader)}

    def put_state(state: dict[str, Any]) -> None:
        if has_position(loader):
            loader.load_state_dict(state)
            # This makes torchdata build its iterator now, and draw the seed for it before the
            # generators are restored, not after.
            loader.state_dict()
        set_generator_states(loader, state)

    return get_state, put_state


def set_sharded_state(accessors: Accessors, state: Any, undo: Undo) -> None:
    """Set an object's state, with its tensors sharded wherever the present ones are."""
    get_state, put_state = accessors
    present = get_state()
    set_state((lambda: present, put_state), _tensors.sharded_like(present, state), undo)


class TorchFiller(Filler):
    """Also refills tensors, which may share their memory with each other or with a weight."""

    def __init__(self, weights: Iterable[tuple[torch.Tensor, Tensor]], undo: Undo) -> None:
        """Take each live weight with the value that it is about to get."""
        super().__init__(KINDS, undo)
        self._values: dict[object, Tensor | torch.Tensor] = {
            _tensors.alias_key(live): value for live, value in weights
        }

    def merged(self, live: Any, state: Any) -> Any:
        if _tensors.is_dense(live) and _tensors.is_dense(state):
            return self._tensor(live, state)
        return super().merged(live, state)

    def load(self, live: Any, accessors: Accessors, state: Any) -> None:
        if _wrappers.is_optimizer(live):
            with _wrappers.keeping_identity(live, self.undo):
                set_sharded_state(accessors, state, self.undo)
            _wrappers.warn_of_casts(live, state)
            return
        if isinstance(live, ResumableLoader):  # Its state dict can't hold the running iterator.
            self.undo.append(partial(vars(live).update, dict(vars(live))))
        set_sharded_state(accessors, state, self.undo)

    def _tensor(self, live: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        check_fit(live, state)
        earlier = self._values.setdefault(_tensors.alias_key(live), state)
        if earlier is not state:
            earlier = _tensors.read(earlier) if isinstance(earlier, Tensor) else earlier
            return live if _tensors.same_values(earlier, state) else state
        self.undo.append(partial(_tensors.assign, live, live.detach().clone()))
        _tensors.assign(live, state)
        return live
