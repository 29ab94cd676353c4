"""Keras's optimizers: their slots, and the order in which each makes them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from ckptfmt._frameworks.forms import Decay, Form, Framework, Setting
from ckptfmt._frameworks.keras.layer_classes import is_built_in
from ckptfmt._model.roles import Role
from ckptfmt._model.strides import Shape
from ckptfmt._model.variant import EPSILON, FRAMEWORK

# Slots that are made together: all of the first parameter's, then all of the second's.
Block = tuple[str, ...]

ACCUMULATION = "gradient_accumulation_steps"
PRODUCT = "momentum_product"
GRADIENT = "gradient_accumulator"
_AVERAGE = "average"
_ROWS, _COLUMNS = "r", "c"

# A setting of any optimizer → the block that it adds, before the algorithm's.
BEFORE = {"use_ema": _AVERAGE, ACCUMULATION: GRADIENT}


@dataclass(frozen=True, kw_only=True)
class KerasForm(Form):
    """An optimizer of Keras. Its slots are listed in the order in which it makes them.

    Attributes:
        optional_slots: a setting → the slot that it adds, in a block after the others.
        old_names: Keras 2's name for a slot → its role.
        unnamed_slots: the blocks that Keras 2 saved without names, in their order.
        varies_by_parameter: whether only some parameters have the last of its slots.
    """

    optional_slots: Mapping[str, str] = field(default_factory=dict)
    old_names: Mapping[str, Role] = field(default_factory=dict)
    unnamed_slots: tuple[str, ...] = ()
    varies_by_parameter: bool = False
    decay: Decay | None = "decoupled"

    @property
    def main_block(self) -> Block:
        """The slots that it makes for each parameter, whatever its settings."""
        elsewhere = {PRODUCT, *self.optional_slots.values()}
        return tuple(slot for slot in self.slot_names if slot not in elsewhere)


_MOMENTS = {Role.FIRST_MOMENT: "momentum", Role.SECOND_MOMENT: "velocity"}
_OLD_MOMENTS = {"m": Role.FIRST_MOMENT, "v": Role.SECOND_MOMENT}
_EPSILON = Setting("epsilon", 1e-7)
_BETAS = {"beta1": Setting("beta_1", 0.9), "beta2": Setting("beta_2", 0.999), "epsilon": _EPSILON}
_ADAM = KerasForm(
    slots={**_MOMENTS, Role.MAX_SECOND_MOMENT: "velocity_hat"},
    optional_slots={"amsgrad": "velocity_hat"},
    old_names={**_OLD_MOMENTS, "vhat": Role.MAX_SECOND_MOMENT},
    settings={**_BETAS, "amsgrad": Setting("amsgrad", False)},
    epsilon="before the bias correction",
)

FORMS = {
    "sgd": KerasForm(
        slots={Role.MOMENTUM: "momentum"},
        optional_slots={"momentum": "momentum"},
        old_names={"m": Role.MOMENTUM},
        unnamed_slots=("momentum",),
        settings={"momentum": Setting("momentum", 0.0), "nesterov": Setting("nesterov", False)},
        rate_in_momentum=-1,
    ),
    "adam": replace(_ADAM, unnamed_slots=("m", "v")),
    "adamw": replace(_ADAM, default_decay=4e-3),
    "adamax": KerasForm(
        slots={Role.FIRST_MOMENT: "momentum", Role.INFINITY_NORM: "norm"},
        old_names={"m": Role.FIRST_MOMENT, "u": Role.INFINITY_NORM, "v": Role.INFINITY_NORM},
        unnamed_slots=("m", "v"),
        settings=_BETAS,
        epsilon="added",
    ),
    "nadam": KerasForm(
        slots={**_MOMENTS, Role.MOMENTUM_PRODUCT: PRODUCT},
        old_names=_OLD_MOMENTS,
        unnamed_slots=("m", "v"),
        settings=_BETAS,
        fixed={"momentum_decay": 1.0},
        epsilon="added",
    ),
    "rmsprop": KerasForm(
        slots={
            Role.SECOND_MOMENT: "velocity",
            Role.FIRST_MOMENT: "average_gradient",
            Role.MOMENTUM: "momentum",
        },
        optional_slots={"momentum": "momentum", "centered": "average_gradient"},
        old_names={"rms": Role.SECOND_MOMENT, "mg": Role.FIRST_MOMENT},
        unnamed_slots=("rms",),
        settings={
            "beta2": Setting("rho", 0.9),
            "epsilon": _EPSILON,
            "momentum": Setting("momentum", 0.0),
            "centered": Setting("centered", False),
        },
        epsilon="inside the root",
        rate_in_momentum=1,
    ),
    "adagrad": KerasForm(
        slots={Role.SQUARED_SUM: "accumulator"},
        unnamed_slots=("accumulator",),
        settings={"epsilon": _EPSILON},
        epsilon="inside the root",
    ),
    "adadelta": KerasForm(
        slots={
            Role.SECOND_MOMENT: "accumulated_grad",
            Role.SQUARED_UPDATE: "accumulated_delta_var",
        },
        old_names={"accum_grad": Role.SECOND_MOMENT, "accum_var": Role.SQUARED_UPDATE},
        unnamed_slots=("accum_grad", "accum_var"),
        settings={"beta2": Setting("rho", 0.95), "epsilon": _EPSILON},
        epsilon="inside the root",
    ),
    "lion": KerasForm(
        slots={Role.MOMENTUM: "momentum"},
        old_names={"m": Role.MOMENTUM},
        settings={"beta1": Setting("beta_1", 0.9), "beta2": Setting("beta_2", 0.99)},
    ),
    "lamb": KerasForm(slots=_MOMENTS, old_names=_OLD_MOMENTS),
    "adafactor": KerasForm(
        slots={Role.ROW_FACTOR: _ROWS, Role.COLUMN_FACTOR: _COLUMNS, Role.SECOND_MOMENT: "velocity"}
    ),
    # Only the parameters that Muon leaves to Adam have a velocity.
    "muon": KerasForm(
        slots={Role.MOMENTUM: "momentum", Role.SECOND_MOMENT: "velocity"}, varies_by_parameter=True
    ),
    "ftrl": KerasForm(other_slots=("accumulator", "linear")),
    "schedulefreeadamw": KerasForm(other_slots=("momentum", "velocity")),
}
_UNKNOWN = KerasForm()

KERAS = Framework(
    name="keras",
    forms=FORMS,
    how_to_build="Keras makes them, if it has any, in optimizer.build(model.trainable_variables)",
    peculiar_settings=("ema_overwrite_frequency",),
    gradient_settings={
        "clip": ("clipnorm", "global_clipnorm", "clipvalue"),
        "accumulate": (ACCUMULATION,),
    },
    pending_batches_key="accumulated_batches",
)


def _form(algorithm: str | None) -> KerasForm:
    return FORMS.get(algorithm or "", _UNKNOWN)


def algorithm_named(name: Any) -> str | None:
    """Return the algorithm of a class's name, or of its instances', such as "adam_w_2"."""
    if not isinstance(name, str):
        return None
    bare_name = re.sub(r"^\w+>|_\d+$|_", "", name).lower()
    return bare_name if bare_name in FORMS else None


def algorithm_of(entry: Mapping[str, Any]) -> str | None:
    """Return the algorithm of a serialized optimizer."""
    # A user's class may have a built-in one's name, and another update rule.
    if not is_built_in(entry.get("module", "keras")):
        return None
    return algorithm_named(entry.get("class_name"))


def switches_of(algorithm: str | None) -> tuple[str, ...]:
    """Return the settings that decide which slots there are."""
    return (*BEFORE, *_form(algorithm).optional_slots)


def has_shared_product(algorithm: str | None) -> bool:
    """Tell whether the optimizer's last variable is one momentum product for all parameters."""
    return Role.MOMENTUM_PRODUCT in _form(algorithm).slots


