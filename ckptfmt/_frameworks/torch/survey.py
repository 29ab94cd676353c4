"""The search for models, optimizers and counters in whatever was passed to torch.save."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ckptfmt._frameworks.torch.containers import children, value_at
from ckptfmt._frameworks.torch.conventions import Convention
from ckptfmt._frameworks.torch.optimizers import is_optimizer
from ckptfmt._frameworks.torch.vocabulary import PARAMETER, REQUIRES_GRAD, tensor_in
from ckptfmt._model.counters import as_counter
from ckptfmt._model.flat import Namer, tree_name
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.roles import is_average_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path

_MAIN_MODEL = re.compile(
    r"(model|net|network|module)?_?(state_dict|state|weights|params)?|model_dict", re.IGNORECASE
)
_NEVER_WEIGHTS = re.compile(
    r"hyper_?param|hparams|^(args|cfg|config|callbacks|loops|metrics)$|extra_state$"
    r"|(^|_)(rng|random|scheduler|schedulers|scaler)(_|$)"
    r"|fp32_(flat_)?groups$"  # DeepSpeed's slices of the master copies.
)
_WEIGHT_NAME = re.compile(r"(^|\.)(weight|bias)(_|$)")

# The containers that hold tensors directly, by their paths.
_Holders = dict[Path, Any]


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Where the parts of a checkpoint are in a saved object.

    Attributes:
        models: the path of a container of weights → the prefix of their names.
        averages: the paths of containers of averaged weights.
        doubtful: the paths of other dicts that a user may take for weights.
        strays: path → a tensor that seems to be trained, but is in no model.
        optimizers: path → name.
        counters: "step" or "epoch" → path.
    """

    models: dict[Path, str]
    averages: list[Path]
    doubtful: list[Path]
    strays: dict[Path, Tensor]
    optimizers: dict[Path, str]
    counters: dict[str, Path]


def survey(root: Any, convention: Convention) -> Survey:
    """Find the parts of a saved object, by a trainer's convention or else by their structure."""
    optimizers: list[Path] = []
    holders: _Holders = {}
    for path, container in searchable_containers(root):
        if is_optimizer(container):
            optimizers.append(path)
        elif weights_in(container):
            holders[path] = container

    models, averages = _find_models(root, holders, convention, has_optimizers=bool(optimizers))
    placed = {*models, *averages}
    doubtful = [
        path
        for path, container in holders.items()
        if path not in placed and (_is_all_floats(container) or _is_model(path, container))
    ]
    prefixes = _choose_prefixes({path: holders[path] for path in models})
    return Survey(
        models=prefixes,
        averages=averages,
        doubtful=doubtful,
        strays=_find_strays(holders, placed),
        optimizers=_name_optimizers(optimizers),
        counters=_find_counters(root, convention, prefixes),
    )


