"""A checkpoint's weights as layers, by the names that each framework gives them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._match.recipes import Weights
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._rules.layouts import CONVOLUTIONS, FLAX, KERAS, TORCH

# A weight that belongs to no layer of a known kind.
ARRAY = "array"

_TELLTALES = {
    TORCH: re.compile(r"(^|\.)(weight|in_proj_weight|weight_hh(_l\d+)?)$"),
    KERAS: re.compile(r"/(\w*kernel|gamma|embeddings|moving_mean)$"),
    FLAX: re.compile(r"(^|\.)(kernel|embedding)$"),
}

# A part of a layer → the names of its tensors within the layer. All but "kernel" may be absent.
_Template = Mapping[str, str]


def _each(names: str, ending: str) -> str:
    return " ".join(name + ending for name in names.split())


def _attention(out: str, dot: str) -> _Template:
    return {
        "kernel": _each("query key value", f"{dot}kernel"),
        "bias": _each("query key value", f"{dot}bias"),
        "output": f"{out}{dot}kernel",
        "output_bias": f"{out}{dot}bias",
    }


def _flax_cell(gates: str, biases: str) -> _Template:
    kernel, recurrent = (" ".join(f"{side}{gate}.kernel" for gate in gates) for side in "ih")
    return {"kernel": kernel, "recurrent": recurrent, "bias": _each(biases, ".bias")}


_CELLS, _PLAIN = ("lstm", "gru"), {"kernel": "kernel", "bias": "bias"}
_TORCH_ATTENTION = {
    "bias": "in_proj_bias",
    "output": "out_proj.weight",
    "output_bias": "out_proj.bias",
}
# The first that fits is taken. A norm's "kernel" is its gain.
_TEMPLATES: dict[str, list[tuple[tuple[str, ...], _Template]]] = {
    TORCH: [
        (("attention",), {"kernel": "in_proj_weight", **_TORCH_ATTENTION}),
        (("attention",), {"kernel": _each("q k v", "_proj_weight"), **_TORCH_ATTENTION}),
        (_CELLS, {"kernel": "weight_ih", "recurrent": "weight_hh", "bias": "bias_ih bias_hh"}),
        (
            ("dense", "embedding", "norm", *CONVOLUTIONS),
            {"kernel": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"},
        ),
        (("norm",), {"mean": "running_mean", "var": "running_var"}),
    ],
    KERAS: [
        (("attention",), _attention("attention_output", "/")),
        (_CELLS, {**_PLAIN, "recurrent": "recurrent_kernel"}),
        (("dense", *CONVOLUTIONS), _PLAIN),
        (("depthwise",), {"kernel": "depthwise_kernel"}),
        (("conv",), {"kernel": "pointwise_kernel", "bias": "bias"}),
        (("embedding",), {"kernel": "embeddings"}),
        (
            ("norm",),
            {"kernel": "gamma", "bias": "beta", "mean": "moving_mean", "var": "moving_variance"},
        ),
        (("norm",), {"mean": "moving_mean", "var": "moving_variance", "bias": "beta"}),
        (("norm",), {"kernel": "scale"}),
    ],
    FLAX: [
        (("attention",), _attention("out", ".")),
        (("lstm",), _flax_cell("ifgo", "hi hf hg ho")),
        (("gru",), _flax_cell("rzn", "ir iz in hn")),
        (("dense", *CONVOLUTIONS), _PLAIN),
        (("embedding",), {"kernel": "embedding"}),
        (("norm",), {"kernel": "scale", "bias": "bias", "mean": "mean", "var": "var"}),
        (("norm",), {"mean": "mean", "var": "var", "bias": "bias"}),
    ],
}
# A Keras layer's class, or the name that flax gives a layer by default → what it can be.
_CLASSES = {
    r"Dense(_\d+)?": ("dense",),
    r"(Conv\dDTranspose|ConvTranspose_\d+)": ("conv_transpose",),
    r"DepthwiseConv\dD": ("depthwise",),
    r"Conv\dD": ("conv",),
    r"Conv_\d+": ("conv", "depthwise"),
    r"(EinsumDense|(DenseGeneral|Einsum|ConvLocal)_\d+)": (),
}
# torch numbers the layers within one recurrent module at the end of each name.
_STACKED = re.compile(r"(.*(?:weight|bias)_[ih]h)_(l\d+(?:_reverse)?)")


@dataclass(frozen=True, eq=False)
class Layer:
    """`kinds` are all that it can be, for all its own file says."""

    name: str
    kinds: tuple[str, ...]
    parts: Mapping[str, tuple[str, ...]]

    @property
    def tensors(self) -> list[str]:
        return [name for names in self.parts.values() for name in names]


def framework_of(checkpoint: Checkpoint) -> str | None:
    """Names tell, in whatever format: converting a file changes neither them nor the layouts."""
    votes = Counter(
        framework
        for name in checkpoint.weights
        for framework, telltale in _TELLTALES.items()
        if telltale.search(name)
    )
    return votes.most_common(1)[0][0] if votes else None


def layers_of(weights: Weights, framework: str, classes: Mapping[str, Any]) -> list[Layer]:
    """Every floating-point weight is in one of them. They are in the file's order."""
    free = {_spelt(name): name for name, tensor in weights.items() if tensor.dtype.inexact}
    dot, layers = "/" if framework == KERAS else ".", []
    for kinds, template in _TEMPLATES[framework]:
        for prefix, parts in _instances(template, free, dot):
            name = prefix.removesuffix(dot)
            cls = classes.get(name) if framework == KERAS else name.rpartition(".")[2]
            if "_kernel" in template.get("kernel", ""):  # Half of a separable convolution.
                name = parts["kernel"][0]
            layer = Layer(name, kinds, parts)
            if possible := _possible(layer, weights, framework, str(cls)):
                layers.append(replace(layer, kinds=possible))
    if framework == TORCH and any(_is_input_major(layer, weights) for layer in layers):
        # Then its square matrices may be either way round, too.
        layers = [layer for layer in layers if "dense" not in layer.kinds]
    taken = {name for layer in layers for name in layer.tensors}
    layers += [
        Layer(name, (ARRAY,), {"kernel": (name,)})
        for name, tensor in weights.items()
        if tensor.dtype.inexact and name not in taken
    ]
    position = {name: at for at, name in enumerate(weights)}
    return sorted(layers, key=lambda layer: position[layer.tensors[0]])


