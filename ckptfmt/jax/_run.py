"""The arguments of `save` or `restore`, as one tree, and that tree as a checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from ckptfmt._files import io
from ckptfmt._frameworks.flax.chains import find_chains
from ckptfmt._frameworks.flax.from_tree import SKELETON, to_checkpoint
from ckptfmt._frameworks.flax.paths import Reference, children, is_branch, unboxed
from ckptfmt._live import generators
from ckptfmt._live.generators import GLOBAL_RNG, Accessors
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


@dataclass
class _LiveSource:
    assumed: Assumptions

    def note(self, text: str) -> None:
        """The reader's remarks are about files."""


class Run:
    """Laid out like a TrainState: "params" and "opt_state", and beside them the keywords.

    Attributes:
        leaves: path → the live value.
        values: path → the same as a tensor or a plain value.
        plain: keyword → a value with no array in it, which is saved whole.
        objects: keyword → how to get and set the state of an object that changes in place.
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
        self.objects: dict[str, Accessors] = {}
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
        if accessors := _accessors(value):
            self.objects[key] = accessors
        elif _is_plain(value):
            self.plain[key] = value
        else:
            self._keywords[key] = value
            self._tree[key] = self._trees.add(value, (key,))

    def add_counter(self, key: str, count: int) -> None:
        """One that the trees have themselves stays as it is."""
        if key not in self._tree:
            self._tree[key] = self.values[(key,)] = count

    def checkpoint(self, assume: io.Assume) -> Checkpoint:
        """A view of `values`."""
        source = _LiveSource(Assumptions(assume))
        checkpoint = to_checkpoint(_filled(self._tree, (), self.values), source, ORIGIN, {})
        source.assumed.check_all_used()
        assert checkpoint.origin is not None
        skeleton = checkpoint.origin.layout[SKELETON]
        paths = weight_paths(dict(references(skeleton)))
        kinds = {n: kind for n, path in paths.items() if (kind := self._trees.kinds.get(path[:-1]))}
        states = self.plain | {key: get() for key, (get, _) in self.objects.items()}
        layout = {
            SKELETON: skeleton | {key: ("state", key) for key in states},
            TAGS: self._tags(),
        }
        return replace(
            checkpoint,
            kinds={**checkpoint.kinds, **kinds},
            state={**checkpoint.state, **states},
            origin=Origin(ORIGIN, layout),
        )

    def _tags(self) -> dict[str, str]:
        return {
            path_text(p): tag for p, leaf in self.leaves.items() if (tag := _arrays.tag_of(leaf))
        }

    def rebuilt(self, leaves: Mapping[Path, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The model, the optimizer and the keywords' trees, with these leaves."""
        return (
            self._trees.rebuilt(self._model, self._model_at, leaves),
            self._trees.rebuilt(self._optimizer, self._optimizer_at, leaves),
            {key: self._trees.rebuilt(v, (key,), leaves) for key, v in self._keywords.items()},
        )


def references(skeleton: Any, path: Path = ()) -> Iterator[tuple[Path, Reference]]:
    if type(skeleton) is tuple and skeleton:
        yield path, skeleton
    for key, child in children(skeleton).items():
        yield from references(child, (*path, key))


def weight_paths(places: Mapping[Path, Reference]) -> dict[str, Path]:
    return {str(own[-1]): path for path, own in places.items() if own[0] == "weight"}


def _is_whole(model: Any) -> bool:
    """Whether it is more than parameters, like a TrainState or linen's variables."""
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
    if type(node) is dict:
        return {key: _filled(child, (*path, key), values) for key, child in node.items()}
    return values.get(path, node)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict) or type(value) in (list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or (jax.tree_util.all_leaves([value]) and not _arrays.is_array(value))


def _accessors(value: Any) -> Accessors | None:
    # Asked of the class, since an nnx.Rngs has every attribute.
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return value.state_dict, value.load_state_dict
    return generators.accessors(value)
