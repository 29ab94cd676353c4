"""What the fuzzer and the seeded tests feed each parser. Only CheckpointError may come out.

A checksum would turn nearly every mutation away at the door, so these make the checksums fit.
"""

import argparse
import collections
import contextlib
import io
import json
import pickle
import re
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import ckptfmt
from ckptfmt._checks import inspect
from ckptfmt._files import io as files
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._storage.checksums import BLANK_DIGEST, seal
from spec.cases import forge, valid_folders
from tests.fuzz import bundles, rank_files, wrapped

SCRATCH = tempfile.TemporaryDirectory()
# Past this, a file's own size justifies the time that it takes.
SMALL = 2**22


def sample():
    w = np.arange(6, dtype="f4").reshape(2, 3)
    record = ckptfmt.Record(ckptfmt.Global("a", "B"), (1,), state={"x": [1.5, b"\xff"]})
    optimizer = ckptfmt.Optimizer(
        algorithm="adam",
        groups=[ckptfmt.Group(["fc.weight"], {"lr": 0.1, "betas": (0.9, 0.99), "amsgrad": False})],
        slots={"fc.weight": {"step": np.array(3, "f4"), "exp_avg": w, "exp_avg_sq": w}},
        roles={"exp_avg": "first_moment", "exp_avg_sq": "second_moment"},
    )
    state = {
        "args": argparse.Namespace(out=Path("x"), n=2**70),
        "records": [record, record],
        "plain": [collections.Counter("ab"), {1, 2}, np.float32(1), np.array(["é"]), np.ones(2)],
    }
    weights = {"fc.weight": w, "tied.weight": w, "fc.bias": np.ones(2, "f2")}
    return ckptfmt.Checkpoint(weights=weights, optimizers={"main": optimizer}, step=3, state=state)


def saved(format, checkpoint=None):
    ckptfmt.save(checkpoint or sample(), stream := io.BytesIO(), format=format, trust_records=True)
    return stream.getvalue()


def exercise(data, back_to, **options):
    """All that the commands do with a file."""
    file = files.read(io.BytesIO(data), **options)
    with file.checkpoint as checkpoint:
        inspect.summary(file)
        graph = file.result.graph() if file.result.graph else None
        if sum(tensor.nbytes for tensor in checkpoint.weights.values()) < SMALL:
            ckptfmt.validate(io.BytesIO(data), **options)
            if graph:
                ckptfmt.reset(io.BytesIO(data), checkpoint, io.BytesIO())
            ckptfmt.save(checkpoint, io.BytesIO(), format=back_to, trust_records=True)


def resealed(text, at):
    return seal(text[:at] + BLANK_DIGEST.encode() + text[at + 16 :], at)


def sealed_manifest(text):
    start = re.match(rb'\{"ckptfmt":\d+,"checksum":"', text)
    return resealed(text, start.end()) if start else text


def native(data):
    """The input is a manifest, a line break, the header's other entries, one more, and the data."""
    manifest, entries, payload = [*data.split(b"\n", 2), b"", b""][:3]
    quoted = sealed_manifest(manifest).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    prefix = b'{"__metadata__":{"format":"pt","ckptfmt.checksum":"'
    text = prefix + b'%s","%s":"%s"}%s' % (
        BLANK_DIGEST.encode(),
        MANIFEST_KEY.encode(),
        quoted,
        entries,
    )
    exercise(seal(struct.pack("<Q", len(text)) + text, 8 + len(prefix)) + payload, "torch")


def native_seeds():
    plain = ckptfmt.load(io.BytesIO(saved("torch")), ignore_manifest=True)
    for data in (saved("ckptfmt"), saved("ckptfmt", plain)):
        end = 8 + struct.unpack_from("<Q", data)[0]
        match = re.search(rb'manifest":"(.*?[^\\])"\}(.*)', data[8:end])
        yield b"\n".join([re.sub(rb"\\(.)", rb"\1", match[1]), match[2], data[end:]])


def write_folder(data):
    """The input is a manifest, and for each shard a line with its header and one with its data.

    The data is in hexadecimal. In the manifest, "@0" stands for the name and size of shard 0.
    """
    shutil.rmtree(path := Path(SCRATCH.name, "folder"), ignore_errors=True)
    path.mkdir()
    manifest, *lines = data.split(b"\n")
    for number, (header, digits) in enumerate(zip(lines[::2], lines[1::2], strict=False)):
        payload = bytes.fromhex(b"".join(re.findall(rb"[0-9a-f]{2}", digits)).decode())
        file = resealed((struct.pack("<Q", len(header)) + header).ljust(75), 59) + payload
        (path / (name := forge.shard_name(number, file))).write_bytes(file)
        listed = forge.compact({"name": name, "size": len(file)})
        manifest = manifest.replace(b'"@%d"' % number, listed.encode())
    (path / "ckptfmt.json").write_bytes(sealed_manifest(manifest))
    return path


def folder(data):
    file = files.read(path := write_folder(data))
    with file.checkpoint as checkpoint:
        inspect.summary(file)
        ckptfmt.validate(path)
        ckptfmt.save(checkpoint, io.BytesIO())


