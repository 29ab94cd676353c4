"""Gradients that no update has used yet."""

from functools import partial
from typing import Any

import torch

from ckptfmt._live.undo import Undo
from ckptfmt._model.tensor import Tensor
from ckptfmt.torch import _tensors
from ckptfmt.torch._tensors import Writes

# Where the state has those of the weights that no optimizer's slots cover.
KEY = "pending_gradients"


def load(holder: torch.Tensor, value: Any, writes: Writes, undo: Undo) -> None:
    """`value` is a saved gradient, dense or sparse, or None."""
    old = holder.grad
    undo.append(partial(setattr, holder, "grad", old))
    if type(value) is not Tensor:
        holder.grad = _tensors.from_tree(value, (KEY,), holder.device)
    elif old is not None and _tensors.can_hold(old, value):
        writes.append((value, old))  # DDP may have made the gradient a view of its bucket.
    else:
        holder.grad = _tensors.read_like(value, holder)
