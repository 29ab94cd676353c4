"""What a Keras model's config says of how its layers are connected."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

from ckptfmt._frameworks.keras.layer_classes import class_named
from ckptfmt._frameworks.keras.layout import NAME, part_of
from ckptfmt._frameworks.layers import Effect, Node, Wiring
from ckptfmt._model.checkpoint import Checkpoint, layout_of

# A regular expression for the class of a layer or an operation → its effect. The first fit counts.
_EFFECTS = {
    r"Activation|\w*(ReLU|ELU|Dropout|Noise|Normalization)|Identity|InputLayer": Effect.KEEPS,
    r"Relu|Gelu|Silu|Tanh|Sigmoid|Masking|RepeatVector|SpatialDropout\dD": Effect.KEEPS,
    r"(Max|Average)Pooling\dD|(ZeroPadding|Cropping|UpSampling)\dD": Effect.KEEPS,
    r"Global\w+1D": Effect.KEEPS,
    r"Global\w+|Dense": Effect.MAKES_FEATURES,
    r"Add|Subtract|Multiply|Average|Maximum|Minimum": Effect.MERGES,
    r"Concatenate": Effect.CONCATENATES,
    r"Flatten": Effect.FLATTENS,
    r"Reshape": Effect.RESHAPES,
    r"Permute|Transpose|Moveaxis|Swapaxes": Effect.PERMUTES,
}
_RESET_BEFORE = "a GRU with reset_after=False computes something else than torch's and flax's"


def read_wiring(checkpoint: Checkpoint) -> Wiring:
    """Return the wiring that a Keras file's config shows. Layers go by their weights' paths."""
    layout = layout_of(checkpoint, NAME)
    reader = _ConfigReader()
    # The config only saves the user some answers, so one that makes no sense is no error.
    with suppress(TypeError, ValueError, RecursionError):
        reader.add_model(part_of(json.loads(layout.get("config") or "null")), "", [])
    classes = {path: str(name) for path, name in part_of(layout, "layers").items()}
    places = _places(layout)
    return Wiring(reader.nodes, classes, reader.is_channels_last, places, _chains(layout, places))


def _places(layout: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Return the steps to each weight in the file, which numbers layers as the model lists them."""
    places = {}
    for dataset, entry in part_of(layout, "places").items():
        match entry:
            case [["weight", str(name)], *_]:
                places[name] = tuple(dataset.split("/"))
    return places


def _chains(
    layout: Mapping[str, Any], places: Mapping[str, tuple[str, ...]]
) -> set[tuple[str, ...]]:
    """Return the steps to the layers of each Sequential, which shows even without a config."""
    model_name = str(part_of(layout, "attributes", "vars").get("name"))
    return {
        steps[: at + 1]
        for steps in places.values()
        for at, holder in enumerate((model_name, *steps[:-1]))
        if steps[at] == "layers" and class_named(holder) == "Sequential"
    }


class _ConfigReader:
    """Gathers the layers of a model and of the models within it."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.is_channels_last = True

    def add_model(self, model: dict[str, Any], prefix: str, inputs: list[str]) -> list[str]:
        """Add a model's layers, and return those that give its outputs; none if it is no model."""
        config = part_of(model, "config")
        is_sequential = model.get("class_name") == "Sequential"
        if not is_sequential and "output_layers" not in config:
            return []
        entries = {
            f"{prefix}{part_of(entry, 'config').get('name')}": part_of(entry)
            for entry in config.get("layers") or ()
        }

        def layers_named_in(value: Any) -> list[str]:
            return [prefix + text for text in _strings(value) if prefix + text in entries]

        previous = inputs
        for path, entry in entries.items():
            if is_sequential:
                self._add_layer(entry, path, previous)
            else:
                self._add_layer(entry, path, layers_named_in(entry.get("inbound_nodes")) or inputs)
            previous = [path]
        return previous if is_sequential else layers_named_in(config["output_layers"])

    def _add_layer(self, entry: dict[str, Any], path: str, inputs: list[str]) -> None:
        config = part_of(entry, "config")
        shape = _input_shape(entry)
        # A nested model passes on what its last layers give.
        inner_outputs = self.add_model(entry, f"{path}/", inputs)
        self.nodes[path] = Node(
            inputs=inner_outputs or inputs,
            effect=_effect_of(entry),
            input_shape=shape,
            output_shape=_output_shape(entry, shape),
            obstacle=_RESET_BEFORE if config.get("reset_after") is False else None,
        )
        if config.get("data_format") == "channels_first":
            self.is_channels_last = False


def _effect_of(entry: dict[str, Any]) -> Effect:
    class_name, config = str(entry.get("class_name")), part_of(entry, "config")
    if "layers" in config or (
        class_name.startswith("Depthwise") and config.get("depth_multiplier") == 1
    ):
        return Effect.KEEPS
    fits = (effect for pattern, effect in _EFFECTS.items() if re.fullmatch(pattern, class_name))
    return next(fits, Effect.OTHER)


def _input_shape(entry: dict[str, Any]) -> list[int | None]:
    """Return the shape that a layer was built for, or else that of its first argument."""
    match entry:
        case {"build_config": {"input_shape": shape}} | {
            "inbound_nodes": [{"args": [{"config": {"shape": shape}}, *_]}]
        }:
            return _lengths(shape)
    return []


def _output_shape(entry: dict[str, Any], input_shape: list[int | None]) -> list[int | None]:
    """Return the shape that an input has, or that a layer reshapes to."""
    match entry:
        case {"config": {"batch_shape": shape}} | {"config": {"newshape": shape}}:
            return _lengths(shape)
        case {"config": {"target_shape": shape}}:
            lengths = _lengths(shape)
        case {"class_name": "Flatten"}:
            lengths = [None]
        case _:
            return []
    size = prod(length or 0 for length in input_shape[1:]) if input_shape else 0
    rest = size // prod(length or 1 for length in lengths)
    return [None, *(length or rest or None for length in lengths)]


def _lengths(shape: Any) -> list[int | None]:
    """Read a shape, with None for each length that is left open."""
    if isinstance(shape, dict):  # A tuple, as Keras serializes it.
        shape = shape.get("config")
    if not isinstance(shape, list):
        return []
    return [length if isinstance(length, int) and length > 0 else None for length in shape]


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings among a JSON value's values, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
