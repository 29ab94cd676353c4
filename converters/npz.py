"""NumPy's npz: a zip archive of npy files."""

import io
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any
from urllib.parse import quote

import numpy as np

from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import Array, DType, from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.strides import c_strides
from ckptfmt._model.tensor import Tensor, byteswapped, checked_shape
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage import zip_reader
from ckptfmt._storage.files import as_file
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, parsing
from ckptfmt._storage.zip_writer import ZipWriter

_SUFFIX = ".npy"
_MANIFEST = "__ckptfmt__"
# Objax numbers its arrays, and lists their names in one that is called this.
_NAMES = "names"
_LONGEST_KEY = 4096
_UNSAFE_NAME = re.compile(r"[\0\\]|^/|^\w:|(^|/)\.\.(/|$)")


def _key_for(name: str) -> str:
    """Return a member's name that unpacks inside its folder, and that numpy.load finds as it is."""
    key = quote(name, safe="") if _UNSAFE_NAME.search(name) else name
    key = key[:_LONGEST_KEY]
    return key.removesuffix(_SUFFIX) + "%2Enpy" if key.endswith(_SUFFIX) else key


_CARRIER = Carrier(
    name="npz",
    holds=lambda tensor: tensor.dtype.in_numpy,
    key=_key_for,
    reserved=lambda _: {_MANIFEST},
)


def _detect(source: Source) -> bool:
    return any(name.endswith(_SUFFIX) for name in zip_reader.directory(source))


def _read(source: Source) -> ReadResult:
    if not _detect(source):
        raise InvalidFileError("the file is not a zip archive of npy files")
    directory = zip_reader.directory(source)
    has_manifest = _MANIFEST + _SUFFIX in directory and source.use_manifest
    tensors: dict[str, Tensor] = {}
    other_arrays: dict[str, Array] = {}
    other_files: dict[str, bytes] = {}
    notes = []
    for name, info in directory.items():
        if not name.endswith(_SUFFIX):
            other_files[name] = bytes(zip_reader.Member(source, info).read())
        elif name != _MANIFEST + _SUFFIX or has_manifest:
            key = name.removesuffix(_SUFFIX)
            value = _read_array(source, info, key, has_crc=not has_manifest)
            if isinstance(value, Tensor):
                tensors[key] = value
            else:
                other_arrays[key] = value
            if (note := _note_on(key, value)) is not None:
                notes.append(note)
    state = {**other_files, **other_arrays}
    if has_manifest:
        return ReadResult.from_manifest(_unpack(source, tensors, state))
    checkpoint = _with_listed_names(Checkpoint(weights=tensors, state=state))
    return ReadResult(checkpoint, notes=tuple(dict.fromkeys(notes)), checksums="crc32")


def _unpack(source: Source, tensors: Mapping[str, Tensor], others: Mapping[str, Any]) -> Checkpoint:
    """Read an archive by its manifest. `others` are its members that are no tensors."""
    manifest = tensors[_MANIFEST].tobytes() if _MANIFEST in tensors else b""
    stored: dict[str, Tensor | Blob] = {
        key: tensor for key, tensor in tensors.items() if key != _MANIFEST
    }
    # A manifest lists none of these, so they show up as additions.
    stored |= {key: InMemory(b"") for key in others if key != _NAMES}
    checkpoint = unpack(source, _CARRIER.name, manifest, stored)
    if not same(others.get(_NAMES), _names_array(checkpoint)):
        raise InvalidFileError(
            f"the array {_NAMES!r} doesn't match the manifest. {IF_EDITED}", rule="manifest-match"
        )
    return checkpoint


