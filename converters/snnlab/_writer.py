"""A checkpoint as the folder that snnlab would write, to the byte."""

import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import CheckpointError, RefusedError, quote_names
from ckptfmt._model.flat import slot_name, tree_name
from ckptfmt._model.options import assumption, command
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._storage.drafts import TemporaryFile
from ckptfmt._storage.files import FileBlob
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.npz import npy_header
from ckptfmt.converters.snnlab import _vocabulary as vocabulary
from ckptfmt.converters.snnlab._vocabulary import MANIFEST, RNG, SELECTED, SELECTION, TENSORS

# What snnlab cannot resume without, and only snnlab can work out. So is the generators' state.
_NEEDED_SECTIONS = (
    "schema",
    "schema_version",
    "graph_digest",
    "training_digest",
    "execution_protocol",
    "initialization",
)
_SELECTED_FILES = (f"{SELECTED}/{MANIFEST}", f"{SELECTED}/{TENSORS}")

Slots = Mapping[str, Mapping[str, Any]]


def write(checkpoint: Checkpoint, output: Output) -> None:
    losses = [
        Loss(f"the tie of {name!r} to {first!r}") for name, first in checkpoint.aliases.items()
    ]
    state = dict(checkpoint.state)
    if checkpoint.epoch is not None:
        data_state = state.get("data_state")
        if type(data_state) is dict and "epoch" in data_state:
            state["data_state"] = {**data_state, "epoch": checkpoint.epoch}
        else:
            losses.append(Loss(f"epoch {checkpoint.epoch}"))
    slots, optimizer_losses = _slots_of(checkpoint)
    folder = _Folder(
        {"weights": checkpoint.weights, "slots": slots, "step": checkpoint.step, "state": state}
    )
    output.lose([*losses, *optimizer_losses, *folder.losses])
    output.as_folder(owns=lambda name: name in _SELECTED_FILES and _has_selected(output.path))
    folder.write(output)


def _has_selected(old_folder: str | None) -> bool:
    """Tell whether the checkpoint in an old folder claims the one in its sub-folder."""
    assert old_folder is not None
    try:
        with Source(os.path.join(old_folder, MANIFEST)) as file, parsing(MANIFEST):
            manifest = json.loads(file.read(0, min(file.size, limits.HEADER_BYTES)))
            return manifest.get(SELECTION, {}).get(vocabulary.SELECTED_DIGEST) is not None
    except CheckpointError:
        return False


def _slots_of(checkpoint: Checkpoint) -> tuple[Slots, list[Loss]]:
    """Return the slots of one optimizer, which is all that snnlab keeps, and the rest as lost."""
    if not checkpoint.optimizers:
        return {}, []
    name = "main" if "main" in checkpoint.optimizers else next(iter(checkpoint.optimizers))
    optimizer = checkpoint.optimizers[name]
    if unknown := [key for key in optimizer.slots if key not in checkpoint.weights]:
        raise RefusedError(
            "snnlab keeps slots under their weight's name, and there is no weight named "
            f"{quote_names(unknown)}; name the optimizer's parameters with {assumption('order')} "
            "or Checkpoint.bind"
        )
    losses = [
        of_optimizer(f"optimizer {other_name!r}", other)
        for other_name, other in checkpoint.optimizers.items()
        if other_name != name
    ]
    hyperparameters = [dict(group.hyperparameters) for group in optimizer.groups]
    if any(hyperparameters):
        losses.append(of_optimizer(f"the hyperparameters of optimizer {name!r}", hyperparameters))
    if optimizer.step not in (None, vocabulary.step_of(optimizer.slots)):
        losses.append(Loss(f"the step of optimizer {name!r}"))
    for key, value in optimizer.shared.items():
        losses.append(of_optimizer(f"{key!r} of optimizer {name!r}", value))
    return optimizer.slots, losses


