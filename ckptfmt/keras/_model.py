"""A live model, laid out as Keras would save it, so that the file reader can name its weights."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras

# Keras has no public way to tell where a layer goes in its file.
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable

from ckptfmt._frameworks.keras import layout as _layout
from ckptfmt._frameworks.keras.layer_classes import snake_case
from ckptfmt._frameworks.keras.model import ModelVariables, read_model
from ckptfmt._model.errors import UsageError
from ckptfmt._model.flat import Namer
from ckptfmt.keras._variables import distinct, lazy, read


class LiveModel:
    """A model or a layer, with the names and the places that its variables have in a Keras file.

    Attributes:
        live: the model.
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
        for method in ("state_sync", "jax_state_sync"):
            if hasattr(model, method):
                getattr(model, method)()
                break
        self.live = model
        self.optimizers: dict[str, Any] = {}
        self.datasets: dict[str, Any] = {}
        self.classes: set[str] = set()
        self.with_assets: list[str] = []
        self.recurrent_states: list[Any] = []
        # The layers that compute something from their variables on loading, with those variables.
        self._deriving: list[tuple[Any, dict[str, Any]]] = []
        # The file's groups of variables, each with its attributes.
        self._groups: dict[str, dict[str, str]] = {}
        self._visited: set[int] = set()
        # Each variable with a dataset of its layer, to name it by if Keras doesn't store it.
        self._siblings: list[tuple[Any, str]] = []
        self._is_as_keras_stores = True
        self._config = _config_of(model)
        self._visit(model, "")
        variables = read_model(self._file_tree(), json.loads(self._config or "null"))
        self.kinds, self.layers = variables.kinds, variables.layers
        self.weights = self._name_weights(variables)

    def layout(self, places: dict[int, _layout.Place]) -> dict[str, Any]:
        """Return the origin's layout. `places` is keyed by the id() of each variable.

        It names a container only if a Keras file can be written from the variables alone.
        """
        datasets = {}
        for path, variable in self.datasets.items():
            if id(variable) in places:
                tensor = lazy(variable)
                datasets[path] = (places[id(variable)], tensor.dtype.value, tensor.shape)
        layout = {"config": self._config, "layers": self.layers, "places": datasets}
        if not self._is_as_keras_stores or self.with_assets:
            return layout
        filled = {path.rpartition("/")[0] for path in datasets}
        return layout | {
            "container": _layout.ARCHIVE if self._config else _layout.WEIGHTS,
            "metadata": json.dumps({"keras_version": keras.__version__}),
            "groups": [group for group in self._groups if group not in filled],
            "attributes": self._groups,
        }

    def refresh(self, *, has_new_settings: bool) -> None:
        """Renew what was derived or traced from the old values, after the variables were set."""
        for layer, stored in self._deriving:
            layer.load_own_variables({key: read(variable) for key, variable in stored.items()})
        if not self._deriving and not has_new_settings:
            return
        for stage in ("train", "test", "predict"):
            if getattr(self.live, f"{stage}_function", None) is not None:
                getattr(self.live, f"make_{stage}_function")(force=True)

    def _file_tree(self) -> _layout.FileTree:
        """Return the model's file without its optimizers, which the reader could only guess at."""
        optimizers = tuple(f"{path}/" for path in self.optimizers)
        return _layout.FileTree(
            tensors={
                path: lazy(variable)
                for path, variable in self.datasets.items()
                if not path.startswith(optimizers)
            },
            groups=[group for group in self._groups if not group.startswith(optimizers)],
            attributes=self._groups,
        )

    def _name_weights(self, variables: ModelVariables) -> dict[str, Any]:
        """Return every weight by name: as the reader has it, or else after its layer."""
        names = {path: place[1] for path, place in variables.places.items() if place[0] == "weight"}
        weights = {name: self.datasets[path] for path, name in names.items()}
        seen, namer = set(map(id, weights.values())), Namer(weights)
        without_siblings = [(variable, "") for variable in self.live.weights]
        for variable, sibling in [*self._siblings, *without_siblings]:
            if id(variable) not in seen:
                seen.add(id(variable))
                layer, slash, _ = names.get(sibling, variable.path).rpartition("/")
                weights[namer.claim(f"{layer}{slash}{variable.name}")] = variable
        # The file of a subclassed model has lost this order.
        order = {id(variable): index for index, variable in enumerate(self.live.weights)}
        return dict(sorted(weights.items(), key=lambda item: order.get(id(item[1]), len(order))))

    def _visit(self, saveable: Any, path: str) -> None:
        """Add an object and all within it, under the paths that `model.save` would give them."""
        self._visited.add(id(saveable))
        group = f"{path}vars"
        if hasattr(saveable, "save_own_variables"):
            self._groups[group] = {"name": saveable.name}
        if isinstance(saveable, keras.Optimizer):
            for index, variable in enumerate(saveable.variables):
                self.datasets[f"{group}/{index}"] = variable
            if not any(path.startswith(f"{outer}/") for outer in self.optimizers):
                self.optimizers[path[:-1]] = saveable
        elif isinstance(saveable, keras.Layer):
            self.classes.add(snake_case(type(saveable).__name__))
            self._add_layer(saveable, group)
        for key, child in saving_lib._walk_saveable(saveable):
            self._visit_attribute(child, f"{path}{key}/", ())

    def _visit_attribute(self, child: Any, path: str, within: tuple[int, ...]) -> None:
        """Add an object, or a container's. `within` has the id() of each container around it."""
        if isinstance(child, KerasSaveable) and id(child) not in self._visited:
            self._visit(child, path)
        elif isinstance(child, list | dict | tuple) and id(child) not in within:
            for name, member in _named_members(child):
                self._visit_attribute(member, f"{path}{name}/", (*within, id(child)))

    def _add_layer(self, layer: Any, group: str) -> None:
        """Add the variables of a layer itself, without those of the layers within it."""
        variables = distinct([*layer._trainable_variables, *layer._non_trainable_variables])
        stored: dict[str, Any] = {}
        layer.save_own_variables(stored)
        if getattr(layer, "lora_enabled", False) and stored:
            # Keras stores the sum of the base and the adapter, from which training can't go on.
            stored["0"] = getattr(layer, "_embeddings", getattr(layer, "_kernel", None))
        if not all(isinstance(value, keras.Variable) for value in stored.values()):
            # What it computes for the file can't be traced to its variables.
            self._is_as_keras_stores = False
            namer = Namer()
            stored = {namer.claim(variable.name): variable for variable in variables}
        if stored and _derives_on_loading(layer):
            self._deriving.append((layer, stored))  # As Normalization does its constants.
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.states:
            self.recurrent_states += keras.tree.flatten(layer.states)
        if hasattr(layer, "save_assets"):
            self.with_assets.append(layer.name)
        datasets = {f"{group}/{key}": variable for key, variable in stored.items()}
        self.datasets |= datasets
        sibling = next(iter(datasets), "")
        self._siblings += [(variable, sibling) for variable in variables]


