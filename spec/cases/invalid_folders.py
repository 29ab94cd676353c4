"""Folders that break one rule each. A case is named `<rule>.<how>`."""

from spec.cases.forge import HALVES, W, cut, folder, grid, replacing, shard, shard_name

_MANIFEST = "ckptfmt.json"
_FIRST, _SECOND = HALVES
_NAME = shard_name(1, _SECOND)
_PIECE = {"w": ("F32", [1], W[4:])}
_TWO_WEIGHTS = [{"name": "w", "tensor": 0}, {"name": "v", "tensor": 1}]


def cases() -> dict[str, dict[str, bytes]]:
    """Return each invalid folder's files, under a name that begins with the rule it breaks."""
    return _manifest() | _files() | _grids() | _pieces() | _shards()


def _without(name):
    return {file: data for file, data in folder().items() if file != name}


def _second(file, **members):
    return folder([_FIRST, file], **members)


def _manifest():
    damaged = folder(step=7)[_MANIFEST].replace(b'"step":7', b'"step":8')
    listed = {"name": shard_name(0, _FIRST), "size": len(_FIRST)}
    return {
        "folder-manifest.absent": _without(_MANIFEST),
        "folder-manifest.empty": folder() | {_MANIFEST: b""},
        "manifest-checksum.folder": folder() | {_MANIFEST: damaged},
        "manifest-checksum.added-newline": folder() | {_MANIFEST: folder()[_MANIFEST] + b"\n"},
        "version.folder": folder(ckptfmt=2),
        "features.folder": folder(requires=["example"]),
        "json-keys.folder": folder(edit_manifest=replacing('"size":', '"size":1,"size":')),
        "manifest-schema.shard-member": folder(edit_manifest=replacing('"size":', '"a":1,"size":')),
        "manifest-schema.negative-length": folder(grids=[grid([[3, -1]], [0, 1])]),
        "manifest-container.folder": folder(container="ckptfmt"),
        "unique-names.shard": folder([_FIRST], shards=[listed, listed]),
        "tensor-dtype.folder": folder(tensors=[cut(dtype="float33")]),
        "tensor-use.folder": folder(weights=[]),
    }


def _files():
    def renamed(old, new):
        return folder(name=lambda number, file: shard_name(number, file).replace(old, new))

    return {
        "shard-file.absent": _without(_NAME),
        "shard-file.cut-short": folder() | {_NAME: _SECOND[:-1]},
        "shard-file.trailing-byte": folder() | {_NAME: _SECOND + b"\0"},
        "shard-file.other-shard": folder() | {_NAME: _FIRST},
        "shard-file.letter-in-label": renamed("shard-1", "shard-a"),
        "shard-file.long-label": renamed("shard-1", "shard-" + "1" * 41),
        "shard-file.subfolder": renamed("shard-1", "below/shard-1"),
        "shard-file.parent": folder(
            edit_manifest=replacing(_NAME, f"../shard-file.parent/{_NAME}")
        ),
    }


def _grids():
    def unused(other):
        return folder(grids=[grid([[1, 1]], [0, 1]), other])

    return {
        "tensor-grid.none": folder(tensors=[cut(grid=None)]),
        "tensor-grid.index": folder(tensors=[cut(grid=1)]),
        "tensor-grid.sum": folder(tensors=[cut(shape=[3])]),
        "tensor-grid.rank": folder(tensors=[cut(shape=[2, 1])]),
        "tensor-grid.narrow-elements": folder(tensors=[cut(dtype="int4")]),
        "tensor-grid.digests": folder(tensors=[cut(xxh3="1" * 16)]),
        "tensor-grid.copies": folder(tensors=[cut(copies=["v"])]),
        "tensor-grid.zero-length": folder(grids=[grid([[2, 0]], [0, 1])]),
        "tensor-grid.too-few-shards": folder([_FIRST], grids=[grid([[1, 1]], [0])]),
        "tensor-grid.shard-twice": folder([_FIRST], grids=[grid([[1, 1]], [0, 0])]),
        "tensor-grid.shard-index": folder([_FIRST]),
        "tensor-grid.too-many-axes": unused(grid([[1]] * 33, [0])),
        "tensor-grid.too-many-cells": unused(grid([[1] * 4] * 32, [0])),
    }


def _pieces():
    return {
        "shard-match.absent": _second(shard({"v": _PIECE["w"]})),
        "shard-match.unlisted": _second(shard(_PIECE | {"v": _PIECE["w"]})),
        "shard-match.empty-piece": _second(shard(_PIECE | {"v": ("F32", [0], b"")})),
        "shard-match.dtype": _second(shard({"w": ("I32", [1], W[4:])})),
        "shard-match.shape": _second(shard({"w": ("F32", [], W[4:])})),
        "shard-match.narrow-code": folder(
            [shard({"w": ("F4", [2], b"\x42")})],
            tensors=[cut(dtype="float4_e2m1fn")],
            grids=[grid([[1]], [0])],
        ),
        "shard-match.idle-shard": folder([*HALVES, shard({})]),
        "shard-match.key-twice": folder(tensors=[cut(), cut()], weights=_TWO_WEIGHTS),
        "shard-match.huge": folder(
            tensors=[cut(shape=[2**55])], grids=[grid([[1, 2**55 - 1]], [0, 1])]
        ),
    }


def _shards():
    def edited(old, new):
        return _second(shard(_PIECE, edit_header=replacing(old, new)))

    # The digests stay in the order of the keys as they were.
    pair = {"a": ("F32", [1], W[:4]), "v": ("F32", [1], W[4:])}
    return {
        "header-size.shard": folder() | {_NAME: b"\xff" * 8 + _SECOND[8:]},
        "header-prefix.shard": edited('"pt"', '"np"'),
        "header-checksum.shard": folder() | {_NAME: _SECOND.replace(b"F32", b"U32")},
        "header-json.shard": edited("[1]", "[1.0]"),
        "data-layout.shard": _second(_SECOND + b"\0"),
        "tensor-size.shard": edited("[1]", "[2]"),
        "tensor-digests.shard-none": edited("ckptfmt.shard", "other"),
        "tensor-digests.shard-extra": edited('shard":"', 'shard":"' + "1" * 16),
        "data-checksum.shard": _second(_SECOND[:-1] + b"\0"),
        "data-checksum.digest-order": folder(
            [shard(pair, edit_header=replacing('"a"', '"w"'))],
            tensors=[cut(shape=[1]), cut("v", shape=[1])],
            grids=[grid([[1]], [0])],
            weights=_TWO_WEIGHTS,
        ),
    }
