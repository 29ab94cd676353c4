"""Reading a folder, and checking its digests."""

import json
from typing import Any

from ckptfmt._frameworks.torch.algorithms import ROLES
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters import npz
from ckptfmt.converters.snnlab import _vocabulary as words

_ADAM_MOMENTS = {"exp_avg", "exp_avg_sq"}


def read(source: Source) -> Checkpoint:
    parts = _read_folder(source)
    source.checksums = "sha256"
    position = parts["state"].get("data_state")
    return Checkpoint(
        weights=parts["weights"],
        kinds=dict.fromkeys(parts["weights"], "parameter"),
        optimizers={"main": _optimizer(parts["slots"], source)} if parts["slots"] else {},
        step=parts["step"],
        epoch=as_counter(position.get("epoch")) if type(position) is dict else None,
        state=parts["state"],
        origin=Origin(words.FORMAT_NAME),
    )


def _optimizer(slots: dict[str, dict[str, Any]], source: Source) -> Optimizer:
    names = {name for own in slots.values() for name in own}
    algorithm = source.assumed.get("algorithm")
    if algorithm is None and _ADAM_MOMENTS <= names <= {"step", *ROLES["adamw"]}:
        algorithm = "adamw"
        source.note(
            "the optimizer was taken for AdamW, snnlab's default; its settings are in the "
            "training recipe, and not in the checkpoint. --assume algorithm=NAME says otherwise"
        )
    return Optimizer(
        algorithm=algorithm,
        variant={"framework": "torch"},
        step=words.step_of(slots),
        slots=slots,
        roles={slot: role for slot, role in ROLES.get(algorithm, {}).items() if slot in names},
    )


def _read_folder(folder: Source, pin: str | None = None) -> dict[str, Any]:
    """The weights, slots, step and state. A nested folder's manifest must match `pin`."""
    folder.expect_to_read_all()
    with errors_at(folder.name), parsing(words.MANIFEST):
        manifest = _read_manifest(folder, pin)
        weights, slots, rng = _read_tensors(folder, manifest)
        state = {key: value for key, value in manifest.items() if key not in words.DERIVED}
        state[words.RNG] = rng
        if (nested_pin := manifest.get(words.SELECTION, {}).get(words.PIN)) is not None:
            if pin is not None:
                raise InvalidFileError("a selected checkpoint cannot have one of its own")
            nested = folder.member(words.SELECTED)
            state[words.SELECTED] = _read_folder(nested, nested_pin)
            folder.left_out += [f"the file 'selected/{name}'" for name in nested.unread_files]
        step = manifest["completed_updates"]
        if type(step) is not int or as_counter(step) is None:
            raise ValueError(f"completed_updates is {step!r}")
    return {"weights": weights, "slots": slots, "step": step, "state": state}


def _read_manifest(folder: Source, pin: str | None) -> dict[str, Any]:
    if words.MANIFEST not in folder.listing():
        raise InvalidFileError(
            f"there is no {words.MANIFEST}, which snnlab writes last; the save did not finish"
        )
    blob = folder.member(words.MANIFEST).blob
    if blob.size > limits.HEADER_BYTES:
        raise UnsupportedError(f"{words.MANIFEST} is longer than {limits.HEADER_BYTES:,} bytes")
    text = bytes(blob.read())
    if pin is not None:
        _check(words.MANIFEST, words.digest([text]), pin)
    # The standard library, like snnlab, takes NaN and Infinity, and tells 1 from 1.0.
    manifest: dict[str, Any] = json.loads(text)
    schema, version = manifest.get("schema"), manifest.get("schema_version")
    if schema != words.SCHEMA or version not in words.VERSIONS:
        raise UnsupportedError(
            f"its schema is {schema!r}, version {version!r}; ckptfmt reads {words.SCHEMA!r} "
            f"up to version {words.VERSIONS[-1]}"
        )
    if unknown := manifest.keys() & {words.RNG, words.SELECTED}:
        raise UnsupportedError(
            f"{words.MANIFEST} has the unknown entry {quote_names(sorted(unknown))}"
        )
    for name in words.DIGESTED:
        if name in manifest:
            _check(name, words.json_digest(manifest[name]), manifest.get(f"{name}_digest"))
    return manifest


def _read_tensors(
    folder: Source, manifest: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]], dict[str, Tensor]]:
    name = manifest.get("tensors_file", words.TENSORS)
    file = folder.member(name)
    if folder.verify:
        _check(name, words.digest(file.blob.chunks()), manifest.get("tensors_digest"))
    archive = npz.FORMAT.read_result(file).checkpoint
    rows = manifest["tensors"]
    if archive.state or sorted(row["key"] for row in rows) != sorted(archive.weights):
        raise InvalidFileError(f"{name} doesn't hold the arrays that {words.MANIFEST} lists")
    groups: dict[str, dict[str, Tensor]] = {"parameters": {}, "rng": {}}
    slots = {owner: {**own} for owner, own in manifest.get("optimizer_scalars", {}).items()}
    for row in rows:
        if row["group"] == "optimizer":
            holder, key = slots.setdefault(row["name"], {}), row["state"]
        else:
            holder, key = groups[row["group"]], row["name"]
        if key in holder:
            raise ValueError(f"it lists {row['name']!r} twice")
        holder[key] = _as_listed(archive.weights[row["key"]], row)
    return groups["parameters"], slots, groups["rng"]


def _as_listed(tensor: Tensor, row: dict[str, Any]) -> Tensor:
    storage = row.get("tensor_storage")
    if storage not in (None, words.BFLOAT16_BITS):
        raise UnsupportedError(f"{row['name']!r} is stored in the unknown way {storage!r}")
    if storage and tensor.dtype == DType.UINT16:
        tensor = Tensor._lazy(DType.BFLOAT16, tensor.shape, tensor._blob)
    if (tensor.dtype.value, list(tensor.shape)) != (row["dtype"], row["shape"]):
        raise InvalidFileError(
            f"{row['name']!r} is listed as {row['dtype']}{row['shape']}, "
            f"but its array is {describe(tensor)}"
        )
    return tensor


def _check(what: str, actual: str, stated: Any) -> None:
    if actual != stated:
        raise InvalidFileError(
            f"{what} is damaged or was edited: its digest is {actual}, not {stated}; "
            "fetch or restore the folder again",
            rule="data-checksum",
        )
