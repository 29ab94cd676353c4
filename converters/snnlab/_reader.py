"""The checkpoint in a snnlab folder, checked against its digests."""

import json
from typing import Any

from ckptfmt._frameworks.torch.algorithms import ROLES, TORCH
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.variant import FRAMEWORK
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters import npz
from ckptfmt.converters.snnlab import _vocabulary as vocabulary
from ckptfmt.converters.snnlab._vocabulary import MANIFEST, RNG, SELECTED

_DEFAULT_ALGORITHM = "adamw"
_ADAM_MOMENTS = {"exp_avg", "exp_avg_sq"}

Slots = dict[str, dict[str, Any]]


def read(source: Source) -> ReadResult:
    contents, left_out = _read_folder(source)
    optimizers, notes = {}, []
    if slots := contents["slots"]:
        algorithm = source.assumed.get("algorithm")
        if algorithm is None and _looks_like_adam(slots):
            algorithm = _DEFAULT_ALGORITHM
            notes.append(
                "the optimizer was taken for AdamW, snnlab's default; its settings are in the "
                f"training recipe, and not in the checkpoint. {assumption('algorithm')} says "
                "otherwise"
            )
        optimizers["main"] = _optimizer(algorithm, slots)
    data_state = contents["state"].get("data_state")
    checkpoint = Checkpoint(
        weights=contents["weights"],
        kinds=dict.fromkeys(contents["weights"], "parameter"),
        optimizers=optimizers,
        step=contents["step"],
        epoch=as_counter(data_state.get("epoch")) if type(data_state) is dict else None,
        state=contents["state"],
        origin=Origin(vocabulary.FORMAT_NAME),
    )
    return ReadResult(checkpoint, notes=tuple(notes), left_out=left_out, checksums="sha256")


def _slot_names(slots: Slots) -> set[str]:
    return {name for values in slots.values() for name in values}


def _looks_like_adam(slots: Slots) -> bool:
    return _ADAM_MOMENTS <= _slot_names(slots) <= {"step", *ROLES[_DEFAULT_ALGORITHM]}


def _optimizer(algorithm: Any, slots: Slots) -> Optimizer:
    names = _slot_names(slots)
    return Optimizer(
        algorithm=algorithm,
        variant={FRAMEWORK: TORCH.name},
        step=vocabulary.step_of(slots),
        slots=slots,
        roles={slot: role for slot, role in ROLES.get(algorithm, {}).items() if slot in names},
    )


