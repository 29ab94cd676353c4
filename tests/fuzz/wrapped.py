"""Wrappers, plain pickles and stable-baselines3's saves for the fuzzer."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np

import ckptfmt

SB3_SAMPLES = Path(__file__).parents[1] / "converters/samples/sb3.tar.xz"
SB3_PARTS = ("policy.pth", "policy.optimizer.pth")
SEPARATOR = b"<next>"


def tar_of(files):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def zip_of(files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return stream.getvalue()


def resealed(data):
    """Make the checksums of any tar headers fit."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def wrapper_seeds():
    checkpoint = ckptfmt.Checkpoint(weights={"w": np.ones(2)})
    ckptfmt.save(checkpoint, stream := io.BytesIO(), format="flax")
    files = {"a/é.msgpack": stream.getvalue(), "a/config.yaml": b"a: 1"}
    tar = tar_of(files)[:4096]
    yield from (tar, zip_of(files), zip_of({"a.tar": tar}, zipfile.ZIP_DEFLATED))
    yield from (gzip.compress(tar, mtime=0), bz2.compress(tar), lzma.compress(tar, preset=0))


def pickle_seeds():
    long, short = np.arange(260, dtype="f4").reshape(2, 130), np.ones(1, "f4")
    state = {"count": np.int32(1), "mu": {"a": short}, "nu": {"a": short}}
    yield pickle.dumps({"params": {"a": short}, "opt_state": (state, ()), "step": 1}, 4)
    yield pickle.dumps({"blobs": {"w": long.T, "w_momentum": short}, "cfg": "x"}, 2)
    yield pickle.dumps({"model": {"w": ("v", short)}, "opt": {"v_moment1_0": ("m", short)}}, 4)
    yield pickle.dumps([long.T, short], 5)
    yield pickle.dumps({"w": ("v", short), "StructuredToParameterName@@": {"w": "v"}}, 3)


def sb3_sample():
    with tarfile.open(SB3_SAMPLES) as samples:
        save = zipfile.ZipFile(io.BytesIO(samples.extractfile("dqn.zip").read()))
    parts = {name: zipfile.ZipFile(io.BytesIO(save.read(name))) for name in SB3_PARTS}
    return {name: {n: part.read(n) for n in part.namelist()} for name, part in parts.items()}


SB3 = sb3_sample()


def sb3(data):
    """The input is the settings, and the pickles of the policy and its optimizer."""
    settings, *pickles = [*data.split(SEPARATOR), b"", b""]
    files = {"data": settings}
    for (name, members), pickled in zip(SB3.items(), pickles, strict=False):
        files[name] = zip_of(members | {"archive/data.pkl": pickled})
    return zip_of(files)


def sb3_seeds():
    pickles = [members["archive/data.pkl"] for members in SB3.values()]
    yield SEPARATOR.join([b'{"num_timesteps": 16}', *pickles])