def legacy_slots(algorithm: str | None, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the blocks that Keras 2 saved without names, in their order."""
    slots = _form(algorithm).unnamed_slots
    return (*slots, "vhat") if settings.get("amsgrad") else slots


def roles(algorithm: str | None, slots: Iterable[str]) -> dict[str, str]:
    """Return the role of each of these slots that has one, by Keras 3's names or Keras 2's."""
    form = _form(algorithm)
    known = {_AVERAGE: Role.AVERAGE, GRADIENT: Role.GRADIENT}
    known |= {**form.roles(form.slot_names), **form.old_names}
    return {slot: known[slot].value for slot in slots if slot in known}


def variant(algorithm: str | None) -> dict[str, Any]:
    """Return the variant facts of an optimizer."""
    facts = {FRAMEWORK: KERAS.name}
    place = _form(algorithm).epsilon
    if place == "before the bias correction":
        facts[EPSILON] = place
    return facts


def blocks_of(algorithm: str, settings: Mapping[str, Any]) -> list[Block]:
    """Return the blocks of slots that an optimizer with these settings makes, in their order."""
    form = FORMS[algorithm]
    blocks: list[Block] = [(slot,) for setting, slot in BEFORE.items() if settings.get(setting)]
    if form.main_block:
        blocks.append(form.main_block)
    blocks += [(slot,) for setting, slot in form.optional_slots.items() if settings.get(setting)]
    return blocks


class Arrangement(NamedTuple):
    """One reading of a list of slots: its parameters' shapes, and each slot's owner and name."""

    shapes: list[Shape]
    slots: list[tuple[int, str]]


def arrange_slots(
    algorithm: str, settings: Mapping[str, Any], shapes: Sequence[Shape], trained: list[Shape]
) -> Arrangement | None:
    """Read slots of these shapes as an optimizer's, if they fit. `trained` are the weights'."""
    blocks = blocks_of(algorithm, settings)
    if FORMS[algorithm].varies_by_parameter and shapes:
        return _arrange_unevenly(blocks, shapes, trained)
    return arrange(blocks, shapes)


def arrange(blocks: Sequence[Block], shapes: Sequence[Shape]) -> Arrangement | None:
    """Split slots into these blocks, if their number and their shapes allow it."""
    slots_per_parameter = sum(map(len, blocks))
    count = len(shapes) // slots_per_parameter if slots_per_parameter else 0
    slots = [(owner, slot) for block in blocks for owner in range(count) for slot in block]
    if len(slots) != len(shapes):
        return None
    # Each parameter's last slot has its shape.
    owner_shapes = {owner: shape for (owner, _), shape in zip(slots, shapes, strict=True)}
    if [_slot_shape(slot, owner_shapes[owner]) for owner, slot in slots] != list(shapes):
        return None
    return Arrangement(list(owner_shapes.values()), slots)


def _slot_shape(slot: str, weight_shape: Shape) -> Shape:
    if slot not in (_ROWS, _COLUMNS):
        return weight_shape
    if len(weight_shape) < 2:
        return ()
    if slot == _ROWS:
        return weight_shape[:-1]
    return (*weight_shape[:-2], weight_shape[-1])


def _arrange_unevenly(
    blocks: Sequence[Block], shapes: Sequence[Shape], trained: list[Shape]
) -> Arrangement | None:
    """Split slots into blocks, where parameters have more or fewer of the last block's.

    Neighbouring weights of one shape are taken to have equally many.
    """
    *full_blocks, last_block = blocks
    slots = [(owner, slot) for (slot,) in full_blocks for owner in range(len(trained))]
    run_lengths = (len(list(run)) for _, run in groupby(shapes[len(slots) :]))
    for _, run in groupby(range(len(trained)), trained.__getitem__):
        owners = list(run)
        slot_names = last_block[: next(run_lengths, 0) // len(owners)]
        if not slot_names:
            return None
        slots += [(owner, slot) for owner in owners for slot in slot_names]
    if [trained[owner] for owner, _ in slots] != list(shapes):
        return None
    return Arrangement(trained, slots)
