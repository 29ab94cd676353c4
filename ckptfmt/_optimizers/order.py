"""Binding unbound optimizers by an order that the user supplies."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.binding import possible_owners
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._model.errors import RefusedError, UsageError, quote_names
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.assumptions import Assumptions

HOW_TO_BIND = (
    "--assume order=FILE takes its parameters' names, one to a line, in the optimizer's order; "
    'in Python, assume={"order": ...} takes such a list, or the live model'
)


def with_order(checkpoint: Checkpoint, assumed: Assumptions) -> Checkpoint:
    """The key is "order" for a lone optimizer, and "order.NAME" for one of several."""
    nameless = [name for name, own in checkpoint.optimizers.items() if own.binding != "recorded"]
    for name in nameless:
        given = assumed.get("order" if len(nameless) == 1 else f"order.{name}")
        if hasattr(given, "named_parameters"):
            names = [own for own, tensor in given.named_parameters() if tensor.requires_grad]
            checkpoint = _by_model_order(checkpoint, name, names)
        elif given is not None:
            names = _names_in(given) if isinstance(given, str | os.PathLike) else list(given)
            try:
                checkpoint = checkpoint.bind(names, name)
            except UsageError as error:
                # Names that don't fit as the optimizer's order may be in the model's.
                try:
                    checkpoint = _by_model_order(checkpoint, name, names)
                except RefusedError:
                    raise RefusedError(f"the order doesn't fit: {error.message}") from None
    return checkpoint


def _names_in(path: str | os.PathLike[str]) -> list[str]:
    """One to a line, or as Python or JSON prints a list."""
    from ckptfmt._rules import toml

    text = toml.read_text(path).strip()
    if text.startswith("[") and text.endswith("]"):
        return [name for _, name in re.findall(r"""(["'])(.*?)\1""", text)]
    return [line.strip() for line in text.splitlines() if line.strip()]


def _by_model_order(checkpoint: Checkpoint, name: str, parameters: list[str]) -> Checkpoint:
    optimizer = checkpoint.optimizers[name]
    weights, aliases = checkpoint.weights, checkpoint.aliases
    # PEFT saves "lora_A.default.weight" without the adapter's name.
    parameters = [
        own if own in weights else re.sub(r"(\.lora_\w+)\.\w+", r"\1", own) for own in parameters
    ]
    if absent := [own for own in parameters if own not in weights]:
        raise RefusedError(f"the model has {quote_names(absent)}, which the checkpoint lacks")
    ordered = dict.fromkeys(aliases.get(own, own) for own in parameters)
    groups = [group.parameters for group in optimizer.groups] or [optimizer.parameters]
    shapes = [[_shape_of(optimizer.slots.get(own, {})) for own in group] for group in groups]
    owners = possible_owners(shapes, [[(own, weights[own].shape) for own in ordered]])
    if any(len(own) != 1 for own in owners):
        raise RefusedError(
            f"the model's order doesn't settle the groups of optimizer {name!r}; give the names in "
            "the optimizer's own order"
        )
    positions = [own for group in groups for own in group]
    renamed = {position: str(own.pop()) for position, own in zip(positions, owners, strict=True)}
    bound = replace(rename_parameters(optimizer, renamed), binding="inferred")
    return replace(checkpoint, optimizers={**checkpoint.optimizers, name: bound})


def _shape_of(slots: Mapping[str, Any]) -> Shape | None:
    shapes = {value.shape for value in slots.values() if isinstance(value, Tensor) and value.ndim}
    return shapes.pop() if len(shapes) == 1 else None
