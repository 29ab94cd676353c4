"""From a Checkpoint to the tree of a Keras 3 file, by the layout that a reader recorded.

Keras loads variables by their paths, which only the model decides. So there is no way to lay out
a checkpoint that has no such layout.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._frameworks.keras import algorithms
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, GRADIENT, PRODUCT
from ckptfmt._frameworks.keras.layout import (
    ARCHIVE,
    ASSETS,
    TEXTS,
    VARIABLES,
    WEIGHTS,
    Archive,
    FileTree,
    Place,
    compiled_optimizer,
    part_of,
)
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import CheckpointError, RefusedError, UnsupportedError, quote_names
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Optimizer, position_name
from ckptfmt._model.options import Spelling
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe, filled
from ckptfmt._storage.loss import Loss, of_optimizer


class BuiltTree(NamedTuple):
    """What a Keras file is to hold, and what it can't hold of the checkpoint.

    Attributes:
        archive: None for a .weights.h5.
    """

    tree: FileTree
    archive: Archive | None
    lost: list[Loss]


def to_tree(checkpoint: Checkpoint, layout: Mapping[str, Any], container: str | None) -> BuiltTree:
    """Put a checkpoint's values into a layout. `unplaced_counters` has the rest of the losses.

    Args:
        container: ARCHIVE or WEIGHTS; None for the one that the layout came from.

    Raises:
        RefusedError: if Keras would miss a variable, or would not honour a setting.
    """
    if layout.get("container") not in (ARCHIVE, WEIGHTS):
        raise _refusal(
            "a Keras file needs the layout of a Keras 3 model, which this checkpoint doesn't have"
        )
    if container == ARCHIVE and layout["container"] != ARCHIVE:
        raise _refusal("a .keras file needs a config, which a .weights.h5 lacks")
    try:
        return _fill(checkpoint, layout, container or layout["container"])
    except CheckpointError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # The layout came from a file, and may be anything.
        raise UnsupportedError(
            f"its Keras layout no longer fits: {error!r}. {_way_out()}"
        ) from None


def unplaced_counters(checkpoint: Checkpoint) -> Iterator[Loss]:
    """Yield the counters that a Keras file loses, since its only step is that of its optimizers."""
    implied = shared_counter(optimizer.step for optimizer in checkpoint.optimizers.values())
    if checkpoint.step not in (None, implied):
        yield Loss(f"step {checkpoint.step}", step=True)
    if checkpoint.epoch is not None:
        yield Loss(f"epoch {checkpoint.epoch}")


def _way_out() -> str:
    reset = Spelling(
        command_line="run `ckptfmt reset fresh.keras SOURCE -o OUT.keras`",
        python='call ckptfmt.reset("fresh.keras", source, "out.keras")',
    )
    return f"Have Keras save the model, with its optimizer built, and {reset}"


def _refusal(reason: str) -> RefusedError:
    return RefusedError(f"{reason}. {_way_out()}")


def _fill(checkpoint: Checkpoint, layout: Mapping[str, Any], container: str) -> BuiltTree:
    config, settings = _updated_config(layout["config"], checkpoint.optimizers.get("main"))
    filler = _Filler(checkpoint, settings)
    tree = FileTree(
        tensors=filler.fill(layout["places"]),
        groups=layout["groups"],
        attributes=layout["attributes"],
        texts=part_of(checkpoint.state.get(TEXTS)),
    )
    lost = list(filler.unplaced())
    for key, value in checkpoint.state.items():
        if key not in (VARIABLES, TEXTS, ASSETS) or not isinstance(value, dict):
            lost.append(Loss(f"state {key!r}"))
    if container != layout["container"]:
        lost.append(Loss("the config, with the hyperparameters"))

    assets = {}
    for name, value in part_of(checkpoint.state.get(ASSETS)).items():
        is_bytes = isinstance(value, Tensor) and value.dtype == DType.UINT8 and value.ndim == 1
        if container == ARCHIVE and is_bytes:
            assets[name] = value
        else:
            lost.append(Loss(f"asset {name!r}"))
    if container == WEIGHTS:
        return BuiltTree(tree, None, lost)
    metadata = layout["metadata"]
    if not isinstance(config, str) or not isinstance(metadata, str):
        raise TypeError("an archive's config and metadata are text")
    return BuiltTree(tree, Archive(config=config, metadata=metadata, assets=assets), lost)


def _updated_config(
    text: str | None, optimizer: Optimizer | None
) -> tuple[str | None, dict[str, Any]]:
    """Put an optimizer's hyperparameters into a model's config.

    Returns:
        The config, byte for byte the old one if nothing changed, and the settings that it now has
        for the optimizer: none if it has no entry for one.
    """
    if not text:
        return text, {}
    config = json.loads(text)
    entry = compiled_optimizer(config)
    if optimizer is None or not entry:
        return text, {}
    algorithm = algorithms.algorithm_of(entry)
    if algorithm and optimizer.algorithm not in (algorithm, None):
        raise _refusal(f"the config is for {algorithm}, not {optimizer.algorithm}")

    old = part_of(entry, "config")
    stated = optimizer.groups[0].hyperparameters if optimizer.groups else {}
    new = {key: stated.get(key, value) for key, value in old.items()}
    changed = [key for key in old if not same(old[key], new[key])]
    if not changed:
        return text, new
    if algorithm and _variables_under(algorithm, old) != _variables_under(algorithm, new):
        raise _refusal(f"with its new {quote_names(changed)}, the optimizer has other variables")
    entry["config"] = new
    return json.dumps(config), new


def _variables_under(algorithm: str, settings: Mapping[str, Any]) -> object:
    """Return something that is equal for settings under which Keras makes the same variables."""
    has_schedule = isinstance(settings.get(RATE), dict)
    return algorithms.blocks_of(algorithm, settings), has_schedule


class _Filler:
    """Looks up places in one checkpoint, and remembers which parts of it they took."""

    def __init__(self, checkpoint: Checkpoint, main_settings: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._variables = part_of(checkpoint.state.get(VARIABLES))
        # A config describes only the optimizer that the model was compiled with.
        self._configured = {"main": main_settings}
        self._placed: set[Place] = set()

    def fill(self, places: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the tensor for each dataset, or refuse if any is absent or of another shape."""
        tensors, misfits = {}, []
        for path, (place, dtype, shape) in places.items():
            value = self._look_up(place, DType(dtype), shape)
            if isinstance(value, Tensor) and value.shape == shape:
                tensors[path] = value
            else:
                actual = describe(value) if isinstance(value, Tensor) else "nothing"
                misfits.append(f"{' '.join(place)} of shape {list(shape)}, and finds {actual}")
        if misfits:
            others = f" ({len(misfits) - 1} more don't fit)" if len(misfits) > 1 else ""
            raise _refusal(f"the Keras model needs {misfits[0]}{others}")
        return tensors

    def _look_up(self, place: Place, dtype: DType, shape: Shape) -> Any:
        """Return the value at a place; None if the checkpoint has none."""
        kind, name, *keys = place
        self._placed.add(place)
        if kind == "weight":
            return self._checkpoint.weights.get(name)
        if kind == "state":
            return self._variables.get(name)
        optimizer = self._checkpoint.optimizers.get(name)
        if optimizer is None:
            return None
        self._placed.add(("optimizer", name))
        if kind == "step":
            return self._iteration(name, optimizer, dtype)
        if kind == "shared":
            return _shared_value(optimizer, keys[0])
        if kind == "product":
            return self._product(name, optimizer)
        parameter, slot = keys
        if parameter not in optimizer.slots:  # It may have been bound since.
            by_position = {position_name(i): p for i, p in enumerate(optimizer.parameters)}
            parameter = by_position.get(parameter, parameter)
        self._placed.add(("slot", name, parameter, slot))
        slots = optimizer.slots.get(parameter, {})
        if slot == GRADIENT and slot not in slots:  # Where nothing is pending, Keras has zeros.
            return filled(dtype, shape, 0)
        return slots.get(slot)

    def _product(self, name: str, optimizer: Optimizer) -> Any:
        """Return the product that Keras keeps once; None unless every parameter has the same."""
        self._placed |= {("slot", name, parameter, PRODUCT) for parameter in optimizer.slots}
        products = [slots.get(PRODUCT) for slots in optimizer.slots.values()]
        if products and all(same(products[0], other) for other in products[1:]):
            return products[0]
        return None

    def _iteration(self, name: str, optimizer: Optimizer, dtype: DType) -> Tensor | None:
        """Return an optimizer's step as Keras counts it, which is in batches."""
        if optimizer.step is None:
            return None
        settings = dict(self._configured.get(name, {}))
        for group in optimizer.groups:
            settings |= group.hyperparameters
        batches_per_update = as_counter(settings.get(ACCUMULATION)) or 1
        count = optimizer.step * batches_per_update
        self._placed.add(("shared", name, PENDING_BATCHES))
        if any(GRADIENT in slots for slots in optimizer.slots.values()):
            count += optimizer.shared.get(PENDING_BATCHES, 0)
        if count > np.iinfo(dtype.numpy()).max:
            raise RefusedError(f"step {optimizer.step} doesn't fit Keras's {dtype} counter")
        return Tensor(np.array(count, dtype.numpy()))

    def unplaced(self) -> Iterator[Loss]:
        """Yield the weights, variables and optimizer state that `fill` had no place for."""
        for name in self._checkpoint.weights:
            if ("weight", name) not in self._placed:
                yield Loss(f"weight {name}", weights=1)
        for key in self._variables:
            if ("state", str(key)) not in self._placed:
                yield Loss(f"state {key}")
        for name, optimizer in self._checkpoint.optimizers.items():
            has_state = optimizer.slots or optimizer.shared or optimizer.step
            if ("optimizer", name) in self._placed:
                yield from self._unplaced_parts(name, optimizer)
            elif has_state or not self._configured.get(name):
                yield of_optimizer(f"optimizer {name}", optimizer)

    def _unplaced_parts(self, name: str, optimizer: Optimizer) -> Iterator[Loss]:
        for parameter, slots in optimizer.slots.items():
            for slot, value in slots.items():
                if ("slot", name, parameter, slot) not in self._placed:
                    yield of_optimizer(f"slot {slot_name(name, parameter, slot)!r}", value)

        configured = self._configured.get(name, {})
        # Without a config the switches were assumed, and the file never had them.
        assumed = () if configured else algorithms.switches_of(optimizer.algorithm)
        for group in optimizer.groups:
            for key, value in group.hyperparameters.items():
                is_in_config = key in configured and same(configured[key], value)
                if not is_in_config and key not in assumed:
                    yield of_optimizer(f"hyperparameter {key!r} of optimizer {name!r}", value)

        for key, value in optimizer.shared.items():
            if ("shared", name, str(key)) not in self._placed:
                yield of_optimizer(f"shared {name} {key}", value)
        if optimizer.step is not None and ("step", name) not in self._placed:
            yield Loss(f"step {name}")


def _shared_value(optimizer: Optimizer, key: str) -> Any:
    """Return a shared value, unless it is a learning rate that the hyperparameters contradict."""
    value = optimizer.shared.get(key)
    if key != RATE or not isinstance(value, Tensor):
        return value
    for group in optimizer.groups:
        stated = group.hyperparameters.get(RATE)
        if isinstance(stated, float) and not same(filled(value.dtype, (), stated), value):
            raise RefusedError(
                f"the learning rate is {stated} among the hyperparameters, but "
                f"{value.numpy()} in the shared state, which Keras goes by; set both"
            )
    return value
