"""Gradients that no update has used yet."""

from functools import partial
from typing import Any

import torch

from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _tensors
from ckptfmt.torch._tensors import Writes

# Where a checkpoint's state has the gradients of the weights that are in no optimizer.
KEY = "pending_gradients"


def load(holder: torch.Tensor, value: Any, writes: Writes, undo: Undo) -> None:
    """Give a tensor its saved gradient, which is dense, sparse or None."""
    gradient, device = holder.grad, holder.device
    undo.append(partial(setattr, holder, "grad", gradient))
    if value is None:
        holder.grad = None
    elif type(value) is not Tensor:
        holder.grad = _tensors.from_tree(value, (KEY,), device, default_device=device)
    elif gradient is not None and _tensors.can_hold(gradient, value):
        writes.append((value, gradient))  # DDP may have made the gradient a view of its bucket.
    else:
        gradient = _tensors.allocate_like(value, holder, device)
        _tensors.fill_new([(value, gradient)])
        holder.grad = gradient
