"""Files that are mistaken for checkpoints that we read."""

import re

from ckptfmt._storage.source import Source

_FILE_HEADS = [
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


def explain(source: Source) -> str:
    """Say what a file is that no format knows, and what to do about it."""
    for pattern, explanation in _FILE_HEADS:
        if re.match(pattern, source.head):
            return explanation
    return (
        f"this is no format that ckptfmt reads, or it is damaged: it begins {source.head[:16]!r}. "
        "`ckptfmt formats` lists the formats."
    )
