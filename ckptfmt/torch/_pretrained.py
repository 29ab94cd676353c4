"""A live model as its own library saves it, for publishing.

Only that library knows the config, the names under which it loads the weights, and which ties it
makes again. So `save_pretrained` writes a draft, which is then published like any other folder.
"""

import copy
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from ckptfmt._files import io
from ckptfmt._live.save import published, save_to
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._storage.drafts import create_draft_folder, exactly, remove_abandoned
from ckptfmt._storage.files import Location, is_url, name_of, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.sizes import Size
from ckptfmt._storage.source import accessing
from ckptfmt.converters.huggingface import FORMAT as HUGGING_FACE
from ckptfmt.torch._modules import unwrapped
from ckptfmt.torch._run import MODEL, Run

_DRAFT = "pretrained"
# torch.compile puts this into the names of a part that it wraps.
_COMPILED = "_orig_mod."
# What a parametrization, pruning or the older weight_norm keeps in the place of a weight.
_REPARAMETRIZED = re.compile(r"(.+?)\.(?:parametrizations\.(\w+)\.original\d*|(\w+)_(?:orig|g))")


def saves_itself(model: Any, format: Format) -> bool:
    """Tell whether a model's library, such as transformers, PEFT or diffusers, writes a format."""
    return format is HUGGING_FACE and callable(getattr(unwrapped(model), "save_pretrained", None))


def publish_pretrained(
    destination: Location, run: Run, *, dtype: Any, fsync: bool, max_shard_size: Size | None
) -> None:
    """Publish a run's model as a folder for `from_pretrained`."""
    _check_is_whole(run)
    module, _ = run.modules[MODEL]
    format = HUGGING_FACE.name
    with _as_pretrained(module.live, destination) as saved:
        public = published(
            saved, destination, format, weights_only=True, dtype=dtype, trust_records=False
        )
        save_to(destination, public, format, fsync, max_shard_size)


@contextmanager
def _as_pretrained(model: Any, destination: Location) -> Iterator[Checkpoint]:
    """Give a block the checkpoint of the folder that a model's `save_pretrained` writes."""
    with ExitStack() as stack:
        with accessing(name_of(destination)):
            folder = stack.enter_context(_draft_beside(destination))
            _save_draft(unwrapped(model), folder)
            folder = _lone_model_in(folder)
        saved = stack.enter_context(io.read(folder, format=HUGGING_FACE.name).checkpoint)
        weights = {name.replace(_COMPILED, ""): tensor for name, tensor in saved.weights.items()}
        yield replace(saved, weights=weights)


def _save_draft(model: Any, folder: str) -> None:
    """Have a model's library write its active adapter, or the model if it has no adapter."""
    adapter = _active_adapter(model)
    if adapter is None and isinstance(model, torch.nn.Module):
        _check_has_plain_weights(model)
    try:
        if adapter is not None and hasattr(model, "get_base_model"):  # It is PEFT's.
            model.save_pretrained(folder, selected_adapters=[adapter])
        elif adapter is not None and hasattr(model, "save_lora_adapter"):  # It is diffusers'.
            model.save_lora_adapter(folder, adapter_name=adapter)
        else:
            model.save_pretrained(folder)
    except (RuntimeError, ValueError) as error:
        raise RefusedError(f"the model's own library can't save it: {error}") from error


def _active_adapter(model: Any) -> str | None:
    """Return the name of the adapter that a model computes with, if it has one that it knows of."""
    is_peft_model = hasattr(model, "get_base_model")
    if not is_peft_model and not getattr(model, "_hf_peft_config_loaded", False):
        return None
    active = model.active_adapters if is_peft_model else model.active_adapters()
    names = [active] if isinstance(active, str) else list(active)
    if len(names) != 1:
        raise RefusedError(
            f"a folder has one adapter, and the model has {len(names)} active; choose one with "
            "set_adapter"
        )
    return str(names[0])


def _check_has_plain_weights(model: Any) -> None:
    """Refuse a model whose weights are kept in a way that from_pretrained would not set up."""
    parameters = dict(model.named_parameters())
    if any(".base_layer." in name for name in parameters):
        raise RefusedError(
            "the model has PEFT's layers in it, which from_pretrained would not load; pass "
            "what get_peft_model returned, or call merge_and_unload on that first"
        )
    subclasses = [name for name, value in parameters.items() if _is_quantized_subclass(value)]
    if subclasses and getattr(model, "hf_quantizer", None) is None:
        raise RefusedError(
            f"{quote_names(subclasses, 3)} are tensor subclasses that the config doesn't describe; "
            "quantize with from_pretrained(..., quantization_config=...), or save to a .pt file"
        )
    stems = (_REPARAMETRIZED.fullmatch(name.replace(_COMPILED, "")) for name in parameters)
    computed = {f"{stem[1]}.{stem[2] or stem[3]}" for stem in stems if stem}
    if not computed or not hasattr(model, "config"):
        return
    # Some classes, such as wav2vec's, parametrize a weight themselves.
    if names := sorted(computed & _as_built(model).state_dict().keys()):
        raise RefusedError(
            f"{quote_names(names, 3)} are computed from other parameters, which from_pretrained "
            "would not load; first call torch's remove_parametrizations, prune.remove or "
            "remove_weight_norm"
        )


def _is_quantized_subclass(parameter: torch.Tensor) -> bool:
    is_subclass = hasattr(type(parameter), "__tensor_flatten__")
    return is_subclass and not hasattr(parameter, "device_mesh")


def _as_built(model: Any) -> Any:
    """Return the model that a config gives, with no memory behind its weights."""
    build = getattr(type(model), "from_config", type(model))
    with torch.device("meta"):
        return build(copy.deepcopy(model.config))


def _check_is_whole(run: Run) -> None:
    """Refuse a run whose weights to evaluate are not just those that the model has now."""
    from ckptfmt._publishing.evaluation import in_eval_mode  # Most saves don't publish.

    view, (module, _) = run.checkpoint(gradients=False), run.modules[MODEL]
    evaluated = in_eval_mode(view, trust_mode=False).weights
    if any(evaluated[name] is not tensor for name, tensor in view.weights.items()):
        raise RefusedError("its schedule-free optimizer is in train mode; call its eval() first")
    if others := view.weights.keys() - module.tensors.keys():
        raise RefusedError(
            f"{quote_names(sorted(others))} are no part of the model, so from_pretrained would not "
            "load them; save them to a file of their own"
        )


@contextmanager
def _draft_beside(destination: Location) -> Iterator[str]:
    """Give a block the path for a hidden folder, on the destination's disk if it has one."""
    path = path_of(destination)
    parent = tempfile.gettempdir()
    if path is not None and not is_url(path):
        beside = os.path.dirname(os.path.realpath(path))
        parent = beside if os.access(beside, os.W_OK) else parent
    remove_abandoned(parent, exactly(_DRAFT))
    root, lock = create_draft_folder(parent, _DRAFT)
    try:
        yield os.path.join(root, _DRAFT)
    finally:
        os.close(lock)
        shutil.rmtree(root, ignore_errors=True)


def _lone_model_in(folder: str) -> str:
    """Return the sub-folder in which PEFT has put its only adapter, or else the folder."""
    entries = [os.path.join(folder, name) for name in os.listdir(folder) if name != "README.md"]
    return entries[0] if len(entries) == 1 and os.path.isdir(entries[0]) else folder
