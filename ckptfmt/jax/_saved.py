"""Finding a template's counters and state in a checkpoint, which a reset doesn't move."""

from functools import cached_property
from typing import Any

from ckptfmt._frameworks.flax.from_tree import SKELETON
from ckptfmt._frameworks.flax.paths import Reference, children, is_branch, shared_length
from ckptfmt._frameworks.flax.skeleton import Refilling
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text, rebuild
from ckptfmt.jax import _arrays
from ckptfmt.jax._run import ORIGIN, TAGS, references, weight_paths


class SavedTree:
    """The tree that a checkpoint came from; of any other checkpoint, just the state.

    Attributes:
        is_jax: whether it came from a tree.
        references: path → where in the checkpoint that value is.
    """

    def __init__(self, saved: Checkpoint, template: dict[Path, Reference]) -> None:
        layout = layout_of(saved, ORIGIN) or layout_of(saved, "orbax")
        self.is_jax = is_branch(layout.get(SKELETON))
        self.references = dict(references(layout.get(SKELETON)))
        self._saved, self._template = saved, template
        tree = Refilling(saved, layout[SKELETON]).tree if self.is_jax else {}
        self._tree = {**saved.state, **children(tree)}
        tags = layout.get(TAGS)
        self._tags = (
            {k: v for k, v in tags.items() if type(v) is str} if type(tags) is dict else None
        )
        self._taken: set[Path] = set()

    @cached_property
    def _roots(self) -> tuple[Path, Path]:
        """Where the template has its model, and where the saved tree has the same."""
        places = weight_paths(self.references)
        for name, path in weight_paths(self._template).items():
            if name in places:
                ours, theirs = _bare(path), _bare(places[name])
                shared = shared_length(ours[::-1], theirs[::-1])
                return ours[: len(ours) - shared], theirs[: len(theirs) - shared]
        return (), ()

    def find(self, path: Path) -> Path | None:
        """The saved counterpart of a leaf, which only one side may have in an nnx box."""
        ours, theirs = self._roots
        moved = [theirs + path[len(ours) :]] if path[: len(ours)] == ours else []
        for place in (path, *moved):
            for at in (place, _bare(place), (*place, "value")):
                if (value := self.value(at)) is not None and not is_branch(value):
                    return at
        return None

    def value(self, path: Path) -> Any:
        node: Any = self._tree
        for key in path:
            # A keyword without arrays was saved whole, and still has its tuples and its keys.
            inner = children(list(node) if type(node) is tuple else node)
            node = inner[key] if key in inner else {str(k): v for k, v in inner.items()}.get(key)
        return node

    def take(self, path: Path) -> Any:
        self._taken.add(path)
        return self.value(path)

    def tag(self, path: Path, default: str | None = None) -> str | None:
        """`default` is for a file that records no tags."""
        return default if self._tags is None else self._tags.get(path_text(path))

    def rest(self) -> dict[Any, Any]:
        """The state that was not taken, with arrays for its tensors."""
        holders = {path[:length] for path in self._taken for length in range(len(path))}

        def visit(node: Any, path: Path) -> Any:
            if type(node) is Tensor:
                return _arrays.to_array(node, self.tag(path))
            if type(node) is not dict and path not in holders:
                return rebuild(node, path, lambda v: v.numpy() if type(v) is Tensor else v)
            inner = children(list(node) if type(node) is tuple else node)
            places = {key: (*path, str(key)) for key in inner}
            left = {k: visit(inner[k], at) for k, at in places.items() if at not in self._taken}
            return {k: v for k, v in left.items() if places[k] not in holders or v}

        rest: dict[Any, Any] = visit(dict(self._saved.state), ())
        return rest


def _bare(path: Path) -> Path:
    return path[:-1] if path[-1:] == ("value",) else path
