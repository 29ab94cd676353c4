"""An optimizer of TensorFlow 1 or of Keras, from its slots and its other variables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.forms import Framework
from ckptfmt._frameworks.keras import algorithms as keras
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._frameworks.tensorflow.algorithms import BERT_SLOTS, BETA1, BETA2, TENSORFLOW
from ckptfmt._model.counters import as_counter, step_by_powers
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import EPSILON, FRAMEWORK, SESSION_SETTINGS
from ckptfmt._storage.assumptions import Assumptions

# A parameter's name → a slot's name → its value.
Slots = dict[str, dict[str, Tensor]]

KERAS_COUNTERS = ("iter", "iterations", "_iterations")
_KERAS_RATES = (RATE, "_learning_rate", "_current_learning_rate")
_KERAS_PRODUCTS = ("_u_product", "momentum_cache")
# The hyperparameters that Keras 2's optimizers keep in variables.
_KERAS_SETTINGS = ("beta_1", "beta_2", "rho", "momentum", "decay")


def v1_optimizer(
    algorithm: str | None,
    slots: Slots,
    shared: Mapping[str, Tensor],
    global_step: int | None,
    assumed: Assumptions,
) -> Optimizer:
    """Return an optimizer of TensorFlow 1. None of them counts its steps."""
    settings = _assumed_settings(TENSORFLOW, algorithm, assumed)
    slot_names = {slot for values in slots.values() for slot in values}
    variant: dict[str, Any] = {FRAMEWORK: TENSORFLOW.name, SESSION_SETTINGS: True}
    roles = {slot: role for slot, role in BERT_SLOTS.items() if slot in slot_names}
    if form := TENSORFLOW.forms.get(algorithm or ""):
        roles = form.roles(slot_names)
        if form.epsilon == "before the bias correction":
            variant[EPSILON] = form.epsilon
    step = step_by_powers(
        (shared.get(f"{key}_power"), settings.get(key, default))
        for key, default, _ in (BETA1, BETA2)
    )
    return Optimizer(
        algorithm=algorithm,
        variant=variant,
        groups=[Group(list(slots), settings)],
        step=global_step if step is None else step,
        slots=slots,
        roles=roles,
        shared=shared,
    )


def keras_optimizer(
    algorithm: str | None, slots: Slots, variables: Mapping[str, Tensor], assumed: Assumptions
) -> Optimizer:
    """Return an optimizer of Keras, whose slots get the names that Keras 3 has for them.

    Args:
        variables: those that are no slots, by the attributes that hold them.
    """
    shared: dict[str, Any] = dict(variables)
    settings = {}
    for key in (*_KERAS_SETTINGS, *_KERAS_RATES):
        if (value := _number(shared.get(key))) is not None:
            settings[RATE if key in _KERAS_RATES else key] = value
            del shared[key]
    settings |= _assumed_settings(keras.KERAS, algorithm, assumed)
    if form := keras.FORMS.get(algorithm or ""):
        new_names = {old: form.slots[role] for old, role in form.old_names.items()}
        slots = {
            parameter: {new_names.get(slot, slot): value for slot, value in values.items()}
            for parameter, values in slots.items()
        }
    for key in _KERAS_PRODUCTS:
        if key in shared and slots:
            product = {keras.PRODUCT: shared.pop(key)}
            slots = {parameter: values | product for parameter, values in slots.items()}
    slot_names = [slot for values in slots.values() for slot in values]
    optimizer = Optimizer(
        algorithm=algorithm,
        variant={**keras.variant(algorithm), SESSION_SETTINGS: True},
        groups=[Group(list(slots), settings)],
        slots=slots,
        roles=keras.roles(algorithm, slot_names),
        shared=shared,
    )
    return _counted(optimizer, assumed)


def _counted(optimizer: Optimizer, assumed: Assumptions) -> Optimizer:
    """Make Keras's counter the step. If gradients are accumulated, it counts batches."""
    shared = dict(optimizer.shared)
    key = next((key for key in KERAS_COUNTERS if key in shared), "")
    step = as_counter(shared.pop(key, None))
    if step is None:
        return optimizer
    if keras.GRADIENT in optimizer.roles:
        batches_per_update = as_counter(assumed.number(keras.ACCUMULATION))
        if not batches_per_update:
            return optimizer
        step, shared[PENDING_BATCHES] = divmod(step, batches_per_update)
    return replace(optimizer, step=step, shared=shared)


def _assumed_settings(
    framework: Framework, algorithm: str | None, assumed: Assumptions
) -> dict[str, Any]:
    """Return the hyperparameters that the user gives, since a bundle has few or none."""
    form = framework.forms.get(algorithm or "")
    if form is None:
        return {}
    given: dict[str, Any] = {RATE: assumed.number(RATE)}
    for key, default, _ in (form.settings or {}).values():
        given[key] = assumed.flag(key) if type(default) is bool else assumed.number(key)
    return {key: value for key, value in given.items() if value is not None}


def _number(tensor: Tensor | None) -> float | None:
    """Return a scalar as the shortest decimal that rounds to it, such as 0.9."""
    if tensor is None or tensor.ndim or tensor.dtype.kind != "float":
        return None
    return float(str(tensor.numpy()))
