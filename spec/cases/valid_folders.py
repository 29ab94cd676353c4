"""Folders that every reader must open, each with the checkpoint that it holds."""

import tempfile
from itertools import accumulate, pairwise, product
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest as digest

import ckptfmt
from ckptfmt import Checkpoint, DType, Optimizer, Tensor
from spec.cases import valid
from spec.cases.forge import W, cut, folder, grid, mapping, node, replacing, shard, shard_name
from spec.cases.valid import floats


def cases() -> dict[str, tuple[dict[str, bytes], Checkpoint]]:
    """Return each valid folder's files, with the checkpoint that they hold."""
    # Each with the most bytes of tensors in a shard.
    written = {
        "empty": (Checkpoint(), 1),
        "example": (Checkpoint(weights={"w": floats(1, 2, 3)}, step=7), 8),
        "dtypes": (valid.dtypes(), 48),
        "shapes": (valid.shapes(), 2),
        "training": (valid.training(), 20),
        "names": (valid.names(), 100),
        "per-rank": (per_rank(), 100),
    }
    forged = {
        "columns": _matrices([[2], [1, 3, 1]], [2, 0, 1]),
        "blocks": _matrices([[1, 2], [2], [2, 1]], [3, 1, 0, 2]),
        "narrow": _narrow(),
        "repeated-key": _repeated_key(),
        "digest-order": _digest_order(),
        "no-bytes": _no_bytes(),
        "unusual": _unusual(),
    }
    saved = {
        name: (_saved(checkpoint, limit), checkpoint)
        for name, (checkpoint, limit) in written.items()
    }
    return {f"folder-{name}": case for name, case in (saved | forged).items()}


def _saved(checkpoint, limit):
    with tempfile.TemporaryDirectory() as scratch:
        ckptfmt.save(checkpoint, path := Path(scratch, "run"), max_shard_size=limit, fsync=False)
        return {file.name: file.read_bytes() for file in sorted(path.iterdir())}


def _weights(*names):
    return [{"name": name, "tensor": index} for index, name in enumerate(names)]


def per_rank():
    """Return a checkpoint of three ranks. The last one's mean is stale: the common one changed."""

    def change(*place, value, instead_of):
        text = f"float32[1, 2]{digest(_row(*instead_of).tobytes())}"
        return {"place": place, "value": _row(*value), "instead_of": digest(text.encode())}

    second = [
        {"place": ("state", "seed"), "value": 1},
        {"place": ("state", "log")},
        change("weights", "mean", value=(5, 6), instead_of=(3, 4)),
        {"place": ("shared", "main"), "value": {"scale": 2}},
        change("slots", "main", "w", "error", value=(9, 10), instead_of=(7, 8)),
    ]
    third = [change("weights", "mean", value=(11, 12), instead_of=(0, 0))]
    return Checkpoint(
        weights={"w": _row(1, 2), "mean": _row(3, 4)},
        kinds={"w": "parameter", "mean": "buffer"},
        optimizers={"main": Optimizer(slots={"w": {"error": _row(7, 8)}}, shared={"scale": 1})},
        state={"seed": 0, "log": "first", "per_rank": [[], second, third]},
    )


def _row(*values):
    return Tensor(np.array([values], np.float32))


def _matrices(lengths, homes):
    """Forge tensors that share a grid whose pieces are not runs. Two are held as stand-ins."""
    shape = [sum(axis) for axis in lengths]
    numbers = np.arange(np.prod(shape)).reshape(shape)
    arrays = {"a": numbers.astype("<i2"), "b": numbers.astype("<f4"), "c": numbers * (1 - 2j)}
    cells = product(*(pairwise([0, *accumulate(axis)]) for axis in lengths))
    files = {}
    for home, cell in zip(homes, cells, strict=True):
        a, b, c = (array[tuple(slice(*edges) for edges in cell)] for array in arrays.values())
        files[home] = shard(
            {
                "a": ("I16", a.shape, a.tobytes()),
                "b": ("U32" if home else "F32", b.shape, b.tobytes()),
                "c": ("U8", [c.nbytes], c.tobytes()),
            }
        )
    case = folder(
        [files[home] for home in sorted(files)],
        tensors=[cut(key, array.dtype.name, shape) for key, array in arrays.items()],
        grids=[grid(lengths, homes)],
        weights=_weights(*arrays),
    )
    return case, Checkpoint(weights=arrays)


def _narrow():
    """Forge tensors of three bytes each, cut in the middle of a row."""
    arrays = {
        "int2": np.array([[1, -2, 0], [-1, 1, 1], [0, -2, -1]], DType.INT2.numpy()),
        "uint4": np.array([1, 2, 3, 4, 15], DType.UINT4.numpy()),
        "float4_e2m1fn": np.array([[1, 2, 3], [4, 6, -1]], DType.FLOAT4_E2M1FN.numpy()),
    }
    packed = {key: Tensor(array).tobytes() for key, array in arrays.items()}
    case = folder(
        [
            shard({key: ("U8", [end - begin], data[begin:end]) for key, data in packed.items()})
            for begin, end in ((0, 1), (1, 3))
        ],
        tensors=[cut(key, key, array.shape) for key, array in arrays.items()],
        grids=[grid([[1, 2]], [0, 1])],
        weights=_weights(*arrays),
    )
    return case, Checkpoint(weights=arrays)


def _repeated_key():
    case = folder(
        [shard({"w": ("F32", [2], W)}), shard({"w": ("U8", [3], b"abc")})],
        tensors=[cut(), cut("w", "uint8", [3], 1, name="state/a")],
        grids=[grid([[2]], [0]), grid([[3]], [1])],
        state=mapping(["a", node("stored", tensor=1, kind="bytes")]),
    )
    return case, Checkpoint(weights={"w": floats(1, 2)}, state={"a": b"abc"})


def _digest_order():
    """Forge keys whose order is not that of the header, of the data, of numbers or of UTF-16."""
    keys = ["\U0001f642", "a2", "\uff5e", "a10", "B", "a", ""]
    weights = {key: floats(number) for number, key in enumerate(keys)}
    case = folder(
        [shard({key: ("F32", [1], array.tobytes()) for key, array in weights.items()})],
        tensors=[cut(key, shape=[1]) for key in keys],
        grids=[grid([[1]], [0])],
        weights=_weights(*keys),
    )
    return case, Checkpoint(weights=weights)


def _no_bytes():
    case = folder(
        [],
        tensors=[cut(shape=[3, 0]), cut("w", "int4", [2, 0], 1)],
        grids=[grid([[1, 2], []], []), grid([[]], [])],
        weights=_weights("a", "b"),
    )
    weights = {"a": np.zeros((3, 0), np.float32), "b": np.zeros((2, 0), DType.INT4.numpy())}
    return case, Checkpoint(weights=weights)


def _unusual():
    """Forge equal shards, odd labels, an unused grid, white space, and unlisted files."""
    half = shard({"w": ("F32", [1], W[:4])}, metadata={"comment": "passed over"})
    case = folder(
        [half, half],
        name=lambda number, file: shard_name(["-", "9" * 40][number], file),
        tensors=[cut(grid=1, copies=[], name=None)],
        grids=[grid([], [1]), grid([[1, 1]], [1, 0])],
        edit_manifest=lambda text: replacing('"shards":', '\r\n "shards": ')(text) + "\n",
    )
    others = {shard_name(0, half): b"left by an earlier save", "notes.txt": b"passed over\n"}
    return case | others, Checkpoint(weights={"w": floats(1, 1)})
