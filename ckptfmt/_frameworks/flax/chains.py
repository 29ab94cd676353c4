"""Finding optax's states in a tree, and taking them apart."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.flax.algorithms import FIELDS, is_known_state
from ckptfmt._frameworks.flax.paths import (
    children,
    count_in,
    is_box,
    is_branch,
    is_empty,
    leaves,
    tensors,
)
from ckptfmt._model.tree import Path

_NAMED = re.compile(r"(.*_)?opt(imizer)?_?states?(_.*)?")
_WRAPPED = {"inner_state", "inner_states", "inner_opt_state"}


@dataclass
class Field:
    """A field of a state that may have a value for each parameter.

    Attributes:
        branch: where the branch of a multi_transform that it is in starts; else empty.
        state: the state that has it.
    """

    path: Path
    node: Any
    branch: Path
    state: dict[Any, Any]

    @property
    def name(self) -> str:
        return str(self.path[-1])


@dataclass
class Chain:
    """One optimizer's states, sorted by what they hold."""

    root: Path
    fields: list[Field] = field(default_factory=list)
    counts: dict[Path, Any] = field(default_factory=dict)
    # Where an injected hyperparameter is → its branch, and its value.
    settings: dict[Path, tuple[Path, Any]] = field(default_factory=dict)
    others: dict[Path, Any] = field(default_factory=dict)

    def add(self, state: Any, path: Path, branch: Path = ()) -> None:
        if not is_branch(state) or is_box(state):
            self.others |= leaves(state, path)
        for key, node in {} if is_box(state) else children(state).items():
            at, name = (*path, key), str(key)
            if name in ("count", "gradient_step") and count_in(node) is not None:
                self.counts[at] = node
            elif name == "hyperparams" and type(node) is dict:
                self.settings |= {(*at, k): (branch, value) for k, value in node.items()}
            elif name.endswith("_states") and is_branch(node):
                for label, inner in children(node).items():
                    own = (*at, label) if name == "inner_states" else branch
                    self.add(inner, (*at, label), own)
            elif name.isdigit() or name.endswith("_state") or _is_state(node):
                self.add(node, at, branch)
            elif tensors(node):
                self.fields.append(Field(at, node, branch, children(state)))
            else:
                self.others |= leaves(node, at)


def find_chains(node: Any, path: Path = ()) -> Iterator[Chain]:
    key, inner = str(path[-1]) if path else "", children(node)
    if key == "params" or not is_branch(node):
        return
    # One name may cover a dict of several optimizers.
    is_several = bool(inner) and all(map(_is_state, inner.values()))
    if _is_state(node) or (_NAMED.fullmatch(key) and not is_several):
        chain = Chain(path)
        chain.add(node, path)
        yield chain
        return
    for key, child in inner.items():
        yield from find_chains(child, (*path, key))


def _is_state(node: Any, *, is_link: bool = False) -> bool:
    """Known by its structure. A model could have a part called "mu", but not within a chain."""
    inner = children(node)
    if inner and all(str(key).isdigit() for key in inner):
        links = [link for link in inner.values() if not is_empty(link)]
        return bool(links) and all(_is_state(link, is_link=True) for link in links)
    if inner.keys() & _WRAPPED:
        return True
    if count_in(inner.get("count")) is not None:
        return bool(inner.keys() & FIELDS) or (is_link and len(inner) == 1)
    return is_link and is_known_state(inner.keys()) and not _has_bare_arrays(inner)


def _has_bare_arrays(state: dict[Any, Any]) -> bool:
    return any(() in tensors(value) for value in state.values())
