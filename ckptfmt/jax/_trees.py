"""Pytrees in the form that flax writes them: dicts all the way down, with text for keys."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from ckptfmt._model.errors import UsageError
from ckptfmt._model.tree import Path, path_text


class Trees:
    """Takes pytrees apart, and builds new ones like them.

    Attributes:
        leaves: path → value. Functions, which equinox has for leaves, are left out.
        kinds: the path of each nnx variable → "parameter" or "buffer".
    """

    def __init__(self) -> None:
        self.leaves: dict[Path, Any] = {}
        self.kinds: dict[Path, str] = {}
        # If it isn't imported, no tree holds any of its objects.
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._graphs: dict[Path, Any] = {}
        self._copies: dict[Path, Any] = {}

    def _is_nnx(self, node: Any, cls: str) -> bool:
        return self._nnx is not None and isinstance(node, getattr(self._nnx, cls))

    def is_graph(self, node: Any) -> bool:
        """An nnx object, whose parts may be shared."""
        return self._is_nnx(node, "Pytree")

    def add(self, node: Any, path: Path) -> Any:
        """Returns the nested dicts."""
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
        # JAX sorts a dict's keys, but their own order is often that of the layers.
        order = [str(key) for key in node] if isinstance(node, Mapping) else []
        keys = order if set(order) == children.keys() else children
        return {key: self.add(children[key], (*path, key)) for key in keys}

    def rebuilt(self, node: Any, path: Path, leaves: Mapping[Path, Any]) -> Any:
        """A tree like one that was added, with these leaves in place of its own."""
        if self.is_graph(node):
            if not self._copies:  # Copied at once, they go on sharing what they share.
                copies = self._nnx.clone(list(self._graphs.values()))
                self._copies = dict(zip(self._graphs, copies, strict=True))
            self._nnx.update(self._copies[path], self.rebuilt(self._nnx.state(node), path, leaves))
            return self._copies[path]
        if node is None or jax.tree_util.all_leaves([node]):
            return leaves.get(path, node)
        children, structure = _one_level(node, path)
        new = structure.unflatten(self.rebuilt(c, (*path, k), leaves) for k, c in children.items())
        return {key: new[key] for key in node} if type(node) is dict else new


def _one_level(node: Any, path: Path) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda part: part is not node)
    children = {jax.tree_util.keystr(keys, simple=True): child for keys, child in pairs}
    if len(children) < len(pairs):
        raise UsageError(f"two keys of {path_text(path) or 'the tree'} read the same as text")
    return children, structure
