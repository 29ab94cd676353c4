"""Which arrays of a tree are weights, what they are called, and which model an optimizer trains."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptfmt._frameworks.flax.algorithms import FIELDS
from ckptfmt._frameworks.flax.chains import Chain, Field
from ckptfmt._frameworks.flax.paths import (
    children,
    count_in,
    holders,
    is_array,
    is_tree_of_arrays,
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
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path

# The keys under which trees commonly have their counters, their buffers and their model.
STEP_KEYS = ("step", "global_step")
EPOCH_KEYS = ("epoch",)
_BUFFER_KEYS = ("batch_stats", "constants", "buffers", "model_state", "mutables")
_MODEL_KEYS = ("params", "model", "target", "weights")

_OTHER_MODEL_KEY = re.compile(r"(?!hyper|opt).+_params|params_(?!axes).+")
_RANDOM_KEY = re.compile(r"(^|\.)(rngs|jax_random_key)\.|(^|[._])(p?rngs?|keys?)$")


class Owner(NamedTuple):
    """The model that an optimizer trains: where the tree is that its slots mirror."""

    base: Path
    is_certain: bool


@dataclass(frozen=True)
class Weights:
    """The weights of a tree, by their paths.

    Attributes:
        arrays: every array outside the optimizers, be it a weight or not.
        names: of the arrays that are weights.
        kinds: "parameter" or "buffer", where that could be told.
        owners: an optimizer's root → the model that it trains, where that could be told.
        averages: where an averaged copy of a model is → where that model is.
    """

    arrays: dict[Path, Tensor]
    names: dict[Path, str]
    kinds: dict[Path, str]
    owners: dict[Path, Owner]
    averages: dict[Path, Path]


class _Collection(NamedTuple):
    """A subtree of weights.

    Attributes:
        prefix: the path that its weights' names start with, in place of `path`.
        kind: that of its weights; None if it doesn't tell.
    """

    path: Path
    prefix: Path
    kind: str | None


def find_weights(tree: Any, chains: Sequence[Chain]) -> Weights:
    """Find and name the weights of a tree, given the optimizers in it."""
    optimizer_roots = [chain.root for chain in chains]
    arrays = {
        path: tensor
        for path, tensor in tensors(tree).items()
        if not is_under(path, optimizer_roots) and not _is_random_key(path, tensor)
    }
    owners = _find_owners(chains, arrays)

    collections = list(_linen_collections(tree, (), optimizer_roots))
    trained: list[Path] = []
    for chain in chains:
        if owner := owners.get(chain.root):
            paths = _trained_paths(chain, owner.base, arrays)
            trained += paths
            covered = [collection.path for collection in collections]
            if not all(is_under(path, covered) for path in paths):
                collections.append(_Collection(owner.base, owner.base, None))
    # Only beside an optimizer: in a tree of weights alone, "model" is just one of the parts.
    if chains and not collections:
        collections = list(_models_beside(tree, optimizer_roots))
    if not collections:
        collections = [_Collection((), (), None)]

    in_training = {*optimizer_roots, *(owner.base for owner in owners.values())}
    averages = _find_averages(tree, [collection.path for collection in collections], in_training)
    collections = [collection for collection in collections if collection.path not in averages]
    candidates = {path for path in arrays if not is_under(path, averages)}
    names, kinds = _names_and_kinds(tree, collections, candidates, trained)
    return Weights(arrays, names, kinds, owners, averages)


def weight_name(path: Path) -> str:
    """Name a weight without its collection, so that a TrainState and a file of variables agree."""
    modules = [key for key in path[:-1] if key not in ("params", "batch_stats")]
    return joined([*modules, *path[-1:]])


def mirrors(field: Field, base: Path, arrays: Mapping[Path, Tensor]) -> bool:
    """Tell whether each tensor of a field fits the array that has the same path below `base`."""
    for path, slot in tensors(field.node).items():
        weight = arrays.get(base + path)
        if weight is None:
            return False
        # A lone array has no path to vouch for it, so only its very shape will do.
        has_fitting_shape = fits(slot.shape, weight.shape) if path else slot.shape == weight.shape
        if not has_fitting_shape:
            return False
    return True


def _is_random_key(path: Path, tensor: Tensor) -> bool:
    return tensor.dtype == DType.UINT32 and bool(_RANDOM_KEY.search(joined(path)))


def _find_owners(chains: Sequence[Chain], arrays: Mapping[Path, Tensor]) -> dict[Path, Owner]:
    """Return the model that each optimizer trains, by the optimizer's root."""
    by_last_key: dict[Path, list[Path]] = defaultdict(list)
    for path in arrays:
        by_last_key[path[-1:]].append(path)

    def mirrored_by(field: Field) -> list[Path]:
        first = next(iter(tensors(field.node)))
        ends = by_last_key[first[-1:]] if first else arrays
        bases = dict.fromkeys(path[: len(path) - len(first)] for path in ends)
        return [base for base in bases if mirrors(field, base, arrays)]

    owners = {}
    for chain in chains:
        fields = [field for field in chain.fields if field.name in FIELDS]
        if not fields:
            fields = [field for field in chain.fields if not is_array(field.node)]
        # A field that mirrors nothing is no slot, and has no say.
        votes = [bases for field in fields if (bases := mirrored_by(field))]
        if not votes:
            continue
        agreed = [base for base in votes[0] if all(base in bases for bases in votes)]
        if owner := _choose_owner(agreed, chain.root):
            owners[chain.root] = owner
    return owners


