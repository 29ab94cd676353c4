"""Reading each of Keras's containers."""

import json
import re
import tempfile
import zipfile
from typing import Any

from ckptfmt._frameworks.keras import layout as _layout
from ckptfmt._frameworks.keras.layout import CONFIG, METADATA, STORE
from ckptfmt._frameworks.keras.model import Model, tree_of
from ckptfmt._frameworks.keras.optimizers import OptimizerReader
from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UnsupportedError
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage import zip_reader
from ckptfmt._storage.files import open_stream
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.hdf5._writer import MANIFEST
from ckptfmt.converters.hdf5.contents import Contents, contents_of
from ckptfmt.converters.keras._legacy import LegacyReader, weights_group

_VARIABLE = re.compile(r"(^|/)vars/[^/]+$")


def is_keras_hdf5(source: Source) -> bool:
    try:
        contents = source.once(contents_of)
    except CheckpointError:  # The HDF5 reader says what is wrong.
        return False
    return MANIFEST not in contents.tensors and bool(weights_group(contents) or _is_store(contents))


def _is_store(contents: Contents) -> bool:
    paths = [*contents.tensors, *contents.others]
    return all(map(_VARIABLE.search, paths)) and any(path.endswith("vars/0") for path in paths)


def read(source: Source) -> Checkpoint:
    # A config is free-form, so one that isn't Keras's can fail in any way.
    with parsing("the Keras file"):
        if source.is_folder:
            return _read_archive(source, _files(source))
        if zip_reader.directory(source):
            source.checksums = "crc32"
            return _read_archive(source, _members(source))
        contents = source.once(contents_of)
        if group := weights_group(contents):
            return LegacyReader(source, contents).read(group)
        if not _is_store(contents):
            raise InvalidFileError("this HDF5 file is not laid out as Keras's are; try --from hdf5")
        return _read_store(source, contents, {"container": _layout.WEIGHTS, "config": None}, {})


def _files(source: Source) -> dict[str, Blob]:
    """An archive that was saved unzipped."""
    source.expect_to_read_all()
    present = source.listing()
    return {name: source.sibling(name) for name in (METADATA, CONFIG, STORE) if name in present}


def _members(source: Source) -> dict[str, Blob]:
    directory = zip_reader.directory(source)
    members: dict[str, Blob] = {n: zip_reader.Member(source, i) for n, i in directory.items()}
    if STORE in members and directory[STORE].compress_type != zipfile.ZIP_STORED:
        # HDF5 seeks back and forth, which an inflater can't.
        with tempfile.TemporaryFile() as inflated:
            inflated.writelines(members[STORE].chunks())
            members[STORE], _ = open_stream(inflated, source.name)
        source.on_close(getattr(members[STORE], "close", lambda: None))
    return members


def _read_archive(source: Source, members: dict[str, Blob]) -> Checkpoint:
    if lacking := [name for name in (METADATA, CONFIG, STORE) if name not in members]:
        raise UnsupportedError(
            f"this Keras archive has no {lacking[0]}; weights in npz form or in shards are not "
            "read, so save the model again with Keras's defaults"
        )
    config, metadata = (bytes(members.pop(name).read()).decode() for name in (CONFIG, METADATA))
    contents = contents_of(source, members.pop(STORE))
    assets = {name: Tensor._lazy(DType.UINT8, (b.size,), b) for name, b in members.items()}
    layout = {"container": _layout.ARCHIVE, "config": config, "metadata": metadata}
    return _read_store(source, contents, layout, assets)


def _read_store(
    source: Source, contents: Contents, layout: dict[str, Any], assets: dict[str, Tensor]
) -> Checkpoint:
    config = json.loads(layout["config"] or "null")
    model = Model(tree_of(contents), config)
    optimizers = {}
    for path, node in model.optimizers.items():
        name = "main" if path == "optimizer" or len(model.optimizers) == 1 else path
        entry = _layout.compiled_optimizer(config) if path == "optimizer" else {}
        optimizers[name] = OptimizerReader(source, model, name, entry).read(node)
    trained = [p for own in optimizers.values() for p in own.slots if p in model.weights]
    state = {_layout.VARIABLES: model.state, _layout.TEXTS: contents.others, _layout.ASSETS: assets}
    layout |= {
        "layers": model.layers,
        "places": {
            path: (model.places[path], tensor.dtype.value, tensor.shape)
            for path, tensor in contents.tensors.items()
        },
        "groups": contents.groups,
        "attributes": contents.attributes,
    }
    return Checkpoint(
        weights=model.weights,
        kinds=model.kinds | dict.fromkeys(trained, "parameter"),
        optimizers=optimizers,
        step=shared_counter(optimizer.step for optimizer in optimizers.values()),
        state={key: value for key, value in state.items() if value},
        origin=Origin(_layout.NAME, layout),
    )
