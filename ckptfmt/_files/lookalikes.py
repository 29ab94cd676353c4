"""Files and folders that are mistaken for checkpoints that we read."""

import io
import re
import warnings
from math import prod

from numpy.lib import format as npy

from ckptfmt._storage.source import Source, parsing

_NPY = b"\x93NUMPY"
# The members of the tar archive that torch.save wrote before 0.1.10.
_OLDEST_TORCH = {"pickle", "storages", "tensors"}

_EQUINOX = (
    "these are NumPy arrays in a row, without names, as equinox saves them; load them into the "
    "model with equinox.tree_deserialise_leaves, and save its arrays with "
    "ckptfmt.jax.save(path, equinox.filter(model, equinox.is_array))"
)
_FAILED_DOWNLOADS = [
    (rb"\Z", "the file is empty; its download or its save did not finish"),
    (rb"\0{64}", "the file begins with zeros; its download or its save did not finish"),
    (rb"version https://git-lfs", "this is a Git LFS pointer; run `git lfs pull` for the file"),
    (rb"(?i)\W*(!doctype html|html|head|xml)\b", "this is a web page; the download went wrong"),
]
_FILE_HEADS = [
    *_FAILED_DOWNLOADS,
    (
        rb"GGUF",
        "this is a GGUF file, an export for llama.cpp, which ckptfmt doesn't read; use the "
        "checkpoint that it was made from, or load it with transformers' "
        "from_pretrained(folder, gguf_file=name), and save that model",
    ),
    (rb"lmgg|fmgg|tjgg", "this is a GGML file; use the checkpoint that it was made from"),
    (
        rb"(?s).{4}TFL3",
        "this is a TensorFlow Lite model; use the SavedModel or Keras file that it was made from",
    ),
    (rb"(?s).{4}ET\d\d", "this is an ExecuTorch program; use the checkpoint that it was made from"),
    (rb"(?s).{4}ORTM", "this is ONNX Runtime's own format; use the .onnx that it was made from"),
    (rb"ftrt|ptrt", "this is a TensorRT engine; use the ONNX model that it was built from"),
    (rb"7z\xbc\xaf", "this is a 7z archive; unpack it with `7z x`"),
    (rb"Rar!\x1a", "this is a RAR archive; unpack it with `unrar x`"),
    (rb"\x04\x22\x4d\x18", "this file is compressed with LZ4; unpack it with `lz4 -d`"),
]


def explain_folder(source: Source) -> str | None:
    """Say what a folder is, if it is a checkpoint of a kind that we don't read."""
    if set(source.listing()) >= _OLDEST_TORCH:
        return (
            "this is the tar format of torch's first releases; if you trust it, open it with "
            "torch.load(weights_only=False), and save it again"
        )
    return None


def is_failed_download(source: Source) -> bool:
    """Tell whether a file is what tends to arrive in place of a checkpoint."""
    return any(re.match(pattern, source.head) for pattern, _ in _FAILED_DOWNLOADS)


def explain(source: Source) -> str:
    """Say what a file is that no format knows, and what to do about it."""
    if source.head.startswith(_NPY):
        return _explain_arrays(source)
    for pattern, explanation in _FILE_HEADS:
        if re.match(pattern, source.head):
            return explanation
    if _has_array_after_a_line(source):
        return _EQUINOX
    return (
        f"this is no format that ckptfmt reads, or it is damaged: it begins {source.head[:16]!r}. "
        "`ckptfmt formats` lists the formats."
    )


def _has_array_after_a_line(source: Source) -> bool:
    """Tell whether a line of hyperparameters comes first, as equinox's manual suggests."""
    return source.head.partition(b"\n")[2].startswith(_NPY)


def _explain_arrays(source: Source) -> str:
    file = io.BytesIO(source.head)
    with parsing("the NumPy array"), warnings.catch_warnings(action="ignore"):
        if npy.read_magic(file) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy.read_array_header_2_0(file)
    if dtype.hasobject:
        return (
            "this is a Python object that numpy.save pickled; if you trust it, open it with "
            "numpy.load(allow_pickle=True), and save its arrays with numpy.savez"
        )
    if file.tell() + prod(shape) * dtype.itemsize < source.size:
        return _EQUINOX
    return "this is one NumPy array, with no name; numpy.savez gives it one"
