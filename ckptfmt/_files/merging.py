"""The option `adapter`: an open source, seen with a LoRA merged in."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.report import counted
from ckptfmt._storage.files import Location, name_of, path_of
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import accessing, errors_at
from ckptfmt._storage.stores import store_for

AdapterLike = Location | Checkpoint | None

_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@contextmanager
def with_adapter(
    source: ReadResult,
    adapter: AdapterLike,
    *,
    dtype: DType | None = None,
    verify: bool = True,
    ignore_manifest: bool = False,
) -> Iterator[ReadResult]:
    """Open an adapter for a block, and give it the source with that merged in, if there is one.

    The source's optimizers are left out: their master copies and averages lack the update.

    Args:
        dtype: what the result will be cast to, if anything.
    """
    if adapter is None:
        yield source
        return
    # Few sources have an adapter, and start-up time counts.
    from ckptfmt._lora.adapter import adapters_in
    from ckptfmt._lora.merge import merge
    from ckptfmt.converters.huggingface import companions
    from ckptfmt.converters.safetensors.model_folder import CONFIG

    with ExitStack() as stack:
        if isinstance(adapter, Checkpoint):
            saved, name = adapter, "the adapter"
        else:
            location = _with_its_config(adapter, companions.ADAPTER_CONFIG)
            file = io.read(location, verify=verify, ignore_manifest=ignore_manifest)
            saved, name = stack.enter_context(file.checkpoint), file.name
        merged = replace(source.checkpoint, optimizers={})
        with errors_at(name):
            parts = adapters_in(saved)
            for part in parts:
                merged = merge(merged, part, dtype)
        if CONFIG in merged.state:
            merged = companions.with_tokenizer(merged, saved)
        layers = counted(sum(len(part.layers) for part in parts), "layer")
        notes = [*source.notes, f"merged {name} into {layers}"]
        if source.checkpoint.optimizers:
            notes.append(
                "the base's optimizer state does not fit the merged weights, and is unused"
            )
        yield replace(source, checkpoint=merged, notes=tuple(notes))


def input_paths(*inputs: AdapterLike) -> tuple[str, ...]:
    """Return the paths of the inputs that have one, which a write must not delete."""
    paths = (path_of(item) for item in inputs if not isinstance(item, Checkpoint | None))
    return tuple(filter(None, paths))


def _with_its_config(adapter: Location, config: str) -> Location:
    """Return the folder in place of PEFT's file of weights, if the config is beside that."""
    folder, name = os.path.split(path_of(adapter) or "")
    if name not in _PEFT_FILES:
        return adapter
    folder = folder or os.curdir
    with accessing(name_of(adapter)):
        present = {entry for entry in (*_PEFT_FILES, config) if _exists(folder, entry)}
    return folder if present == {name, config} else adapter


def _exists(folder: str, name: str) -> bool:
    return store_for(folder).stat(os.path.join(folder, name)) is not None
