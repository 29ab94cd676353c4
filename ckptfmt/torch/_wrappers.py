"""Optimizers that hold other optimizers, such as SAM and Lookahead."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ckptfmt._live.undo import Undo
from ckptfmt._model.errors import quote_names, warn


def is_optimizer(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("param_groups", "state", "state_dict"))


def is_opaque(optimizer: Any) -> bool:
    """Whether its state dict is not in torch's form, and so can't be read by parameter."""
    saved = optimizer.state_dict()
    try:
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        has_slots = isinstance(saved["state"], Mapping)
    except (LookupError, TypeError):
        return True
    return not has_slots or sizes != [len(group["params"]) for group in optimizer.param_groups]


def layers(optimizer: Any) -> list[Any]:
    """An optimizer, and all those within it."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if is_optimizer(inner) and not any(inner is known for known in found):
                    found.append(inner)
    return found


def warn_of_unsaved(passed: Sequence[Any]) -> None:
    """A wrapper's state dict often covers only one of its layers."""
    for outer in passed:
        if len(found := layers(outer)) == 1:
            continue
        saved = {key for key, _ in _entries(outer.state_dict())}
        for layer in found:
            slots = {s for own in layer.state.values() if isinstance(own, Mapping) for s in own}
            lost, name = sorted(map(str, slots - saved)), type(layer).__name__
            if lost and layer is outer:
                warn(
                    f"the state dict of {name} leaves out {quote_names(lost)}, so a resume won't be exact"
                )
            elif lost and not any(layer is other for other in passed):
                warn(
                    f"the state dict of {type(outer).__name__} leaves out the {name} within it; "
                    "pass that by keyword too, or a resume won't be exact"
                )


@contextmanager
def keeping_identity(optimizer: Any, undo: Undo) -> Iterator[None]:
    """Move what is loaded into the old groups and state, which the layers may share."""
    before = [(o, o.param_groups, list(o.param_groups), o.state) for o in layers(optimizer)]
    for layer, _, groups, state in before:
        undo.extend(partial(_refill, old, dict(old)) for old in (vars(layer), state, *groups))
    yield
    for layer, listing, groups, state in before:
        for old, new in [(state, layer.state), *zip(groups, layer.param_groups, strict=True)]:
            if new is not old:
                _refill(old, new)
        listing[:] = groups
    for layer, listing, _, state in before:
        own = {"param_groups": listing, "state": state}
        vars(layer).update({name: own[name] for name in own if name in vars(layer)})


def warn_of_casts(optimizer: Any, given: Any) -> None:
    """torch casts slots to their weight's dtype, which we can mend only where we can find them."""
    before, after = (
        {value.dtype for key, value in _entries(state) if torch.is_tensor(value) and key != "step"}
        for state in (given, optimizer.state_dict())
    )
    if before - after:
        name = type(optimizer).__name__
        warn(f"{name} changed the dtype of its state on loading it, so this resume is not exact")


def _refill(old: Any, new: Mapping[Any, Any]) -> None:
    contents = dict(new)
    old.clear()
    old.update(contents)


def _entries(state: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield key, value
            yield from _entries(value)
