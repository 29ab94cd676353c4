"""Keras's optimizers: their slots, and the order in which each makes them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ckptfmt._frameworks.keras.layer_classes import is_built_in
from ckptfmt._model.roles import Role
from ckptfmt._model.strides import Shape
from ckptfmt._model.variant import EPSILON

# Slots that are made together: all of the first parameter's, then all of the second's.
Block = tuple[str, ...]

ACCUMULATION = "gradient_accumulation_steps"
PRODUCT = "momentum_product"
GRADIENT = "gradient_accumulator"

_MOMENTS = ("momentum", "velocity")
_BLOCKS: dict[str, list[Block]] = {
    "sgd": [],
    **{name: [_MOMENTS] for name in ("adam", "adamw", "nadam", "lamb", "schedulefreeadamw")},
    "adamax": [("momentum", "norm")],
    "rmsprop": [("velocity",)],
    "adagrad": [("accumulator",)],
    "adadelta": [("accumulated_grad", "accumulated_delta_var")],
    "adafactor": [("r", "c", "velocity")],
    "ftrl": [("accumulator", "linear")],
    "lion": [("momentum",)],
    "muon": [_MOMENTS],
}
# A setting → the block that it adds, before the algorithm's own or after them.
BEFORE = {"use_ema": "average", ACCUMULATION: GRADIENT}
_AFTER = {
    "sgd": {"momentum": "momentum"},
    "adam": {"amsgrad": "velocity_hat"},
    "adamw": {"amsgrad": "velocity_hat"},
    "rmsprop": {"momentum": "momentum", "centered": "average_gradient"},
}

# Keras 3's name for a slot comes first, and then those of Keras 2.
_ADAM = {
    Role.FIRST_MOMENT: ("momentum", "m"),
    Role.SECOND_MOMENT: ("velocity", "v"),
    Role.MAX_SECOND_MOMENT: ("velocity_hat", "vhat"),
    Role.MOMENTUM_PRODUCT: (PRODUCT,),
}
_ROLES: dict[str, Mapping[Role, tuple[str, ...]]] = {
    **dict.fromkeys(("adam", "adamw", "nadam", "lamb"), _ADAM),
    **{name: {Role.MOMENTUM: ("momentum", "m")} for name in ("sgd", "lion")},
    "adamax": {Role.FIRST_MOMENT: ("momentum", "m"), Role.INFINITY_NORM: ("norm", "u", "v")},
    "rmsprop": {
        Role.SECOND_MOMENT: ("velocity", "rms"),
        Role.MOMENTUM: ("momentum",),
        Role.FIRST_MOMENT: ("average_gradient", "mg"),
    },
    "adagrad": {Role.SQUARED_SUM: ("accumulator",)},
    "adadelta": {
        Role.SECOND_MOMENT: ("accumulated_grad", "accum_grad"),
        Role.SQUARED_UPDATE: ("accumulated_delta_var", "accum_var"),
    },
    "adafactor": {
        Role.ROW_FACTOR: ("r",),
        Role.COLUMN_FACTOR: ("c",),
        Role.SECOND_MOMENT: ("velocity",),
    },
    "muon": {Role.MOMENTUM: ("momentum",), Role.SECOND_MOMENT: ("velocity",)},
}


class Arrangement(NamedTuple):
    """One reading of a list of slots: its parameters' shapes, and each slot's owner and name."""

    shapes: list[Shape]
    slots: list[tuple[int, str]]


def algorithm_named(name: Any) -> str | None:
    """From a class's name, or from the name that its instances get, such as "adam_w_2"."""
    bare = re.sub(r"^\w+>|_\d+$|_", "", name).lower() if isinstance(name, str) else None
    return bare if bare in _BLOCKS else None


def algorithm_of(entry: Mapping[str, Any]) -> str | None:
    """From a config. A user's class may have a built-in one's name, and another update rule."""
    if not is_built_in(entry.get("module", "keras")):
        return None
    return algorithm_named(entry.get("class_name"))


def switches_of(algorithm: str | None) -> tuple[str, ...]:
    """The settings that decide which slots there are."""
    return (*BEFORE, *_AFTER.get(algorithm or "", ()))


def roles(algorithm: str | None, slots: Iterable[str]) -> dict[str, str]:
    known = {Role.AVERAGE: ("average",), Role.GRADIENT: (GRADIENT,)}
    by_name = {n: r for r, own in {**known, **_ROLES.get(algorithm or "", {})}.items() for n in own}
    return {slot: by_name[slot].value for slot in slots if slot in by_name}


def variant(algorithm: str | None) -> dict[str, Any]:
    facts = {"framework": "keras"}
    if algorithm in ("adam", "adamw"):
        facts[EPSILON] = "before the bias correction"
    return facts


def blocks_of(algorithm: str, settings: Mapping[str, Any]) -> list[Block]:
    before, after = (
        [(slot,) for setting, slot in optional.items() if settings.get(setting)]
        for optional in (BEFORE, _AFTER.get(algorithm, {}))
    )
    return [*before, *_BLOCKS[algorithm], *after]


def arrange(blocks: Sequence[Block], shapes: Sequence[Shape]) -> Arrangement | None:
    """Split slots into these blocks, if their number and their shapes allow it."""
    count = len(shapes) // (sum(map(len, blocks)) or 1)
    slots = [(at, slot) for block in blocks for at in range(count) for slot in block]
    if len(slots) != len(shapes):
        return None
    # Each parameter's last slot has its shape.
    own = {at: shape for (at, _), shape in zip(slots, shapes, strict=True)}
    fits = [_slot_shape(slot, own[at]) for at, slot in slots] == list(shapes)
    return Arrangement(list(own.values()), slots) if fits else None


def _slot_shape(slot: str, shape: Shape) -> Shape:
    if slot not in ("r", "c"):
        return shape
    return () if len(shape) < 2 else shape[:-1] if slot == "r" else (*shape[:-2], shape[-1])


def arrange_muon(
    blocks: Sequence[Block], shapes: Sequence[Shape], trained: list[Shape]
) -> Arrangement | None:
    """Only the parameters that Muon leaves to Adam have a velocity, so the weights must tell."""
    slots = [(at, slot) for (slot,) in blocks[:-1] for at in range(len(trained))]
    runs = (len(list(run)) for _, run in groupby(shapes[len(slots) :]))
    for _, run in groupby(range(len(trained)), trained.__getitem__):
        positions = list(run)
        own = _MOMENTS[: next(runs, 0) // len(positions)]
        if not own:
            return None
        slots += [(at, slot) for at in positions for slot in own]
    fits = [trained[at] for at, _ in slots] == list(shapes)
    return Arrangement(trained, slots) if fits else None
