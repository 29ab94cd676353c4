"""A live model as its own library saves it, for publishing.

Only that library knows the config, the names under which it loads the weights, and which ties it
makes again. So `save_pretrained` writes a draft, which is then published like any other folder.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ckptfmt._files import io
from ckptfmt._live.save import published, save_to
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._storage.files import Location, is_url, name_of, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.sizes import Size
from ckptfmt._storage.source import accessing
from ckptfmt._storage.temporary import create_draft_folder, exactly, remove_abandoned
from ckptfmt.converters.huggingface import FORMAT as HUGGING_FACE
from ckptfmt.converters.huggingface.companions import ADAPTER_CONFIG
from ckptfmt.torch._modules import unwrapped
from ckptfmt.torch._run import MODEL, Run

_DRAFT = "pretrained"
# torch.compile puts this into the names of a part that it wraps.
_COMPILED = "_orig_mod."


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
            unwrapped(model).save_pretrained(folder)
            folder = _lone_model_in(folder)
        saved = stack.enter_context(io.read(folder, format=HUGGING_FACE.name).checkpoint)
        weights = {name.replace(_COMPILED, ""): tensor for name, tensor in saved.weights.items()}
        is_adapter = any(str(key).endswith(ADAPTER_CONFIG) for key in saved.state)
        if not is_adapter and any(".base_layer." in name for name in weights):
            raise RefusedError(
                "the model has PEFT's layers in it, which from_pretrained would not load; pass "
                "what get_peft_model returned, or call merge_and_unload first"
            )
        yield replace(saved, weights=weights)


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
