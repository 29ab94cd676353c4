"""What Keras calls its layers' weights, and how it lays them out."""

from ckptfmt._frameworks.keras.graph import read_wiring
from ckptfmt._frameworks.layers import (
    CHANNELS_LAST_FORMS,
    CONVOLUTIONS,
    RECURRENT_CELLS,
    Form,
    GateOrder,
    LayerConventions,
    MultiplierAxis,
    Stacked,
    Summed,
    Template,
    Transposed,
    WindowFirst,
)

# A GRU's gates are z, r, n here, and r, z, n in the reference layout.
_GRU_GATES = GateOrder((1, 0, 2))
_STATISTICS = {"mean": "moving_mean", "var": "moving_variance"}

LAYERS = LayerConventions(
    name="keras",
    separator="/",
    telltale=r"/(\w*kernel|gamma|embeddings|moving_mean)$",
    templates=[
        Template(
            ("attention",),
            {
                "kernel": "query/kernel key/kernel value/kernel",
                "bias": "query/bias key/bias value/bias",
                "output": "attention_output/kernel",
                "output_bias": "attention_output/bias",
            },
            rank=3,
        ),
        Template(
            RECURRENT_CELLS, {"kernel": "kernel", "bias": "bias", "recurrent": "recurrent_kernel"}
        ),
        Template(("dense", *CONVOLUTIONS), {"kernel": "kernel", "bias": "bias"}),
        # The two halves of a separable convolution.
        Template(("depthwise",), {"kernel": "depthwise_kernel"}, is_half=True),
        Template(("conv",), {"kernel": "pointwise_kernel", "bias": "bias"}, is_half=True),
        Template(("embedding",), {"kernel": "embeddings"}),
        Template(("norm",), {"kernel": "gamma", "bias": "beta", **_STATISTICS}),
        Template(("norm",), {**_STATISTICS, "bias": "beta"}),
        Template(("norm",), {"kernel": "scale"}),
        Template(("prelu",), {"kernel": "alpha"}),
    ],
    automatic_name=(
        r"(dense|embedding|p_re_lu|\w*conv\dd\w*|\w+_(normalization|attention))(_\d+)?"
    ),
    counted_name=r"\w+_\d+",
    forms={
        **CHANNELS_LAST_FORMS,
        "depthwise": Form([WindowFirst((1, 0)), MultiplierAxis()]),
        "conv_transpose": Form([WindowFirst((1, 0))]),
        "lstm": Form([Transposed()], rank=2),
        "lstm_bias": Form([Summed(((0, 1),))], rank=1, count=1),
        "gru": Form([_GRU_GATES, Transposed()], rank=2, count=1),
        "gru_bias": Form([_GRU_GATES, Stacked(2)], rank=2, count=1),
    },
    class_kinds={
        r"Dense": ("dense",),
        r"Conv\dD": ("conv",),
        r"Conv\dDTranspose": ("conv_transpose",),
        r"DepthwiseConv\dD": ("depthwise",),
        r"EinsumDense": (),
    },
    read_wiring=read_wiring,
)
