"""The fuzzer's targets for folders that have a torch file for each rank."""

import io
import shutil
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

import ckptfmt
from ckptfmt import Global, Record

SCRATCH = tempfile.TemporaryDirectory()
SAMPLES = Path(__file__).parents[1] / "converters/samples/deepspeed.tar.xz"
DEEPSPEED_SAVES = [
    *(f"stage{case}/run" for case in ("0", "0-bf16", "0-fused", "2-aligned", "2-elastic", "3")),
    "stage2/universal",
    "stage3/universal",
]
BETWEEN_RANKS = b"<next rank>"


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_archive(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)


def exercise(folder, format):
    with ckptfmt.load(folder) as checkpoint:
        if sum(tensor.nbytes for tensor in checkpoint.weights.values()) < 2**22:
            ckptfmt.save(checkpoint, io.BytesIO(), format=format, trust_records=True)


@cache
def deepspeed_files():
    """Return each save's folder with each of the files in it that hold more than one tensor."""
    with tarfile.open(SAMPLES) as archive:
        archive.extractall(SCRATCH.name, filter="data")
    folders = [Path(SCRATCH.name, save) for save in DEEPSPEED_SAVES]
    return [(folder, file) for folder in folders for file in sorted(folder.rglob("*_state*.pt"))]


def deepspeed(data):
    """The input is the number of a file in a real save, and a pickle to put into it."""
    folder, file = deepspeed_files()[sum(data[:1]) % len(deepspeed_files())]
    original = file.read_bytes()
    write_archive(file, members_of(original) | {"data.pkl": data[1:]})
    try:
        exercise(folder, "ckptfmt")
    finally:
        file.write_bytes(original)


def deepspeed_seeds():
    for number, (_, file) in enumerate(deepspeed_files()):
        yield bytes([number]) + members_of(file.read_bytes())["data.pkl"]


def fsdp(data):
    """The input is a pickle for each rank."""
    shutil.rmtree(folder := Path(SCRATCH.name, "ranks"), ignore_errors=True)
    folder.mkdir()
    storages = {f"data/{key}": bytes(range(24)) for key in range(8)}
    for rank, pickled in enumerate(data.split(BETWEEN_RANKS)[:4]):
        write_archive(folder / f"{rank}.pt", {"data.pkl": pickled, **storages})
    exercise(folder, "torch")


def distributed(name, **state):
    return Record(Global("torch.distributed.tensor", name), new=True, state=state)


def dtensor(mesh, placements, shape):
    spec = distributed("DTensorSpec", mesh=mesh, placements=placements)
    attributes = {"_local_tensor": ckptfmt.Tensor(np.ones((2, 3), "f4")), "_spec": spec}
    cls = Global("torch.distributed.tensor", "DTensor")
    rebuild = Global("torch._utils", "_rebuild_wrapper_subclass")
    arguments = (rebuild, cls, (cls, Global("torch", "float32"), shape), (None, attributes))
    return Record(Global("torch._tensor", "_rebuild_from_type_v2"), arguments)


def pickle_of_rank(coordinate, layout, placements, shape):
    mesh = distributed("DeviceMesh", _layout=layout, _coordinate_on_dim=coordinate)
    slots = {0: {"step": 1, "exp_avg": dtensor(mesh, placements, shape)}}
    state = {
        "weights": {"fc.weight": dtensor(mesh, placements, shape)},
        "adam": {"state": slots, "param_groups": [{"params": [0]}]},
        "seed": sum(coordinate),
    }
    checkpoint = ckptfmt.Checkpoint(state=state, step=1)
    ckptfmt.save(checkpoint, stream := io.BytesIO(), format="torch", trust_records=True)
    return members_of(stream.getvalue())["data.pkl"]


def fsdp_seeds():
    line = distributed("_MeshLayout", shape=(2,))
    columns = (distributed("Shard", dim=1),)
    yield BETWEEN_RANKS.join(pickle_of_rank([rank], line, columns, (2, 6)) for rank in range(2))
    square = distributed("_MeshLayout", axes=[distributed("_FlatLayout", shape=(2,))] * 2)
    rows = (distributed("_StridedShard", dim=0, split_factor=2), distributed("Shard", dim=0))
    yield BETWEEN_RANKS.join(pickle_of_rank(divmod(r, 2), square, rows, (8, 3)) for r in range(4))
