"""Files that break one rule each. A case is named `<rule>.<how>`."""

import struct

from spec.cases.forge import W, entry, forge, mapping, node, optimizer, replacing, tensor

_CLASS = node("global", module="trainer", name="Config")
_W = {"name": "w", "tensor": 0}


def cases() -> dict[str, bytes]:
    """Return each invalid file, under a name that begins with the rule that it breaks."""
    return _container() | _manifest() | _tensors() | _names() | _trees()


def _container():
    good = forge()
    return {
        "header-size.no-length": good[:7],
        "header-size.cut-short": good[:100],
        "header-size.huge": struct.pack("<Q", 2**63) + good[8:],
        "header-prefix.other-format": forge(metadata={"format": "np"}),
        "header-prefix.leading-space": forge(edit_header=lambda text: " " + text),
        "header-checksum.damaged": forge(metadata={"note": "abc"}).replace(b'"abc"', b'"abd"'),
        "header-json.nul-padding": forge(edit_header=lambda text: text + "\0"),
        "header-json.not-utf8": forge(metadata={"a": "?"}, edit_header=replacing("?", "\udcff")),
        "header-json.number-in-metadata": forge(metadata={"note": 1}),
        "header-json.no-offsets": forge(entries={"w": {"dtype": "F32", "shape": [2]}}),
        "header-json.fraction": forge(entries={"w": entry(shape=[2.0])}),
        "json-keys.header": forge(edit_header=replacing('"shape":', '"shape":[2],"shape":')),
        "json-keys.manifest": forge(edit_manifest=replacing('"step":', '"step":1,"step":')),
        "data-layout.cut-short": good[:-1],
        "data-layout.trailing-byte": good + b"\0",
        "data-layout.gap": forge(entries={"w": entry(span=(4, 12))}, data=bytes(4) + W),
        "data-layout.overlap": forge(
            entries={"w": entry(), "v": entry()}, tensors=[tensor(copies=["v"])]
        ),
    }


def _manifest():
    def unsealed(text):
        return text.replace("0" * 16, "1" * 16)

    return {
        "manifest-checksum.damaged": forge(step=7, edit_header=replacing('p\\":7', 'p\\":8')),
        "manifest-checksum.wrong": forge(edit_manifest=unsealed),
        "manifest-checksum.spaced-start": forge(edit_manifest=replacing(":1,", ": 1,")),
        "version.later": forge(ckptfmt=2),
        "features.unknown": forge(requires=["example"]),
        "features.with-its-own-member": forge(requires=["example"], example=[]),
        "manifest-schema.unknown-member": forge(example=[]),
        "manifest-schema.absent-member": forge(edit_manifest=replacing('"epoch":null,', "")),
        "manifest-schema.negative-step": forge(step=-1),
        "manifest-schema.root-without-type": forge(state={"items": []}),
        "manifest-schema.bare-float": _holding(0.5),
        "manifest-schema.bare-large-integer": _holding(2**53),
        "manifest-schema.unknown-node": _holding(node("set", items=[])),
        "manifest-container.npz": forge(container="npz"),
        "manifest-container.grid": forge(tensors=[tensor(grid=0)]),
        "manifest-container.grids": forge(grids=[{"lengths": [[]], "shards": []}]),
        "manifest-container.shards": forge(shards=[{"name": "a", "size": 0}]),
    }


