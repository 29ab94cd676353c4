"""A live model, laid out as Keras would save it, so that the file reader can name its weights."""

import json
import re
import warnings
from collections import Counter
from types import SimpleNamespace
from typing import Any

import keras

# Keras has no public way to tell where a layer goes in its file.
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable

from ckptfmt._frameworks.keras import layout as _layout
from ckptfmt._frameworks.keras.layer_classes import snake_case
from ckptfmt._frameworks.keras.model import Model, Node, tree_of
from ckptfmt._model.errors import UsageError
from ckptfmt._model.flat import Namer
from ckptfmt.keras._variables import distinct, lazy, read


class LiveModel:
    """A model or a layer.

    Attributes:
        weights: name → variable.
        kinds, layers: as the reader has them.
        optimizers: the path of each optimizer that it holds → the optimizer.
        datasets: each path in Keras's file → the variable that is stored there.
        classes: the names that Keras gives layers of its classes by default.
        with_assets: the layers that hold more than variables, such as a vocabulary.
        recurrent_states: what stateful RNNs carry from batch to batch. Keras doesn't list these.
    """

    def __init__(self, model: Any) -> None:
        if not model.built and not model.weights:
            raise UsageError(
                f"{model.name} is not built, so it has no weights yet; call it on a batch first"
            )
        # During an epoch of `fit`, a stateless backend keeps the values outside the variables.
        if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
            sync()
        self.live = model
        self.optimizers: dict[str, Any] = {}
        self.datasets: dict[str, Any] = {}
        self.classes: set[str] = set()
        self.with_assets: list[str] = []
        self.recurrent_states: list[Any] = []
        self._deriving: list[tuple[Any, dict[str, Any]]] = []
        self._groups: dict[str, dict[str, str]] = {}
        self._visited: set[int] = set()
        # Each variable with a dataset of its layer, to name it by if Keras doesn't store it.
        self._siblings: list[tuple[Any, str]] = []
        self._is_as_keras_stores = True
        self._config = _config_of(model)
        self._saveable(model, "")
        named = Model(self._tree(), json.loads(self._config or "null"))
        self.kinds, self.layers = named.kinds, named.layers
        self.weights = self._weights(named)

    def layout(self, places: dict[int, _layout.Place]) -> dict[str, Any]:
        """What the writer needs. `places` is by the id() of each variable."""
        layout: dict[str, Any] = {"config": self._config, "layers": self.layers}
        layout["places"] = {
            path: (places[id(variable)], (tensor := lazy(variable)).dtype.value, tensor.shape)
            for path, variable in self.datasets.items()
            if id(variable) in places
        }
        if not self._is_as_keras_stores or self.with_assets:
            return layout
        filled = {path.rpartition("/")[0] for path in layout["places"]}
        return layout | {
            "container": _layout.ARCHIVE if self._config else _layout.WEIGHTS,
            "metadata": json.dumps({"keras_version": keras.__version__}),
            "groups": [group for group in self._groups if group not in filled],
            "attributes": self._groups,
        }

    def refresh(self, *, has_new_settings: bool) -> None:
        """After the variables were set: renew what was derived or traced from the old values."""
        for layer, stored in self._deriving:
            layer.load_own_variables({key: read(variable) for key, variable in stored.items()})
        if not self._deriving and not has_new_settings:
            return
        for stage in ("train", "test", "predict"):
            if getattr(self.live, f"{stage}_function", None) is not None:
                getattr(self.live, f"make_{stage}_function")(force=True)

    def _tree(self) -> Node:
        """The file without its optimizers, which the reader could only guess at."""
        optimizers = tuple(f"{path}/" for path in self.optimizers)
        contents: Any = SimpleNamespace(
            tensors={p: lazy(v) for p, v in self.datasets.items() if not p.startswith(optimizers)},
            groups=[group for group in self._groups if not group.startswith(optimizers)],
            attributes=self._groups,
        )
        return tree_of(contents)

    def _weights(self, named: Model) -> dict[str, Any]:
        names = {path: place[1] for path, place in named.places.items() if place[0] == "weight"}
        weights = {name: self.datasets[path] for path, name in names.items()}
        seen, namer = set(map(id, weights.values())), Namer(weights)
        for variable, sibling in [*self._siblings, *((v, "") for v in self.live.weights)]:
            if id(variable) not in seen:
                seen.add(id(variable))
                layer, slash, _ = names.get(sibling, variable.path).rpartition("/")
                weights[namer.claim(f"{layer}{slash}{variable.name}")] = variable
        # The file of a subclassed model has lost this order.
        order = {id(variable): at for at, variable in enumerate(self.live.weights)}
        return dict(sorted(weights.items(), key=lambda item: order.get(id(item[1]), len(order))))

    def _saveable(self, saveable: Any, path: str) -> None:
        self._visited.add(id(saveable))
        group = f"{path}vars"
        if hasattr(saveable, "save_own_variables"):
            self._groups[group] = {"name": saveable.name}
        if isinstance(saveable, keras.Optimizer):
            self.datasets |= {f"{group}/{at}": v for at, v in enumerate(saveable.variables)}
            if not any(path.startswith(f"{outer}/") for outer in self.optimizers):
                self.optimizers[path[:-1]] = saveable
        elif isinstance(saveable, keras.Layer):
            self.classes.add(snake_case(type(saveable).__name__))
            self._own(saveable, group)
        for key, child in saving_lib._walk_saveable(saveable):
            self._child(child, f"{path}{key}/", ())

    def _child(self, child: Any, path: str, within: tuple[int, ...]) -> None:
        if isinstance(child, KerasSaveable) and id(child) not in self._visited:
            self._saveable(child, path)
        elif isinstance(child, list | dict | tuple) and id(child) not in within:
            seen = Counter[str]()
            for member in child.values() if isinstance(child, dict) else child:
                if isinstance(member, KerasSaveable | list | dict | tuple):
                    is_list = not isinstance(member, KerasSaveable)
                    stem = "container" if is_list else snake_case(type(member).__name__)
                    name = f"{stem}_{seen[stem]}" if seen[stem] else stem
                    seen[stem] += 1
                    self._child(member, f"{path}{name}/", (*within, id(child)))

    def _own(self, layer: Any, group: str) -> None:
        own = distinct([*layer._trainable_variables, *layer._non_trainable_variables])
        stored: dict[str, Any] = {}
        layer.save_own_variables(stored)
        if getattr(layer, "lora_enabled", False) and stored:
            # Keras stores the sum of the base and the adapter, from which training can't go on.
            stored["0"] = getattr(layer, "_embeddings", getattr(layer, "_kernel", None))
        if not all(isinstance(value, keras.Variable) for value in stored.values()):
            # What it computes for the file can't be traced to its variables.
            self._is_as_keras_stores = False
            namer = Namer()
            stored = {namer.claim(variable.name): variable for variable in own}
        if stored and _overrides(layer, "load") and not _overrides(layer, "save"):
            self._deriving.append((layer, stored))  # As Normalization does its constants.
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.states:
            self.recurrent_states += keras.tree.flatten(layer.states)
        if hasattr(layer, "save_assets"):
            self.with_assets.append(layer.name)
        datasets = {f"{group}/{key}": variable for key, variable in stored.items()}
        self.datasets |= datasets
        self._siblings += [(variable, next(iter(datasets), "")) for variable in own]


def _overrides(layer: Any, verb: str) -> bool:
    method = f"{verb}_own_variables"
    return getattr(type(layer), method) is not getattr(keras.Layer, method)


def _config_of(model: Any) -> str | None:
    """None if Keras can't describe the model, which is no reason not to save its weights."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text, _ = saving_lib._serialize_model_as_json(model)
    except Exception:
        return None
    # Keras marks shared objects by their addresses, and equal runs must give equal bytes.
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<="shared_object_id": )\d+',
        lambda found: str(numbers.setdefault(found[0], len(numbers) + 1)),
        text,
    )
