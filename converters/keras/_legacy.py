"""Reading the legacy HDF5 file: that of Keras 2, which Keras 3 also still writes."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from ckptfmt._frameworks.keras import algorithms, layer_classes
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, PRODUCT
from ckptfmt._frameworks.keras.layout import LEGACY, NAME, TEXTS, VARIABLES, part_of, unwrapped
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._frameworks.keras.parameter_order import Unit, owners
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Binding, Group, Optimizer, position_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import Source
from ckptfmt.converters.hdf5.contents import Contents

_MODEL, _OPTIMIZER, _TOP_LEVEL = "model_weights", "optimizer_weights", "top_level_model_weights"
_COUNTER = re.compile(r"(^|/)iter(ations?)?(_\d+)?$")
_PRODUCT = re.compile(r"(?i)(^|/)(momentum_cache|m_schedule|variable)(_\d+)?$")

# Before tf.keras named its slots, each kind came in a block of its own.
_ANONYMOUS = {
    "sgd": ("momentum",),
    "rmsprop": ("rms",),
    "adagrad": ("accumulator",),
    "adadelta": ("accum_grad", "accum_var"),
    **dict.fromkeys(("adam", "adamax", "nadam"), ("m", "v")),
}

Slots = dict[str, dict[str, Tensor]]


def weights_group(contents: Contents) -> str | None:
    """Where the layers are, in a whole model or in a file of weights; None in any other file."""
    for group in (_MODEL, "/"):
        if {"layer_names", "layer_names0"} & contents.attributes.get(group, {}).keys():
            return group
    return None


class LegacyReader:
    def __init__(self, source: Source, contents: Contents) -> None:
        self._source, self._contents = source, contents
        self._root = contents.attributes.get("/", {})
        self._unread = dict(contents.tensors)
        self._weights: dict[str, Tensor] = {}
        self._kinds: dict[str, str] = {}
        self._layers: dict[str, Any] = {}
        self._units: list[Unit] = []
        # Our name for a weight → the file's, which need not be unique.
        self._spelled: dict[str, str] = {}

    def read(self, group: str) -> Checkpoint:
        config = _text(self._root.get("model_config", "null"))
        self._read_layers(group, json.loads(config))
        training = json.loads(_text(self._root.get("training_config", "null")))
        optimizer = self._optimizer(unwrapped(part_of(training, "optimizer_config")))
        trained = [p for p in optimizer.slots if p in self._weights] if optimizer else []
        state = {
            "training_config": training,
            VARIABLES: self._unread,
            TEXTS: self._contents.others,
        }
        self._source.left_out.append("the legacy Keras layout (it is only read)")
        layout = {"container": LEGACY, "config": config, "layers": self._layers}
        return Checkpoint(
            weights=self._weights,
            kinds=self._kinds | dict.fromkeys(trained, "parameter"),
            optimizers={"main": optimizer} if optimizer else {},
            step=optimizer.step if optimizer else None,
            state={key: value for key, value in state.items() if value},
            origin=Origin(NAME, layout),
        )

    def _listed(self, group: str, attribute: str) -> list[str]:
        """A list that is too long for one attribute is split over numbered ones."""
        own = self._contents.attributes.get(group, {})
        pieces = [own[attribute]] if attribute in own else []
        for number in count():
            if f"{attribute}{number}" not in own:
                break
            pieces.append(own[f"{attribute}{number}"])
        return [_text(name) for piece in pieces for name in np.asarray(piece).ravel().tolist()]

    def _variables(self, group: str) -> Iterator[tuple[str, Tensor]]:
        for name in self._listed(group, "weight_names"):
            path = "/".join(filter(None, f"{group}/{name}".split("/")))
            if path in self._contents.tensors:
                self._unread.pop(path, None)
                yield name.removesuffix(":0"), self._contents.tensors[path]
            elif path not in self._contents.others:
                raise InvalidFileError(f"group {group!r} lists {name!r}, which it doesn't hold")

    def _read_layers(self, group: str, config: Any) -> None:
        entries, namer = dict(_entries(config)), Namer()
        for layer in dict.fromkeys([*self._listed(group, "layer_names"), _TOP_LEVEL]):
            for spelled, tensor in self._variables(f"{group}/{layer}".lstrip("/")):
                name = namer.claim(_weight_name(layer, spelled))
                self._weights[name], self._spelled[name] = tensor, spelled
                path, _, variable = name.rpartition("/")
                own = entries.get(path, {})
                self._layers |= {path: own.get("class_name")} if path else {}
                if layer in entries:
                    self._layers[layer] = entries[layer].get("class_name")
                if variable in layer_classes.BUFFERS:
                    self._kinds[name] = "buffer"
                    continue
                trainable = None
                if any(variable == v.name for vs in layer_classes.VARIABLES.values() for v in vs):
                    self._kinds[name] = "parameter"
                    trainable = part_of(own, "config").get("trainable")
                if part_of(entries.get(layer), "config").get("trainable") is False:
                    trainable = False
                self._units.append(Unit((name,), (tensor.shape,), trainable))

    def _optimizer(self, entry: dict[str, Any]) -> Optimizer | None:
        variables = list(self._variables(_OPTIMIZER))
        if not variables:
            return None
        algorithm = algorithms.algorithm_of(entry)
        settings = {key: value for key, value in part_of(entry, "config").items() if key != "name"}
        slots, rest = self._named_slots(variables)
        binding: Binding = "recorded"
        if any(tensor.ndim for _, tensor in rest):
            start = next(at for at, (_, tensor) in enumerate(variables) if tensor.ndim)
            rest = variables[:start]
            slots, binding = self._anonymous_slots(algorithm, settings, variables[start:], rest)
        shared: dict[str, Any] = dict(rest)
        # A LossScaleOptimizer's counter comes before the one that counts updates.
        counters = [name for name in shared if _COUNTER.search(name)]
        if not counters and rest and binding != "recorded":
            counters = [rest[0][0]]
            self._source.note(
                f"the optimizer's first variable, {rest[0][0]!r}, is taken as its step"
            )
        step = as_counter(shared[counters[-1]]) if counters else None
        if step is not None:
            del shared[counters[-1]]
            if batches := as_counter(settings.get(ACCUMULATION)):
                step, shared[PENDING_BATCHES] = divmod(step, batches)
        if rates := [name for name in shared if name.endswith(f"/{RATE}")]:
            shared[RATE] = shared.pop(rates[-1])  # Its prefix is numbered by the process.
        products = [name for name in shared if _PRODUCT.search(name)]
        if algorithm == "nadam" and slots and len(products) == 1:
            product = shared.pop(products[0])
            slots = {parameter: {**own, PRODUCT: product} for parameter, own in slots.items()}
        return Optimizer(
            algorithm=algorithm,
            variant=algorithms.variant(algorithm),
            groups=[Group(list(slots), settings)],
            step=step,
            slots=slots,
            roles=algorithms.roles(algorithm, (slot for own in slots.values() for slot in own)),
            shared=shared,
            binding=binding,
        )

    def _named_slots(
        self, variables: list[tuple[str, Tensor]]
    ) -> tuple[Slots, list[tuple[str, Tensor]]]:
        """The slots whose names tell their weight, and the variables that are left."""
        pairs = {(s, n) for n, own in self._spelled.items() for s in (own, own.replace("/", "_"))}
        uses = Counter(spelled for spelled, _ in pairs)
        by_spelling = {spelled: name for spelled, name in pairs if uses[spelled] == 1}
        slots: Slots = {}
        rest = []
        for name, tensor in variables:
            splits = (split for split in _splits(name) if split[0] in uses)
            spelled, slot = max(splits, key=lambda split: len(split[0]), default=("", ""))
            weight = by_spelling.get(spelled)
            is_new = slot not in slots.get(weight or "", {})
            if weight and is_new and self._weights[weight].shape == tensor.shape:
                slots.setdefault(weight, {})[slot] = tensor
            else:
                rest.append((name, tensor))
        return slots, rest

    def _anonymous_slots(
        self,
        algorithm: str | None,
        settings: dict[str, Any],
        variables: list[tuple[str, Tensor]],
        rest: list[tuple[str, Tensor]],
    ) -> tuple[Slots, Binding]:
        """Bind by order. Variables that turn out to be no slots are added to `rest`."""
        kinds = (*_ANONYMOUS.get(algorithm or "", ()), *["vhat"] * bool(settings.get("amsgrad")))
        third = len(variables) // 3
        # Without AMSGrad, Adam had a third block of one-element placeholders.
        if settings.get("amsgrad") is False and all(t.shape == (1,) for _, t in variables[-third:]):
            rest += variables[-third:]
            variables = variables[:-third]
        # Later optimizers, which have this setting, interleave their slots, and name them.
        is_in_blocks = "use_ema" not in settings and not settings.get("centered")
        shapes = [tensor.shape for _, tensor in variables]
        found = algorithms.arrange([(kind,) for kind in kinds], shapes) if is_in_blocks else None
        names = found and self._owners(found.shapes)
        if not names:
            self._source.note(
                "the optimizer is unbound, since its slots fit the weights in no one way"
            )
        slots: Slots = {}
        places = found.slots if found else [(at, "variable") for at in range(len(variables))]
        for (at, slot), (_, tensor) in zip(places, variables, strict=True):
            slots.setdefault(names[at] if names else position_name(at), {})[slot] = tensor
        return slots, "inferred" if names else "unbound"

    def _owners(self, shapes: list[tuple[int, ...]]) -> list[str] | None:
        orders = [self._units]
        # Early releases sorted the parameters by name.
        if re.match(r"[01]\.|2\.0\.", _text(self._root.get("keras_version", "0."))):
            orders.append(sorted(self._units, key=lambda u: self._spelled[u.names[0]] + ":0"))
        found = {tuple(owners(shapes, [order], as_configured=True) or ()) for order in orders}
        found.discard(())
        return list(found.pop()) if len(found) == 1 else None


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _entries(model: Any, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The class and config of each layer, by path. An early Sequential's config is a bare list."""
    config = part_of(model).get("config")
    listed = config if isinstance(config, list) else part_of(config).get("layers")
    for entry in map(part_of, listed if isinstance(listed, list) else ()):
        path = f"{prefix}{part_of(entry, 'config').get('name')}"
        yield path, entry
        yield from _entries(entry, f"{path}/")


def _weight_name(layer: str, spelled: str) -> str:
    """A variable's name may have scopes before its layer's, or a number after it."""
    *scopes, variable = spelled.split("/")
    if layer == _TOP_LEVEL:
        return spelled
    if layer in scopes:
        scopes = scopes[scopes.index(layer) + 1 :]
    elif spelled.startswith(f"{layer}/"):
        return spelled
    elif scopes and layer_classes.numbered(scopes[0])[0] == layer:
        scopes = scopes[1:]
    return "/".join((layer, *scopes, variable))


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read a slot's name as a weight's and the slot's own."""
    parts = name.split("/")
    for start in range(1, len(parts)):
        yield "/".join(parts[start:-1]), parts[-1]  # Adam/dense/kernel/m
        yield "/".join(parts[start:]), parts[start - 1]  # Adam/m/dense/kernel
    words = parts[-1].split("_")
    for end in range(max(1, len(words) - 3), len(words)):
        yield "_".join(words[:end]), "_".join(words[end:])  # adam/dense_kernel_momentum