def _tensors():
    def shaped(shape, data):
        return forge(
            entries={"w": entry(shape=shape, span=(0, len(data)))},
            tensors=[tensor(shape=shape, data=data)],
            data=data,
        )

    two = {"entries": {"w": entry(), "v": entry(span=(8, 16))}}
    stored = node("stored", tensor=0, kind="array")
    return {
        "tensor-dtype.header": forge(entries={"w": entry("F33")}),
        "tensor-dtype.manifest": forge(
            entries={"w": entry("U32")}, tensors=[tensor(dtype="float33")]
        ),
        "tensor-shape.negative": shaped([-1, -2], W),
        "tensor-shape.rank": shaped([1] * 32 + [2], W),
        "tensor-shape.elements": shaped([0, 2**28, 2**28], b""),
        "tensor-size.too-few-bytes": shaped([3], W),
        "tensor-size.half-a-byte": forge(
            entries={"w": entry("F4", [15])}, tensors=[tensor("w", "float4_e2m1fn", [15])]
        ),
        "manifest-match.unlisted": forge(**two, data=W + W),
        "manifest-match.absent": forge(tensors=[tensor(copies=["v"])]),
        "manifest-match.dtype": forge(entries={"w": entry("I32")}),
        "manifest-match.shape": forge(entries={"w": entry(shape=[1, 2])}),
        "tensor-digests.none": forge(tensors=[tensor(xxh3="")]),
        "tensor-digests.upper-case": forge(tensors=[tensor(xxh3=tensor()["xxh3"].upper())]),
        "data-checksum.damaged": forge(data=W[::-1]),
        "data-checksum.copy": forge(**two, data=W + W[::-1], tensors=[tensor(copies=["v"])]),
        "tensor-index.weight": forge(weights=[_W, {"name": "v", "tensor": 1}]),
        "tensor-index.node": _holding(node("tensor", tensor=1)),
        "tensor-use.never": forge(weights=[]),
        "tensor-use.stored-twice": _holding(stored, stored),
    }


def _names():
    def slots(*names):
        return {"parameter": "w", "values": [[name, 0] for name in names]}

    return {
        "unique-names.key": forge(tensors=[tensor(copies=["w"])]),
        "unique-names.weight": forge(weights=[_W, _W]),
        "unique-names.optimizer": forge(optimizers=[optimizer(), optimizer()]),
        "unique-names.parameter": forge(optimizers=[optimizer(slots=[slots("a"), slots("b")])]),
        "unique-names.slot": forge(optimizers=[optimizer(slots=[slots("a", "a")])]),
        "unique-names.role": forge(optimizers=[optimizer(roles=[["a", "step"], ["a", "master"]])]),
    }


def _trees():
    record, ref = node("record", cls=_CLASS, id=0), node("ref", id=0)
    deep_slot = {"parameter": "w", "values": [["a", _nested(100)]]}
    return {
        "tree-depth.state": _holding(_nested(100)),
        "tree-depth.slot": forge(optimizers=[optimizer(slots=[deep_slot])]),
        "tree-refs.forward": _holding(ref, record),
        "tree-refs.defined-twice": _holding(record, record),
        "tree-refs.other-tree": forge(
            state=mapping(["a", record]), origin={"format": "example", "layout": ref}
        ),
        "tree-keys.repeated": forge(state=mapping(["a", 1], ["a", 2])),
        "tree-keys.equal-numbers": forge(state=mapping([1, 1], [node("float", value="1.0"), 2])),
        "tree-keys.list": forge(state=mapping([node("tuple", items=[_nested(1)]), 1])),
        "tree-keys.keyword": _holding(node("record", cls=_CLASS, kwargs=[["a", 1], ["a", 2]])),
        "tree-value.class": _holding(node("record", cls="trainer.Config")),
        "tree-value.text": _holding(node("text", data="/w==")),
        "tree-value.stored-bytes": _holding(node("stored", tensor=0, kind="bytes")),
        "tree-value.numpy-size": _holding(node("numpy", dtype="int8", shape=[2], data="AA==")),
        "tree-value.numpy-object": _holding(node("numpy", dtype="|O8", shape=[0], data="")),
        "tree-value.numpy-character": _holding(
            node("numpy", dtype="<U1", shape=None, data="/////w==")
        ),
    }


def _holding(*nodes):
    return forge(state=mapping(*enumerate(nodes)))


def _nested(levels):
    return node("list", items=[_nested(levels - 1)] if levels > 1 else [])
