"""A dtype rounds ordinary floats, and never a scale or a code."""

import ml_dtypes
import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Optimizer
from ckptfmt.rules import Cast, Drop, Move

FLOAT8 = ml_dtypes.float8_e4m3fn
# A library → the tensors of one layer, with their dtypes.
LAYERS = {
    "compressed-tensors": {"weight": FLOAT8, "weight_scale": "f4", "input_scale": "f4"},
    "its packed form": {"weight_packed": "i4", "weight_scale": "f4", "weight_zero_point": "f4"},
    "DeepSeek": {"weight": FLOAT8, "weight_scale_inv": "f4"},
    "ComfyUI": {"weight": FLOAT8, "scale_weight": "f4"},
    "ModelOpt": {"weight": "u1", "weight_scale": FLOAT8, "weight_scale_2": "f4"},
    "GPTQ": {"qweight": "i4", "qzeros": "i4", "scales": "f2"},
    "MLX": {"weight": "u4", "scales": "f2", "biases": "f2"},
    "HQQ": {"W_q": "u1", "scale": "f2", "zero": "f2"},
    "quanto": {"weight._data": FLOAT8, "weight._scale": "f4", "output_scale": "f4"},
    "microscaling": {"w": ml_dtypes.float4_e2m1fn, "e": ml_dtypes.float8_e8m0fnu},
    "Keras": {"kernel": "i1", "kernel_scale": "f4"},
    "a shard": {
        "a.weight": FLOAT8,
        "b.weight": FLOAT8,
        "b.weight_scale": "f4",
        "weight_scale": "f4",
    },
    "kohya": {"alpha": "f4"},
}
ORDINARY = {
    "q.bias": "f4",
    "q.lora_down.weight": "f4",
    "norm.scale": "f4",
    "logit_scale": "f4",
}


def save(path, dtypes):
    weights = {name: np.ones((2, 2)).astype(dtype) for name, dtype in dtypes.items()}
    ckptfmt.save(Checkpoint(weights=weights), path)
    return path


def dtypes_in(path):
    with ckptfmt.load(path) as checkpoint:
        return {name: tensor.dtype for name, tensor in checkpoint.weights.items()}


@pytest.mark.parametrize("library", LAYERS)
def test_codes_and_scales_keep_their_dtypes(library, tmp_path):
    layer = {f"q.{name}": dtype for name, dtype in LAYERS[library].items()}
    source = save(tmp_path / "a.ckptfmt", layer | ORDINARY)
    ckptfmt.convert(source, tmp_path / "b.ckptfmt", dtype="bf16")
    expected = dtypes_in(source) | dict.fromkeys(ORDINARY, "bfloat16")
    assert dtypes_in(tmp_path / "b.ckptfmt") == expected


def test_float8_without_scales_is_widened(tmp_path):
    source = save(tmp_path / "a.ckptfmt", {"q.weight": FLOAT8, **ORDINARY})
    ckptfmt.convert(source, tmp_path / "b.ckptfmt", dtype="bf16")
    assert set(dtypes_in(tmp_path / "b.ckptfmt").values()) == {"bfloat16"}


@pytest.mark.parametrize(
    ("rules", "refusal"),
    [
        ([Move("*", steps=[Cast("bf16")])], "codes or scales"),
        ([Move("q.*", "k.*"), Move("k.*", steps=[Cast("bf16")])], "codes or scales"),
        ([Drop("*.weight_scale")], "drop the scales"),
    ],
)
def test_rules_that_would_spoil_quantized_weights(rules, refusal, tmp_path):
    source = save(tmp_path / "a.ckptfmt", {"q.weight": FLOAT8, "q.weight_scale": "f4", "b": "f4"})
    with pytest.raises(ckptfmt.RefusedError, match=refusal):
        ckptfmt.convert(source, tmp_path / "b.ckptfmt", rules=rules)
    assert ckptfmt.convert(source, tmp_path / "b.ckptfmt", rules=[Drop("q.*")]).weights == 1


def test_packed_codes_are_no_floats_to_validate_but_scales_are():
    def ids(absmax):
        weights = {
            "q.weight": np.full((2, 1), np.nan, ml_dtypes.bfloat16),
            "q.weight.absmax": np.array([absmax], "f4"),
            "q.weight.quant_state.bitsandbytes__nf4": np.zeros(2, "u1"),
        }
        return [
            (item.id, item.tensor)
            for item in ckptfmt.validate(Checkpoint(weights=weights)).findings
        ]

    assert ids(1.0) == []
    assert ids(np.nan) == [("nan", "q.weight.absmax")]


def test_a_wider_dtype_takes_the_master_copy_where_it_is_current(tmp_path):
    master = np.array([1.0001, 2.0001], "f4")
    weight = np.array([1, 5], ml_dtypes.bfloat16)
    optimizer = Optimizer(slots={"w": {"master": master}}, roles={"master": "master"})
    checkpoint = Checkpoint(weights={"w": weight, "tied": weight}, optimizers={"main": optimizer})
    ckptfmt.save(checkpoint, tmp_path / "a.ckptfmt")
    ckptfmt.convert(tmp_path / "a.ckptfmt", tmp_path / "b.ckptfmt", weights_only=True, dtype="f32")
    with ckptfmt.load(tmp_path / "b.ckptfmt") as published:
        assert published.weights["w"].numpy().tolist() == [master[0], 5]
        assert published.aliases == {"tied": "w"}
