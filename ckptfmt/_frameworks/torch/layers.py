"""What torch calls its layers' weights, how it lays them out, and what its exporter folds."""

import re
from collections.abc import Mapping

from ckptfmt._frameworks.layers import (
    CONVOLUTIONS,
    RECURRENT_CELLS,
    Form,
    Layer,
    LayerConventions,
    Template,
)
from ckptfmt._model.tensor import Tensor

# The ONNX operators into which the exporter may fold the BatchNorm that follows them.
FUSING_OPERATORS = ("Conv", "ConvTranspose", "Gemm")
# An ONNX recurrent operator → its gates, by their positions among torch's.
ONNX_GATE_ORDERS = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}

# A recurrent module numbers the layers that it stacks at the end of each name.
_STACKED_NAME = re.compile(r"(.*(?:weight|bias)_[ih]h)_(l\d+(?:_reverse)?)")
# The endings of the names of a weight norm's direction and magnitude: the new, and the old.
_WEIGHT_NORM_ENDINGS = (("original1", "original0"), ("_v", "_g"))


def is_running_variance(name: str) -> bool:
    """Tell whether a weight is a BatchNorm's running variance, which no other layer has."""
    return name.endswith("running_var")


def is_batch_counter(name: str) -> bool:
    """Tell whether a weight is a BatchNorm's count of batches, which affects no output."""
    return name.endswith("num_batches_tracked")


def is_bookkeeping(name: str) -> bool:
    """Tell whether a buffer affects no output, or is the same in every checkpoint."""
    return is_batch_counter(name) or name.endswith("position_ids")


def module_of(name: str) -> str:
    """Return the path of a weight's module, with its final dot; empty for the root module."""
    return name[: name.rfind(".") + 1]


def weight_norm_magnitude(direction: str) -> str | None:
    """Return the name of the magnitude that goes with a weight norm's direction, if it is one."""
    for direction_ending, magnitude_ending in _WEIGHT_NORM_ENDINGS:
        if direction.endswith(direction_ending):
            return direction.removesuffix(direction_ending) + magnitude_ending
    return None


def _respell(name: str) -> str:
    """Make each of a recurrent module's layers a module: `rnn.bias_ih_l0` → `rnn.l0.bias_ih`."""
    stacked = _STACKED_NAME.fullmatch(name)
    if stacked is None:
        return name
    unnumbered, layer = stacked.groups()
    module = module_of(unnumbered)
    return f"{module}{layer}.{unnumbered.removeprefix(module)}"


def _without_lookalikes(layers: list[Layer], weights: Mapping[str, Tensor]) -> list[Layer]:
    """Remove the layers whose `weight` and `bias` are not what their ranks suggest."""
    layers = [layer for layer in layers if not _is_norm_over_several_axes(layer, weights)]
    if any(_is_input_major(layer, weights) for layer in layers):
        # Then the model's square matrices may be either way round, too.
        return [layer for layer in layers if "dense" not in layer.kinds]
    return layers


def _is_norm_over_several_axes(layer: Layer, weights: Mapping[str, Tensor]) -> bool:
    if "bias" not in layer.parts:
        return False
    return weights[layer.tensors[0]].ndim > 1 and weights[layer.parts["bias"][0]].ndim != 1


def _is_input_major(layer: Layer, weights: Mapping[str, Tensor]) -> bool:
    """Tell whether a matrix is (in, out), as in GPT-2's Conv1D, which has a Linear's names."""
    if "dense" not in layer.kinds or "bias" not in layer.parts:
        return False
    kernel, bias = weights[layer.parts["kernel"][0]], weights[layer.parts["bias"][0]]
    return bias.shape != kernel.shape[:1]


def _dense_attention(inputs: str, output: str) -> Template:
    """Return the template of attention with these Linears for query, key and value, and output."""
    parts = {
        "kernel": " ".join(f"{name}.weight" for name in inputs.split()),
        "bias": " ".join(f"{name}.bias" for name in inputs.split()),
        "output": f"{output}.weight",
        "output_bias": f"{output}.bias",
    }
    return Template(("attention",), parts, rank=2)


_ATTENTION = {"bias": "in_proj_bias", "output": "out_proj.weight", "output_bias": "out_proj.bias"}
_STATISTICS = {"mean": "running_mean", "var": "running_var"}

LAYERS = LayerConventions(
    name="torch",
    separator=".",
    telltale=r"(^|\.)(weight|in_proj_weight|weight_hh(_l\d+)?)$",
    templates=[
        Template(("attention",), {"kernel": "in_proj_weight", **_ATTENTION}),
        Template(
            ("attention",), {"kernel": "q_proj_weight k_proj_weight v_proj_weight", **_ATTENTION}
        ),
        Template(
            RECURRENT_CELLS,
            {"kernel": "weight_ih", "recurrent": "weight_hh", "bias": "bias_ih bias_hh"},
        ),
        Template(
            ("dense", "embedding", "norm", "prelu", *CONVOLUTIONS),
            {"kernel": "weight", "bias": "bias", **_STATISTICS},
        ),
        Template(("norm",), _STATISTICS),
    ],
    dense_attention=[
        _dense_attention("self.query self.key self.value", "output.dense"),
        _dense_attention("attention.query attention.key attention.value", "output.dense"),
        _dense_attention("q_proj k_proj v_proj", "out_proj"),
        _dense_attention("q_proj k_proj v_proj", "o_proj"),
        _dense_attention("q_lin k_lin v_lin", "out_lin"),
        _dense_attention("query key value", "out"),
        _dense_attention("q k v", "o"),
    ],
    # These are the reference layouts, so none is rearranged.
    forms={
        "dense": Form(rank=2),
        "dense_after_flatten": Form(rank=2),
        "dense_before_unflatten": Form(rank=2),
        "flattened": Form(rank=1),
        "conv": Form(),
        "depthwise": Form(),
        "conv_transpose": Form(),
        "embedding": Form(rank=2),
        "norm": Form(),
        "lstm": Form(rank=2, count=1),
        "lstm_bias": Form(rank=1, count=2),
        "gru": Form(rank=2, count=1),
        "gru_bias": Form(rank=1, count=2),
        "rnn": Form(rank=2, count=1),
        "rnn_bias": Form(rank=1, count=2),
        "attention_input": Form(rank=2),
        "attention_bias": Form(rank=1),
        "attention_output": Form(rank=2),
    },
    saves_in_order=True,
    flattens_by_channel=True,
    has_unbiased_variance=True,
    respell=_respell,
    without_lookalikes=_without_lookalikes,
)