def _spelt(name: str) -> str:
    """As the templates have it."""
    if stacked := _STACKED.fullmatch(name):
        module, dot, own = stacked[1].rpartition(".")
        return f"{module}{dot}{stacked[2]}.{own}"
    return name.replace("if_.kernel", "if.kernel")  # nnx can't call an attribute `if`.


def _instances(
    template: _Template, free: dict[str, str], dot: str
) -> Iterator[tuple[str, dict[str, tuple[str, ...]]]]:
    """Takes the names that it uses out of `free`."""
    first = next(iter(template.values())).split()[0]
    for prefix in [n.removesuffix(first) for n in free if (dot + n).endswith(dot + first)]:
        wanted = {part: [prefix + n for n in names.split()] for part, names in template.items()}
        found = {part: names for part, names in wanted.items() if all(n in free for n in names)}
        if wanted.keys() & {"kernel", "recurrent", "output"} <= found.keys():
            yield prefix, {part: tuple(map(free.pop, names)) for part, names in found.items()}


def _possible(layer: Layer, weights: Weights, framework: str, cls: str) -> tuple[str, ...]:
    rank, kinds = weights[layer.tensors[0]].ndim, set(layer.kinds)
    if layer.kinds == _CELLS:
        shape = weights[layer.parts["recurrent"][0]].shape
        gates = max(shape) // max(min(shape), 1) if len(shape) == 2 else 0
        kinds &= {{4: "lstm", 3: "gru"}.get(gates)}
    elif len(kinds) > 1:
        kinds &= {1: {"norm"}, 2: {"dense", "embedding"}}.get(rank, set(CONVOLUTIONS))
        kinds -= {"embedding"} if "bias" in layer.parts else set()
        for pattern, allowed in _CLASSES.items():
            if re.fullmatch(pattern, cls):
                kinds &= set(allowed)
        bias = layer.parts.get("bias")
        if framework == TORCH and rank > 1 and bias and weights[bias[0]].ndim != 1:
            return ()  # A LayerNorm over several axes.
    return tuple(kind for kind in layer.kinds if kind in kinds)


def _is_input_major(layer: Layer, weights: Weights) -> bool:
    """As GPT-2's Conv1D is, which goes by a Linear's names."""
    if "dense" not in layer.kinds or "bias" not in layer.parts:
        return False
    return weights[layer.parts["bias"][0]].shape != weights[layer.parts["kernel"][0]].shape[:1]