def _read_folder(
    folder: Source, manifest_digest: str | None = None
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return a folder's "weights", "slots", "step" and "state", and what was passed over.

    `manifest_digest` is given for the selected checkpoint, whose parent's manifest has it.
    """
    folder.expect_to_read_all()
    left_out: tuple[str, ...] = ()
    with errors_at(folder.name), parsing(MANIFEST):
        manifest = _read_manifest(folder, manifest_digest)
        weights, slots, generators = _read_tensors(folder, manifest)
        state = {
            key: value for key, value in manifest.items() if key not in vocabulary.DERIVED_KEYS
        }
        state[RNG] = generators
        selected_digest = manifest.get(vocabulary.SELECTION, {}).get(vocabulary.SELECTED_DIGEST)
        if selected_digest is not None:
            if manifest_digest is not None:
                raise InvalidFileError("a selected checkpoint cannot have one of its own")
            selected = folder.member(SELECTED)
            state[SELECTED], _ = _read_folder(selected, selected_digest)
            left_out = tuple(f"the file '{SELECTED}/{name}'" for name in selected.unread_files)
        step = manifest["completed_updates"]
        if type(step) is not int or as_counter(step) is None:
            raise ValueError(f"completed_updates is {step!r}")
    return {"weights": weights, "slots": slots, "step": step, "state": state}, left_out


def _read_manifest(folder: Source, expected_digest: str | None) -> dict[str, Any]:
    if MANIFEST not in folder.listing():
        raise InvalidFileError(
            f"there is no {MANIFEST}, which snnlab writes last; the save did not finish"
        )
    file = folder.member(MANIFEST)
    if file.size > limits.HEADER_BYTES:
        raise UnsupportedError(f"{MANIFEST} is longer than {limits.HEADER_BYTES:,} bytes")
    text = file.read(0, file.size)
    if expected_digest is not None:
        _check_digest(MANIFEST, vocabulary.digest([text]), expected_digest)
    # The standard library, like snnlab, takes NaN and Infinity, and tells 1 from 1.0.
    manifest: dict[str, Any] = json.loads(text)
    schema, version = manifest.get("schema"), manifest.get("schema_version")
    if schema != vocabulary.SCHEMA or version not in vocabulary.VERSIONS:
        raise UnsupportedError(
            f"its schema is {schema!r}, version {version!r}; ckptfmt reads {vocabulary.SCHEMA!r} "
            f"up to version {vocabulary.VERSIONS[-1]}"
        )
    if clashing := manifest.keys() & {RNG, SELECTED}:
        raise UnsupportedError(f"{MANIFEST} has the unknown entry {quote_names(sorted(clashing))}")
    for name in vocabulary.DIGESTED_SECTIONS:
        if name in manifest:
            actual = vocabulary.section_digest(manifest[name])
            _check_digest(name, actual, manifest.get(f"{name}_digest"))
    return manifest


def _read_tensors(
    folder: Source, manifest: dict[str, Any]
) -> tuple[dict[str, Tensor], Slots, dict[str, Tensor]]:
    """Return the weights, the slots with the manifest's scalars, and the generators' states."""
    name = manifest.get("tensors_file", vocabulary.TENSORS)
    file = folder.member(name)
    if folder.verify:
        _check_digest(name, vocabulary.digest(file.blob.chunks()), manifest.get("tensors_digest"))
    archive = npz.FORMAT.read_result(file).checkpoint
    rows = manifest["tensors"]
    if archive.state or sorted(row["key"] for row in rows) != sorted(archive.weights):
        raise InvalidFileError(f"{name} doesn't hold the arrays that {MANIFEST} lists")
    groups: dict[str, dict[str, Tensor]] = {"parameters": {}, "rng": {}}
    scalars = manifest.get("optimizer_scalars", {})
    slots = {parameter: {**values} for parameter, values in scalars.items()}
    for row in rows:
        if row["group"] == "optimizer":
            tensors, key = slots.setdefault(row["name"], {}), row["state"]
        else:
            tensors, key = groups[row["group"]], row["name"]
        if key in tensors:
            raise ValueError(f"it lists {row['name']!r} twice")
        tensors[key] = _as_listed(archive.weights[row["key"]], row)
    return groups["parameters"], slots, groups["rng"]


def _as_listed(array: Tensor, row: dict[str, Any]) -> Tensor:
    """Return an array as the tensor that its row of the manifest describes, which it must fit."""
    storage = row.get("tensor_storage")
    if storage not in (None, vocabulary.BFLOAT16_BITS):
        raise UnsupportedError(f"{row['name']!r} is stored in the unknown way {storage!r}")
    tensor = array
    if storage == vocabulary.BFLOAT16_BITS and array.dtype == DType.UINT16:
        tensor = Tensor._lazy(DType.BFLOAT16, array.shape, array._blob)
    if (tensor.dtype.value, list(tensor.shape)) != (row["dtype"], row["shape"]):
        raise InvalidFileError(
            f"{row['name']!r} is listed as {row['dtype']}{row['shape']}, "
            f"but its array is {describe(tensor)}"
        )
    return tensor


def _check_digest(what: str, actual: str, expected: Any) -> None:
    if actual != expected:
        raise InvalidFileError(
            f"{what} is damaged or was edited: its digest is {actual}, not {expected}; "
            "fetch or restore the folder again",
            rule="data-checksum",
        )
