"""Builders and strict comparisons that the converters' tests share."""

import argparse
import collections
import types
import zipfile

import numpy as np
import torch

import ckptfmt
from ckptfmt import Checkpoint, DType, Group, Optimizer, Tensor
from ckptfmt._model.blob import InMemory
from ckptfmt._model.compare import differences
from ckptfmt._model.flat import entries

FORMATS = ["ckptfmt", "torch", "onnx", "safetensors", "hdf5", "npz"]
SHARDS = "shards"


def save(checkpoint, path, format=None, **options):
    """Like `ckptfmt.save`, but it takes SHARDS for a format, and returns the path."""
    if format == SHARDS:
        format, options = "safetensors", {"max_shard_size": 256, **options}
    ckptfmt.save(checkpoint, path, format=format, fsync=False, **options)
    return path


def convert(source, destination, format=None, **options):
    ckptfmt.convert(source, destination, format=format, fsync=False, **options)
    return destination


def read_all(source, **options):
    """Load a checkpoint, and read every tensor, which is when its data is checked."""
    checkpoint = ckptfmt.load(source, **options)
    for entry in entries(checkpoint):
        entry.tensor.tobytes()
    return checkpoint


def notes_on(source, **options):
    destination = source.parent / "noted.ckptfmt"
    return "\n".join(ckptfmt.convert(source, destination, fsync=False, **options).notes)


def random_tensor(dtype, shape, seed=0):
    """Random bits, and so NaNs with payloads too."""
    dtype = DType(dtype)
    size = dtype.nbytes(shape)
    data = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
    if spare := -int(np.prod(shape)) * dtype.bits % 8:
        data[-1] >>= spare
    return Tensor._lazy(dtype, shape, InMemory(data.tobytes()))


def training_checkpoint():
    """A small checkpoint that uses every part of the model."""
    embedding = random_tensor("bfloat16", (5, 4), 1)
    slots = {
        name: {
            "step": np.array(7, np.float32),
            "exp_avg": random_tensor("float32", shape, seed),
            "exp_avg_sq": random_tensor("float32", shape, seed + 1),
        }
        for name, shape, seed in [("fc.weight", (4, 4), 10), ("embed.weight", (5, 4), 20)]
    }
    return Checkpoint(
        weights={
            "embed.weight": embedding,
            "fc.weight": np.arange(16, dtype=np.float32).reshape(4, 4) + 0.25,
            "fc.bias": random_tensor("float16", (4,), 2),
            "norm.count": np.array(3),
            "head.weight": embedding,
        },
        kinds={"fc.weight": "parameter", "norm.count": "buffer"},
        optimizers={
            "main": Optimizer(
                algorithm="adamw",
                variant={"framework": "torch"},
                groups=[
                    Group(["embed.weight", "fc.weight"], {"lr": 1e-3, "betas": (0.9, 0.999)}),
                    Group(["fc.bias"], {"lr": 1, "betas": [0.5, 0.5]}),
                ],
                step=7,
                slots=slots,
                roles={"exp_avg": "first_moment", "exp_avg_sq": "second_moment"},
                shared={"loss_scale": 128.0},
            )
        },
        step=7,
        epoch=2,
        state={"rng": random_tensor("uint8", (9,), 3), "scheduler": {"last": 7, 1: (None, 1.0)}},
    )


def summary(checkpoint):
    """All that a checkpoint means, as one tree. Lists keep the order that dicts wouldn't."""
    return {
        "weights": list(checkpoint.weights.items()),
        "aliases": checkpoint.aliases,
        "kinds": checkpoint.kinds,
        "optimizers": [
            (
                name,
                {
                    **vars(optimizer),
                    "groups": list(map(vars, optimizer.groups)),
                    "order": list(optimizer.slots),
                },
            )
            for name, optimizer in checkpoint.optimizers.items()
        ],
        "counters": (checkpoint.step, checkpoint.epoch),
        "state": list(checkpoint.state.items()),
        "origin": checkpoint.origin and vars(checkpoint.origin),
    }


def assert_same_checkpoint(actual, expected):
    assert list(differences(summary(actual), summary(expected))) == []


def assert_same_array(tensor, expected):
    actual, expected = np.asarray(tensor), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def torch_bytes(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_is_torch_tensor(tensor, expected):
    assert f"torch.{tensor.dtype}" == str(expected.dtype)
    assert tensor.shape == tuple(expected.shape)
    assert tensor.tobytes() == torch_bytes(expected)


def anatomy(value):
    """What torch.load returned, in a form whose equality means the same types, order and bits."""
    cls = type(value)
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            parts = []
        elif value.is_quantized:
            parts = [value.int_repr(), value.dequantize()]
        elif value.layout != torch.strided:
            parts = [value.to_dense()]
        else:
            parts = [torch_bytes(value), vars(value)]
        return cls, value.dtype, value.layout, value.shape, value.requires_grad, anatomy(parts)
    if isinstance(value, dict):
        extras = getattr(value, "default_factory", None), anatomy(getattr(value, "__dict__", None))
        return cls, [(anatomy(key), anatomy(item)) for key, item in value.items()], extras
    if isinstance(value, list | tuple | collections.deque):
        return cls, list(map(anatomy, value)), getattr(value, "maxlen", None)
    if isinstance(value, np.ndarray | np.generic):
        data = anatomy(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return cls, value.dtype, value.shape, data
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return cls, anatomy(vars(value))
    return cls, value if isinstance(value, set | frozenset) else repr(value)


def torch_file(saved, folder, **options):
    torch.save(saved, folder / "source.pt", **options)
    return folder / "source.pt"


def there_and_back(source, via="ckptfmt", **options):
    middle = convert(source, source.parent / "middle", via, **options)
    return convert(middle, source.parent / "back.pt", **options)


def assert_returns_as_saved(saved, folder, *, weights_only=True, **options):
    """Save with torch, and convert there and back. Returns the checkpoint as we read it."""
    source = torch_file(saved, folder, **options)
    back = torch.load(there_and_back(source), mmap=True, weights_only=weights_only)
    assert anatomy(back) == anatomy(saved)
    return ckptfmt.load(source)


def stepped(optimizer, steps=2):
    """The optimizer after some steps, with other gradients for each parameter."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)
        optimizer.step()
    return optimizer


def assert_bound_truly(saved, optimizer, parameters):
    """Each slot is under the name that `parameters` gives its parameter in the live optimizer."""
    live = {name: optimizer.state[p] for name, p in parameters if optimizer.state.get(p)}
    assert {name for name, slots in saved.slots.items() if slots} == live.keys()
    for name, slots in live.items():
        assert saved.slots[name].keys() == slots.keys()
        for slot, value in slots.items():
            assert_is_torch_tensor(saved.slots[name][slot], value)


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Rewrite an archive with the standard library. A member changed to None is left out."""
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)
    return path


def flip_bit_in(path, needle):
    """Damage the one file at or under `path` that holds these bytes."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    [file] = [file for file in files if needle in file.read_bytes()]
    data = bytearray(file.read_bytes())
    data[data.index(needle) + len(needle) // 2] ^= 1
    file.write_bytes(data)
