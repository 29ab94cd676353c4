"""The states of optax's optimizers in a tree, sorted by what they hold.

An optax optimizer is a chain of transformations, its links, and each link has a state. A tree names
none of their classes, so a state is known by its keys alone.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.flax.algorithms import FIELDS, is_known_state
from ckptfmt._frameworks.flax.paths import (
    children,
    count_in,
    is_array,
    is_box,
    is_branch,
    is_empty,
    leaves,
    tensors,
)
from ckptfmt._model.tree import Path

# Under MultiSteps, the count of updates and that of the batches since the last one.
GRADIENT_STEP, MINI_STEP = "gradient_step", "mini_step"

_OPTIMIZER_KEY = re.compile(r"(.*_)?opt(imizer)?_?states?(_.*)?")
# The keys under which a wrapper, such as `masked`, has the state that it wraps.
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
    """One optimizer's states, sorted by what they hold. All paths start at the top of the tree.

    Attributes:
        root: where the optimizer is.
        counts: the counters of its links.
        settings: where an injected hyperparameter is → its branch, and its value.
        others: every other value.
    """

    root: Path
    fields: list[Field] = field(default_factory=list)
    counts: dict[Path, Any] = field(default_factory=dict)
    settings: dict[Path, tuple[Path, Any]] = field(default_factory=dict)
    others: dict[Path, Any] = field(default_factory=dict)

    def add(self, state: Any, path: Path, branch: Path = ()) -> None:
        """Sort in all that a state holds, and the states within it."""
        if not is_branch(state) or is_box(state):
            self.others.update(leaves(state, path))
            return
        entries = children(state)
        for key, node in entries.items():
            node_path, name = (*path, key), str(key)
            if name in ("count", GRADIENT_STEP) and count_in(node) is not None:
                self.counts[node_path] = node
            elif name == "hyperparams" and type(node) is dict:
                for setting, value in node.items():
                    self.settings[(*node_path, setting)] = (branch, value)
            elif name.endswith("_states") and is_branch(node):
                starts_branches = name == "inner_states"
                for label, inner in children(node).items():
                    inner_path = (*node_path, label)
                    self.add(inner, inner_path, inner_path if starts_branches else branch)
            elif name.isdigit() or name.endswith("_state") or _is_state(node):
                self.add(node, node_path, branch)
            elif tensors(node):
                self.fields.append(Field(node_path, node, branch, entries))
            else:
                self.others.update(leaves(node, node_path))


def find_chains(node: Any, path: Path = ()) -> Iterator[Chain]:
    """Yield each optimizer in a tree, known by its key or by its structure."""
    name = str(path[-1]) if path else ""
    if name == "params" or not is_branch(node):
        return
    entries = children(node)
    # One name may cover a dict of several optimizers.
    is_several = bool(entries) and all(map(_is_state, entries.values()))
    if _is_state(node) or (_OPTIMIZER_KEY.fullmatch(name) and not is_several):
        chain = Chain(path)
        chain.add(node, path)
        yield chain
        return
    for key, child in entries.items():
        yield from find_chains(child, (*path, key))


def _is_state(node: Any, *, is_link: bool = False) -> bool:
    """Tell whether a node has the structure of a state, or of a chain of states.

    A link needs less proof: a model could have a part called "mu", but not within a chain.
    """
    entries = children(node)
    if entries and all(str(key).isdigit() for key in entries):
        links = [link for link in entries.values() if not is_empty(link)]
        return bool(links) and all(_is_state(link, is_link=True) for link in links)
    if entries.keys() & _WRAPPED:
        return True
    if count_in(entries.get("count")) is not None:
        is_schedule = is_link and len(entries) == 1
        return is_schedule or bool(entries.keys() & FIELDS)
    return is_link and is_known_state(entries.keys()) and not any(map(is_array, entries.values()))
