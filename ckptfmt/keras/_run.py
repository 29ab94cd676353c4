"""The live objects of a training run, sorted by what they are, and seen as a checkpoint."""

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
    """The arguments of `save` or `restore`.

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
        named = self._own_optimizers() if optimizer is None else _checked_optimizers(optimizer)
        for key, value in objects.items():
            if isinstance(value, keras.Layer):
                self._add_model(f"{key}/", value)
            elif isinstance(value, keras.Variable) and value.trainable:
                self._add_weight(key, value)
            elif not isinstance(value, keras.Optimizer):
                self.objects[key] = value
            elif named.setdefault(key, value) is not value:
                raise UsageError(f"the keyword {key!r} is also the name of an optimizer")
        names = {id(own): name for name, own in reversed(named.items())}
        self.optimizers = {name: own for name, own in named.items() if names[id(own)] == name}
        if len(self.optimizers) == 1:
            self.optimizers = {"main": next(iter(self.optimizers.values()))}
        self._add_unnamed()

    def _add_model(self, prefix: str, model: Any) -> None:
        if prefix in self.models:
            raise UsageError(f"the keyword {prefix[:-1]!r} is also the name of a model")
        self.models[prefix] = LiveModel(model)
        for name, variable in self.models[prefix].weights.items():
            self._add_weight(prefix + name, variable)

    def _add_weight(self, name: str, variable: Any) -> None:
        if self.weights.setdefault(name, variable) is not variable:
            raise UsageError(f"two weights would be named {name!r}; choose another keyword")

    def _own_optimizers(self) -> dict[str, Any]:
        return {
            (prefix[:-1] or "main") if path == "optimizer" else prefix + path: optimizer
            for prefix, model in self.models.items()
            for path, optimizer in model.optimizers.items()
        }

    def _add_unnamed(self) -> None:
        """An optimizer's variables that are in no model go by position."""
        known, namer = set(map(id, self.weights.values())), Namer(set(self.weights))
        trained = distinct(v for own in self.optimizers.values() for v in parameters_of(own))
        for number, variable in enumerate([v for v in trained if id(v) not in known]):
            self._add_weight(namer.claim(f"unnamed/{number}"), variable)

    def open_optimizers(self) -> dict[str, LiveOptimizer]:
        names = {id(variable): name for name, variable in reversed(self.weights.items())}
        return {name: LiveOptimizer(name, own, names) for name, own in self.optimizers.items()}

    def checkpoint(self, optimizers: Mapping[str, LiveOptimizer]) -> Checkpoint:
        """The weights and these optimizers, as views of the live variables."""
        tied: dict[int, Tensor] = {}
        kinds = {p + n: kind for p, own in self.models.items() for n, kind in own.kinds.items()}
        trained = [name for own in optimizers.values() for name in own.parameters]
        # A GAN is compiled with an optimizer that it never uses.
        in_use = [own for own in optimizers.values() if own.view.step]
        return Checkpoint(
            weights={n: tied.setdefault(id(v), lazy(v)) for n, v in self.weights.items()},
            kinds=kinds | dict.fromkeys(trained, "parameter"),
            optimizers={name: own.view for name, own in optimizers.items()},
            step=shared_counter(own.view.step for own in in_use or optimizers.values()),
            origin=Origin(layout.NAME, self._layout(optimizers)),
        )

    def _layout(self, optimizers: Mapping[str, LiveOptimizer]) -> dict[str, Any]:
        places: dict[int, tuple[str, ...]] = {
            id(variable): ("weight", name) for name, variable in reversed(self.weights.items())
        }
        for optimizer in optimizers.values():
            places |= optimizer.places
        layers = {p + path: cls for p, m in self.models.items() for path, cls in m.layers.items()}
        if list(self.models) == [""]:
            return {**self.models[""].layout(places), "layers": layers}
        # Several models fit no Keras file, but their places still tell which layer is which.
        joined = {
            prefix + path: place
            for prefix, model in self.models.items()
            for path, place in model.layout(places)["places"].items()
        }
        return {"config": None, "layers": layers, "places": joined}


def _checked_optimizers(given: Any) -> dict[str, Any]:
    named = named_optimizers(given)
    for optimizer in named.values():
        if not isinstance(optimizer, keras.Optimizer):
            raise UsageError(f"a {type(optimizer).__name__} is no Keras optimizer")
    return named
