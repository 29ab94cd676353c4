"""Finding a template's counters and state in a checkpoint, which pairing by name doesn't move."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from ckptfmt._frameworks.flax.paths import Reference, children, is_branch, shared_length
from ckptfmt._frameworks.flax.skeleton import SKELETON, fill, references, tree_layout
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text, rebuild
from ckptfmt.jax import _arrays
from ckptfmt.jax._run import TAGS, weight_paths


class SavedTree:
    """The tree that a checkpoint came from; of any other checkpoint, just the state.

    Attributes:
        is_jax: whether it came from a tree.
        references: path → where in the checkpoint that value is.
    """

    def __init__(self, source: Checkpoint, template: dict[Path, Reference]) -> None:
        layout = tree_layout(source)
        self.is_jax = is_branch(layout.get(SKELETON))
        self.references = references(layout.get(SKELETON))
        self._source, self._template = source, template
        tree = fill(source, layout[SKELETON]).tree if self.is_jax else {}
        self._tree = {**source.state, **children(tree)}
        self._tags = None
        if type(tags := layout.get(TAGS)) is dict:
            self._tags = {path: tag for path, tag in tags.items() if type(tag) is str}

    @cached_property
    def _model_roots(self) -> tuple[Path, Path]:
        """Where the template has its model, and where the saved tree has the same."""
        saved_paths = weight_paths(self.references)
        for name, path in weight_paths(self._template).items():
            if name in saved_paths:
                in_template, in_saved = _unboxed(path), _unboxed(saved_paths[name])
                shared = shared_length(in_template[::-1], in_saved[::-1])
                return in_template[: len(in_template) - shared], in_saved[: len(in_saved) - shared]
        return (), ()

    def find(self, path: Path) -> Path | None:
        """Return the saved counterpart of a leaf, which only one side may have in an nnx box."""
        template_root, saved_root = self._model_roots
        places = [path]
        if path[: len(template_root)] == template_root:
            places.append(saved_root + path[len(template_root) :])
        for place in places:
            for candidate in (place, _unboxed(place), (*place, "value")):
                if (value := self.value(candidate)) is not None and not is_branch(value):
                    return candidate
        return None

    def value(self, path: Path) -> Any:
        """Return what was saved at a path, or None."""
        node: Any = self._tree
        for key in path:
            inner = _children(node)
            if key not in inner:
                inner = {str(other): child for other, child in inner.items()}
            node = inner.get(key)
        return node

    def tag(self, path: Path, default: str | None = None) -> str | None:
        """Return a saved leaf's tag; the default, if the file records none at all."""
        return default if self._tags is None else self._tags.get(path_text(path))

    def state_without(self, taken: Collection[Path]) -> dict[Any, Any]:
        """Return the state less the leaves that a template took, with arrays for its tensors."""
        holders = {path[:length] for path in taken for length in range(len(path))}

        def as_array(value: Any) -> Any:
            return value.numpy() if type(value) is Tensor else value

        def visit(node: Any, path: Path) -> Any:
            if type(node) is Tensor:
                return _arrays.to_array(node, self.tag(path))
            if type(node) is not dict and path not in holders:
                return rebuild(node, path, as_array)
            left = {}
            for key, child in _children(node).items():
                place = (*path, str(key))
                if place in taken:
                    continue
                value = visit(child, place)
                if place not in holders or value:  # A branch that was emptied goes too.
                    left[key] = value
            return left

        state: dict[Any, Any] = visit(dict(self._source.state), ())
        return state


def _children(node: Any) -> Any:
    # A keyword without arrays was saved whole, and still has its tuples.
    return children(list(node) if type(node) is tuple else node)


def _unboxed(path: Path) -> Path:
    return path[:-1] if path[-1:] == ("value",) else path
