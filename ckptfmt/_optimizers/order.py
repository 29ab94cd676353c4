"""Binding optimizers without parameter names by an order that the user supplies."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.parameter_order import saved_name, trained_names
from ckptfmt._model.binding import possible_owners
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._model.errors import RefusedError, UsageError, quote_names
from ckptfmt._model.options import Spelling
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.assumptions import Assumptions

ORDER = "order"


def how_to_bind() -> str:
    """Say how the user can name an optimizer's parameters."""
    return str(
        Spelling(
            command_line="--assume order=FILE takes its parameters' names, one to a line, in the "
            "optimizer's order",
            python="assume={\"order\": ...} takes its parameters' names in the optimizer's order, "
            "or the live model",
        )
    )


def with_order(checkpoint: Checkpoint, assumed: Assumptions) -> Checkpoint:
    """Name the parameters of each optimizer for which an order is assumed.

    The key is "order" for a lone optimizer without names, and "order.NAME" for one of several.
    """
    nameless = [
        name for name, optimizer in checkpoint.optimizers.items() if optimizer.binding != "recorded"
    ]
    for name in nameless:
        order = assumed.get(ORDER if len(nameless) == 1 else f"{ORDER}.{name}")
        if order is None:
            continue
        if (model_order := trained_names(order)) is not None:
            checkpoint = _by_model_order(checkpoint, name, model_order)
        elif isinstance(order, str | os.PathLike):
            checkpoint = _by_names(checkpoint, name, _names_in(order))
        else:
            checkpoint = _by_names(checkpoint, name, list(order))
    return checkpoint


def _names_in(path: str | os.PathLike[str]) -> list[str]:
    """Read names that are one to a line, or as Python or JSON prints a list."""
    from ckptfmt._rules import toml  # Every read comes through this module, and few come here.

    text = toml.read_text(path).strip()
    if text.startswith("[") and text.endswith("]"):
        return [name for _, name in re.findall(r"""(["'])(.*?)\1""", text)]
    return [line.strip() for line in text.splitlines() if line.strip()]


def _by_names(checkpoint: Checkpoint, name: str, parameters: list[str]) -> Checkpoint:
    """Bind an optimizer by names in its order or, if they don't fit as such, in the model's."""
    try:
        return checkpoint.bind(parameters, name)
    except UsageError as error:
        try:
            return _by_model_order(checkpoint, name, parameters)
        except RefusedError:
            raise RefusedError(f"the order doesn't fit: {error.message}") from None


def _by_model_order(checkpoint: Checkpoint, name: str, parameters: list[str]) -> Checkpoint:
    """Bind an optimizer each of whose groups is taken to keep the order of these parameters."""
    optimizer = checkpoint.optimizers[name]
    weights, aliases = checkpoint.weights, checkpoint.aliases
    parameters = [saved_name(parameter, weights) for parameter in parameters]
    if absent := [parameter for parameter in parameters if parameter not in weights]:
        raise RefusedError(f"the model has {quote_names(absent)}, which the checkpoint lacks")
    distinct = dict.fromkeys(aliases.get(parameter, parameter) for parameter in parameters)
    candidates = [(parameter, weights[parameter].shape) for parameter in distinct]
    groups = [group.parameters for group in optimizer.groups] or [optimizer.parameters]
    shapes = [
        [_shape_of(optimizer.slots.get(position, {})) for position in group] for group in groups
    ]
    owners = possible_owners(shapes, [candidates])
    if any(len(possible) != 1 for possible in owners):
        raise RefusedError(
            f"the model's order doesn't settle the groups of optimizer {name!r}; give the names in "
            "the optimizer's own order"
        )
    positions = [position for group in groups for position in group]
    renamed = {
        position: str(possible.pop()) for position, possible in zip(positions, owners, strict=True)
    }
    bound = replace(rename_parameters(optimizer, renamed), binding="inferred")
    return replace(checkpoint, optimizers={**checkpoint.optimizers, name: bound})


def _shape_of(slots: Mapping[str, Any]) -> Shape | None:
    """Return the shape that all of a position's slots share, leaving scalars aside."""
    shapes = {value.shape for value in slots.values() if isinstance(value, Tensor) and value.ndim}
    return shapes.pop() if len(shapes) == 1 else None