def _read_array(
    source: Source, info: zipfile.ZipInfo, key: str, *, has_crc: bool
) -> Tensor | Array:
    """Return a member as a lazy tensor, or as an array if no tensor has its type."""
    # The header is read unchecked, to keep opening cheap. It is checked with the data.
    with parsing(f"array {key!r}"), warnings.catch_warnings(action="ignore"):
        file = as_file(zip_reader.unchecked_member(source, info))
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, numpy_dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, numpy_dtype = np.lib.format.read_array_header_2_0(file)
    if numpy_dtype.hasobject:
        raise UnsupportedError(f"array {key!r} is pickled; save it without Python objects")
    shape = checked_shape(shape, key)
    data = zip_reader.Member(source, info, has_crc=has_crc, skip=file.tell())
    data.tensor = key
    if data.size != prod(shape) * numpy_dtype.itemsize:
        raise InvalidFileError(
            f"array {key!r} has {data.size} bytes, unlike {numpy_dtype}{list(shape)}"
        )
    dtype = DType.BFLOAT16 if numpy_dtype == np.dtype("V2") else from_numpy(numpy_dtype)
    if dtype is None:
        with parsing(f"array {key!r}"):
            elements = np.frombuffer(data.read(), numpy_dtype)
            return elements.reshape(shape, order="F" if is_fortran else "C")
    blob = byteswapped(data, dtype) if numpy_dtype.byteorder == ">" else data
    tensor = Tensor._lazy(dtype, shape, blob)
    if is_fortran:
        return tensor._view(0, shape, c_strides(shape[::-1])[::-1])
    return tensor


def _note_on(key: str, value: Tensor | Array) -> str | None:
    """Return what the user should know of how an array was read, if anything."""
    if isinstance(value, Tensor):
        if value.dtype == DType.BFLOAT16:
            return "arrays of type V2 were read as bfloat16, which numpy.savez writes that way"
    elif value.dtype.kind in "Vfc":
        return f"array {key!r} is of the type {value.dtype}, so it is state and not a weight"
    return None


def _with_listed_names(checkpoint: Checkpoint) -> Checkpoint:
    """Give numbered arrays the names that the archive lists, if it is laid out as Objax's are."""
    listed = checkpoint.state.get(_NAMES)
    if not isinstance(listed, np.ndarray) or listed.ndim != 1:
        return checkpoint
    names = listed.tolist()
    if not names or not all(map(is_name, names)) or len(set(names)) < len(names):
        return checkpoint
    if checkpoint.weights.keys() != {str(number) for number in range(len(names))}:
        return checkpoint
    return Checkpoint(
        weights={name: checkpoint.weights[str(number)] for number, name in enumerate(names)},
        state={key: value for key, value in checkpoint.state.items() if key != _NAMES},
        origin=Origin(_CARRIER.name, {"numbered": True}),
    )


def _names_array(checkpoint: Checkpoint) -> Array | None:
    """Return the array that lists the weights' names, if the checkpoint came with one."""
    is_numbered = layout_of(checkpoint, _CARRIER.name).get("numbered")
    return np.array(list(checkpoint.weights), str) if is_numbered else None


def _write(checkpoint: Checkpoint, output: Output) -> None:
    archive = ZipWriter(output.main_file())
    carrier = _CARRIER
    if (names := _names_array(checkpoint)) is not None:
        numbers = {name: str(number) for number, name in enumerate(checkpoint.weights)}
        carrier = replace(carrier, key=lambda name: numbers.get(name, _key_for(name)))
        names_file = io.BytesIO()
        np.save(names_file, names)
        archive.add_bytes(_NAMES + _SUFFIX, names_file.getvalue())
    packing = Packing(checkpoint, carrier)
    checksums = archive.add([_member(key, tensor) for key, tensor in packing.tensors.items()])
    digests = {key: sums.digests for key, sums in zip(packing.tensors, checksums, strict=True)}
    manifest = Tensor(np.frombuffer(packing.manifest(digests), np.uint8))
    archive.add([_member(_MANIFEST, manifest)])
    archive.finish()


def _member(key: str, tensor: Tensor) -> tuple[str, bytes, Blob]:
    return key + _SUFFIX, npy_header(tensor), tensor._blob


def npy_header(tensor: Tensor) -> bytes:
    """Return what precedes a tensor's bytes in an npy file."""
    header = io.BytesIO()
    fields = {"descr": tensor.dtype.numpy().str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


FORMAT = Format(
    name="npz",
    suffixes=(".npz",),
    summary="NumPy's archive of arrays",
    detect=_detect,
    read=_read,
    write=_write,
    metadata="manifest",
)