def _choose_owner(bases: Sequence[Path], optimizer: Path) -> Owner | None:
    """Choose among the models that an optimizer's slots fit; None if no one stands out."""
    if not bases:
        return None
    if len(bases) == 1:
        return Owner(bases[0], is_certain=True)
    in_same_train_state = (*optimizer[:-1], "params")
    if in_same_train_state in bases:
        return Owner(in_same_train_state, is_certain=True)
    affinities = {base: _affinity(base, optimizer) for base in bases}
    highest = max(affinities.values())
    best = [base for base in bases if affinities[base] == highest]
    return Owner(best[0], is_certain=False) if len(best) == 1 else None


def _affinity(model: Path, optimizer: Path) -> tuple[int, int, bool, bool]:
    """Rank how strongly place and name tie a model to an optimizer. Earlier items weigh more."""
    nearness = shared_length(model, optimizer)
    model_name = joined(model[nearness:])
    model_words = set(re.split(r"[._]", model_name))
    optimizer_words = set(re.split(r"[._]", joined(optimizer[nearness:]))) - {"state"}
    has_usual_key = len(model) == nearness + 1 and model[-1] in _MODEL_KEYS
    is_target_network = "target" in model_words and len(model_words) > 1
    is_copy = is_target_network or is_average_name(model_name)
    return nearness, len(model_words & optimizer_words), has_usual_key, not is_copy


def _trained_paths(chain: Chain, base: Path, arrays: Mapping[Path, Tensor]) -> list[Path]:
    """Return the arrays below `base` for which an optimizer has slots."""
    fields = [field for field in chain.fields if mirrors(field, base, arrays)]
    return [base + path for field in fields for path in tensors(field.node)]


def _linen_collections(node: Any, path: Path, optimizers: Sequence[Path]) -> Iterator[_Collection]:
    """Yield each "params" of linen below a node, and the other collections beside it."""
    entries = children(node)
    params = entries.get("params")
    has_params = is_tree_of_arrays(params)
    parameter_paths = tensors(params).keys()
    modules = children(children(params).get("params", params)).keys()
    # The retired flax.optim has its accumulators beside a "target".
    is_flax_optim = "param_states" in children(entries.get("state"))
    for key, child in entries.items():
        child_path = (*path, key)
        if child_path in optimizers or not is_tree_of_arrays(child):
            continue
        if key == "params" or (key == "target" and is_flax_optim):
            yield _Collection(child_path, path, "parameter")
        elif _OTHER_MODEL_KEY.fullmatch(str(key)) and (has_params or optimizers):
            yield _Collection(child_path, child_path, "parameter")
        elif has_params and tensors(child).keys() & parameter_paths:
            yield _Collection(child_path, child_path, None)
        elif has_params and (key in _BUFFER_KEYS or children(child).keys() & modules):
            yield _Collection(child_path, path, "buffer")
        else:
            yield from _linen_collections(child, child_path, optimizers)


def _models_beside(tree: Any, optimizers: Sequence[Path]) -> Iterator[_Collection]:
    """Yield what has a model's usual key, on the way to the optimizers."""
    for holder in holders(optimizers):
        entries = children(node_at(tree, holder))
        for key in _MODEL_KEYS:
            if tensors(entries.get(key)):
                yield _Collection((*holder, key), (*holder, key), None)


def _find_averages(tree: Any, models: Sequence[Path], in_training: set[Path]) -> dict[Path, Path]:
    """Find the averaged copies that lie beside these models, and the model of each.

    Whatever is `in_training` is none, though it be named like one.
    """
    averages: dict[Path, Path] = {}
    for model in models:
        if not model or is_average_name(str(model[-1])):
            continue
        model_shapes = _shapes(node_at(tree, model))
        for key, node in children(node_at(tree, model[:-1])).items():
            path = (*model[:-1], key)
            if not is_average_name(str(key)) or path in in_training:
                continue
            # Beside two models of one shape, it is the average of the main one.
            if path in averages and model[-1] not in _MODEL_KEYS:
                continue
            shapes = _shapes(node)
            if shapes and shapes.items() <= model_shapes.items():
                averages[path] = model
    return averages


def _shapes(node: Any) -> dict[Path, Shape]:
    return {path: tensor.shape for path, tensor in tensors(node).items()}


def _names_and_kinds(
    tree: Any, collections: Sequence[_Collection], candidates: set[Path], trained: Sequence[Path]
) -> tuple[dict[Path, str], dict[Path, str]]:
    """Name the candidates that are in a collection, and tell their kinds where that can be done."""
    names: dict[Path, str] = {}
    kinds = dict.fromkeys(trained, "parameter")
    namer = Namer()
    # Only the part of a prefix that tells the models apart goes into a name.
    common = min(shared_length(collections[0].prefix, other.prefix) for other in collections)
    for root, prefix, kind in collections:
        for path, tensor in tensors(node_at(tree, root), root).items():
            if path in names or path not in candidates:
                continue
            if kind is None and path not in kinds and _is_counter(path, tensor):
                continue
            name = weight_name((*prefix[common:], *path[len(root) :]))
            if not name or not namer.is_free(name):
                name = joined(path) or "array"
            names[path] = namer.claim(name)
            if kind == "buffer" or "batch_stats" in path[:-1]:
                kinds[path] = "buffer"
            elif kind is not None:
                kinds.setdefault(path, kind)
    return names, kinds


def _is_counter(path: Path, tensor: Tensor) -> bool:
    has_counter_key = bool(path) and path[-1] in (*STEP_KEYS, *EPOCH_KEYS)
    return has_counter_key and not tensor.dtype.inexact and count_in(tensor) is not None
