"""The rounding of ordinary floats. Quantized weights stay as they are, under rules too."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.quantization import layer_of, quantized_parts
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.options import option
from ckptfmt._model.report import Change
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.outcome import Outcome

# A LoRA in kohya's layout has its scale in a tensor.
_LORA_ALPHA = re.compile(r"(.*\.)alpha")


def with_dtype(
    checkpoint: Checkpoint, dtype: DType, exact: Collection[str]
) -> tuple[Checkpoint, list[Change]]:
    """Round the floating-point weights, except for codes, scales and those named in `exact`."""
    weights = checkpoint.weights
    kept_names = {*exact, *quantized_parts(weights)}
    kept_names.update(name for name in weights if _is_lora_alpha(name, checkpoint))
    kept = {weights[name]._identity for name in kept_names & weights.keys()}
    rounded: dict[Any, Tensor] = {}
    new_weights, changes = dict(weights), []
    for name, tensor in weights.items():
        if tensor.dtype.kind == "float" and tensor._identity not in kept:
            if tensor._identity not in rounded:  # So that tied weights stay tied.
                rounded[tensor._identity] = cast(tensor, dtype, name)
            new_weights[name] = rounded[tensor._identity]._tagged(tensor._tags)
            changes.append(Change([name], [name], ["cast"]))
    return replace(checkpoint, weights=new_weights), changes


def _is_lora_alpha(name: str, checkpoint: Checkpoint) -> bool:
    match = _LORA_ALPHA.fullmatch(name)
    return match is not None and f"{match[1]}lora_down.weight" in checkpoint.weights


def check_rules_kept_quantized(
    source: Checkpoint, outcome: Outcome, dropped: Collection[str]
) -> None:
    """Refuse rules that drop a scale and keep its codes, or that cast either along with others."""
    parts = quantized_parts(source.weights)
    if not parts:
        return
    layers = {
        layer_of(name) for name, part in parts.items() if part != "scale" and name not in dropped
    }
    # Codes to which a rule of their own gives steps may have been turned into values.
    layers -= {layer_of(name) for name in outcome.chosen if parts.get(name, "scale") != "scale"}
    if scales := [name for name in parts if name in dropped and layer_of(name) in layers]:
        raise RefusedError(f"the rules drop the scales {quote_names(scales)}, and keep their codes")

    # A part's present name → the dtype that it had.
    dtypes = {name: source.weights[name].dtype for name in parts}
    for change in outcome.changes:
        if len(change.sources) == 1 and change.sources[0] in dtypes:
            dtypes |= dict.fromkeys(change.targets, dtypes[change.sources[0]])
    weights = outcome.checkpoint.weights
    recast = [
        name
        for name, dtype in dtypes.items()
        if name in weights and weights[name].dtype != dtype and name not in outcome.chosen
    ]
    if recast:
        raise RefusedError(
            f"the rules cast {quote_names(recast)}, which are the codes or scales of quantized "
            f"weights; {option('dtype')} rounds only the others"
        )
