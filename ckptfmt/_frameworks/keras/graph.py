"""What a Keras model's config says of how its layers are connected."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, layout_of

_ELEMENTWISE = re.compile(r"Activation|\w*(ReLU|ELU|Dropout|Noise|Normalization)|Identity")


class KerasGraph:
    """Empty for a checkpoint with no config. Layers go by their paths, as their weights do.

    Attributes:
        classes: of the layers that have weights.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        layout = layout_of(checkpoint, "keras")
        self.classes = _table(layout.get("layers"))
        self._entries: dict[str, dict[str, Any]] = {}
        self._inputs: dict[str, list[str]] = {}
        self._ancestors: dict[str, set[str]] = {}
        with suppress(TypeError, ValueError, RecursionError):
            self._add_model(_table(json.loads(layout.get("config") or "null")), "", [])

    def _add_model(self, model: dict[str, Any], prefix: str, inputs: list[str]) -> list[str]:
        """Returns the layers that give its outputs."""
        config = _table(model.get("config"))
        is_chain = model.get("class_name") == "Sequential"
        if not is_chain and "output_layers" not in config:
            return []
        entries = {
            f"{prefix}{_table(entry.get('config')).get('name')}": entry
            for entry in map(_table, config.get("layers") or ())
        }

        def mentioned(value: Any) -> list[str]:
            return [prefix + text for text in _strings(value) if prefix + text in entries]

        last = inputs
        for path, entry in entries.items():
            own = last if is_chain else mentioned(entry.get("inbound_nodes")) or inputs
            self._entries[path] = entry
            self._inputs[path] = self._add_model(entry, f"{path}/", own) or own
            last = [path]
        return last if is_chain else mentioned(config["output_layers"])

    def node(self, layer: str) -> str | None:
        """The layer of the config that this one is, or is within."""
        while layer and layer not in self._entries:
            layer = layer.rpartition("/")[0]
        return layer or None

    def ancestors(self, node: str) -> set[str]:
        if node not in self._ancestors:
            found: set[str] = set()
            waiting = [node]
            while waiting:
                new = set(self._inputs.get(waiting.pop(), ())) - found
                found |= new
                waiting += new
            self._ancestors[node] = found
        return self._ancestors[node]

    def setting(self, layer: str, key: str) -> Any:
        return _table(self._entries.get(self.node(layer) or "", {}).get("config")).get(key)

    def feeder(self, layer: str) -> tuple[str, list[Any]]:
        """The class of what makes a layer's input, and the shape of that one's own input."""
        for _ in self._entries:
            if len(inputs := self._inputs.get(layer, [])) != 1:
                break
            layer, entry = inputs[0], self._entries[inputs[0]]
            cls = str(entry.get("class_name"))
            if not _ELEMENTWISE.fullmatch(cls) and "layers" not in _table(entry.get("config")):
                shape = _table(entry.get("build_config")).get("input_shape")
                return cls, shape if isinstance(shape, list) else []
        return "", []

    @property
    def is_channels_last(self) -> bool:
        return all(self.setting(path, "data_format") != "channels_first" for path in self._entries)


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
