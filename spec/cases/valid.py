"""Files that every reader must open, each with the checkpoint that it holds."""

import io
from argparse import Namespace
from collections import OrderedDict
from math import inf, nan

import numpy as np

import ckptfmt
from ckptfmt import Checkpoint, DType, Global, Group, Optimizer, Origin, Record, Tensor
from spec.cases.forge import W, entry, forge, mapping, node, replacing, tensor


def cases() -> dict[str, tuple[bytes, Checkpoint]]:
    """Return each valid file, with the checkpoint that it holds."""
    written = {
        "empty": Checkpoint(),
        "example": Checkpoint(weights={"w": floats(1, 2)}, step=7),
        "dtypes": dtypes(),
        "shapes": shapes(),
        "training": training(),
        "unbound": _unbound(),
        "names": names(),
        "values": _values(),
        "records": _records(),
        "limits": _limits(),
    }
    saved = {name: (_saved(checkpoint), checkpoint) for name, checkpoint in written.items()}
    return saved | _unusual()


def _saved(checkpoint):
    file = io.BytesIO()
    ckptfmt.save(checkpoint, file)
    return file.getvalue()


def floats(*values):
    return Tensor(np.array(values, np.float32))


def dtypes():
    samples = {
        "bool": [1, 0, 0, 1],
        "int": [1, -2, 0, -1],
        "uint": [1, 2, 0, 3],
        "float": [1, -2, 0.5, 4],
        "complex": [1 + 2j, -1j, 0.5, 4],
    }
    weights = {}
    for dtype in DType:
        values = samples["uint" if dtype.startswith("uint") else dtype.kind]
        has_sign = dtype != DType.FLOAT8_E8M0FNU
        weights[dtype.value] = np.array(values if has_sign else np.abs(values), dtype.numpy())
    return Checkpoint(weights=weights)


def shapes():
    return Checkpoint(
        weights={
            "scalar": np.array(3, np.int64),
            "empty": np.zeros((2, 0), np.float32),
            "matrix": np.arange(6, dtype=np.int16).reshape(2, 3),
            "odd int4": np.array([1, -2, 3], DType.INT4.numpy()),
            "odd float4 rows": np.array([[1, 2, 3], [4, 6, -1]], DType.FLOAT4_E2M1FN.numpy()),
        }
    )


def training():
    tied = floats(1, 2)._tagged(["parameter", "requires_grad"])
    adamw = Optimizer(
        algorithm="adamw",
        variant={"framework": "torch"},
        step=7,
        groups=[
            Group(["embed.weight"], {"lr": 0.001, "betas": (0.9, 0.999)}),
            Group(["head.bias"], {"lr": 0.01, "betas": (0.9, 0.999)}),
        ],
        slots={"embed.weight": {"step": 7, "exp_avg": floats(0.5, -1), "exp_avg_sq": floats(4, 8)}},
        roles={"exp_avg": "first_moment", "exp_avg_sq": "second_moment"},
        shared={"loss_scale": floats(1024)},
        binding="inferred",
    )
    ema = Optimizer(
        algorithm="average", slots={"head.bias": {"ema": floats(2.5)}}, roles={"ema": "average"}
    )
    return Checkpoint(
        weights={
            "embed.weight": tied,
            "norm.mean": floats(0.25),
            "head.weight": tied,
            "head.bias": floats(3),
        },
        kinds={"embed.weight": "parameter", "head.weight": "parameter", "norm.mean": "buffer"},
        optimizers={"main": adamw, "ema": ema},
        step=7,
        epoch=1,
        state={"scheduler": {"last_epoch": 7}, "watched": tied},
        origin=Origin("example", {"keys": ["model", "optimizer"]}),
    )


def _unbound():
    sgd = Optimizer(
        algorithm="sgd",
        groups=[Group(["#0", "#1"], {"momentum": 0.9})],
        slots={"#1": {"momentum_buffer": floats(0.5)}},
        roles={"momentum_buffer": "momentum"},
        binding="unbound",
    )
    return Checkpoint(weights={"a": floats(1), "b": floats(2)}, optimizers={"main": sgd})


def names():
    awkward = ["w", "optimizers/main/w/m", "__metadata__", "", 'a"\\\0\n', "größe/重み🙂"]
    return Checkpoint(
        weights={name: floats(number) for number, name in enumerate(awkward)},
        optimizers={"main": Optimizer(slots={"w": {"m": floats(-1)}})},
    )


def _values():
    return Checkpoint(
        state={
            "atoms": [None, True, 1, 1.0, "1", b"1"],
            "integers": [2**53 - 1, 2**53, -(2**70)],
            "floats": [0.1, -0.0, 1e-08, 5e-324, inf, -inf, nan, -nan],
            "unpaired surrogate": "a\ud800",
            "empty": [[], (), {}, "", b""],
            "keys": {1: "int", "1": "string", (1, b"2"): "tuple", None: "null", 0.5: "float"},
            "tensor": floats(1),
            "arrays": [np.array([1, 2], np.uint32), np.array([1, 2], ">i2"), np.array(["ab", "c"])],
            "scalars": [np.float32(1.5), np.datetime64("2020-01-02")],
        }
    )


def _records():
    config = Record(Global("trainer", "Config"), new=True)
    config.state = {"itself": config}
    call = Record(config, (1,), {"size": 2}, items=[3], entries=[("key", 4)])
    return Checkpoint(
        state={
            "plain": [OrderedDict(b=1, a=2), {1, 2}, Namespace(lr=0.5), 1 + 2j],
            "name": Global("torch", "float16"),
            "objects": [config, call, config],
        },
        origin=Origin("example", Record(Global("trainer", "Layout"))),
    )


def _limits():
    def nested(levels):
        return [nested(levels - 1) if levels > 1 else 1]

    return Checkpoint(
        weights={"rank": np.ones([1] * 32, np.int8), "elements": np.zeros((0, 2**56 - 1), np.int8)},
        optimizers={"main": Optimizer(slots={"rank": {"deep": nested(99)}})},
        step=2**63 - 1,
        state={"deep": nested(99)},
    )


def _unusual():
    """Forge what is legal, though the library's writer never does it."""
    weights = {"w": floats(1, 2)}
    record = Record(Global("trainer", "Config"))
    cls = node("global", module="trainer", name="Config")
    spelt = [
        node("int", hex="-0a"),
        node("float", value="25e-1"),
        node("text", data="YQ=="),
        node("record", cls=cls, id=41, args=[], new=False, state=None),
        node("ref", id=41),
    ]
    return {
        "unusual-spelling": (
            forge(
                entries={"w": {"comment": "passed over", **entry()}},
                metadata={"comment": "passed over"},
                state=mapping(["a", node("list", items=spelt)]),
                edit_manifest=replacing('"step":null,"epoch":null', ' "epoch": 2,\n"st\\u0065p":3'),
                edit_header=lambda text: text + "\n\t",
            ),
            Checkpoint(
                weights=weights, step=3, epoch=2, state={"a": [-10, 2.5, "a", record, record]}
            ),
        ),
        "unusual-storage": (
            forge(
                entries={
                    "copy": entry(span=(11, 19)),
                    "key": entry("U32", span=(3, 11)),
                    "w": entry("U8", [3], (0, 3)),
                },
                data=b"abc" + W + W,
                tensors=[tensor("key", copies=["copy"]), tensor("w", "uint8", [3], b"abc")],
                state=mapping(["a", node("stored", tensor=1, kind="bytes")]),
            ),
            Checkpoint(weights=weights, state={"a": b"abc"}),
        ),
    }
