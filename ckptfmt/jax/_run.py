"""The arguments of `save` or `restore`, as one tree, and that tree as a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from ckptfmt._files import io
from ckptfmt._frameworks.flax.chains import find_chains
from ckptfmt._frameworks.flax.from_tree import to_checkpoint
from ckptfmt._frameworks.flax.paths import Reference, is_branch, unboxed
from ckptfmt._frameworks.flax.skeleton import SKELETON, references, tree_layout
from ckptfmt._live import generators
from ckptfmt._live.generators import GLOBAL_RNG, Accessors
from ckptfmt._live.objects import ObjectKinds, has_state_dict
from ckptfmt._live.state import OBJECTS
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tree import Path, path_text
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt.jax import _arrays
from ckptfmt.jax._trees import Trees

# The run's origin is that of its flax file, so it can be written as one.
ORIGIN = "flax"
# Besides the skeleton, the layout has this: a leaf's path → its tag.
TAGS = "array_tags"


class _JaxKinds(ObjectKinds):
    def accessors(self, value: Any) -> Accessors | None:
        # Asked of the class, since an nnx.Rngs has every attribute.
        return (
            super().accessors(value) if has_state_dict(type(value)) else generators.accessors(value)
        )


KINDS = _JaxKinds()


class Run:
    """The arguments of `save` or `restore`, as one tree.

    It is laid out like a TrainState: "params" and "opt_state", and beside them the keywords.

    Attributes:
        leaves: path → the live value.
        values: path → the same as a tensor or a plain value.
        plain: keyword → a value with no array in it, which is saved whole.
        objects: keyword → an object that changes in place, or a list or dict of them.
    """

    def __init__(self, model: Any, optimizer: Any, keywords: Mapping[str, Any]) -> None:
        self._trees = Trees()
        self._model, self._optimizer = model, optimizer
        self._model_at: Path = () if _is_whole(model) else ("params",)
        self._optimizer_at = ("optimizer" if self._trees.is_graph(optimizer) else "opt_state",)
        tree = self._trees.add(model, self._model_at)
        if not any(map(_arrays.is_array, self._trees.leaves.values())):
            raise UsageError(f"the model must be a pytree of arrays, not a {type(model).__name__}")
        self._tree: dict[str, Any] = {"params": tree} if self._model_at else tree
        self._keywords: dict[str, Any] = {}
        self.plain: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        if hasattr(optimizer, "init") and hasattr(optimizer, "update"):
            raise UsageError("pass the optimizer's state, which its `init` returns")
        if optimizer is not None:
            self._check_free(self._optimizer_at[0])
            self._tree[self._optimizer_at[0]] = self._trees.add(optimizer, self._optimizer_at)
        for key, value in keywords.items():
            self._add(key, value)
        self.leaves = self._trees.leaves
        self.values = _values(self.leaves)

    def _check_free(self, key: str) -> None:
        if key in self._tree or key == GLOBAL_RNG:
            raise UsageError(f"the run already has a part called {key!r}")

    def _add(self, key: str, value: Any) -> None:
        self._check_free(key)
        if KINDS.stateful_in(value):
            self.objects[key] = value
        elif _is_plain(value):
            self.plain[key] = value
        else:
            self._keywords[key] = value
            self._tree[key] = self._trees.add(value, (key,))

    def add_counter(self, key: str, count: int) -> None:
        """Add a step or an epoch, unless the trees have their own."""
        if key not in self._tree:
            self._tree[key] = self.values[(key,)] = count

    def checkpoint(self, assume: io.Assume) -> Checkpoint:
        """Return the run as a checkpoint whose tensors are those of `values`."""
        assumed = Assumptions(assume)
        # The reader's notes are about files, and so are dropped.
        checkpoint = to_checkpoint(_filled(self._tree, (), self.values), assumed, ORIGIN).checkpoint
        assumed.check_all_used()
        skeleton = tree_layout(checkpoint)[SKELETON]
        kinds = {
            name: self._trees.kinds[path[:-1]]
            for name, path in weight_paths(references(skeleton)).items()
            if path[:-1] in self._trees.kinds
        }
        states = self.plain | {key: KINDS.state_of(value) for key, value in self.objects.items()}
        layout = {SKELETON: skeleton | {key: ("state", key) for key in states}, TAGS: self._tags()}
        if self.objects:
            layout[OBJECTS] = list(self.objects)
        return replace(
            checkpoint,
            kinds={**checkpoint.kinds, **kinds},
            state={**checkpoint.state, **states},
            origin=Origin(ORIGIN, layout),
        )

    def _tags(self) -> dict[str, str]:
        tags = {path_text(path): _arrays.tag_of(leaf) for path, leaf in self.leaves.items()}
        return {path: tag for path, tag in tags.items() if tag}

    def rebuilt(self, leaves: Mapping[Path, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """Return the model, the optimizer and the keywords' trees, with these leaves."""
        return (
            self._trees.rebuilt(self._model, self._model_at, leaves),
            self._trees.rebuilt(self._optimizer, self._optimizer_at, leaves),
            {key: self._trees.rebuilt(v, (key,), leaves) for key, v in self._keywords.items()},
        )


def weight_paths(by_path: Mapping[Path, Reference]) -> dict[str, Path]:
    """Map each weight's name to its path, given a skeleton's references."""
    return {
        str(reference[-1]): path for path, reference in by_path.items() if reference[0] == "weight"
    }


def _is_whole(model: Any) -> bool:
    """Tell whether a model is more than parameters, like a TrainState or linen's variables."""
    trees = Trees()
    tree = trees.add(model, ())
    if not is_branch(tree):
        return False
    tree = _filled(tree, (), _values(trees.leaves))
    return is_branch(unboxed((), tree.get("params"))[1]) or any(find_chains(tree))


def _values(leaves: Mapping[Path, Any]) -> dict[Path, Any]:
    return {
        path: _arrays.to_tensor(leaf, path_text(path)) if _arrays.is_array(leaf) else leaf
        for path, leaf in leaves.items()
    }


def _filled(node: Any, path: Path, values: Mapping[Path, Any]) -> Any:
    """Return a tree of dicts with these values in place of its leaves."""
    if type(node) is dict:
        return {key: _filled(child, (*path, key), values) for key, child in node.items()}
    return values.get(path, node)


def _is_plain(value: Any) -> bool:
    """Tell whether a value has no array in it, and no pytree node but lists, tuples and dicts."""
    if isinstance(value, dict) or type(value) in (list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or (jax.tree_util.all_leaves([value]) and not _arrays.is_array(value))
