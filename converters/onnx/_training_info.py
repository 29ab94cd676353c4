"""The optimizers of the standard's training graphs, out of a model and back into it."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.file_names import FILE_NAMES, file_names
from ckptfmt._model.flat import Namer, slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor, filled, same_bits
from ckptfmt._model.variant import FIXED_SLOTS, UNEXPLAINED
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt.converters.onnx import _optimizer_nodes as nodes
from ckptfmt.converters.onnx._document import Document

_FRAMEWORK = "onnx"
# The slot of a variable that training updates, but not by a node that we know.
_VARIABLE = "variable"


@dataclass(frozen=True)
class _Count:
    """The initializer `name` holds the completed updates plus `offset`."""

    name: str
    offset: int


@dataclass
class _Updater:
    """The nodes of one algorithm in one graph. `slots` has the initializers' names."""

    algorithm: str | None
    nodes: list[NodeProto] = field(default_factory=list)
    slots: dict[str, dict[str, str]] = field(default_factory=dict)


class TrainingInfo:
    """Optimizer nodes count in the main graph too, where the reference runtime executes them."""

    def __init__(self, document: Document, taken: Container[str]) -> None:
        """`taken` has the names of the model's other optimizers."""
        self._document, model = document, document.model
        graphs = [model.graph, *(info.algorithm for info in model.training_info)]
        self._protos = {
            proto.name: proto
            for graph in reversed(graphs)
            for proto in graph.initializer
            if proto.data_type != TensorProto.STRING
        }
        self._producers = {out: n for graph in graphs for n in graph.node for out in n.output}
        self._updated = {b.key: None for info in model.training_info for b in info.update_binding}
        self._tensors: dict[str, Tensor] = {}
        found: dict[tuple[int, str], _Updater] = {}
        for index, graph in enumerate(graphs):
            for node in filter(nodes.is_optimizer, graph.node):
                inputs, algorithm = nodes.slot_inputs(node), self._algorithm(node)
                updater = found.setdefault((index, algorithm), _Updater(algorithm))
                updater.nodes.append(node)
                for weight, own in inputs.items():
                    updater.slots[weight] = {s: n for s, n in own.items() if n in self._protos}
        updaters = list(found.values())
        self._own = {name for updater in updaters for name in self._initializers(updater)}
        # A weight of the loss, say, is a weight although inference has no use for it.
        trained = [n for updater in updaters for n in updater.slots if n in self._protos]
        main = {proto.name for proto in model.graph.initializer}
        self._private_weights = [name for name in trained if name not in main]
        known = {*self._own, *main, *trained}
        if variables := [n for n in self._updated if n in self._protos and n not in known]:
            updaters = updaters or [_Updater(None)]
            updaters[0].slots |= {name: {_VARIABLE: name} for name in variables}
        namer, is_lone = Namer(taken), len(updaters) == 1
        self._updaters = {
            namer.claim("main" if is_lone else u.algorithm or ""): u for u in updaters
        }

    def read(self, checkpoint: Checkpoint, assumed: Assumptions) -> Checkpoint:
        """`checkpoint` has all of the main graph's tensors as its weights."""
        if not self._updaters:
            return checkpoint
        weights = {n: tensor for n, tensor in checkpoint.weights.items() if n not in self._own}
        optimizers = {name: self._optimizer(own, assumed) for name, own in self._updaters.items()}
        names = {
            slot_name(name, parameter, slot): initializer
            for name, updater in self._updaters.items()
            for parameter, own in updater.slots.items()
            for slot, initializer in own.items()
        }
        return replace(
            checkpoint,
            weights=weights | {name: self._tensor(name) for name in self._private_weights},
            optimizers={**checkpoint.optimizers, **optimizers},
            step=shared_counter(optimizer.step for optimizer in optimizers.values()),
            origin=Origin(_FRAMEWORK, {FILE_NAMES: {**file_names(checkpoint), **names}}),
        )

    def write(self, checkpoint: Checkpoint) -> None:
        values: dict[str, Tensor] = {}

        def settle(name: str, value: Any) -> None:
            old = self._tensor(name)
            new = value if isinstance(value, Tensor) else filled(old.dtype, old.shape, value)
            new = cast(new, old.dtype, name)
            if name in values and not same_bits(values[name], new):
                raise RefusedError(
                    f"the target has one {name!r} for parameters that differ in it in the source; "
                    "--optimizer ignore or --optimizer fresh takes the weights alone"
                )
            values[name] = new

        for name in self._private_weights:
            settle(name, checkpoint.weights.get(name, self._tensor(name)))
        for name, updater in self._updaters.items():
            optimizer = checkpoint.optimizers[name]
            settings = {p: g.hyperparameters for g in optimizer.groups for p in g.parameters}
            for parameter, own in updater.slots.items():
                for slot, initializer in own.items():
                    settle(initializer, optimizer.slots[parameter][slot])
            for node in updater.nodes:
                weights = list(nodes.slot_inputs(node))
                nodes.set_hyperparameters(node, settings[weights[0]])
                if self._rate(node) is not None:
                    settle(node.input[0], float(np.asarray(settings[weights[0]]["lr"])))
                if count := self._count(node):
                    before = self._completed(node)
                    # torch's SGD doesn't count, but has a momentum only after an update.
                    usual = checkpoint.step or before or 1
                    for step in (_step(optimizer, weight, usual) for weight in weights):
                        held = self._tensor(count.name) if step == before else step + count.offset
                        settle(count.name, held)
        for name, value in values.items():
            if not same_bits(value, self._tensor(name)):
                self._document.fill(self._protos[name], value)

    def _optimizer(self, updater: _Updater, assumed: Assumptions) -> Optimizer:
        slots: dict[str, dict[str, Any]] = {
            parameter: {slot: self._tensor(name) for slot, name in own.items()}
            for parameter, own in updater.slots.items()
        }
        variant: dict[str, Any] = {"framework": _FRAMEWORK, FIXED_SLOTS: True}
        groups: dict[tuple[Any, ...], tuple[list[str], dict[str, Any]]] = {}
        roles, steps = {}, []
        for node in updater.nodes:
            operator, weights = nodes.OPERATORS[node.op_type], list(nodes.slot_inputs(node))
            variant |= operator.facts
            roles = dict(operator.slots)
            settings, rate = nodes.hyperparameters(node), self._rate(node)
            if rate is not None:
                settings = {"lr": rate, **settings}
            key = (node.input[0], *settings.items())
            groups.setdefault(key, ([], settings))[0].extend(weights)
            step = self._completed(node)
            if operator.lead is not None:
                step = as_counter(assumed.number("step")) if step is None else step
                if step is None:
                    variant[UNEXPLAINED] = ["step"]
                for weight in weights if step is not None else ():
                    slots[weight]["step"] = step
            steps.append(step)
        return Optimizer(
            algorithm=updater.algorithm,
            variant=variant,
            groups=[Group(*group) for group in groups.values()],
            step=shared_counter(steps),
            slots=slots,
            roles=roles,
        )

    def _algorithm(self, node: NodeProto) -> str:
        algorithm = nodes.OPERATORS[node.op_type].algorithm
        # No other framework shrinks the weights after the update.
        return algorithm + "_post_decay" * ("norm_coefficient_post" in nodes.hyperparameters(node))

    def _initializers(self, updater: _Updater) -> list[str]:
        return [
            *(name for own in updater.slots.values() for name in own.values()),
            *(node.input[0] for node in updater.nodes if self._rate(node) is not None),
            *(count.name for node in updater.nodes if (count := self._count(node))),
        ]

    def _rate(self, node: NodeProto) -> float | None:
        """The learning rate, unless the caller feeds it in or the graph works it out."""
        tensor = self._tensor(node.input[0]) if node.input[0] in self._protos else None
        if tensor is None or tensor.size != 1 or tensor.dtype.kind != "float":
            return None
        return nodes.as_written(tensor.numpy().flat[0])

    def _count(self, node: NodeProto) -> _Count | None:
        """The initializer behind T, which a graph may increase before or after the update."""
        name, added = node.input[1], 0
        if (producer := self._producers.get(name)) and producer.op_type == "Add":
            counters = [n for n in producer.input if n in self._updated]
            constants = [self._constant(n) for n in producer.input if n not in self._updated]
            if len(counters) == len(constants) == 1 and constants[0] is not None:
                name, added = counters[0], constants[0]
        if name not in self._protos or as_counter(self._tensor(name)) is None:
            return None
        lead = nodes.OPERATORS[node.op_type].lead
        return _Count(name, 0 if lead is None else lead - added)

    def _completed(self, node: NodeProto) -> int | None:
        count = self._count(node)
        if count is None:
            return None
        # Adam also accepts a T of 0, as a first update without bias correction.
        return max(0, (as_counter(self._tensor(count.name)) or 0) - count.offset)

    def _constant(self, name: str) -> int | None:
        node = self._producers.get(name)
        if node is not None and node.op_type == "Constant" and node.attribute:
            value = node.attribute[0]
            if value.HasField("t"):
                return as_counter(self._document.reader.dense(value.t, name))
            return value.i if value.name == "value_int" else None
        return as_counter(self._tensor(name)) if name in self._protos else None

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._document.reader.dense(self._protos[name], name)
        return self._tensors[name]


def _step(optimizer: Optimizer, parameter: str, usual: int) -> int:
    own = as_counter(optimizer.slots.get(parameter, {}).get("step", optimizer.step))
    return usual if own is None else own
