"""Helpers for walking a tree of dicts and lists. A path is the keys that lead to a node."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckptfmt._model.counters import as_counter
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path

# What stands for a value in a skeleton: the part of the checkpoint that has it, and where.
# skeleton.py lists the forms.
Reference = tuple[Any, ...]


def is_branch(node: Any) -> bool:
    return type(node) in (dict, list)


def children(node: Any) -> dict[Any, Any]:
    """Return a branch's children by key or by index. A leaf has none."""
    if type(node) is list:
        return dict(enumerate(node))
    return node if type(node) is dict else {}


def is_box(node: Any) -> bool:
    """Tell whether a node is {"value": array}, as nnx's variables and linen's partitions are."""
    return type(node) is dict and node.keys() == {"value"} and isinstance(node["value"], Tensor)


def unboxed(path: Path, node: Any) -> tuple[Path, Any]:
    """Return the path and the array within a box; for any other node, its path and itself."""
    if is_box(node):
        return (*path, "value"), node["value"]
    return path, node


def unboxed_value(node: Any) -> Any:
    """Return the array within a box, or any other node as it is."""
    return node["value"] if is_box(node) else node


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield every value with its path. A box is one value, and None is none, as in JAX."""
    if is_branch(node) and not is_box(node):
        for key, child in children(node).items():
            yield from leaves(child, (*path, key))
    elif node is not None:
        yield path, node


def is_empty(node: Any) -> bool:
    return next(leaves(node), None) is None


def tensors(node: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Return the tensors below a node. One in a box goes by the path of its box."""
    by_path = {}
    for leaf_path, leaf in leaves(node, path):
        value = unboxed_value(leaf)
        if isinstance(value, Tensor):
            by_path[leaf_path] = value
    return by_path


def is_array(node: Any) -> bool:
    """Tell whether a node is a single tensor, boxed or not."""
    return isinstance(unboxed_value(node), Tensor)


def is_tree_of_arrays(node: Any) -> bool:
    """Tell whether a node has tensors below it, and is not itself one."""
    if is_array(node):
        return False
    return any(is_array(leaf) for _, leaf in leaves(node))


def node_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def is_under(path: Path, roots: Iterable[Path]) -> bool:
    """Tell whether a path is one of the roots, or leads through one."""
    return any(path[: len(root)] == root for root in roots)


def holders(paths: Iterable[Path]) -> list[Path]:
    """Return the top of the tree, and every node on the way to these paths."""
    prefixes = (path[:length] for path in paths for length in range(len(path)))
    return list(dict.fromkeys([(), *prefixes]))


def shared_length(first: Path, second: Path) -> int:
    """Return how many keys two paths have in common at their start."""
    for length, (first_key, second_key) in enumerate(zip(first, second, strict=False)):
        if first_key != second_key:
            return length
    return min(len(first), len(second))


def joined(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def count_in(node: Any) -> int | None:
    """Return the count that a scalar holds, boxed or not; None for any other node."""
    value = unboxed_value(node)
    if getattr(value, "ndim", 0):
        return None
    return as_counter(value)


def storage_of(number: Any) -> tuple[str, str]:
    """Return what holds a number, and its type, so that another number can take its place."""
    if isinstance(number, Tensor):
        return "array", number.dtype.value
    if hasattr(number, "dtype"):
        return "scalar", number.dtype.name
    return "python", type(number).__name__


def put(tree: dict[Any, Any], path: Path, value: Any) -> None:
    """Set the value at a path, making the dicts on the way."""
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def nested(values: Mapping[Path, Any]) -> dict[Any, Any] | None:
    """Build the tree with these values at these paths; None if one path leads through another."""
    if any(path[:length] in values for path in values for length in range(len(path))):
        return None
    tree: dict[Any, Any] = {}
    for path, value in values.items():
        put(tree, path, value)
    return tree
