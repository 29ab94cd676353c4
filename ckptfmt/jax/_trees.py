"""Pytrees in the form that flax writes them: dicts all the way down, with text for keys."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from ckptfmt._model.errors import UnsupportedError, UsageError
from ckptfmt._model.tree import Path, path_text


class Trees:
    """The leaves of the pytrees that were added, and a way to build new trees like those.

    Attributes:
        leaves: path → value. Functions, which equinox has for leaves, are left out.
        kinds: the path of each nnx variable → "parameter" or "buffer".
    """

    def __init__(self) -> None:
        self.leaves: dict[Path, Any] = {}
        self.kinds: dict[Path, str] = {}
        # If nnx isn't imported, no tree holds any of its objects.
        self._nnx: Any = sys.modules.get("flax.nnx")
        # The nnx objects by path, and their copies once those are made.
        self._graphs: dict[Path, Any] = {}
        self._copies: dict[Path, Any] = {}

    def _is_nnx(self, node: Any, cls: str) -> bool:
        return self._nnx is not None and isinstance(node, getattr(self._nnx, cls))

    def is_graph(self, node: Any) -> bool:
        """Tell whether a node is an nnx object, whose parts may be shared."""
        if hasattr(self._nnx, "Pytree"):
            return self._is_nnx(node, "Pytree")
        if self._is_nnx(node, "Object") or self._is_nnx(node, "VariableState"):
            raise UnsupportedError("nnx objects need flax 0.12 or later: pip install 'flax>=0.12'")
        return False

    def add(self, node: Any, path: Path) -> Any:
        """Add a pytree's leaves under a path, and return it as nested dicts."""
        if self.is_graph(node):
            self._graphs[path] = node
            node = self._nnx.state(node)
        if self._is_nnx(node, "Variable"):
            self.kinds[path] = "parameter" if self._is_nnx(node, "Param") else "buffer"
        if node is None or (callable(node) and jax.tree_util.all_leaves([node])):
            return None
        if jax.tree_util.all_leaves([node]):
            self.leaves[path] = node
            return node
        children, _ = _one_level(node, path)
        # JAX sorts a dict's keys, but the order they were put in is often that of the layers.
        keys = list(children)
        if isinstance(node, Mapping) and set(map(str, node)) == children.keys():
            keys = list(map(str, node))
        return {key: self.add(children[key], (*path, key)) for key in keys}

    def rebuilt(self, node: Any, path: Path, leaves: Mapping[Path, Any]) -> Any:
        """Return a copy of a tree that was added, with the leaves at these paths replaced."""
        if self.is_graph(node):
            copy = self._copy_of_graph(path)
            self._nnx.update(copy, self.rebuilt(self._nnx.state(node), path, leaves))
            return copy
        if node is None or jax.tree_util.all_leaves([node]):
            return leaves.get(path, node)
        children, structure = _one_level(node, path)
        tree = structure.unflatten(
            self.rebuilt(child, (*path, key), leaves) for key, child in children.items()
        )
        if type(node) is dict:  # JAX has sorted the keys.
            return {key: tree[key] for key in node}
        return tree

    def _copy_of_graph(self, path: Path) -> Any:
        if not self._copies:  # Copied at once, the graphs go on sharing what they share.
            copies = self._nnx.clone(list(self._graphs.values()))
            self._copies = dict(zip(self._graphs, copies, strict=True))
        return self._copies[path]


def _one_level(node: Any, path: Path) -> tuple[dict[str, Any], Any]:
    """Return a node's children, by their keys as text, and the structure that joins them."""
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda part: part is not node)
    children = {jax.tree_util.keystr(keys, simple=True): child for keys, child in pairs}
    if len(children) < len(pairs):
        raise UsageError(f"two keys of {path_text(path) or 'the tree'} read the same as text")
    return children, structure
