"""The torch calls that an exported graph's nodes came from, as the exporter writes them down."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_ATEN_CALL = re.compile(
    r"target=torch\.ops\.aten\.(?P<function>\w+)\S*\]\(args = \((?P<arguments>.*)\), kwargs"
)
_FX_VALUE = re.compile(r"%(\w+)")
_NUMBER = re.compile(r"\d+\.?\d*(e-?\d+)?")

# An ATen function → the ONNX operator and input that an argument ends up at → its position.
_ARGUMENTS: dict[str, dict[tuple[str, int], int]] = {
    "linear": {("Gemm", 1): 1, ("Gemm", 2): 2, ("MatMul", 1): 1, ("Add", 0): 2, ("Add", 1): 2},
    "addmm": {("Gemm", 1): 2, ("Gemm", 2): 0},
    "conv": {(op, index): index for op in ("Conv", "ConvTranspose") for index in (1, 2)},
    "embedding": {("Gather", 0): 0},
    "layer_norm": {("LayerNormalization", 1): 2, ("LayerNormalization", 2): 3},
    "group_norm": {("Mul", 1): 2, ("Add", 1): 3},
    "rms_norm": {("Mul", 1): 2, ("RMSNormalization", 1): 2},
    "prelu": {("PRelu", 1): 1},
    "instance_norm": {("InstanceNormalization", index): index for index in (1, 2)},
    "batch_norm": {("BatchNormalization", index): index for index in (1, 2, 3, 4)},
    **{op.lower(): {(op, 0): 0, (op, 1): 1} for op in ("Add", "Sub", "Mul", "Div")},
}


@dataclass(frozen=True)
class Call:
    """The torch function that a node came from.

    Attributes:
        arguments: for each positional argument, its name if it is a parameter.
        parameters: the names of all the parameters among the arguments, also inside lists.
        last_number: the last argument, if it is a number, such as a BatchNorm's epsilon.
        transients: the names of the tensors among the arguments that no checkpoint has.
    """

    function: str = ""
    arguments: tuple[str | None, ...] = ()
    parameters: tuple[str, ...] = ()
    last_number: float | None = None
    transients: tuple[str, ...] = ()

    def owner(self, op: str, index: int) -> str | None:
        """Return the parameter that an ONNX operator has at one of its inputs, if that is known."""
        position = _ARGUMENTS.get(self.function, {}).get((op, index))
        if position is None or position >= len(self.arguments):
            return None
        return self.arguments[position]


def is_torch_exporter(producer_name: str) -> bool:
    """Tell whether a graph's producer is either of torch's exporters."""
    return producer_name == "pytorch"


def fx_names_in(text: str) -> list[str]:
    """Return the values that the text of an FX node names. The first is its result."""
    return _FX_VALUE.findall(text)


def parse_call(text: str, stored: Mapping[str, str], transient: Mapping[str, str]) -> Call:
    """Return the ATen call in the text of an FX node, or an empty one if it has none.

    Args:
        stored, transient: a name in the FX graph → the tensor's name in the module, for the
            tensors that a checkpoint has and for the others.
    """
    match = _ATEN_CALL.search(text)
    if match is None:
        return Call()
    # The commas inside a list don't separate arguments.
    arguments = re.sub(r"\[[^\]]*\]", "[]", match["arguments"]).split(", ")
    fx_names = fx_names_in(match["arguments"])
    return Call(
        function=_family_of(match["function"]),
        arguments=tuple(stored.get(argument.lstrip("%")) for argument in arguments),
        parameters=tuple(stored[name] for name in fx_names if name in stored),
        last_number=float(arguments[-1]) if _NUMBER.fullmatch(arguments[-1]) else None,
        transients=tuple(transient[name] for name in fx_names if name in transient),
    )


def _family_of(function: str) -> str:
    """Return one name for all the forms of a convolution, and one for those of a BatchNorm."""
    if "batch_norm" in function:
        return "batch_norm"
    return "conv" if function.startswith("conv") else function
