"""TensorFlow bundles for the fuzzer, whose checksums are made to fit."""

import struct
import tarfile
import tempfile
from pathlib import Path

import google_crc32c

import ckptfmt
from ckptfmt.converters.tensorflow._table import masked
from ckptfmt.converters.tensorflow.files import TABLE_MAGIC

SCRATCH = tempfile.TemporaryDirectory()
SAMPLES = Path(__file__).parents[1] / "converters/samples/tensorflow.tar.xz"
SEPARATOR = b"<data>"


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def sealed(block):
    return block + b"\0" + struct.pack("<I", masked(google_crc32c.value(block + b"\0")))


def table(block):
    handle = varint(0) + varint(len(block))
    index = bytes([0, 1, len(handle)]) + b"~" + handle + struct.pack("<II", 0, 1)
    footer = b"\0\0" + varint(len(sealed(block))) + varint(len(index))
    return sealed(block) + sealed(index) + footer.ljust(40, b"\0") + TABLE_MAGIC


def bundle(data):
    """The input is the index's one block, a separator, and the data file."""
    block, _, values = data.partition(SEPARATOR)
    (index := Path(SCRATCH.name, "a.index")).write_bytes(table(block))
    index.with_name("a.data-00000-of-00001").write_bytes(values)
    with ckptfmt.load(index, format="tensorflow", verify=False) as checkpoint:
        ckptfmt.validate(checkpoint)
        ckptfmt.save(checkpoint, index.with_name("out"), fsync=False)


def bundle_seeds():
    with tarfile.open(SAMPLES) as archive:
        saved = {item.name: archive.extractfile(item).read() for item in archive if item.isfile()}
    for case in ("saver-adam/", "legacy-adam/", "tf-keras-adam/", "keras-adam/", "modules/"):
        name = max(name for name in saved if name.startswith(case) and name.endswith(".index"))
        index = saved[name]
        # The first block ends where its own checksum follows it.
        end = next(n for n in range(len(index)) if index.startswith(sealed(index[:n])))
        yield index[:end] + SEPARATOR + saved[name.replace(".index", ".data-00000-of-00001")]