def folder_seeds():
    for name, (case, _) in valid_folders.cases().items():
        manifest, lines = json.loads(case["ckptfmt.json"]), []
        for number, shard in enumerate(manifest.get("shards", [])):
            file, manifest["shards"][number] = case[shard["name"]], f"@{number}"
            end = 8 + struct.unpack_from("<Q", file)[0]
            lines += [file[8:end].rstrip(), file[end:].hex().encode()]
        if name != "folder-dtypes":  # It is long, and has nothing of its own to break.
            yield b"\n".join([forge.compact(manifest).encode(), *lines])


def torch_pickle(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", data)
        for key in range(8):
            archive.writestr(f"a/data/{key}", bytes(range(24)))
    exercise(stream.getvalue(), "torch")


def torch_pickle_seeds():
    yield zipfile.ZipFile(io.BytesIO(saved("torch"))).read("archive/data.pkl")
    for protocol in (0, 5):
        yield pickle.dumps([sample().state["plain"], np.zeros(1, "i2,M8[s]"), range(3)], protocol)


def onnx_seeds():
    from onnx import TensorProto, helper, numpy_helper

    big = numpy_helper.from_array(np.zeros((20, 14), "f4"), "onnx::MatMul_1")
    typed = helper.make_tensor("typed", TensorProto.INT32, [600], [300] * 600)
    half = helper.make_tensor("half", TensorProto.FLOAT16, [3], [1, 2, 3])
    indices = numpy_helper.from_array(np.array([1, 2, 4]))
    inner = helper.make_graph(
        [helper.make_node("Identity", ["half"], ["a.b"])], "i", [], [], [half]
    )
    nodes = [
        helper.make_node("If", ["c"], ["y"], then_branch=inner),
        helper.make_node("Constant", [], ["k"], value_floats=[1.0, 2.0]),
        helper.make_node("Conv", ["x", "onnx::MatMul_1"], ["z"], name="/a/a.0/Conv"),
    ]
    sparse = [helper.make_sparse_tensor(half, indices, [5])]
    graph = helper.make_graph(nodes, "g", [], [], [big, typed], sparse_initializer=sparse)
    yield helper.make_model(graph, producer_name="pytorch").SerializeToString()
    slot = numpy_helper.from_array(np.ones(3, "f2"), "Accl___half")
    yield helper.make_model(helper.make_graph([], "g", [], [], [half, slot])).SerializeToString()
    yield saved("onnx", ckptfmt.Checkpoint(weights={"w": np.ones(2)}, step=1))


def archive_seeds():
    np.savez_compressed(stream := io.BytesIO(), a=np.ones((2, 3), ">i2").T, names=np.array(["x"]))
    small = ckptfmt.Checkpoint(weights={"w": np.ones(2)})
    yield from (
        stream.getvalue(),
        saved("npz", small),
        saved("torch", small),
        saved("safetensors", small),
    )
    legacy = [0x1950A86A20F9469CFC6C, 1001, {}, {"epoch": 1}, []]
    yield b"".join(pickle.dumps(part, 2) for part in legacy)


def typed_file(data):
    (path := Path(SCRATCH.name, "typed.toml")).write_bytes(data)
    with contextlib.suppress(ckptfmt.CheckpointError):
        ckptfmt.convert(io.BytesIO(NATIVE), io.BytesIO(), rules=path, dry_run=True)
    ckptfmt.validate(io.BytesIO(NATIVE), schema=path)


def typed_file_seeds():
    yield ckptfmt.schema(sample()).encode()
    yield b'[weights]\n"fc.{0..1}.*" = "fp32|bf16[n, *]"\n[dimensions]\nn = 2'
    steps = [
        "{pad = {length = 4, value = 'mean'}}, {reorder = [1, 0]}, {cast = 'bf16'}",
        "'transpose', {slice = {stop = 2}}, {flip = [0]}, {split = 2}, {concatenate = 0}",
        "{reshape = [-1]}, {take = [[0, 2]]}, {broadcast = [3, 2]}, {scale = 2.0}",
    ]
    for text in steps:
        yield f"[[rule]]\nadd_prefix='a'\n[[rule]]\nfrom='a.{{m}}.weight'\nsteps=[{text}]".encode()


def msgpack_seeds():
    yield saved("flax", ckptfmt.Checkpoint(weights={"a/kernel": np.ones((2, 2), "f4")}))


NATIVE = saved("ckptfmt")

# name → the function to feed, and its seeds
TARGETS = {
    "native": (native, native_seeds),
    "folder": (folder, folder_seeds),
    "pickle": (torch_pickle, torch_pickle_seeds),
    "deepspeed": (rank_files.deepspeed, rank_files.deepspeed_seeds),
    "fsdp": (rank_files.fsdp, rank_files.fsdp_seeds),
    "tensorflow": (bundles.bundle, bundles.bundle_seeds),
    "wrappers": (lambda data: exercise(wrapped.resealed(data), "ckptfmt"), wrapped.wrapper_seeds),
    "plain-pickle": (lambda data: exercise(data, "ckptfmt"), wrapped.pickle_seeds),
    "sb3": (lambda data: exercise(wrapped.sb3(data), "ckptfmt"), wrapped.sb3_seeds),
    "onnx": (lambda data: exercise(data, "ckptfmt", format="onnx"), onnx_seeds),
    "archives": (lambda data: exercise(data, "ckptfmt"), archive_seeds),
    "typed": (typed_file, typed_file_seeds),
    "msgpack": (lambda data: exercise(data, "flax", format="flax"), msgpack_seeds),
}
