"""Native files put together by hand, with true checksums over whatever they are given."""

import json
import struct

from xxhash import xxh3_64_hexdigest as digest

BLANK = "0" * 16
W = struct.pack("<2f", 1, 2)


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def entry(dtype="F32", shape=(2,), span=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": span}


def tensor(key="w", dtype="float32", shape=(2,), data=W, **members):
    xxh3 = digest(data) if data else ""
    return {"key": key, "dtype": dtype, "shape": shape, "xxh3": xxh3, **members}


def node(type, **members):
    return {"type": type, **members}


def mapping(*pairs):
    return node("dict", items=pairs)


def optimizer(**members):
    return {
        "name": "main",
        "algorithm": None,
        "step": None,
        "binding": "recorded",
        "roles": [],
        "variant": mapping(),
        "groups": [],
        "slots": [],
        "shared": mapping(),
        **members,
    }


def forge(
    *, entries=None, data=W, metadata=None, edit_manifest=str, edit_header=str, **members
) -> bytes:
    """A file with the one weight `w`, but for what the arguments replace.

    `members` are the manifest's. Each edit gets a JSON text before that is sealed.
    """
    manifest = {
        "ckptfmt": 1,
        "checksum": BLANK,
        "requires": [],
        "container": "ckptfmt",
        "step": None,
        "epoch": None,
        "tensors": [tensor()],
        "weights": [{"name": "w", "tensor": 0}],
        "optimizers": [],
        "state": mapping(),
        "origin": None,
        **members,
    }
    sealed = _seal(edit_manifest(compact(manifest)).encode()).decode()
    own = {"format": "pt", "ckptfmt.checksum": BLANK, "ckptfmt.manifest": sealed}
    entries = {"w": entry()} if entries is None else entries
    header = {"__metadata__": own | (metadata or {}), **entries}
    text = edit_header(compact(header)).encode(errors="surrogateescape")
    return _seal(struct.pack("<Q", len(text)) + text) + data


def replacing(old, new):
    def edit(text):
        assert old in text, old
        return text.replace(old, new, 1)

    return edit


def _seal(text):
    return text.replace(BLANK.encode(), digest(text).encode(), 1)
