"""Which arrays of a tree are weights, what they are called, and whose slots an optimizer has."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptfmt._frameworks.flax.algorithms import FIELDS
from ckptfmt._frameworks.flax.chains import Chain, Field
from ckptfmt._frameworks.flax.paths import (
    children,
    count_in,
    holders,
    is_under,
    joined,
    node_at,
    shared_length,
    tensors,
)
from ckptfmt._model.checkpoint import fits
from ckptfmt._model.dtypes import DType
from ckptfmt._model.flat import Namer
from ckptfmt._model.roles import is_average_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path

STEPS = ("step", "global_step")
EPOCHS = ("epoch",)

_BUFFERS = ("batch_stats", "constants", "buffers", "model_state", "mutables")
_MODELS = ("params", "model", "target", "weights")
_OTHER_MODEL = re.compile(r"(?!hyper|opt).+_params|params_(?!axes).+")
_RANDOM_KEY = re.compile(r"(^|\.)(rngs|jax_random_key)\.|(^|[._])(p?rngs?|keys?)$")


class Owner(NamedTuple):
    """Where the tree is that an optimizer's slots mirror."""

    base: Path
    is_certain: bool


class _Root(NamedTuple):
    path: Path
    prefix: Path
    kind: str | None


class Weights:
    """The weights of a tree.

    Attributes:
        arrays: every array outside the optimizers, be it a weight or not.
        owners: an optimizer's root → what its slots mirror, where that could be told.
        names, kinds: by path.
        averages: where an averaged copy of the parameters is → where those are.
    """

    def __init__(self, tree: Any, chains: Sequence[Chain]) -> None:
        self._tree, self._optimizers = tree, [chain.root for chain in chains]
        self.arrays = {
            path: tensor
            for path, tensor in tensors(tree).items()
            if not is_under(path, self._optimizers) and not _is_random_key(path, tensor)
        }
        self._by_ending: dict[Path, list[Path]] = defaultdict(list)
        for path in self.arrays:
            self._by_ending[path[-1:]].append(path)
        self.owners = {chain.root: owner for chain in chains if (owner := self._owner(chain))}
        self.averages: dict[Path, Path] = {}
        self.names: dict[Path, str] = {}
        self.kinds: dict[Path, str] = {}
        self._name(self._roots(chains))

    def mirrors(self, field: Field, base: Path) -> bool:
        own = tensors(field.node)
        weights = [self.arrays.get(base + path) for path in own]
        return all(
            weight is not None
            and (fits(slot.shape, weight.shape) if path else slot.shape == weight.shape)
            for (path, slot), weight in zip(own.items(), weights, strict=True)
        )

    def _bases(self, field: Field) -> list[Path]:
        first = next(iter(tensors(field.node)))
        ends = self._by_ending[first[-1:]] if first else self.arrays
        starts = dict.fromkeys(path[: len(path) - len(first)] for path in ends)
        return [base for base in starts if self.mirrors(field, base)]

    def _owner(self, chain: Chain) -> Owner | None:
        known = [field for field in chain.fields if field.name in FIELDS]
        trees = known or [field for field in chain.fields if () not in tensors(field.node)]
        found = [bases for field in trees if (bases := self._bases(field))]
        fitting = [base for base in found[0] if all(base in b for b in found)] if found else []
        if len(fitting) <= 1:
            return Owner(fitting[0], True) if fitting else None
        if (beside := (*chain.root[:-1], "params")) in fitting:
            return Owner(beside, True)
        ranks = {base: _affinity(base, chain.root) for base in fitting}
        best = [base for base in fitting if ranks[base] == max(ranks.values())]
        return Owner(best[0], False) if len(best) == 1 else None

    def _roots(self, chains: Sequence[Chain]) -> list[_Root]:
        roots = list(self._collections(self._tree, ()))
        for chain in chains:
            if owner := self.owners.get(chain.root):
                fields = [field for field in chain.fields if self.mirrors(field, owner.base)]
                trained = [owner.base + path for field in fields for path in tensors(field.node)]
                self.kinds |= dict.fromkeys(trained, "parameter")
                paths = [root.path for root in roots]
                if not all(is_under(path, paths) for path in trained):
                    roots.append(_Root(owner.base, owner.base, None))
        # In a tree of weights alone, "model" is just one of the parts.
        for holder in holders(self._optimizers) if chains and not roots else ():
            keys = [key for key in _MODELS if tensors(children(self._node(holder)).get(key))]
            roots += [_Root((*holder, key), (*holder, key), None) for key in keys]
        roots = roots or [_Root((), (), None)]
        for root in roots:
            self._find_averages(root.path)
        return [root for root in roots if root.path not in self.averages]

    def _node(self, path: Path) -> Any:
        return node_at(self._tree, path)

    def _collections(self, node: Any, path: Path) -> Iterator[_Root]:
        """linen's "params", and the other collections beside it."""
        inner = children(node)
        params = inner.get("params")
        has_params = bool(tensors(params).keys() - {()})
        modules = children(children(params).get("params", params)).keys()
        is_old_optimizer = "param_states" in children(inner.get("state"))
        for key, child in inner.items():
            at = (*path, key)
            if at in self._optimizers or not tensors(child).keys() - {()}:
                continue
            # The retired flax.optim has its accumulators beside a "target".
            if key == "params" or (key == "target" and is_old_optimizer):
                yield _Root(at, path, "parameter")
            elif _OTHER_MODEL.fullmatch(str(key)) and (has_params or self._optimizers):
                yield _Root(at, at, "parameter")
            elif has_params and tensors(child).keys() & tensors(params).keys():
                yield _Root(at, at, None)
            elif has_params and (key in _BUFFERS or children(child).keys() & modules):
                yield _Root(at, path, "buffer")
            else:
                yield from self._collections(child, at)

    def _find_averages(self, model: Path) -> None:
        if not model or is_average_name(str(model[-1])):
            return
        shapes = {path: tensor.shape for path, tensor in tensors(self._node(model)).items()}
        for key, node in children(self._node(model[:-1])).items():
            at = (*model[:-1], key)
            is_trained = any(owner.base == at for owner in self.owners.values())
            if is_average_name(str(key)) and not is_trained and at not in self._optimizers:
                own = {path: tensor.shape for path, tensor in tensors(node).items()}
                # Beside two models of one shape, it is the average of the main one.
                is_free = at not in self.averages or model[-1] in _MODELS
                if is_free and own and own.items() <= shapes.items():
                    self.averages[at] = model

    def _name(self, roots: Sequence[_Root]) -> None:
        common = min(shared_length(roots[0].prefix, root.prefix) for root in roots)
        namer = Namer()
        for root in roots:
            for path, tensor in tensors(self._node(root.path), root.path).items():
                is_counter = path not in self.kinds and not root.kind and _is_counter(path, tensor)
                if path in self.names or path not in self.arrays or is_counter:
                    continue
                if is_under(path, self.averages):
                    continue
                name = weight_name((*root.prefix[common:], *path[len(root.path) :]))
                self.names[path] = namer.claim(
                    name if name and namer.is_free(name) else joined(path) or "array"
                )
                if "batch_stats" in path[:-1] or root.kind == "buffer":
                    self.kinds[path] = "buffer"
                elif root.kind:
                    self.kinds.setdefault(path, root.kind)


def weight_name(path: Path) -> str:
    """Without the collection, so that a TrainState and a file of variables agree."""
    return joined([*(key for key in path[:-1] if key not in ("params", "batch_stats")), *path[-1:]])


def _is_counter(path: Path, tensor: Tensor) -> bool:
    is_named = bool(path) and path[-1] in (*STEPS, *EPOCHS)
    return is_named and not tensor.dtype.inexact and count_in(tensor) is not None


def _affinity(base: Path, optimizer: Path) -> tuple[int, int, bool, bool]:
    """How strongly place and name tie a model to an optimizer."""
    near = shared_length(base, optimizer)
    ours, theirs = (set(re.split(r"[._]", joined(path[near:]))) for path in (base, optimizer))
    is_plain = len(base) == near + 1 and base[-1] in _MODELS
    is_copy = is_average_name(joined(base[near:])) or ("target" in ours and len(ours) > 1)
    return near, len(ours & theirs - {"state"}), is_plain, not is_copy


def _is_random_key(path: Path, tensor: Tensor) -> bool:
    return tensor.dtype == DType.UINT32 and bool(_RANDOM_KEY.search(joined(path)))
