"""A schema: what a checkpoint must hold, as spec/schema.md defines it."""

from dataclasses import dataclass

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._rules.patterns import Patterns

VERSION = 1
# Stands for any dtype, length or algorithm.
ANY = "*"


@dataclass(frozen=True)
class Form:
    """The dtypes and the shape that a tensor may have.

    Attributes:
        text: as it stands in the file, for messages.
        dtypes: empty if any will do.
        shape: None if any will do. Each dimension is a length, a word or `ANY`.
    """

    text: str
    dtypes: frozenset[DType]
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class SlotTable:
    """The slots that an optimizer must have for some of its parameters.

    Attributes:
        forms: by the slots' names.
        parameters: None for all the `trainable_weights`.
        excepted: the parameters among those that it is not about.
    """

    optimizer: str
    forms: dict[str, Form]
    parameters: Patterns | None
    excepted: Patterns


@dataclass(frozen=True, kw_only=True)
class Schema:
    """What a schema file states. Its names are patterns, with their ranges written out.

    Attributes:
        counters: which of "step" and "epoch" there must be.
        state: the entries that the state must have.
        dimensions: a word in a shape → the length that it stands for.
        ties: an alias → the weight that it must be tied to.
        optimizers: name → algorithm.
    """

    counters: list[str]
    state: Patterns
    allow_extra: Patterns
    allow_inf: Patterns
    dimensions: dict[str, int]
    weights: dict[str, Form]
    ties: dict[str, str]
    optimizers: dict[str, str]
    slots: list[SlotTable]


def trainable_weights(checkpoint: Checkpoint) -> list[str]:
    """Return the weights that a table of slots is about, unless it lists its parameters.

    Tied weights count once: by the first name that has slots, or else by the first name.
    """
    trained = {name for optimizer in checkpoint.optimizers.values() for name in optimizer.slots}
    names: dict[object, str] = {}
    for name, tensor in checkpoint.weights.items():
        if tensor.dtype.inexact:
            earlier = names.setdefault(tensor._identity, name)
            if name in trained and earlier not in trained:
                names[tensor._identity] = name
    return list(names.values())