class _Folder:
    """The manifest and the arrays of one folder, and of the selected checkpoint inside it.

    Args:
        contents: the "weights", "slots", "step" and "state".

    Attributes:
        losses: what it cannot hold.
    """

    def __init__(self, contents: Any, *, is_selected: bool = False) -> None:
        if not _can_be_resumed(contents):
            needed = quote_names([*_NEEDED_SECTIONS, RNG])
            raise RefusedError(
                f"snnlab needs a step, and its own state: {needed}. To bring in values from "
                f"elsewhere, have snnlab save a checkpoint, and give that to {command('reset')}"
            )
        self.losses: list[Loss] = []
        self._is_selected = is_selected
        self._prefix = f"{SELECTED}/" if is_selected else ""
        self._arrays: dict[str, Tensor] = {}
        self._manifest: dict[str, Any] = {
            "completed_updates": contents["step"],
            "optimizer_scalars": {name: {} for name in contents["slots"]},
            "tensors": [],
            "tensors_file": TENSORS,
        }
        state = dict(contents["state"])
        generators = state.pop(RNG)
        self._selected = None
        if not is_selected and SELECTED in state and SELECTION in state:
            self._selected = _Folder(state.pop(SELECTED), is_selected=True)
            self.losses += self._selected.losses
        self._add_sections(state)
        # The arrays are numbered in snnlab's order.
        for name in sorted(contents["weights"]):
            self._add_array(contents["weights"][name], group="parameters", name=name)
        self._add_slots(contents["slots"])
        for device in sorted(generators, key=lambda device: (device != "cpu", device)):
            self._add_array(generators[device], group="rng", name=device)

    def _add_sections(self, state: Mapping[Any, Any]) -> None:
        for key, value in state.items():
            if key not in vocabulary.DERIVED_KEYS and _is_json({key: value}):
                self._manifest[key] = value
            else:
                self.losses.append(Loss(self._prefix + tree_name(("state", key))))

    def _add_slots(self, slots: Slots) -> None:
        for parameter in sorted(slots):
            for slot, value in sorted(slots[parameter].items()):
                if type(value) is Tensor:
                    self._add_array(value, group="optimizer", name=parameter, state=slot)
                elif _is_json(value):
                    self._manifest["optimizer_scalars"][parameter][slot] = value
                elif self._is_selected:  # Its slots are state, and so are not counted.
                    self.losses.append(Loss(self._prefix + slot_name("main", parameter, slot)))
                else:
                    self.losses.append(of_optimizer(slot_name("main", parameter, slot), value))

    def _add_array(self, tensor: Tensor, **row: Any) -> None:
        """Add a tensor to the archive, and its row to the manifest."""
        key = f"tensor_{len(self._arrays):04d}"
        row |= {"key": key, "dtype": tensor.dtype.value, "shape": tensor.shape}
        if tensor.dtype == DType.BFLOAT16:
            row["tensor_storage"] = vocabulary.BFLOAT16_BITS
            tensor = Tensor._lazy(DType.UINT16, tensor.shape, tensor._blob)
        if not tensor.dtype.in_numpy:
            raise RefusedError(f"snnlab cannot store {row['name']!r}, {describe(tensor)}")
        self._arrays[key] = tensor
        self._manifest["tensors"].append(row)

    def write(self, output: Output) -> str:
        """Write the folder's files, and return the digest of its manifest."""
        manifest = dict(self._manifest)
        with output.member(self._prefix + TENSORS) as member:
            manifest["tensors_digest"] = _write_arrays(self._arrays, member.main_file())
        selected_digest = None if self._selected is None else self._selected.write(output)
        selection = manifest.get(SELECTION, {})
        if selected_digest or selection.get(vocabulary.SELECTED_DIGEST):
            manifest[SELECTION] = {**selection, vocabulary.SELECTED_DIGEST: selected_digest}
        for name in manifest.keys() & vocabulary.DIGESTED_SECTIONS:
            manifest[f"{name}_digest"] = vocabulary.section_digest(manifest[name])
        text = vocabulary.encode(manifest)
        with output.member(self._prefix + MANIFEST) as member:
            member.main_file().write_at(0, text)
        return vocabulary.digest([text])


def _can_be_resumed(contents: Any) -> bool:
    """Tell whether a folder's contents have all that snnlab needs, and of the right types."""
    if type(contents) is not dict or type(state := contents.get("state")) is not dict:
        return False
    return (
        all(key in state and _is_json(state[key]) for key in _NEEDED_SECTIONS)
        and type(state.get(SELECTION, {})) is dict
        and type(contents.get("step")) is int
        and _maps_names_to(Tensor, state.get(RNG))
        and _maps_names_to(Tensor, contents.get("weights"))
        and _maps_names_to(Mapping, contents.get("slots"))
    )


def _maps_names_to(value_type: type, mapping: Any) -> bool:
    return isinstance(mapping, Mapping) and all(
        type(key) is str and isinstance(value, value_type) for key, value in mapping.items()
    )


def _is_json(value: Any) -> bool:
    """Tell whether a value comes back from JSON as it is."""
    try:
        return same(json.loads(json.dumps(value)), value)
    except (TypeError, ValueError):
        return False


def _write_arrays(arrays: Mapping[str, Tensor], file: TemporaryFile) -> str:
    """Write what numpy.savez_compressed would, a chunk at a time, and return its digest."""
    with (
        open(file.descriptor, "r+b", closefd=False) as stream,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for key, tensor in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                member.write(npy_header(tensor))
                for chunk in tensor.chunks():
                    if not file.discards:
                        # A copy, since zipfile reads it twice and a live tensor may change.
                        member.write(bytes(chunk))
                    if file.progress:
                        file.progress(len(chunk))
    written = FileBlob(os.dup(file.descriptor), file.path)
    try:
        return vocabulary.digest(written.chunks())
    finally:
        written.close()
