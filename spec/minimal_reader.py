"""A reader of native files and folders, on the standard library and NumPy alone.

It holds the whole checkpoint in memory, and checks every rule of README.md but one: it assumes
`manifest-schema`, which is a job for a JSON Schema validator and manifest.schema.json.
"""

import json
import re
from base64 import b64decode
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product
from math import prod
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from spec.xxh3 import hexdigest

PREFIX = b'{"__metadata__":{"format":"pt","ckptfmt.checksum":"'
CHUNK = 4 * 2**20
SHARD_NAME = r"shard-[0-9-]{1,40}-([0-9a-f]{16})\.ckptfmt"
TYPE_STRING = r"[<>|]([biufcSUV][1-9]\d{0,7}|[Mm]8(\[([1-9]\d{0,8})?([YMWDhm]|[munpfa]?s)\])?)"

# name: bits, safetensors code
DTYPES = {
    **{f"int{n}": (n, f"I{n}" if n >= 8 else None) for n in (2, 4, 8, 16, 32, 64)},
    **{f"uint{n}": (n, f"U{n}" if n >= 8 else None) for n in (2, 4, 8, 16, 32, 64)},
    **{f"float{n}": (n, f"F{n}") for n in (16, 32, 64)},
    "bool": (8, "BOOL"),
    "float4_e2m1fn": (4, "F4"),
    "float8_e4m3fn": (8, "F8_E4M3"),
    "float8_e4m3fnuz": (8, "F8_E4M3FNUZ"),
    "float8_e5m2": (8, "F8_E5M2"),
    "float8_e5m2fnuz": (8, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (8, "F8_E8M0"),
    "bfloat16": (16, "BF16"),
    "complex64": (64, "C64"),
    "complex128": (128, None),
}
CODE_BITS = {code: bits for bits, code in DTYPES.values() if code}


class Refused(Exception):
    """A file breaks the rule that the argument names."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor. `values` has bit patterns if NumPy lacks the dtype; tied tensors share it."""

    dtype: str
    values: np.ndarray
    tags: tuple = ()


@dataclass(frozen=True, eq=False)
class Array(Tensor):
    """A value that was a NumPy array or scalar."""

    scalar: bool = False


@dataclass(frozen=True)
class Global:
    module: str
    name: str


class Record(SimpleNamespace):
    """An object as pickle describes it (6.1), equal only to itself."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def read(path) -> dict:
    """Return the checkpoint in a file or folder as a dict, or raise Refused."""
    path = Path(path)
    manifest, tensors = read_folder(path) if path.is_dir() else read_file(path)
    trees = Trees(tensors)
    origin = manifest["origin"]
    checkpoint = {
        "step": manifest["step"],
        "epoch": manifest["epoch"],
        "weights": named((w["name"], trees.tensor(w)) for w in manifest["weights"]),
        "kinds": {w["name"]: w["kind"] for w in manifest["weights"] if w.get("kind")},
        "optimizers": named((o["name"], read_optimizer(o, trees)) for o in manifest["optimizers"]),
        "state": trees.read(manifest["state"]),
        "origin": (origin["format"], trees.read(origin["layout"])) if origin else None,
    }
    require(len(trees.used) == len(trees.tensors), "tensor-use")
    return checkpoint


def read_file(path):
    """Return a file's manifest and its stored tensors (11)."""
    metadata, stored = read_container(path.read_bytes())
    manifest = read_manifest(metadata.get("ckptfmt.manifest", "").encode(), "ckptfmt")
    has_grid = any(entry.get("grid") is not None for entry in manifest["tensors"])
    require(not (has_grid or manifest.get("shards") or manifest.get("grids")), "manifest-container")
    keys = [key for entry in manifest["tensors"] for key in keys_of(entry)]
    require(len(set(keys)) == len(keys), "unique-names")
    require(set(keys) == stored.keys(), "manifest-match")
    return manifest, [read_tensor(entry, stored) for entry in manifest["tensors"]]


def read_folder(path):
    """Return a folder's manifest and its stored tensors (13.5)."""
    file = path / "ckptfmt.json"
    require(file.is_file() and 0 < file.stat().st_size <= 1_000_000_000, "folder-manifest")
    manifest = read_manifest(file.read_bytes(), "ckptfmt-folder")
    listed = named((shard["name"], shard["size"]) for shard in manifest.get("shards", []))
    shards = [read_shard(path, name, size) for name, size in listed.items()]
    require(all(shards), "shard-match")
    grids = manifest.get("grids", [])
    for grid in grids:
        lengths, homes = grid["lengths"], grid["shards"]
        require(len(lengths) <= 32 and all(0 not in axis for axis in lengths), "tensor-grid")
        require(prod(map(len, lengths)) == len(homes) == len(set(homes)), "tensor-grid")
        require(all(home < len(shards) for home in homes), "tensor-grid")
    tensors = [join_pieces(entry, grids, shards) for entry in manifest["tensors"]]
    require(not any(shards), "shard-match")
    return manifest, tensors


def read_shard(folder, name, size):
    """Return a shard's code, shape and bytes for each key."""
    parts, path = re.fullmatch(SHARD_NAME, name), folder / name
    require(parts and path.is_file() and path.stat().st_size == size, "shard-file")
    file = path.read_bytes()
    metadata, stored = read_container(file)
    require(file[59:75].decode() == parts[1], "shard-file")
    check_digests([stored[key][2] for key in sorted(stored)], metadata.get("ckptfmt.shard", ""))
    return stored


def join_pieces(entry, grids, shards):
    """Put a tensor together, and take its pieces out of `shards`."""
    dtype, shape, size = form_of(entry)
    if DTYPES[dtype][0] < 8:
        dtype, shape = "uint8", [size]
    require(entry.get("grid") in range(len(grids)), "tensor-grid")
    require(not entry["xxh3"] and not entry.get("copies"), "tensor-grid")
    lengths, homes = grids[entry["grid"]]["lengths"], grids[entry["grid"]]["shards"]
    require([sum(axis) for axis in lengths] == shape, "tensor-grid")
    cells = product(*(pairwise([0, *accumulate(axis)]) for axis in lengths))
    element, pieces = f"V{DTYPES[dtype][0] // 8}", []
    for home, cell in zip(homes, cells, strict=True):
        piece_shape = [end - begin for begin, end in cell]
        require(entry["key"] in shards[home], "shard-match")
        code, held, raw = shards[home].pop(entry["key"])
        require((code, held) in held_as(dtype, piece_shape), "shard-match")
        pieces.append((cell, np.frombuffer(raw, element).reshape(piece_shape)))
    whole = np.empty(shape if size else 0, element)
    for cell, piece in pieces:
        whole[(*(slice(*edges) for edges in cell), ...)] = piece
    return tensor_of(entry, whole.tobytes())


def read_container(file):
    """Return a safetensors file's metadata, and its code, shape and bytes for each key (2)."""
    length = int.from_bytes(file[:8], "little")
    require(length <= min(100_000_000, len(file) - 8), "header-size")
    header, data = file[: 8 + length], file[8 + length :]
    require(header.startswith(PREFIX, 8), "header-prefix")
    require(is_sealed(header, 8 + len(PREFIX)), "header-checksum")
    entries = parse_json(header[8:], "header-json")
    metadata = entries.pop("__metadata__")
    require(all(type(value) is str for value in metadata.values()), "header-json")
    stored, spans = {}, []
    for key, entry in entries.items():
        match entry:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if all(
                type(number) is int for number in (*shape, begin, end)
            ):
                stored[key] = code, shape, data[begin:end]
                spans.append((begin, end))
            case _:
                raise Refused("header-json")
    edges = [0, *(edge for span in sorted(spans) for edge in span), len(data)]
    require(edges == sorted(edges) and edges[::2] == edges[1::2], "data-layout")
    for code, shape, raw in stored.values():
        require(code in CODE_BITS, "tensor-dtype")
        require(count(shape) * CODE_BITS[code] == 8 * len(raw), "tensor-size")
    return metadata, stored


def read_manifest(text, container):
    start = re.match(rb'\{"ckptfmt":([1-9]\d{0,8}),"checksum":"', text)
    require(start and is_sealed(text, start.end()), "manifest-checksum")
    require(start[1] == b"1", "version")
    manifest = parse_json(text, "manifest-schema")
    require(not manifest["requires"], "features")
    require(manifest["container"] == container, "manifest-container")
    return manifest


def read_tensor(entry, stored):
    dtype, shape, _ = form_of(entry)
    for key in keys_of(entry):
        code, held, raw = stored[key]
        require((code, held) in held_as(dtype, shape), "manifest-match")
        check_digests([raw], entry["xxh3"])
    return tensor_of(entry, raw)


def form_of(entry):
    """Return a stored tensor's dtype, shape and size."""
    dtype, shape = entry["dtype"], entry["shape"]
    require(dtype in DTYPES, "tensor-dtype")
    return dtype, shape, (count(shape) * DTYPES[dtype][0] + 7) // 8


def held_as(dtype, shape):
    """Return the code and shape of a tensor as it is, and those of its stand-in."""
    bits, code = DTYPES[dtype]
    size = (prod(shape) * bits + 7) // 8
    return (code, shape), (f"U{bits}", shape) if 8 <= bits <= 64 else ("U8", [size])


def check_digests(runs, digests):
    """Refuse runs of bytes unless these are the digests of their chunks."""
    chunks = [raw[start : start + CHUNK] for raw in runs for start in range(0, len(raw), CHUNK)]
    require(re.fullmatch(f"[0-9a-f]{{{16 * len(chunks)}}}", digests), "tensor-digests")
    require("".join(map(hexdigest, chunks)) == digests, "data-checksum")


def tensor_of(entry, raw):
    bits, shape = DTYPES[entry["dtype"]][0], entry["shape"]
    if bits < 8:
        lanes = np.frombuffer(raw, np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
        raw = (lanes % 2**bits).tobytes()[: prod(shape)]
    return Tensor(entry["dtype"], np.frombuffer(raw, numpy_type(entry["dtype"])).reshape(shape))


def read_optimizer(entry, trees):
    def slots(owner):
        return named((slot, trees.read(node, depth=1)) for slot, node in owner["values"])

    return {
        **{member: entry[member] for member in ("algorithm", "step", "binding")},
        "roles": named(entry["roles"]),
        "variant": trees.read(entry["variant"]),
        "groups": [(g["parameters"], trees.read(g["hyperparameters"])) for g in entry["groups"]],
        "slots": named((owner["parameter"], slots(owner)) for owner in entry["slots"]),
        "shared": trees.read(entry["shared"]),
    }


class Trees:
    """A reader of trees (6), which notes the stored tensors that they use."""

    def __init__(self, tensors):
        self.tensors, self.used, self.stored, self.records = tensors, set(), set(), {}

    def tensor(self, node):
        require(node["tensor"] < len(self.tensors), "tensor-index")
        self.used.add(node["tensor"])
        return replace(self.tensors[node["tensor"]], tags=tuple(node.get("tags", ())))

    def read(self, root, depth=0):
        self.records = {}
        return self.value(root, depth)

    def value(self, node, depth):
        if type(node) is not dict:
            return node
        kind = node["type"]
        require(depth < 100 or kind not in ("list", "tuple", "dict", "record"), "tree-depth")
        match kind:
            case "list":
                return self.values(node["items"], depth)
            case "tuple":
                return tuple(self.values(node["items"], depth))
            case "dict":
                return self.mapping(node["items"], depth)
            case "tensor":
                return self.tensor(node)
            case "stored":
                tensor = self.tensor(node)
                require(node["tensor"] not in self.stored, "tensor-use")
                self.stored.add(node["tensor"])
                if node["kind"] == "array":
                    return Array(tensor.dtype, tensor.values)
                require(tensor.dtype == "uint8" and tensor.values.ndim == 1, "tree-value")
                return tensor.values.tobytes()
            case "record":
                return self.record(node, depth)
            case "ref":
                require(node["id"] in self.records, "tree-refs")
                return self.records[node["id"]]
        try:
            return leaf(node)
        except (TypeError, ValueError):
            raise Refused("tree-value") from None

    def record(self, node, depth):
        record = Record(id=node.get("id"), new=node.get("new", False))
        if record.id is not None:
            require(self.records.setdefault(record.id, record) is record, "tree-refs")
        cls = record.cls = self.value(node["cls"], depth + 1)
        require(type(cls) is Global or (type(cls) is Record and cls.id is not None), "tree-value")
        record.args = tuple(self.values(node.get("args", []), depth))
        record.kwargs = self.mapping(node.get("kwargs", []), depth)
        record.state = self.value(node.get("state"), depth + 1)
        record.items = self.values(node.get("items", []), depth)
        record.entries = [tuple(self.values(pair, depth)) for pair in node.get("entries", [])]
        return record

    def values(self, nodes, depth):
        return [self.value(node, depth + 1) for node in nodes]

    def mapping(self, pairs, depth):
        pairs = [self.values(pair, depth) for pair in pairs]
        require(all(is_key(key) for key, _ in pairs), "tree-keys")
        return named(pairs, "tree-keys")


def leaf(node):
    """Return the value of a node that holds no other."""
    match node["type"]:
        case "int":
            return int(node["hex"], 16)
        case "float":
            return float(node["value"])
        case "bytes":
            return b64decode(node["data"])
        case "text":
            return b64decode(node["data"]).decode(errors="surrogatepass")
        case "global":
            return Global(node["module"], node["name"])
    name, shape = node["dtype"], node["shape"] or []
    require(name in DTYPES or re.fullmatch(TYPE_STRING, name, re.ASCII), "tree-value")
    values = np.frombuffer(b64decode(node["data"]), numpy_type(name) if name in DTYPES else name)
    is_text = values.dtype.kind == "U"
    require(not is_text or (values.view(name[0] + "u4") <= 0x10FFFF).all(), "tree-value")
    require(len(shape) <= 32, "tree-value")
    return Array(name, values.reshape(shape), scalar=node["shape"] is None)


def is_key(value):
    if type(value) is tuple:
        return all(map(is_key, value))
    return value.scalar if type(value) is Array else type(value) not in (list, dict)


def numpy_type(name):
    bits = DTYPES[name][0]
    is_lacking = bits < 8 or name.startswith(("float8", "bfloat"))
    return np.dtype(f"uint{max(bits, 8)}" if is_lacking else name).newbyteorder("<")


def count(shape):
    """Count a shape's elements, or refuse it."""
    is_sane = len(shape) <= 32 and min(shape, default=0) >= 0
    require(is_sane and prod(length or 1 for length in shape) < 2**56, "tensor-shape")
    return prod(shape)


def keys_of(entry):
    return [entry["key"], *entry.get("copies", [])]


def is_sealed(text, at):
    """Tell whether a text has its own checksum at this offset."""
    return text[at : at + 16] == hexdigest(text[:at] + b"0" * 16 + text[at + 16 :]).encode()


def parse_json(text, rule):
    try:
        return json.loads(
            text.decode(),
            object_pairs_hook=lambda pairs: named(pairs, "json-keys"),
            parse_constant=lambda _: require(False, rule),
        )
    except ValueError:
        raise Refused(rule) from None
    except RecursionError:
        raise Refused("tree-depth") from None


def named(pairs, rule="unique-names"):
    """Return pairs as a dict, or refuse them if a key is repeated."""
    pairs = list(pairs)
    require(len(dict(pairs)) == len(pairs), rule)
    return dict(pairs)


def require(condition, rule):
    if not condition:
        raise Refused(rule)