def searchable_containers(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each container that may hold weights or be an optimizer, parents first."""
    items = children(value)
    if not items:
        return
    yield path, value
    if is_optimizer(value):
        return
    for key, child in items:
        if may_hold_weights(key, child):
            yield from searchable_containers(child, (*path, key))


def may_hold_weights(key: Any, value: Any) -> bool:
    """Tell whether an entry is worth searching, unlike a config or a generator's state."""
    if type(key) is int:
        return True
    if not is_name(key):
        return False
    if not _NEVER_WEIGHTS.search(key):
        return True
    # A module may be called "random_projection" or "feature_scaler".
    return isinstance(value, dict) and hasattr(value, "_metadata") and _has_layers(value)


def is_state_dict_entry(container: dict[Any, Any], key: Any) -> bool:
    """Tell by its key, or by its dict, whether an entry is one of a module's tensors."""
    if not is_name(key):
        return False
    return hasattr(container, "_metadata") or "." in key or key in ("weight", "bias")


def weights_in(container: Any) -> dict[Any, Tensor]:
    """Return the tensors in a container that can be given a name, by their keys."""
    is_sequence = not isinstance(container, dict)
    weights = {}
    for key, value in children(container):
        tensor = tensor_in(value)
        if tensor is not None and (is_sequence or is_name(key)):
            weights[key] = tensor
    return weights


def longest_prefix(name: str, prefixes: set[str]) -> str | None:
    """Return the longest of the prefixes that a name has. Each is empty, or ends in a dot."""
    end = len(name)
    while end >= 0:
        end = name.rfind(".", 0, end)
        if name[: end + 1] in prefixes:
            return name[: end + 1]
    return None


def _find_models(
    root: Any, holders: _Holders, convention: Convention, *, has_optimizers: bool
) -> tuple[list[Path], list[Path]]:
    """Return the paths of the models' weights, and those of averaged copies of them."""
    models = [path for path, container in holders.items() if _is_model(path, container)]
    averages = [path for path in models if is_average_name(tree_name(path))]
    if len(averages) == len(models):  # With nothing else in the file, the averages are the model.
        averages = []

    if convention.models is not None:
        models = [path for path in convention.models if isinstance(holders.get(path), dict)]
        averages = [path for path in averages if path not in models]
        averages += [path for path in convention.averages if weights_in(value_at(root, path))]
    elif not models:
        # Nothing looks like a state dict, so any tensor that isn't a score counts.
        for path, container in holders.items():
            if any(tensor.ndim for tensor in weights_in(container).values()):
                models.append(path)
        if not models and () in holders and not has_optimizers:
            models.append(())
    return [path for path in models if path not in averages], averages


def _is_model(path: Path, container: Any) -> bool:
    """Tell whether a container looks like a module's state dict."""
    if not isinstance(container, dict):
        return False
    # Only `Module.state_dict` sets this attribute.
    if hasattr(container, "_metadata"):
        return True
    weights = weights_in(container)
    dotted_keys = [key for key, tensor in weights.items() if "." in key and tensor.ndim]
    if any(map(_WEIGHT_NAME.search, dotted_keys)):
        return True
    # Beside other entries, a tensor called "weight" may be anything, such as a loss's.
    if len(weights) == len(container) and (dotted_keys or _has_layers(container)):
        return True
    return path != () and _is_main(path)


def _has_layers(container: dict[Any, Any]) -> bool:
    return any(map(_WEIGHT_NAME.search, weights_in(container)))


def _is_main(path: Path) -> bool:
    """Tell whether a path is one of those under which a file's main model is usually saved."""
    return all(type(key) is str and _MAIN_MODEL.fullmatch(key) for key in path)


def _is_all_floats(container: Any) -> bool:
    """Tell whether a container is a dict of nothing but arrays of floats."""
    if not isinstance(container, dict):
        return False
    tensors = weights_in(container).values()
    if len(tensors) != len(container):
        return False
    return all(tensor.ndim and tensor.dtype.inexact for tensor in tensors)


def _find_strays(holders: _Holders, placed: set[Path]) -> dict[Path, Tensor]:
    """Return the tensors that seem to be trained, but are in none of the `placed` containers."""
    weights = {
        tensor._identity
        for path in placed & holders.keys()
        for tensor in weights_in(holders[path]).values()
    }
    strays = {}
    for path, container in holders.items():
        for key, tensor in weights_in(container).items():
            # A scalar that only requires a gradient is a loss.
            needs_gradient = REQUIRES_GRAD in tensor._tags and tensor.ndim > 0
            if (PARAMETER in tensor._tags or needs_gradient) and tensor._identity not in weights:
                strays[(*path, key)] = tensor
    return strays


def _find_counters(root: Any, convention: Convention, models: Collection[Path]) -> dict[str, Path]:
    """Return the paths of the step and the epoch, where the saved object has them."""
    counters: dict[str, Path] = {}
    for counter, paths in (("step", convention.step), ("epoch", convention.epoch)):
        for path in paths:
            value = value_at(root, path)
            is_weight = path[:-1] in models and type(value) is Tensor
            if not is_weight and as_counter(value) is not None:
                counters[counter] = path
                break
    return counters


def _choose_prefixes(models: _Holders) -> dict[Path, str]:
    """Return prefixes as short as can be, such that a weight's name tells which model it is in."""
    full = {path: "".join(f"{key}." for key in path) for path in models}
    short = {path: re.sub(r"[._]state(_dict)?\.$", ".", prefix) for path, prefix in full.items()}
    choices = [short, full]
    main = [path for path in models if len(models) == 1 or _is_main(path)]
    if len(main) == 1:
        choices.insert(0, short | {main[0]: ""})
    for prefixes in choices:
        if _are_unambiguous(prefixes, models):
            return prefixes
    return {path: f"{number}." for number, path in enumerate(models)}


def _are_unambiguous(prefixes: dict[Path, str], models: _Holders) -> bool:
    """Tell whether each weight's name would lead back to the model that it is in."""
    distinct = set(prefixes.values())
    if len(distinct) < len(prefixes):
        return False
    return all(
        longest_prefix(f"{prefix}{key}", distinct) == prefix
        for path, prefix in prefixes.items()
        for key in weights_in(models[path])
    )


def _name_optimizers(paths: list[Path]) -> dict[Path, str]:
    """Return a distinct name for each optimizer: "main" for a sole one, or else its short path."""
    if len(paths) == 1:
        return {paths[0]: "main"}
    namer = Namer()
    names = {}
    for path in paths:
        name = re.sub(r"^optimizers?/|[/_]state_dict$", "", tree_name(path))
        names[path] = namer.claim(name.replace("/", "."))
    return names
