"""Finding one's way in a tree of dicts and lists."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckptfmt._model.counters import as_counter
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path

# What stands for a value in a skeleton: the part of the checkpoint that has it, and where.
Reference = tuple[Any, ...]


def is_branch(node: Any) -> bool:
    return type(node) in (dict, list)


def children(node: Any) -> dict[Any, Any]:
    if type(node) is list:
        return dict(enumerate(node))
    return node if type(node) is dict else {}


def is_box(node: Any) -> bool:
    """nnx's variables and linen's partitioned parameters wrap an array in {"value": ...}."""
    return type(node) is dict and node.keys() == {"value"} and isinstance(node["value"], Tensor)


def unboxed(path: Path, node: Any) -> tuple[Path, Any]:
    return ((*path, "value"), node["value"]) if is_box(node) else (path, node)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every value but None, which is an empty tree to JAX. A box is one value."""
    if is_branch(node) and not is_box(node):
        for key, child in children(node).items():
            yield from leaves(child, (*path, key))
    elif node is not None:
        yield path, node


def is_empty(node: Any) -> bool:
    return next(leaves(node), None) is None


def tensors(node: Any, path: Path = ()) -> dict[Path, Tensor]:
    values = ((at, unboxed(at, leaf)[1]) for at, leaf in leaves(node, path))
    return {at: value for at, value in values if isinstance(value, Tensor)}


def node_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def is_under(path: Path, roots: Iterable[Path]) -> bool:
    return any(path[: len(root)] == root for root in roots)


def holders(paths: Iterable[Path]) -> list[Path]:
    """The top of the tree, and every node on the way to these."""
    return list(dict.fromkeys([(), *(path[:n] for path in paths for n in range(len(path)))]))


def shared_length(first: Path, second: Path) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def joined(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def count_in(node: Any) -> int | None:
    value = unboxed((), node)[1]
    return None if getattr(value, "ndim", 0) else as_counter(value)


def storage_of(number: Any) -> tuple[str, str]:
    """How a single number is held, so that another can take its place."""
    if isinstance(number, Tensor):
        return "array", number.dtype.value
    if hasattr(number, "dtype"):
        return "scalar", number.dtype.name
    return "python", type(number).__name__


def nested(values: Mapping[Path, Any]) -> dict[Any, Any] | None:
    """The tree with these values at these paths; None if one path leads through another."""
    if any(path[:length] in values for path in values for length in range(len(path))):
        return None
    tree: dict[Any, Any] = {}
    for path, value in values.items():
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return tree
