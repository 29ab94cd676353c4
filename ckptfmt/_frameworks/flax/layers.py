"""What flax calls its layers' weights, and how it lays them out."""

from ckptfmt._frameworks.layers import (
    CHANNELS_LAST_FORMS,
    CONVOLUTIONS,
    Form,
    LayerConventions,
    SeparateGates,
    Summed,
    Template,
    Transposed,
    WindowFirst,
    WindowFlipped,
)


def _respell(name: str) -> str:
    """Give an LSTM's forget gate linen's name. nnx can't call an attribute `if`."""
    return name.replace("if_.kernel", "if.kernel")


LAYERS = LayerConventions(
    name="flax",
    separator=".",
    telltale=r"(^|\.)(kernel|embedding)$",
    templates=[
        Template(
            ("attention",),
            {
                "kernel": "query.kernel key.kernel value.kernel",
                "bias": "query.bias key.bias value.bias",
                "output": "out.kernel",
                "output_bias": "out.bias",
            },
            rank=3,
        ),
        Template(
            ("lstm",),
            {
                "kernel": "ii.kernel if.kernel ig.kernel io.kernel",
                "recurrent": "hi.kernel hf.kernel hg.kernel ho.kernel",
                "bias": "hi.bias hf.bias hg.bias ho.bias",
            },
        ),
        Template(
            ("gru",),
            {
                "kernel": "ir.kernel iz.kernel in.kernel",
                "recurrent": "hr.kernel hz.kernel hn.kernel",
                "bias": "ir.bias iz.bias in.bias hn.bias",
            },
        ),
        Template(("rnn",), {"kernel": "i.kernel", "recurrent": "h.kernel", "bias": "i.bias"}),
        Template(("dense", *CONVOLUTIONS), {"kernel": "kernel", "bias": "bias"}),
        Template(("embedding",), {"kernel": "embedding"}),
        Template(("norm",), {"kernel": "scale", "bias": "bias", "mean": "mean", "var": "var"}),
        Template(("norm",), {"mean": "mean", "var": "var", "bias": "bias"}),
        Template(("prelu",), {"kernel": "negative_slope"}),
    ],
    automatic_name=r"([A-Z]\w*_)?\d+",
    counted_name=r"[A-Z]\w*_\d+",
    forms={
        **CHANNELS_LAST_FORMS,
        "depthwise": Form([WindowFirst((1, 0))]),
        "conv_transpose": Form([WindowFirst((0, 1)), WindowFlipped()]),
        "lstm": Form([SeparateGates(4), Transposed()], rank=2, count=4),
        "lstm_bias": Form([Summed(((0, 1),)), SeparateGates(4)], rank=1, count=4),
        "gru": Form([SeparateGates(3), Transposed()], rank=2, count=3),
        # The reset gate stands between the two biases of n, so those stay apart.
        "gru_bias": Form(
            [SeparateGates(3, tensors=2), Summed(((0, 3), (1, 4), (2,), (5,)))], rank=1, count=4
        ),
    },
    # A ConvTranspose with `transpose_kernel`.
    alternative_layouts={"conv_transpose": "keras"},
    # linen names a layer after its class, unless it is given a name.
    class_kinds={
        r"Dense(_\d+)?": ("dense",),
        r"Conv_\d+": ("conv", "depthwise"),
        r"ConvTranspose_\d+": ("conv_transpose",),
        r"(DenseGeneral|Einsum|ConvLocal)_\d+": (),
    },
    respell=_respell,
)
