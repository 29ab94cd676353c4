"""The names under which a file that `torch.save` wrote has a live run's weights and objects."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptfmt._frameworks.torch import state_dicts
from ckptfmt._frameworks.torch.survey import weights_in
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._reset.undo import Undo
from ckptfmt.torch._modules import LiveModule

_WRAPPERS = re.compile(r"^module\.|(?<![^.])_orig_mod\.")
_OTHER_SPELLINGS = {"model": ("state_dict", "model_state_dict"), "scheduler": ("lr_scheduler",)}


def bare(path: str) -> str:
    """Return a submodule's path without any part that a wrapper may have added."""
    return _WRAPPERS.sub("", f"{path}.").removesuffix(".")


def without_wrappers(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Take out the name parts that DDP and torch.compile add, where the live model lacks them."""
    new_names = {}
    for name in source.weights:
        shorter = name
        while shorter not in target.weights and _WRAPPERS.search(shorter):
            shorter = _WRAPPERS.sub("", shorter, count=1)
        if shorter in target.weights and shorter != name:
            new_names[name] = shorter
    return renamed(source, new_names)


def renamed(source: Checkpoint, new_names: Mapping[str, str]) -> Checkpoint:
    """Rename some weights, and their slots with them, unless two would then have one name."""
    weights = {new_names.get(name, name): tensor for name, tensor in source.weights.items()}
    if not new_names or len(weights) < len(source.weights):
        return source
    optimizers = {
        name: rename_parameters(optimizer, new_names)
        for name, optimizer in source.optimizers.items()
    }
    return replace(source, weights=weights, optimizers=optimizers)


def with_modules_from_state(
    source: Checkpoint, target: Checkpoint, modules: Mapping[str, tuple[LiveModule, str]]
) -> Checkpoint:
    """Make weights of a module's state dict that the reader left in the state, such as an EMA."""
    for keyword, (module, prefix) in modules.items():
        key = next((k for k in spellings(keyword) if isinstance(source.state.get(k), dict)), None)
        if key is None or any(prefix + name in source.weights for name in module.tensors):
            continue
        entries = {
            name: tensor
            for name, tensor in weights_in(source.state[key]).items()
            if name not in module.others
        }
        if not any(prefix + name in target.weights for name in entries):
            continue
        state = dict(source.state)
        state[key] = {name: value for name, value in state[key].items() if name not in entries}
        if not state[key]:
            del state[key]
        weights = {prefix + name: tensor for name, tensor in entries.items()}
        source = replace(source, weights={**source.weights, **weights}, state=state)
    return source


def with_packed_entries(
    source: Checkpoint, modules: Mapping[str, tuple[LiveModule, str]]
) -> Checkpoint:
    """Put a quantized layer's entries together again, which the reader has made weights of."""
    if not any(module.others for module, _ in modules.values()):
        return source
    packed = state_dicts.packed_entries(source)
    weights, state = dict(source.weights), dict(source.state)
    for keyword, (module, prefix) in modules.items():
        key = next((k for k in spellings(keyword) if isinstance(state.get(k), dict)), None)
        for name in (name for name in module.others if prefix + name in packed):
            entry, parts = packed[prefix + name]
            for part in parts:
                weights.pop(part, None)
            if key is None:  # The file is a bare state dict.
                state[name] = entry
            else:
                state[key] = {**state[key], name: entry}
    return replace(source, weights=weights, state=state) if packed else source


def start_lazy_averages(modules: Mapping[str, Any], source: Checkpoint, undo: Undo) -> None:
    """Have ema-pytorch's wrapper make its copy now, if it would at its first update."""
    for keyword, module in modules.items():
        if not hasattr(module, "init_ema") or getattr(module, "ema_model", module) is not None:
            continue
        saved = [source.state[key] for key in spellings(keyword) if key in source.state]
        names = [*source.weights, *(name for entry in saved for name in weights_in(entry))]
        if any("ema_model." in str(name) for name in names):
            undo.append(partial(setattr, module, "ema_model", None))
            module.init_ema()


def spellings(keyword: str) -> list[str]:
    """Return the keys that an object's state is usually saved under, best first."""
    others = _OTHER_SPELLINGS.get(keyword, ())
    return [keyword, f"{keyword}_state_dict", f"{keyword}_state", *others]
