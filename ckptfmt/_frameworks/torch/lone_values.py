"""Torch files that hold one value alone, as a trainer's folder has for each of its objects."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._frameworks.torch.algorithms import TORCH
from ckptfmt._frameworks.torch.layout import BARE_VALUE
from ckptfmt._frameworks.torch.vocabulary import FORMAT_NAME
from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.variant import Variant

_OPTIMIZER_NAME = "main"


def has_state_dict(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer is torch's, and has the groups that its state dict needs."""
    return Variant.of(optimizer).framework == TORCH.name and bool(optimizer.groups)


def file_of_value(value: Any) -> Checkpoint:
    """Return the checkpoint whose torch file loads as this value."""
    origin = Origin(FORMAT_NAME, {"root": {"part": "state"}})
    return Checkpoint(state={BARE_VALUE: value}, origin=origin)


def file_of_optimizer(optimizer: Optimizer, layout: Mapping[str, Any]) -> Checkpoint:
    """Return the checkpoint whose torch file loads as this optimizer's state dict."""
    root = {**layout, "part": "optimizer", "name": _OPTIMIZER_NAME}
    origin = Origin(FORMAT_NAME, {"root": root})
    return Checkpoint(optimizers={_OPTIMIZER_NAME: optimizer}, origin=origin)


def optimizer_in(file: Checkpoint) -> tuple[Optimizer, dict[str, Any]] | None:
    """Return what `file_of_optimizer` was given, or None if the file has other optimizers."""
    if file.optimizers.keys() != {_OPTIMIZER_NAME}:
        return None
    return file.optimizers[_OPTIMIZER_NAME], layout_of(file, FORMAT_NAME).get("root", {})
