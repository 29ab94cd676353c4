"""The variables and sublayers of Keras's built-in layers. A Keras 3 file only numbers them."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckptfmt._model.tensor import Tensor


class Variable(NamedTuple):
    name: str
    # None if it depends on the layer's input.
    rank: int | None = None
    # The setting that the variable exists under.
    switch: str | None = None
    kind: str = "parameter"


class Sublayer(NamedTuple):
    name: str
    # None if only the config tells, under the key `setting`.
    cls: str | None = None
    setting: str = ""


def _buffer(name: str, switch: str | None = None) -> Variable:
    return Variable(name, None, switch, "buffer")


_BIAS = Variable("bias", 1, "use_bias")
_AFFINE = (Variable("gamma", None, "scale"), Variable("beta", None, "center"))
_EMBEDDINGS = Variable("embeddings", 2)
_CELL = (Variable("kernel"), Variable("recurrent_kernel"), Variable("bias", None, "use_bias"))
_CELLS = ("SimpleRNNCell", "GRUCell", "LSTMCell", "ConvLSTMCell")

VARIABLES: dict[str, tuple[Variable, ...]] = {
    "Dense": (Variable("kernel", 2), _BIAS),
    "EinsumDense": (Variable("kernel"), Variable("bias", None, "bias_axes")),
    "Embedding": (_EMBEDDINGS,),
    "ReversibleEmbedding": (_EMBEDDINGS, Variable("reverse_embeddings", 2, "untied")),
    **{
        f"{kind}{n}D{ending}": (Variable("kernel", n + 2), _BIAS)
        for kind, ending in (("Conv", ""), ("Conv", "Transpose"), ("DepthwiseConv", ""))
        for n in (1, 2, 3)
    },
    **{
        f"SeparableConv{n}D": (
            Variable("depthwise_kernel", n + 2),
            Variable("pointwise_kernel", n + 2),
            _BIAS,
        )
        for n in (1, 2)
    },
    "BatchNormalization": (
        *_AFFINE,
        *map(_buffer, ("moving_mean", "moving_variance")),
        *(_buffer(name, "renorm") for name in ("moving_stddev", "renorm_mean", "renorm_stddev")),
    ),
    "LayerNormalization": _AFFINE,
    "GroupNormalization": _AFFINE,
    "RMSNormalization": (Variable("scale"),),
    "Normalization": tuple(map(_buffer, ("mean", "variance", "count"))),
    "PReLU": (Variable("alpha"),),
    "Attention": (
        Variable("scale", 0, "use_scale"),
        Variable("concat_score_weight", 0, "concatenates"),
    ),
    "AdditiveAttention": (Variable("scale", 1),),
    **dict.fromkeys(_CELLS, _CELL),
}
BUFFERS = {v.name for own in VARIABLES.values() for v in own if v.kind == "buffer"}

ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention")
_PROJECTIONS = {
    "query_dense": Sublayer("query", "EinsumDense"),
    "key_dense": Sublayer("key", "EinsumDense"),
    "value_dense": Sublayer("value", "EinsumDense"),
    "output_dense": Sublayer("attention_output", "EinsumDense"),
}


def is_built_in(module: Any) -> bool:
    """Whether a config's "module" is Keras's own."""
    return str(module).split(".")[0] in ("keras", "tf_keras")


def snake_case(cls: str) -> str:
    """A class's name as Keras spells it in a path."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", re.sub(r"\W", "", cls)).lower()


def _with_cell(cell: str) -> dict[str, Sublayer]:
    return {"cell": Sublayer(snake_case(cell), cell)}


# Attribute → sublayer, in the order in which the layer attaches them.
SUBLAYERS: dict[str, dict[str, Sublayer]] = {
    **dict.fromkeys(ATTENTION, _PROJECTIONS),
    **{cell.removesuffix("Cell"): _with_cell(cell) for cell in _CELLS},
    **{f"ConvLSTM{n}D": _with_cell("ConvLSTMCell") for n in (1, 2, 3)},
    "RNN": {"cell": Sublayer("cell", None, "cell")},
    "TimeDistributed": {"layer": Sublayer("layer", None, "layer")},
    "Bidirectional": {
        "forward_layer": Sublayer("forward_layer", None, "layer"),
        "backward_layer": Sublayer("backward_layer", None, "backward_layer"),
    },
}

_BY_SNAKE_CASE = {
    snake_case(cls): cls
    for cls in (*VARIABLES, *SUBLAYERS, "Sequential", "Functional", "StackedRNNCells")
}


def numbered(name: str) -> tuple[str, int]:
    """Keras tells a class's layers apart as dense, dense_1, dense_2 and so on."""
    found = re.fullmatch(r"(.+)_([0-9]{1,9})", name)
    return (found[1], int(found[2])) if found else (name, 0)


def class_named(name: str) -> str | None:
    """The built-in class whose layers get this name by default."""
    return _BY_SNAKE_CASE.get(re.sub("^(forward|backward)_", "", numbered(name)[0]))


def identify(
    cls: str | None, settings: Mapping[str, Any], tensors: Sequence[Tensor]
) -> list[Variable] | None:
    """What each of a layer's own tensors is. A name is its number where that isn't certain."""
    table = VARIABLES.get(cls or "", ())
    switches = list({variable.switch for variable in table if variable.switch})
    known = dict(settings)
    if settings.get("rms_scaling"):
        known |= {"scale": True, "center": False}
    fitting = []
    for values in product(*([bool(known[s])] if s in known else [False, True] for s in switches)):
        on = {None, *(switch for switch, value in zip(switches, values, strict=True) if value)}
        present = [variable for variable in table if variable.switch in on]
        if len(present) == len(tensors) and all(map(_fits, present, tensors)):
            fitting.append(present)
    if len({tuple(variable.kind for variable in present) for present in fitting}) != 1:
        return None
    return [
        options[0] if len(set(options)) == 1 else options[0]._replace(name=str(index))
        for index, options in enumerate(zip(*fitting, strict=True))
    ]


def _fits(variable: Variable, tensor: Tensor) -> bool:
    # A quantized layer has an integer kernel, and other variables after it.
    is_trainable = tensor.dtype.kind in ("float", "complex")
    return variable.rank in (None, tensor.ndim) and (is_trainable or variable.kind == "buffer")
