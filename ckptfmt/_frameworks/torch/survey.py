"""Finding the models, optimizers and counters in whatever was passed to torch.save."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.torch.containers import children
from ckptfmt._frameworks.torch.conventions import Convention
from ckptfmt._frameworks.torch.optimizers import is_optimizer
from ckptfmt._frameworks.torch.vocabulary import PARAMETER, REQUIRES_GRAD, tensor_in
from ckptfmt._model.counters import as_counter
from ckptfmt._model.flat import Namer, tree_name
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.records import Record
from ckptfmt._model.roles import is_average_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path

_MAIN_MODEL = re.compile(
    r"(model|net|network|module)?_?(state_dict|state|weights|params)?|model_dict", re.IGNORECASE
)
_NEVER_WEIGHTS = re.compile(
    r"hyper_?param|hparams|^(args|cfg|config|callbacks|loops|metrics)$|extra_state$"
    r"|(^|_)(rng|random|scheduler|schedulers|scaler)(_|$)"
)
_WEIGHT_NAME = re.compile(r"(^|\.)(weight|bias)(_|$)")


@dataclass
class Survey:
    """Where things are.

    Attributes:
        models: the path of a container of weights → the prefix of their names.
        averages: the paths of containers of averaged weights.
        doubtful: the paths of other dicts that hold nothing but arrays of floats.
        strays: path → a tensor that seems to be trained, but is in no model.
        optimizers: path → name.
        counters: "step" or "epoch" → path.
    """

    models: dict[Path, str] = field(default_factory=dict)
    averages: list[Path] = field(default_factory=list)
    doubtful: list[Path] = field(default_factory=list)
    strays: dict[Path, Tensor] = field(default_factory=dict)
    optimizers: dict[Path, str] = field(default_factory=dict)
    counters: dict[str, Path] = field(default_factory=dict)


def survey(root: Any, convention: Convention) -> Survey:
    searched = dict(containers(root))
    optimizers = [path for path, value in searched.items() if is_optimizer(value)]
    holders = {p: v for p, v in searched.items() if p not in optimizers and weights_in(v)}
    models = [path for path, value in holders.items() if _is_model(path, value)]
    averages = [path for path in models if is_average_name(tree_name(path))]
    if len(averages) == len(models):
        averages = []
    if convention.models is not None:
        models = [path for path in convention.models if isinstance(holders.get(path), dict)]
        averages = [path for path in averages if path not in models]
        averages += [path for path in convention.averages if weights_in(value_at(root, path))]
    elif not models:  # Nothing looks like a state dict, so any tensor that isn't a score counts.
        models = [p for p, v in holders.items() if any(t.ndim for t in weights_in(v).values())]
        models = models or [path for path in holders if path == () and not optimizers]
    placed = [*models, *averages]
    found = Survey(
        models=_prefixes({path: holders[path] for path in models if path not in averages}),
        averages=averages,
        doubtful=[
            p
            for p, v in holders.items()
            if p not in placed and (_is_all_floats(v) or _is_model(p, v))
        ],
        strays=_strays(holders, [path for path in placed if path in holders]),
        optimizers=_optimizer_names(optimizers),
    )
    for counter, paths in (("step", convention.step), ("epoch", convention.epoch)):
        for path in paths:
            value = value_at(root, path)
            is_weight = path[:-1] in found.models and type(value) is Tensor
            if not is_weight and as_counter(value) is not None:
                found.counters.setdefault(counter, path)
    return found


def weights_in(container: Any) -> dict[Any, Tensor]:
    """The tensors in a container that can be given a name."""
    return {
        key: tensor
        for key, value in children(container)
        if (tensor := tensor_in(value)) and (is_name(key) or not isinstance(container, dict))
    }


def fields(value: Any) -> Any:
    """A record's attributes; anything else as it is."""
    return value.state if type(value) is Record else value


