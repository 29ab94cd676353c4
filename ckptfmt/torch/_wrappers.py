"""Optimizers that hold other optimizers, such as SAM and Lookahead."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ckptfmt._model.errors import quote_names, warn
from ckptfmt._reset.undo import Undo


def is_optimizer(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("param_groups", "state", "state_dict"))


def is_opaque(optimizer: Any) -> bool:
    """Tell whether its state dict lacks torch's usual form, and so can't be read by parameter."""
    state_dict = optimizer.state_dict()
    try:
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        has_slots = isinstance(state_dict["state"], Mapping)
    except (LookupError, TypeError):
        return True
    return not has_slots or sizes != [len(group["params"]) for group in optimizer.param_groups]


def layers(optimizer: Any) -> list[Any]:
    """Return an optimizer and all those within it, the outermost first."""
    optimizers = [optimizer]
    for outer in optimizers:  # The list grows meanwhile.
        for attribute in vars(outer).values():
            members = attribute if isinstance(attribute, list | tuple) else [attribute]
            for member in members:
                if is_optimizer(member) and not _is_among(member, optimizers):
                    optimizers.append(member)
    return optimizers


def warn_of_unsaved(passed: Sequence[Any]) -> None:
    """Warn of slots that a wrapper's state dict leaves out. It often covers only one layer."""
    for wrapper in passed:
        optimizers = layers(wrapper)
        if len(optimizers) == 1:
            continue
        wrapper_name = type(wrapper).__name__
        saved = {key for key, _ in _nested_items(wrapper.state_dict())}
        for layer in optimizers:
            lost = sorted(map(str, _slot_names(layer) - saved))
            if lost and layer is wrapper:
                warn(
                    f"the state dict of {wrapper_name} leaves out {quote_names(lost)}, so a resume "
                    "won't be exact"
                )
            elif lost and not _is_among(layer, passed):
                warn(
                    f"the state dict of {wrapper_name} leaves out the {type(layer).__name__} "
                    "within it; pass that by keyword too, or a resume won't be exact"
                )


def warn_of_casts(optimizer: Any, given: Any) -> None:
    """Warn if loading has cast a state. In an opaque optimizer, that can't be put right."""
    if _slot_dtypes(given) - _slot_dtypes(optimizer.state_dict()):
        name = type(optimizer).__name__
        warn(f"{name} changed the dtype of its state on loading it, so this resume is not exact")


@contextmanager
def keeping_identity(optimizer: Any, undo: Undo) -> Iterator[None]:
    """Move what the block loads into the groups and state dicts that the optimizer had before.

    `load_state_dict` replaces them, but a wrapper often shares them with the optimizer within.
    """
    holders = [_Containers(layer) for layer in layers(optimizer)]
    for containers in holders:
        for mapping in (vars(containers.optimizer), containers.state, *containers.groups):
            undo.append(partial(_refill, mapping, dict(mapping)))
    yield
    for containers in holders:
        containers.take_loaded_contents()
    for containers in holders:
        containers.reattach()


class _Containers:
    """The very list and dicts in which an optimizer has its groups and its state."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.state = optimizer.state
        self.group_list = optimizer.param_groups
        self.groups = list(optimizer.param_groups)

    def take_loaded_contents(self) -> None:
        """Fill them from those that the optimizer has now."""
        group_pairs = zip(self.groups, self.optimizer.param_groups, strict=True)
        for kept, loaded in [(self.state, self.optimizer.state), *group_pairs]:
            if loaded is not kept:
                _refill(kept, loaded)
        self.group_list[:] = self.groups

    def reattach(self) -> None:
        """Give them back to the optimizer, unless it only has properties by their names."""
        attributes = vars(self.optimizer)
        if "param_groups" in attributes:
            attributes["param_groups"] = self.group_list
        if "state" in attributes:
            attributes["state"] = self.state


def _is_among(value: Any, others: Sequence[Any]) -> bool:
    return any(value is other for other in others)


def _slot_names(optimizer: Any) -> set[Any]:
    per_parameter = (slots for slots in optimizer.state.values() if isinstance(slots, Mapping))
    return {name for slots in per_parameter for name in slots}


def _slot_dtypes(state: Any) -> set[torch.dtype]:
    items = _nested_items(state)
    return {value.dtype for key, value in items if torch.is_tensor(value) and key != "step"}


def _refill(mapping: Any, contents: Mapping[Any, Any]) -> None:
    items = dict(contents)
    mapping.clear()
    mapping.update(items)


def _nested_items(state: Any) -> Iterator[tuple[Any, Any]]:
    """Yield every key or index in nested dicts and lists, with its value."""
    if isinstance(state, Mapping | list | tuple):
        items = state.items() if isinstance(state, Mapping) else enumerate(state)
        for key, value in items:
            yield key, value
            yield from _nested_items(value)
