"""The live objects of a Keras training run, sorted by what they are, and seen as a checkpoint."""

from collections.abc import Mapping
from typing import Any

import keras

from ckptfmt._frameworks.keras import layout
from ckptfmt._live.arguments import named_optimizers
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.errors import UsageError
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor
from ckptfmt.keras._model import LiveModel
from ckptfmt.keras._optimizers import LiveOptimizer, parameters_of
from ckptfmt.keras._variables import distinct, lazy


class Run:
    """The models, optimizers and other objects that were passed to Keras's `save` or `restore`.

    Attributes:
        models: the prefix of its weights' names → the model.
        weights: name → variable.
        optimizers: name → Keras's optimizer.
        objects: all else that was passed by keyword.
    """

    def __init__(self, model: Any, optimizer: Any, objects: Mapping[str, Any]) -> None:
        self.models: dict[str, LiveModel] = {}
        self.weights: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        if isinstance(model, keras.Layer):
            self._add_model("", model)
        elif isinstance(model, Mapping) and all(isinstance(m, keras.Layer) for m in model.values()):
            for key, member in model.items():
                self._add_model(f"{key}/", member)
        else:
            raise UsageError(f"the model must be a Keras one or a dict of them, not {type(model)}")
        optimizers = (
            self._held_optimizers() if optimizer is None else _checked_optimizers(optimizer)
        )
        for key, value in objects.items():
            if isinstance(value, keras.Layer):
                self._add_model(f"{key}/", value)
            elif isinstance(value, keras.Variable) and value.trainable:
                self._add_weight(key, value)
            elif not isinstance(value, keras.Optimizer):
                self.objects[key] = value
            elif optimizers.setdefault(key, value) is not value:
                raise UsageError(f"the keyword {key!r} is also the name of an optimizer")
        self.optimizers = {name: optimizers[name] for name in _first_names(optimizers).values()}
        if len(self.optimizers) == 1:
            self.optimizers = {"main": next(iter(self.optimizers.values()))}
        self._add_unnamed_weights()

    def _add_model(self, prefix: str, model: Any) -> None:
        if prefix in self.models:
            raise UsageError(f"the keyword {prefix[:-1]!r} is also the name of a model")
        self.models[prefix] = LiveModel(model)
        for name, variable in self.models[prefix].weights.items():
            self._add_weight(prefix + name, variable)

    def _add_weight(self, name: str, variable: Any) -> None:
        if self.weights.setdefault(name, variable) is not variable:
            raise UsageError(f"two weights would be named {name!r}; choose another keyword")

    def _held_optimizers(self) -> dict[str, Any]:
        """Return the models' optimizers. A compiled one goes by the name of its model."""
        optimizers = {}
        for prefix, model in self.models.items():
            for path, optimizer in model.optimizers.items():
                if path == "optimizer":
                    optimizers[prefix.removesuffix("/") or "main"] = optimizer
                else:
                    optimizers[prefix + path] = optimizer
        return optimizers

    def _add_unnamed_weights(self) -> None:
        """Add the variables that an optimizer trains and that are in no model, by position."""
        known = set(map(id, self.weights.values()))
        trained = distinct(
            variable
            for optimizer in self.optimizers.values()
            for variable in parameters_of(optimizer)
        )
        unnamed = [variable for variable in trained if id(variable) not in known]
        namer = Namer(set(self.weights))
        for number, variable in enumerate(unnamed):
            self._add_weight(namer.claim(f"unnamed/{number}"), variable)

    def open_optimizers(self) -> dict[str, LiveOptimizer]:
        """Return the optimizers with the variables that they have now."""
        names = _first_names(self.weights)
        return {name: LiveOptimizer(name, live, names) for name, live in self.optimizers.items()}

    def checkpoint(self, optimizers: Mapping[str, LiveOptimizer]) -> Checkpoint:
        """Return the weights and these optimizers, as views of the live variables."""
        tied: dict[int, Tensor] = {}
        weights = {
            name: tied.setdefault(id(variable), lazy(variable))
            for name, variable in self.weights.items()
        }
        kinds: dict[str, str] = {}
        for prefix, model in self.models.items():
            kinds |= {prefix + name: kind for name, kind in model.kinds.items()}
        for optimizer in optimizers.values():
            kinds |= dict.fromkeys(optimizer.parameters, "parameter")
        steps = [optimizer.view.step for optimizer in optimizers.values()]
        if any(steps):  # A GAN is compiled with an optimizer that it never uses.
            steps = [step for step in steps if step]
        return Checkpoint(
            weights=weights,
            kinds=kinds,
            optimizers={name: optimizer.view for name, optimizer in optimizers.items()},
            step=shared_counter(steps),
            origin=Origin(layout.NAME, self._layout(optimizers)),
        )

    def _layout(self, optimizers: Mapping[str, LiveOptimizer]) -> dict[str, Any]:
        """Return the origin's layout, as the reader of a Keras file would make it."""
        places: dict[int, layout.Place] = {
            key: ("weight", name) for key, name in _first_names(self.weights).items()
        }
        for optimizer in optimizers.values():
            places |= optimizer.places
        layers = {
            prefix + path: cls
            for prefix, model in self.models.items()
            for path, cls in model.layers.items()
        }
        if list(self.models) == [""]:
            return {**self.models[""].layout(places), "layers": layers}
        # Several models fit no Keras file, but their places still tell which layer is which.
        joined = {
            prefix + path: place
            for prefix, model in self.models.items()
            for path, place in model.layout(places)["places"].items()
        }
        return {"config": None, "layers": layers, "places": joined}


def _first_names(named: Mapping[str, Any]) -> dict[int, str]:
    """Return the first name of each object, by its id()."""
    names: dict[int, str] = {}
    for name, value in named.items():
        names.setdefault(id(value), name)
    return names


def _checked_optimizers(given: Any) -> dict[str, Any]:
    optimizers = named_optimizers(given)
    for optimizer in optimizers.values():
        if not isinstance(optimizer, keras.Optimizer):
            raise UsageError(f"a {type(optimizer).__name__} is no Keras optimizer")
    return optimizers
