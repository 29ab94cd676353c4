"""NumPy's npz: a zip archive of npy files."""

import io
import re
import warnings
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
from ckptfmt._storage.format import Format
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, parsing
from ckptfmt._storage.zip_writer import ZipWriter

_SUFFIX = ".npy"
_MANIFEST = "__ckptfmt__"
_NAMES = "names"


def _key(name: str) -> str:
    """A member name that unpacks inside its folder, and that numpy.load finds as it is."""
    unsafe = re.search(r"[\0\\]|^/|^\w:|(^|/)\.\.(/|$)", name)
    key = (quote(name, safe="") if unsafe else name)[:4096]
    return key.removesuffix(_SUFFIX) + "%2Enpy" if key.endswith(_SUFFIX) else key


_CARRIER = Carrier(
    name="npz", holds=lambda tensor: tensor.dtype.in_numpy, key=_key, reserved=lambda _: {_MANIFEST}
)


def _detect(source: Source) -> bool:
    return any(name.endswith(_SUFFIX) for name in zip_reader.directory(source))


def _read(source: Source) -> Checkpoint:
    if not _detect(source):
        raise InvalidFileError("the file is not a zip archive of npy files")
    directory = zip_reader.directory(source)
    has_manifest = _MANIFEST + _SUFFIX in directory and source.use_manifest
    arrays: dict[str, Any] = {}
    state: dict[str, Any] = {}
    for name, info in directory.items():
        if not name.endswith(_SUFFIX):
            state[name] = bytes(zip_reader.Member(source, info).read())
        elif name != _MANIFEST + _SUFFIX or has_manifest:
            key = name.removesuffix(_SUFFIX)
            arrays[key] = _read_array(source, info, key, has_crc=not has_manifest)
    weights = {key: value for key, value in arrays.items() if isinstance(value, Tensor)}
    state |= {key: value for key, value in arrays.items() if key not in weights}
    if has_manifest:
        return _unpack(source, weights, state)
    source.checksums = "crc32"
    return _with_listed_names(Checkpoint(weights=weights, state=state))


def _unpack(source: Source, tensors: dict[str, Tensor], others: dict[str, Any]) -> Checkpoint:
    manifest, names = tensors.pop(_MANIFEST, None), others.pop(_NAMES, None)
    found = tensors | dict.fromkeys(others, InMemory(b""))
    checkpoint = unpack(source, _CARRIER.name, manifest.tobytes() if manifest else b"", found)
    if not same(names, _listed_names(checkpoint)):
        raise InvalidFileError(
            f"the array {_NAMES!r} doesn't match the manifest. {IF_EDITED}", rule="manifest-match"
        )
    return checkpoint


def _read_array(source: Source, info: Any, key: str, *, has_crc: bool) -> Any:
    """A tensor, or an array if its type is not a tensor's."""
    # The header is read unchecked, to keep opening cheap. It is checked with the data.
    with parsing(f"array {key!r}"), warnings.catch_warnings(action="ignore"):
        file = as_file(zip_reader.unchecked_member(source, info))
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise UnsupportedError(f"array {key!r} is pickled; save it without Python objects")
    shape = checked_shape(shape, key)
    data = zip_reader.Member(source, info, has_crc=has_crc, skip=file.tell())
    data.tensor = key
    if data.size != prod(shape) * dtype.itemsize:
        raise InvalidFileError(f"array {key!r} has {data.size} bytes, unlike {dtype}{list(shape)}")
    element = from_numpy(dtype)
    if dtype == np.dtype("V2"):
        source.note("arrays of type V2 were read as bfloat16, which numpy.savez writes that way")
        element = DType.BFLOAT16
    if element is None:
        if dtype.kind in "Vfc":
            source.note(f"array {key!r} is of the type {dtype}, so it is state and not a weight")
        with parsing(f"array {key!r}"):
            return np.frombuffer(data.read(), dtype).reshape(shape, order="F" if fortran else "C")
    blob = byteswapped(data, element) if dtype.byteorder == ">" else data
    tensor = Tensor._lazy(element, shape, blob)
    return tensor._view(0, shape, c_strides(shape[::-1])[::-1]) if fortran else tensor


def _with_listed_names(checkpoint: Checkpoint) -> Checkpoint:
    """Objax numbers its arrays, and lists their names in another."""
    listed = checkpoint.state.get(_NAMES)
    names = listed.tolist() if isinstance(listed, np.ndarray) and listed.ndim == 1 else []
    numbers = [str(number) for number in range(len(names))]
    if not names or not all(map(is_name, names)) or set(numbers) != checkpoint.weights.keys():
        return checkpoint
    if len(set(names)) < len(names):
        return checkpoint
    return Checkpoint(
        weights={name: checkpoint.weights[n] for name, n in zip(names, numbers, strict=True)},
        state={key: value for key, value in checkpoint.state.items() if key != _NAMES},
        origin=Origin(_CARRIER.name, {"numbered": True}),
    )


def _listed_names(checkpoint: Checkpoint) -> Array | None:
    is_numbered = layout_of(checkpoint, _CARRIER.name).get("numbered")
    return np.array(list(checkpoint.weights), str) if is_numbered else None


def _write(checkpoint: Checkpoint, output: Output) -> None:
    archive = ZipWriter(output.main_file())
    carrier = _CARRIER
    if (names := _listed_names(checkpoint)) is not None:
        numbers = {name: str(number) for number, name in enumerate(checkpoint.weights)}
        carrier = replace(carrier, key=lambda name: numbers.get(name) or _key(name))
        listing = io.BytesIO()
        np.save(listing, names)
        archive.add_bytes(_NAMES + _SUFFIX, listing.getvalue())
    packing = Packing(checkpoint, carrier)
    sums = archive.add(_members(packing.tensors))
    manifest = packing.manifest({k: s.digests for k, s in zip(packing.tensors, sums, strict=True)})
    archive.add(_members({_MANIFEST: Tensor(np.frombuffer(manifest, np.uint8))}))
    archive.finish()


def _members(tensors: Mapping[str, Tensor]) -> list[tuple[str, bytes, Blob]]:
    members = []
    for key, tensor in tensors.items():
        header = io.BytesIO()
        fields = {"descr": tensor.dtype.numpy().str, "fortran_order": False, "shape": tensor.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        members.append((key + _SUFFIX, header.getvalue(), tensor._blob))
    return members


FORMAT = Format(
    name="npz",
    suffixes=(".npz",),
    summary="NumPy's archive of arrays",
    detect=_detect,
    read=_read,
    write=_write,
)
