"""Writing a folder as snnlab would, to the byte."""

import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.flat import slot_name, tree_name
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._storage.files import FileBlob
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.output import Output
from ckptfmt._storage.temporary import TemporaryFile
from ckptfmt.converters.snnlab import _vocabulary as words

# What snnlab cannot resume without, and only snnlab can work out.
_NEEDED = (
    *("schema", "schema_version", "graph_digest", "training_digest"),
    *("execution_protocol", "initialization", words.RNG),
)
_FILES = {
    f"{folder}{name}"
    for folder in ("", f"{words.SELECTED}/")
    for name in (words.MANIFEST, words.TENSORS)
}


def write(checkpoint: Checkpoint, output: Output) -> None:
    state = dict(checkpoint.state)
    lost: list[str | Loss] = [
        f"the tie of {name!r} to {first!r}" for name, first in checkpoint.aliases.items()
    ]
    position = state.get("data_state")
    if checkpoint.epoch is not None:
        if type(position) is dict and "epoch" in position:
            state["data_state"] = {**position, "epoch": checkpoint.epoch}
        else:
            lost.append(f"epoch {checkpoint.epoch}")
    slots = _slots(checkpoint, lost)
    parts = {"weights": checkpoint.weights, "slots": slots, "step": checkpoint.step, "state": state}
    folder = _Folder(parts, "", lost)
    output.lose(lost)
    output.as_folder(_FILES.__contains__)
    folder.write(output)


def _slots(checkpoint: Checkpoint, lost: list[str | Loss]) -> Mapping[str, Mapping[str, Any]]:
    """snnlab has one optimizer, of which it keeps only the slots."""
    kept = "main" if "main" in checkpoint.optimizers else next(iter(checkpoint.optimizers), None)
    lost += [
        of_optimizer(f"optimizer {n!r}", own)
        for n, own in checkpoint.optimizers.items()
        if n != kept
    ]
    if kept is None:
        return {}
    optimizer = checkpoint.optimizers[kept]
    if strangers := [name for name in optimizer.slots if name not in checkpoint.weights]:
        raise RefusedError(
            f"snnlab keeps slots under their weight's name, and there is no weight named "
            f"{quote_names(strangers)}; name the optimizer's parameters with Checkpoint.bind"
        )
    if any(settings := [group.hyperparameters for group in optimizer.groups]):
        lost.append(of_optimizer(f"the hyperparameters of optimizer {kept!r}", settings))
    if optimizer.step not in (None, words.step_of(optimizer.slots)):
        lost.append(f"the step of optimizer {kept!r}")
    lost += [of_optimizer(f"{k!r} of optimizer {kept!r}", v) for k, v in optimizer.shared.items()]
    return optimizer.slots


class _Folder:
    """One folder's contents. What it cannot hold is added to `lost`."""

    def __init__(self, parts: Any, prefix: str, lost: list[str | Loss]) -> None:
        _check_parts(parts)
        self._prefix = prefix
        self._arrays: dict[str, Tensor] = {}
        state = dict(parts["state"])
        rng = state.pop(words.RNG)
        has_nested = not prefix and words.SELECTED in state and words.SELECTION in state
        nested = state.pop(words.SELECTED) if has_nested else None
        self._nested = _Folder(nested, f"{words.SELECTED}/", lost) if has_nested else None
        self._manifest: dict[str, Any] = {
            "completed_updates": parts["step"],
            "optimizer_scalars": {name: {} for name in parts["slots"]},
            "tensors": [],
            "tensors_file": words.TENSORS,
        }
        for key, value in state.items():
            if key not in words.DERIVED and _is_json({key: value}):
                self._manifest[key] = value
            else:
                lost.append(f"{prefix}{tree_name(('state', key))}")
        for name in sorted(parts["weights"]):
            self._add(parts["weights"][name], group="parameters", name=name)
        for name in sorted(parts["slots"]):
            for slot, value in sorted(parts["slots"][name].items()):
                if type(value) is Tensor:
                    self._add(value, group="optimizer", name=name, state=slot)
                elif _is_json(value):
                    self._manifest["optimizer_scalars"][name][slot] = value
                else:
                    # A nested folder's slots are state, and so not counted.
                    flat = slot_name("main", name, slot)
                    lost.append(prefix + flat if prefix else of_optimizer(flat, value))
        for name in sorted(rng, key=lambda device: (device != "cpu", device)):
            self._add(rng[name], group="rng", name=name)

    def _add(self, tensor: Tensor, **row: Any) -> None:
        key = f"tensor_{len(self._arrays):04d}"
        row |= {"key": key, "dtype": tensor.dtype.value, "shape": tensor.shape}
        if tensor.dtype == DType.BFLOAT16:
            row["tensor_storage"] = words.BFLOAT16_BITS
            tensor = Tensor._lazy(DType.UINT16, tensor.shape, tensor._blob)
        if not tensor.dtype.in_numpy:
            raise RefusedError(f"snnlab cannot store {row['name']!r}, {describe(tensor)}")
        self._arrays[key] = tensor
        self._manifest["tensors"].append(row)

    def write(self, output: Output) -> str:
        """Returns the digest of the manifest."""
        manifest = dict(self._manifest)
        with output.member(self._prefix + words.TENSORS) as member:
            manifest["tensors_digest"] = _write_arrays(self._arrays, member.main_file())
        pin = self._nested.write(output) if self._nested else None
        if pin or manifest.get(words.SELECTION, {}).get(words.PIN):
            manifest[words.SELECTION] = {**manifest.get(words.SELECTION, {}), words.PIN: pin}
        for name in manifest.keys() & words.DIGESTED:
            manifest[f"{name}_digest"] = words.json_digest(manifest[name])
        text = words.encode(manifest)
        with output.member(self._prefix + words.MANIFEST) as member:
            member.main_file().write_at(0, text)
        return words.digest([text])


def _check_parts(parts: Any) -> None:
    def holds(mapping: Any, cls: type) -> bool:
        return isinstance(mapping, Mapping) and all(
            type(key) is str and isinstance(value, cls) for key, value in mapping.items()
        )

    state = parts.get("state") if type(parts) is dict else None
    if not (
        type(state) is dict
        and all(key in state for key in _NEEDED)
        and _is_json({key: state[key] for key in _NEEDED if key != words.RNG})
        and type(state.get(words.SELECTION, {})) is dict
        and type(parts.get("step")) is int
        and holds(state[words.RNG], Tensor)
        and holds(parts.get("weights"), Tensor)
        and holds(parts.get("slots"), Mapping)
    ):
        raise RefusedError(
            f"snnlab needs a step, and its own state: {quote_names(_NEEDED)}. To bring in values from "
            "elsewhere, have snnlab save a checkpoint, and give that to `ckptfmt reset`"
        )


def _is_json(value: Any) -> bool:
    """Whether it comes back from JSON as it is."""
    try:
        return same(json.loads(json.dumps(value)), value)
    except (TypeError, ValueError):
        return False


def _write_arrays(arrays: Mapping[str, Tensor], file: TemporaryFile) -> str:
    """What numpy.savez_compressed writes, a chunk at a time. Returns its digest."""
    with (
        open(file.descriptor, "r+b", closefd=False) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for key, tensor in arrays.items():
            header = {"descr": tensor.dtype.numpy().str, "fortran_order": False}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, {**header, "shape": tensor.shape})
                for chunk in tensor.chunks():
                    if not file.discards:
                        member.write(chunk)
                    if file.progress:
                        file.progress(len(chunk))
    written = FileBlob(os.dup(file.descriptor), file.path)
    try:
        return words.digest(written.chunks())
    finally:
        written.close()
