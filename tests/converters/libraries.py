"""Each format's own library, as the judge of our files and as another tool that edits them."""

import json
import zipfile

import h5py
import numpy as np
import onnx
import safetensors
import safetensors.numpy
import torch
from onnx import numpy_helper

from tests.converters.helpers import SHARDS, rezip

INDEX = "model.safetensors.index.json"


def arrays_in(path, format):
    """Name → array, read the usual way."""
    match format:
        case "torch":
            saved = torch.load(path, mmap=True, weights_only=True)
            return {name: tensor.numpy() for name, tensor in saved.get("model", saved).items()}
        case "onnx":
            onnx.checker.check_model(path, full_check=True)
            return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
        case "hdf5":
            with h5py.File(path) as file:
                names = []
                file.visit(names.append)
                return {n: file[n][()] for n in names if isinstance(file[n], h5py.Dataset)}
        case "npz":
            with np.load(path) as archive:
                return {name: archive[name] for name in archive}
        case "shards":
            weight_map = json.loads((path / INDEX).read_text())["weight_map"]
            return {n: safetensors.numpy.load_file(path / f)[n] for n, f in weight_map.items()}
    return safetensors.numpy.load_file(path)


def edit(path, format, change):
    """Put `change(arrays)` in place of a file's tensors, and keep its manifest."""
    if format == SHARDS:
        index = json.loads((path / INDEX).read_text())
        [shard] = set(index["weight_map"].values())
        edit(path / shard, "safetensors", change)
        index["weight_map"] = dict.fromkeys(arrays_in(path / shard, "safetensors"), shard)
        (path / INDEX).write_text(json.dumps(index))
        return
    arrays = arrays_in(path, format)
    manifest = {name: arrays.pop(name) for name in ["__ckptfmt__"] if name in arrays}
    old, arrays = list(arrays), change({name: array.copy() for name, array in arrays.items()})
    match format:
        case "torch":
            _edit_torch(path, arrays)
        case "onnx":
            model = onnx.load(path)
            del model.graph.initializer[:]
            model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in arrays.items())
            onnx.save(model, path)
        case "hdf5":
            with h5py.File(path, "r+") as file:
                for name in old:
                    del file[name]
                file.update(arrays)
        case "npz":
            with path.open("wb") as file:
                np.savez(file, **arrays, **manifest)
        case _:
            with safetensors.safe_open(path, "np") as file:
                metadata = file.metadata()
            path.write_bytes(safetensors.numpy.save(arrays, metadata))


def _edit_torch(path, arrays):
    """torch.save starts afresh, so the old manifest has to be carried over by hand."""
    with zipfile.ZipFile(path) as archive:
        manifest = archive.read("archive/ckptfmt.json")
    with path.open("wb") as file:
        torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, file)
    with zipfile.ZipFile(rezip(path), "a") as archive:
        archive.writestr("archive/ckptfmt.json", manifest)
