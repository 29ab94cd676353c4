"""The variables and sublayers of Keras's built-in layers. A Keras 3 file only numbers them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ckptfmt._model.tensor import Tensor


class Variable(NamedTuple):
    """A variable of a layer.

    Attributes:
        rank: None if it depends on the layer's input.
        switch: the setting without which the layer lacks it, if there is one.
    """

    name: str
    rank: int | None = None
    switch: str | None = None
    kind: str = "parameter"


class Sublayer(NamedTuple):
    """A layer that a built-in one holds.

    Attributes:
        name: what it is called, unless the file or the config says otherwise.
        cls: None if only the config tells.
        setting: the key under which the holder's config describes it, if it does.
    """

    name: str
    cls: str | None = None
    setting: str = ""


def _buffer(name: str, switch: str | None = None) -> Variable:
    return Variable(name, None, switch, "buffer")


_BIAS = Variable("bias", 1, "use_bias")
_AFFINE = (Variable("gamma", None, "scale"), Variable("beta", None, "center"))
_EMBEDDINGS = Variable("embeddings", 2)
_CELL = (Variable("kernel"), Variable("recurrent_kernel"), Variable("bias", None, "use_bias"))
_CELLS = ("SimpleRNNCell", "GRUCell", "LSTMCell", "ConvLSTMCell")

# A class → its variables, in the order in which it stores them.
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
# A variable's name → its kind, which is the same in every layer that has the name.
KINDS = {variable.name: variable.kind for row in VARIABLES.values() for variable in row}

ATTENTION = ("MultiHeadAttention", "GroupedQueryAttention")
_PROJECTIONS = {
    "query_dense": Sublayer("query", "EinsumDense"),
    "key_dense": Sublayer("key", "EinsumDense"),
    "value_dense": Sublayer("value", "EinsumDense"),
    "output_dense": Sublayer("attention_output", "EinsumDense"),
}


def is_built_in(module: Any) -> bool:
    """Tell whether a config's "module" is Keras's own."""
    return str(module).split(".")[0] in ("keras", "tf_keras")


def snake_case(cls: str) -> str:
    """Spell a class's name as Keras does in a path."""
    letters = re.sub(r"\W", "", cls)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", letters).lower()


def _with_cell(cell: str) -> dict[str, Sublayer]:
    return {"cell": Sublayer(snake_case(cell), cell)}


# A class → attribute → sublayer, in the order in which the layer attaches them.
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
    """Split a name such as "dense_2" into its stem and its number, which is 0 if it has none."""
    match = re.fullmatch(r"(.+)_([0-9]{1,9})", name)
    return (match[1], int(match[2])) if match else (name, 0)


def class_named(name: str) -> str | None:
    """Return the built-in class whose layers get this name by default."""
    stem, _ = numbered(name)
    return _BY_SNAKE_CASE.get(re.sub("^(forward|backward)_", "", stem))


def identify(
    cls: str | None, settings: Mapping[str, Any], tensors: Sequence[Tensor]
) -> list[Variable] | None:
    """Tell which variable each of a layer's own tensors is; None if not even their kinds are sure.

    A tensor that could be either of two variables gets its number for a name.
    """
    fitting = [
        variables
        for variables in _possible_variables(VARIABLES.get(cls or "", ()), settings)
        if len(variables) == len(tensors) and all(map(_fits, variables, tensors))
    ]
    kinds = {tuple(variable.kind for variable in variables) for variables in fitting}
    if len(kinds) != 1:
        return None
    identified = []
    for index, variable in enumerate(fitting[0]):
        is_certain = all(variables[index] == variable for variables in fitting)
        identified.append(variable if is_certain else variable._replace(name=str(index)))
    return identified


def _possible_variables(
    row: Sequence[Variable], settings: Mapping[str, Any]
) -> Iterator[list[Variable]]:
    """Yield the variables that a layer has, for each way to set the switches that aren't known."""
    if settings.get("rms_scaling"):  # It overrides these two.
        settings = {**settings, "scale": True, "center": False}
    switches = {variable.switch for variable in row if variable.switch}
    unknown = sorted(switches - settings.keys())
    for values in product((False, True), repeat=len(unknown)):
        tried = {**settings, **dict(zip(unknown, values, strict=True))}
        yield [variable for variable in row if variable.switch is None or tried[variable.switch]]


def _fits(variable: Variable, tensor: Tensor) -> bool:
    # A quantized layer has an integer kernel, and other variables after it.
    is_trainable = tensor.dtype.kind in ("float", "complex")
    return variable.rank in (None, tensor.ndim) and (is_trainable or variable.kind == "buffer")