def _named_members(container: Any) -> Iterator[tuple[str, Any]]:
    """Yield the members that Keras saves, with its names for them: "dense", "dense_1" and so on."""
    counts = Counter[str]()
    members = container.values() if isinstance(container, dict) else container
    for member in members:
        if isinstance(member, KerasSaveable):
            stem = snake_case(type(member).__name__)
        elif isinstance(member, list | dict | tuple):
            stem = "container"
        else:
            continue
        yield (f"{stem}_{counts[stem]}" if counts[stem] else stem), member
        counts[stem] += 1


def _derives_on_loading(layer: Any) -> bool:
    """Tell whether a layer saves its variables in the usual way, and does more on loading them."""
    cls = type(layer)
    saves_as_usual = cls.save_own_variables is keras.Layer.save_own_variables
    return saves_as_usual and cls.load_own_variables is not keras.Layer.load_own_variables


def _config_of(model: Any) -> str | None:
    """Return a model's config as JSON; None if Keras can't make one, which stops no save."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text, _ = saving_lib._serialize_model_as_json(model)
    except Exception:
        return None
    # Keras marks shared objects by their addresses, and equal runs must give equal bytes.
    numbers: dict[str, int] = {}
    return re.sub(
        r'(?<="shared_object_id": )\d+',
        lambda address: str(numbers.setdefault(address[0], len(numbers) + 1)),
        text,
    )
