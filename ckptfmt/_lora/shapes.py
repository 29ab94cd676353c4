"""Whether factors fit their weights, and which way round."""

from collections.abc import Mapping

from ckptfmt._lora.adapter import Layer
from ckptfmt._lora.names import ANOTHER_BASE
from ckptfmt._lora.settings import USE_PEFT
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.tensor import Tensor, describe

# What GPT-2 and its kin call the layers that have their weights as [in, out].
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")


def transposed_weights(
    layers: Mapping[str, Layer], weights: Mapping[str, Tensor], *, fan_in_fan_out: bool
) -> set[str]:
    """Return the weights that are [in, out], and refuse one that fits its factors in neither way.

    PEFT goes by each layer's class, and its config records only the last. So the shapes decide.
    """
    transposed, squares, orders = set(), [], {fan_in_fan_out}
    for name, layer in layers.items():
        shape, upright = weights[name].shape, (layer.b.shape[0], *layer.a.shape[1:])
        fits_upright = shape == upright and not layer.is_embedding
        fits_transposed = shape == upright[::-1] and len(shape) == 2
        if not (fits_upright or fits_transposed):
            raise misfit(name, weights[name], f"its factors make {list(upright)}")
        if fits_upright and fits_transposed:
            squares.append(name)
            continue
        if fits_transposed:
            transposed.add(name)
        if len(shape) == 2 and not layer.is_embedding:
            orders.add(fits_transposed)
    has_conv1d = _has_conv1d(weights)
    for name in squares:
        if orders == {True} or (has_conv1d and name.split(".")[-2] in _CONV1D_NAMES):
            transposed.add(name)
        elif orders != {False}:
            raise RefusedError(
                f"its layers differ in fan_in_fan_out, and the square {name!r} could be either; "
                f"{USE_PEFT}"
            )
    return transposed


def _has_conv1d(weights: Mapping[str, Tensor]) -> bool:
    """Tell whether some bias runs along its weight's second axis only, as in GPT-2."""
    for name, weight in weights.items():
        bias = weights.get(name.removesuffix("weight") + "bias")
        if bias is not None and weight.shape[:1] != bias.shape == weight.shape[1:]:
            return True
    return False


def misfit(name: str, weight: Tensor, but: str) -> RefusedError:
    """Return the refusal of a base whose weight has another shape than the adapter needs."""
    return RefusedError(
        f"the base's {name!r} is {describe(weight)}, but {but}; {ANOTHER_BASE}", tensor=name
    )
