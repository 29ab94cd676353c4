"""Which weights may have gone into a tensor that looks like a constant."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from ckptfmt._frameworks.exported import (
    is_for_pretraining,
    is_head,
    is_norm_layer,
    is_obsolete_buffer,
)
from ckptfmt._frameworks.torch.layers import is_bookkeeping, module_of
from ckptfmt._match.graph.recipes import Clue, Weights, identities_read
from ckptfmt._match.graph.reductions import may_be_of_any_weight, reduced_into
from ckptfmt._match.graph.structure import has_role
from ckptfmt._match.graph.verdicts import Choice
from ckptfmt._model.arithmetic import is_uniform
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.regularity import (
    first_element,
    is_band_mask,
    is_fill,
    is_table,
)
from ckptfmt._model.tensor import Tensor


class Origins:
    """The source's weights, sorted by the kinds of constant that they could have become."""

    def __init__(self, graph: Graph, weights: Weights, choices: Mapping[str, Choice]) -> None:
        self._graph, self._weights = graph, weights
        recipes = (recipe for choice in choices.values() for recipe in choice.recipes)
        read = identities_read(recipes, weights)
        self._unread = [
            name
            for name, tensor in weights.items()
            if tensor._identity not in read and not is_bookkeeping(name)
        ]
        # A model may compute anything from these, unlike from the weights of a known layer.
        self._gates = {
            source
            for name, choice in choices.items()
            if any(use.is_gate for use in graph.places[name].uses)
            and choice.recipe.evidence.clue is not Clue.NODE_NAME
            for source in choice.recipe.sources
        }
        self._homes: dict[str, list[Place]] = defaultdict(list)
        for name, choice in choices.items():
            for source in choice.recipe.sources:
                self._homes[source].append(graph.places[name])

    def of(self, name: str, place: Place, is_shared: bool, is_original: bool) -> list[str] | None:
        """Return the weights that must keep their values for a place to keep its own.

        Args:
            is_shared: whether the place is one use of a tensor that has others.

        Returns:
            None if the place may owe something to any weight.
        """
        tensor = place.tensor
        if place.kind == "weight":
            return self._of_named(name, place) if is_original else None
        if not tensor.dtype.inexact:
            return self._of_indices(place)
        if may_be_of_any_weight(place, self._graph):
            return None
        if is_fill(tensor):
            is_guess = not is_original and place.kind != "constant"
            if is_guess and any(weight.size == tensor.size for weight in self._weights.values()):
                return None
            # Values that differ can make a fill too, as saturated gates do.
            unread = [each for each in self._unread if self._may_fill(each, place)]
            fills = self._of_fill(place, is_shared)
            return list(place.folded_from) or [*unread, *fills, *self._reduced_into(place)]
        if not place.folded_from and is_table(tensor):
            return self._of_table(place)
        return [] if place.kind == "constant" else None

    def of_scalar(self, scalar: Place) -> list[str] | None:
        """Return the weights that a folded scalar depends on, or None if that may be any."""
        if may_be_of_any_weight(scalar, self._graph) or not is_fill(scalar.tensor):
            return None
        return self._reduced_into(scalar)

    def _reduced_into(self, place: Place) -> list[str]:
        if place.kind != "derived":
            return []
        return reduced_into(place, self._graph, self._homes, self._weights)

    def _of_named(self, name: str, place: Place) -> list[str] | None:
        """Judge a tensor that seems to have a weight's name, though the source lacks it."""
        if not self._graph.is_optimized or name in self._weights:
            return None
        # The dynamo exporter names the buffers that no checkpoint has, like any others.
        is_attribute = "." in name and not name.endswith(("weight", "bias"))
        is_at_layer = any(use.is_learnt for use in place.uses)
        if self._graph.exporter == "dynamo" and is_attribute and not is_at_layer:
            return [each for each in self._unread if self._weights[each].size == place.tensor.size]
        # An optimizer may make up any name, but only a table is beyond doubt under such a one.
        return (
            self._of_table(place) if is_table(place.tensor) and not is_fill(place.tensor) else None
        )

    def _of_table(self, place: Place) -> list[str]:
        """Return the unread weights that could be a table's frequencies, or a mask's scores.

        A slice or a mean of any weight could be, unless the table only hides a band.
        """
        shape, size = place.tensor.shape, place.tensor.size
        # RoPE repeats each frequency twice.
        sizes = {1, size, *shape, *(length // 2 for length in shape)}
        sizes |= {size // length for length in shape}
        strays = () if is_band_mask(place.tensor) else self._strays
        return [
            name for name in self._unread if self._weights[name].size in sizes or name in strays
        ]

    def _may_fill(self, name: str, place: Place) -> bool:
        weight, tensor = self._weights[name], place.tensor
        is_as_wide = weight.size == tensor.size or tensor.shape[-1:] == (weight.size,)
        return place.kind != "constant" and is_as_wide

    def _of_fill(self, place: Place, is_shared: bool) -> list[str]:
        """Return the fills that have a place of their own, and may have made this one too."""
        tensor = place.tensor
        if all(has_role(use) and use.scope for use in place.uses) and is_shared:
            return []  # The module has no such weight.
        if place.kind == "constant" and tensor.size == 1:
            return []
        fills = [name for size in {1, tensor.size} for name in self._fills.get(size, ())]
        value = first_element(tensor)
        return [
            name
            for name in fills
            if (name in self._gates and (place.kind != "constant" or self._weights[name].size > 1))
            or (is_shared and _has_only(self._weights[name], value, tensor.size))
        ]

    def _of_indices(self, place: Place) -> list[str] | None:
        """Return the indices and masks that a folded integer or boolean tensor may be made of."""
        if place.kind != "derived":
            return None
        if place.folded_from:
            is_untrained = set(place.folded_from).issubset(self._indices_and_masks)
            return list(place.folded_from) if is_untrained else None
        size = place.tensor.size
        buffers = [name for name in self._indices_and_masks if self._weights[name].size >= size]
        if is_table(place.tensor):
            return buffers
        # A comparison or a sort gives as many elements as the weight has.
        as_large = [name for name, weight in self._weights.items() if weight.size == size]
        return [*buffers, *as_large] if buffers else None

    @cached_property
    def _strays(self) -> set[str]:
        """The unread weights for which nothing shows that they were never run.

        That shows for a head, and for a module of ordinary layers of which the graph has nothing.
        """
        present = {module for name in self._homes for module in _modules_around(name)}
        idle = {
            module
            for name in self._unread
            if name.endswith(".bias") or is_norm_layer(module_of(name))
            for module in _modules_around(name)
            if module not in present
        }
        return {
            name
            for name in self._unread
            if idle.isdisjoint(_modules_around(name)) and not is_fill(self._weights[name])
            if not (is_head(name) or is_for_pretraining(name) or is_obsolete_buffer(name))
        }

    @cached_property
    def _fills(self) -> dict[int, list[str]]:
        by_size = defaultdict(list)
        for name, tensor in self._weights.items():
            if is_fill(tensor):
                by_size[tensor.size].append(name)
        return by_size

    @cached_property
    def _indices_and_masks(self) -> list[str]:
        return [
            name
            for name, tensor in self._weights.items()
            if not is_bookkeeping(name) and (not tensor.dtype.inexact or _is_mask(tensor))
        ]


def _modules_around(name: str) -> list[str]:
    """Return the path of each module that holds a weight, less the model itself."""
    return [name[: index + 1] for index, character in enumerate(name) if character in "./"]


def _has_only(fill: Tensor, value: float, size: int) -> bool:
    return fill.size == size and first_element(fill) == value


def _is_mask(tensor: Tensor) -> bool:
    """Tell whether a tensor has both zeros and ones, and nothing else."""
    for chunk in tensor.chunks():
        elements = np.frombuffer(chunk, tensor.dtype.numpy())
        if not ((elements == 0) | (elements == 1)).all():
            return False
    return not is_uniform(tensor)
