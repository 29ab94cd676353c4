"""Writing a Keras 3 file back, in the layout that it was read from."""

import os
import tempfile
from typing import Any

from ckptfmt._frameworks.keras import layout as _layout
from ckptfmt._frameworks.keras.datasets import WAY_OUT, Filling
from ckptfmt._frameworks.keras.layout import (
    ARCHIVE,
    ASSETS,
    CONFIG,
    METADATA,
    TEXTS,
    VARIABLES,
    WEIGHTS,
    part_of,
)
from ckptfmt._model.blob import Blob, Joined
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import CheckpointError, RefusedError, UnsupportedError
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.files import open_path
from ckptfmt._storage.loss import Loss
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt._storage.zip_writer import ZipWriter
from ckptfmt.converters.hdf5.structure import DTYPE_TAG, allocate, creating, restore_structure


def write(checkpoint: Checkpoint, output: Output) -> None:
    layout = layout_of(checkpoint, _layout.NAME)
    if layout.get("container") not in (ARCHIVE, WEIGHTS):
        raise RefusedError(
            "a Keras file needs the layout of a Keras 3 model, which this checkpoint doesn't "
            f"have. {WAY_OUT}"
        )
    by_suffix = (
        c for c, suffix in _layout.SUFFIXES.items() if output.name.lower().endswith(suffix)
    )
    container = next(by_suffix, layout["container"])
    if container == ARCHIVE and layout["container"] != ARCHIVE:
        raise RefusedError(f"a .keras file needs a config, which a .weights.h5 lacks. {WAY_OUT}")
    try:
        filling = Filling(checkpoint, layout)
        members: dict[str, Any] = {METADATA: layout.get("metadata"), CONFIG: filling.config}
        texts = {name: text.encode() for name, text in members.items() if container == ARCHIVE}
        assets = {name: t._blob for name, t in part_of(checkpoint.state.get(ASSETS)).items()}
    except CheckpointError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its Keras layout no longer fits: {error!r}. {WAY_OUT}") from None
    lost = [*filling.homeless, *_homeless_state(checkpoint, output)]
    if container != layout["container"]:
        lost += ["the config, with the hyperparameters", *(f"asset {name!r}" for name in assets)]
    output.lose(lost)
    store = _store(filling.datasets, layout, checkpoint.state.get(TEXTS, {}))
    if container == WEIGHTS:
        pump(output.main_file(), [(0, store)])
        return
    archive = ZipWriter(output.main_file())
    for name, text in texts.items():
        archive.add_bytes(name, text)
    archive.add([(name, b"", blob) for name, blob in {**assets, _layout.STORE: store}.items()])
    archive.finish()


def _homeless_state(checkpoint: Checkpoint, output: Output) -> list[str]:
    lost = [f"state {key!r}" for key in checkpoint.state if key not in (VARIABLES, TEXTS, ASSETS)]
    if output.options.template is not None:  # In a reset, a counter is never extra.
        return lost
    implied = shared_counter(optimizer.step for optimizer in checkpoint.optimizers.values())
    if checkpoint.step not in (None, implied):
        lost.append(Loss(f"step {checkpoint.step}", step=True))
    return lost if checkpoint.epoch is None else [*lost, f"epoch {checkpoint.epoch}"]


def _store(datasets: dict[str, Tensor], layout: dict[str, Any], texts: Any) -> Blob:
    """The bytes of the HDF5 file: a sparse skeleton, with the tensors in its holes."""
    for path, tensor in datasets.items():
        if not tensor.dtype.in_numpy and tensor.dtype != DType.BFLOAT16:
            raise UnsupportedError(f"Keras can't load {tensor.dtype}, which {path!r} would be")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, _layout.STORE)
        with creating(path) as root:
            try:
                offsets = {key: allocate(root, key, tensor) for key, tensor in datasets.items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UnsupportedError(f"its Keras layout no longer fits: {error}") from None
            for key, tensor in datasets.items():
                if not tensor.dtype.in_numpy:
                    root[key].attrs[DTYPE_TAG] = tensor.dtype.value
            restore_structure(root, layout.get("groups"), texts, layout.get("attributes"))
        skeleton, parts, end = open_path(path), list[Blob](), 0
        for offset, key in sorted((at, k) for k, at in offsets.items() if datasets[k].nbytes):
            parts += [skeleton.window(end, offset - end), datasets[key]._blob]
            end = offset + datasets[key].nbytes
        # The open skeleton outlives its folder, for an upload reads it once more.
        return Joined([p for p in (*parts, skeleton.window(end, skeleton.size - end)) if p.size])
