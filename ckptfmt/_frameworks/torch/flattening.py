"""From a checkpoint to the flattened state dict of torch.distributed.checkpoint.

One that came from such a dict gets its keys back, by the layout that `flat_keys` defines. Any
other gets the keys of `get_state_dict`, which names an optimizer's parameters.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch import flat_keys
from ckptfmt._frameworks.torch.algorithms import TORCH
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._frameworks.torch.containers import changed_at, item_at
from ckptfmt._frameworks.torch.conventions import CONVENTIONS, convention_of
from ckptfmt._frameworks.torch.layout import BARE_VALUE
from ckptfmt._frameworks.torch.survey import longest_prefix, survey
from ckptfmt._frameworks.torch.vocabulary import tensor_in
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption
from ckptfmt._model.tree import Path
from ckptfmt._model.variant import Variant
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.source import parsing

# Loading fails unless every setting of the live group is there. These are torch's defaults for
# those that older releases and other programs don't save.
_ADAM_DEFAULTS = {
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
}


class Flattened(NamedTuple):
    """A flattened state dict, and what it doesn't hold of its checkpoint.

    Attributes:
        side_files: a file's name → the object in it, for what was saved without sharding.
    """

    items: list[tuple[Path, Any]]
    side_files: dict[str, Any]
    lost: list[Loss]


def flatten(checkpoint: Checkpoint) -> Flattened:
    """Return a checkpoint's values, each with the path that torch's planner would give it."""
    layouts = (layout_of(checkpoint, convention.name) for convention in CONVENTIONS)
    layout = next(filter(None, layouts), {}).get(flat_keys.LAYOUT_KEY)
    with parsing("the distributed layout that the checkpoint records"):
        checkpoint, lost = _without_unfit_optimizers(checkpoint, needs_names=layout is None)
        root = assemble(checkpoint)
        if not isinstance(root, dict):
            root = {BARE_VALUE: root}
        layout = layout or {}
        root = _with_optimizers_laid_out(dict(root), checkpoint, layout.get("optimizers", {}))
        side_files = {
            name: _take_side_file(root, keys) for name, keys in layout.get("side_files", {}).items()
        }
        items = list(_leaves(root, (), set(layout.get("whole", ()))))
    return Flattened(items, side_files, lost)


def _without_unfit_optimizers(
    checkpoint: Checkpoint, *, needs_names: bool
) -> tuple[Checkpoint, list[Loss]]:
    optimizers, lost = {}, []
    for name, optimizer in checkpoint.optimizers.items():
        if Variant.of(optimizer).framework not in (None, TORCH.name):
            lost.append(of_optimizer(f"optimizer {name!r}, which is not a torch one", optimizer))
        elif needs_names and optimizer.binding == "unbound":
            why = f"whose parameters have no names until you pass {assumption('order')}"
            lost.append(of_optimizer(f"optimizer {name!r}, {why}", optimizer))
        else:
            optimizers[name] = optimizer
    return replace(checkpoint, optimizers=optimizers), lost


def _with_optimizers_laid_out(
    root: dict[Any, Any], checkpoint: Checkpoint, forms: Mapping[Path, Any]
) -> dict[Any, Any]:
    """Give each state dict the form that it came in, or else that of `get_state_dict`."""
    parts = survey(root, convention_of(root))
    for path, name in parts.optimizers.items():
        saved, form = item_at(root, path), forms.get(path)
        if form is None:
            saved = _by_names(saved, checkpoint.optimizers.get(name), set(parts.models.values()))
        elif form["kind"] == flat_keys.FLATTENED:
            saved = _as_flattened(saved, form["param_names"])
        elif form["kind"] == flat_keys.MEGATRON:
            del root[path[0]]
            for weight, slots in saved["state"].items():
                root |= {f"{path[0]}.state.{slot}.{weight}": v for slot, v in slots.items()}
            continue
        root = _with_value(root, path, saved)
    return root


def _with_value(root: Any, path: Path, value: Any) -> Any:
    return changed_at(root, path, lambda _: value)


def _by_names(saved: Any, optimizer: Optimizer | None, prefixes: set[str]) -> Any:
    """Return a state dict whose ids are its parameters' names within their model."""
    groups = saved.get("param_groups", [])
    ids = [id for group in groups for id in group["params"]]
    names = [name for group in groups for name in group.get("param_names", ())]
    defaults = {}
    if optimizer is not None and len(optimizer.parameters) == len(ids):
        names = optimizer.parameters
        # An optimizer of several models needs their prefixes, to tell their weights apart.
        used = {longest_prefix(name, prefixes) for name in names if not name.startswith("#")}
        if len(used) == 1 and (prefix := used.pop()):
            names = [name.removeprefix(prefix) for name in names]
        if optimizer.algorithm in ("adam", "adamw"):
            defaults = _ADAM_DEFAULTS
    if not ids or len(set(names)) != len(ids):
        return saved
    renamed = dict(zip(ids, names, strict=True))
    named_groups = []
    for group in groups:
        absent = {key: value for key, value in defaults.items() if key not in group}
        named_groups.append({**group, **absent, "params": [renamed[id] for id in group["params"]]})
    state = {renamed.get(id, id): slots for id, slots in saved["state"].items()}
    return {**saved, "state": state, "param_groups": named_groups}


def _as_flattened(saved: Any, param_names: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict as `flatten_optimizer_state_dict` has it."""
    flat: dict[str, Any] = {}
    for parameter, slots in saved["state"].items():
        flat |= {f"state.{parameter}.{slot}": value for slot, value in slots.items()}
    for group in saved["param_groups"]:
        for parameter in group["params"]:
            settings = {key: value for key, value in group.items() if key != "params"}
            if parameter in param_names:
                settings["param_names"] = param_names[parameter]
            flat |= {f"param_groups.{parameter}.{key}": value for key, value in settings.items()}
    return flat


def _take_side_file(root: dict[Any, Any], keys: Mapping[Any, Any]) -> Any:
    """Move a side file's entries out of the root, and return what the file is to hold."""
    saved = {key: root.pop(root_key) for root_key, key in keys.items() if root_key in root}
    return saved.get(None, saved)


def _leaves(value: Any, path: Path, whole: set[Path]) -> Iterator[tuple[Path, Any]]:
    if path in whole or not flat_keys.is_entered(value):
        yield path, tensor_in(value) or value
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, (*path, str(key)), whole)
    else:
        for index, child in enumerate(value):
            yield from _leaves(child, (*path, index), whole)