def value_at(root: Any, path: Path) -> Any:
    for key in path:
        holder = fields(root)
        if isinstance(holder, dict):
            root = holder.get(key)
        else:
            root = holder[key] if type(holder) is list and holder and key == -1 else None
    return root


def containers(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not children(value):
        return
    yield path, value
    if is_optimizer(value):
        return
    for key, child in children(value):
        if type(key) is int or (is_name(key) and may_hold_weights(key, child)):
            yield from containers(child, (*path, key))


def may_hold_weights(key: str, value: Any) -> bool:
    if not _NEVER_WEIGHTS.search(key):
        return True
    # A module may be called "random_projection" or "feature_scaler".
    return isinstance(value, dict) and hasattr(value, "_metadata") and _has_layers(value)


def _has_layers(container: dict[Any, Any]) -> bool:
    return any(map(_WEIGHT_NAME.search, weights_in(container)))


def _is_main(path: Path) -> bool:
    return all(type(key) is str and _MAIN_MODEL.fullmatch(key) for key in path)


def _is_model(path: Path, container: Any) -> bool:
    if not isinstance(container, dict):
        return False
    weights = weights_in(container)
    dotted = [key for key, tensor in weights.items() if "." in key and tensor.ndim]
    if hasattr(container, "_metadata") or any(map(_WEIGHT_NAME.search, dotted)):
        return True
    # Beside other entries, a tensor called "weight" may be anything, such as a loss's.
    only_tensors = len(weights) == len(container)
    plausible = bool(dotted) or _has_layers(container)
    return (only_tensors and plausible) or (path != () and _is_main(path))


def _is_all_floats(container: Any) -> bool:
    floats = [t for t in weights_in(container).values() if t.ndim and t.dtype.inexact]
    return isinstance(container, dict) and len(floats) == len(container)


def _strays(holders: dict[Path, Any], models: list[Path]) -> dict[Path, Tensor]:
    placed = {tensor._identity for path in models for tensor in weights_in(holders[path]).values()}
    return {
        (*path, key): tensor
        for path, container in holders.items()
        for key, tensor in weights_in(container).items()
        # A scalar that only requires a gradient is a loss.
        if PARAMETER in tensor._tags or (REQUIRES_GRAD in tensor._tags and tensor.ndim)
        if tensor._identity not in placed
    }


def _prefixes(models: dict[Path, Any]) -> dict[Path, str]:
    """Prefixes as short as can be, such that a weight's name tells which model it is in."""
    full = {path: "".join(f"{key}." for key in path) for path in models}
    short = {path: re.sub(r"[._]state(_dict)?\.$", ".", prefix) for path, prefix in full.items()}
    main = [path for path in models if _is_main(path) or len(models) == 1]
    unprefixed = short | {main[0]: ""} if len(main) == 1 else short
    for prefixes in (unprefixed, short, full):
        if _are_telling(prefixes, models):
            return prefixes
    return {path: f"{number}." for number, path in enumerate(models)}


def _are_telling(prefixes: dict[Path, str], models: dict[Path, Any]) -> bool:
    distinct = set(prefixes.values())
    return len(distinct) == len(prefixes) and all(
        longest_prefix(f"{prefix}{key}", distinct) == prefix
        for path, prefix in prefixes.items()
        for key in weights_in(models[path])
    )


def longest_prefix(name: str, prefixes: set[str]) -> str | None:
    end = len(name)
    while end >= 0:
        end = name.rfind(".", 0, end)
        if name[: end + 1] in prefixes:
            return name[: end + 1]
    return None


def _optimizer_names(paths: list[Path]) -> dict[Path, str]:
    if len(paths) == 1:
        return {paths[0]: "main"}
    namer = Namer()
    names = [re.sub(r"^optimizers?/|[/_]state_dict$", "", tree_name(path)) for path in paths]
    return {
        path: namer.claim(name.replace("/", ".")) for path, name in zip(paths, names, strict=True)
    }
