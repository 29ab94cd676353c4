"""Native files and folders put together by hand, with true checksums over whatever they hold."""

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
    """Return a file with the one weight `w`, but for what the arguments replace.

    `members` are the manifest's. Each edit gets a JSON text before that is sealed.
    """
    sealed = manifest(edit_manifest, **members).decode()
    entries = {"w": entry()} if entries is None else entries
    return header({"ckptfmt.manifest": sealed} | (metadata or {}), entries, edit_header) + data


def _seal(text):
    """Put a text's checksum in place of the blank one."""
    return text.replace(BLANK.encode(), digest(text).encode(), 1)


def manifest(edit=str, /, **members) -> bytes:
    """Return a sealed manifest of the one weight `w`, but for the members given."""
    document = {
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
    return _seal(edit(compact(document)).encode())


def header(metadata, entries, edit=str) -> bytes:
    """Return a sealed safetensors header, with its length."""
    document = {"__metadata__": {"format": "pt", "ckptfmt.checksum": BLANK, **metadata}, **entries}
    text = edit(compact(document)).encode(errors="surrogateescape")
    return _seal(struct.pack("<Q", len(text)) + text)


def shard(pieces, *, metadata=None, edit_header=str) -> bytes:
    """Return a shard. `pieces` has the code, the shape and the bytes of each key."""
    entries, data = {}, b""
    for key, (code, shape, piece) in pieces.items():
        entries[key] = entry(code, shape, (len(data), len(data) + len(piece)))
        data += piece
    digests = "".join(digest(pieces[key][2]) for key in sorted(pieces) if pieces[key][2])
    return header({"ckptfmt.shard": digests} | (metadata or {}), entries, edit_header) + data


def shard_name(label, file):
    return f"shard-{label}-{file[59:75].decode()}.ckptfmt"


def cut(key="w", dtype="float32", shape=(2,), grid=0, **members):
    """Return a stored tensor of a folder."""
    return {"key": key, "dtype": dtype, "shape": shape, "xxh3": "", "grid": grid, **members}


def grid(lengths, shards):
    return {"lengths": lengths, "shards": shards}


HALVES = shard({"w": ("F32", [1], W[:4])}), shard({"w": ("F32", [1], W[4:])})


def folder(files=HALVES, *, name=shard_name, edit_manifest=str, **members) -> dict[str, bytes]:
    """Return a folder with the weight `w` in two shards, but for what the arguments replace."""
    named = {name(number, file): file for number, file in enumerate(files)}
    defaults = {
        "container": "ckptfmt-folder",
        "tensors": [cut()],
        "shards": [{"name": name, "size": len(file)} for name, file in named.items()],
        "grids": [grid([[1, 1]], [0, 1])],
    }
    return {"ckptfmt.json": manifest(edit_manifest, **defaults | members), **named}


def replacing(old, new):
    """Return an edit that replaces a text, which must be there, once."""

    def edit(text):
        assert old in text, old
        return text.replace(old, new, 1)

    return edit
