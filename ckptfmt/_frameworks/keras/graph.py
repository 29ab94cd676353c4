"""What a Keras model's config says of how its layers are connected."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptfmt._frameworks.keras.layer_classes import class_named
from ckptfmt._frameworks.keras.layout import NAME, part_of
from ckptfmt._frameworks.layers import Effect, Node, Wiring
from ckptfmt._model.checkpoint import Checkpoint, layout_of

_ELEMENTWISE_CLASS = re.compile(r"Activation|\w*(ReLU|ELU|Dropout|Noise|Normalization)|Identity")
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
        shape = part_of(entry, "build_config").get("input_shape")
        # A nested model passes on what its last layers give.
        inner_outputs = self.add_model(entry, f"{path}/", inputs)
        self.nodes[path] = Node(
            inputs=inner_outputs or inputs,
            effect=_effect_of(entry),
            input_shape=shape if isinstance(shape, list) else (),
            obstacle=_RESET_BEFORE if config.get("reset_after") is False else None,
        )
        if config.get("data_format") == "channels_first":
            self.is_channels_last = False


def _effect_of(entry: dict[str, Any]) -> Effect:
    class_name = str(entry.get("class_name"))
    if _ELEMENTWISE_CLASS.fullmatch(class_name) or "layers" in part_of(entry, "config"):
        return Effect.KEEPS
    if class_name == "Flatten":
        return Effect.FLATTENS
    if class_name == "Dense" or class_name.startswith("Global"):
        return Effect.MAKES_FEATURES
    return Effect.OTHER


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings among a JSON value's values, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
