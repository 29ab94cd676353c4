"""Files and folders that are mistaken for checkpoints that we read."""

import re

from ckptfmt._storage.source import Source

_TENSORFLOW = (
    "this is a TensorFlow checkpoint or SavedModel, which ckptfmt doesn't read; load it in "
    "TensorFlow, and save the model as .keras or .h5"
)
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_BUNDLE_DATA = r".*\.data-\d{5}-of-\d{5}"

_FOLDERS = [
    (rf"saved_model\.pb(txt)?|{_BUNDLE_DATA}", _TENSORFLOW),
]
_FILE_HEADS = [
    (rb"model_checkpoint_path:", _TENSORFLOW),
    (rb"\Z", "the file is empty; its download or its save did not finish"),
    (rb"\0{64}", "the file begins with zeros; its download or its save did not finish"),
    (rb"version https://git-lfs", "this is a Git LFS pointer; run `git lfs pull` for the file"),
    (rb"(?i)\W*(!doctype html|html|head|xml)\b", "this is a web page; the download went wrong"),
    (rb"GGUF", "this is a GGUF file, which ckptfmt doesn't read"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh", "this file is compressed; unpack it first"),
    (rb"(?s).{257}ustar", "this is a tar archive; unpack it first"),
    (rb"\x93NUMPY", "this is one NumPy array, with no name; numpy.savez gives it one"),
    (rb"PK\x03\x04|PK\x05\x06", "this zip archive is neither a torch file nor an npz"),
    (rb"\x80[\x02-\x05]", "this is a plain pickle, not a file from torch.save"),
]


def explain_folder(source: Source) -> str | None:
    """Say what a folder is, if it is a checkpoint of a kind that we don't read."""
    for pattern, explanation in _FOLDERS:
        if any(re.fullmatch(pattern, name) for name in source.listing()):
            return explanation
    return None


def explain(source: Source) -> str:
    """Say what a file is that no format knows, and what to do about it."""
    # A bundle's index ends in a magic number. Its data has only its name to show.
    ending = bytes(source.blob.read(max(0, source.blob.size - len(_TABLE_MAGIC))))
    if ending == _TABLE_MAGIC or re.fullmatch(rf"{_BUNDLE_DATA}|.*saved_model\.pb", source.name):
        return _TENSORFLOW
    for pattern, explanation in _FILE_HEADS:
        if re.match(pattern, source.head):
            return explanation
    return (
        f"this is no format that ckptfmt reads, or it is damaged: it begins {source.head[:16]!r}. "
        "`ckptfmt formats` lists the formats."
    )
