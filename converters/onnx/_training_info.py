"""The optimizers of the standard's training graphs, out of a model and back into it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from ckptfmt._model import variant
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.file_names import FILE_NAMES, file_names
from ckptfmt._model.flat import Namer, slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor, filled, same_bits
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt.converters.onnx import _optimizer_nodes as nodes
from ckptfmt.converters.onnx._document import Document, Draft
from ckptfmt.converters.onnx.popart import names as popart_names

_FRAMEWORK = "onnx"
# The slot of a variable that training updates, but not by a node that we know.
_VARIABLE = "variable"


@dataclass(frozen=True)
class _Counter:
    """The initializer `name`, which holds the completed updates plus `offset`."""

    name: str
    offset: int


@dataclass
class _Updater:
    """The nodes of one algorithm in one graph, which make one optimizer.

    Attributes:
        slots: parameter → slot → the name of its initializer.
    """

    algorithm: str | None
    nodes: list[NodeProto] = field(default_factory=list)
    slots: dict[str, dict[str, str]] = field(default_factory=dict)


class TrainingInfo:
    """A model's optimizer nodes, and the initializers that hold their state.

    Nodes count in the main graph too, where the reference runtime executes them.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        model = document.model
        graphs = [model.graph, *(info.algorithm for info in model.training_info)]
        self._initializers = {
            proto.name: proto
            for graph in reversed(graphs)  # Of two with one name, the earlier graph's holds.
            for proto in graph.initializer
            if proto.data_type != TensorProto.STRING
        }
        self._producers = {
            output: node for graph in graphs for node in graph.node for output in node.output
        }
        self._updated_names = dict.fromkeys(
            binding.key for info in model.training_info for binding in info.update_binding
        )
        self._tensors: dict[str, Tensor] = {}

        updaters = [updater for graph in graphs for updater in self._updaters_in(graph)]
        self._state_names = {name for updater in updaters for name in self._state_of(updater)}
        in_main_graph = {proto.name for proto in model.graph.initializer}
        # A weight of the loss, say, is a weight although inference has no use for it.
        self._training_only_weights = [
            name
            for updater in updaters
            for name in updater.slots
            if name in self._initializers and name not in in_main_graph
        ]
        known = {*self._state_names, *in_main_graph, *self._training_only_weights}
        for name in self._updated_names:
            if name in self._initializers and name not in known:
                if not updaters:
                    updaters.append(_Updater(algorithm=None))
                updaters[0].slots[name] = {_VARIABLE: name}
        self._updaters = self._by_name(updaters)

    def separate_optimizers(self, checkpoint: Checkpoint, assumed: Assumptions) -> Checkpoint:
        """Return a checkpoint of the graph's tensors with these optimizers' state moved to them."""
        if not self._updaters:
            return checkpoint
        weights = {
            name: tensor
            for name, tensor in checkpoint.weights.items()
            if name not in self._state_names
        }
        weights |= {name: self._tensor(name) for name in self._training_only_weights}
        optimizers = {}
        initializer_names = dict(file_names(checkpoint))
        for name, updater in self._updaters.items():
            optimizers[name] = self._read_optimizer(updater, assumed)
            for parameter, slots in updater.slots.items():
                for slot, initializer in slots.items():
                    initializer_names[slot_name(name, parameter, slot)] = initializer
        return replace(
            checkpoint,
            weights=weights,
            optimizers={**checkpoint.optimizers, **optimizers},
            step=shared_counter(optimizer.step for optimizer in optimizers.values()),
            origin=Origin(_FRAMEWORK, {FILE_NAMES: initializer_names}),
        )

    def put_optimizers(self, checkpoint: Checkpoint) -> None:
        """Put a checkpoint's optimizers where the model has these. The model must be a draft."""
        assert isinstance(self._document, Draft)
        new_tensors: dict[str, Tensor] = {}
        for name, value in self._initializer_values(checkpoint):
            old = self._tensor(name)
            tensor = value if isinstance(value, Tensor) else filled(old.dtype, old.shape, value)
            tensor = cast(tensor, old.dtype, name)
            if name in new_tensors and not same_bits(new_tensors[name], tensor):
                raise RefusedError(
                    f"the target has one {name!r} for parameters that differ in it in the source; "
                    f"{option('optimizer', 'ignore')} or {option('optimizer', 'fresh')} takes the "
                    "weights alone"
                )
            new_tensors[name] = tensor
        for name, tensor in new_tensors.items():
            if not same_bits(tensor, self._tensor(name)):
                self._document.fill(self._initializers[name], tensor)
        for name, updater in self._updaters.items():
            for node in updater.nodes:
                nodes.set_hyperparameters(node, _settings_for(node, checkpoint.optimizers[name]))

    def _updaters_in(self, graph: GraphProto) -> list[_Updater]:
        updaters: dict[str, _Updater] = {}
        for node in filter(nodes.is_optimizer, graph.node):
            inputs, algorithm = nodes.slot_inputs(node), nodes.algorithm_of(node)
            updater = updaters.setdefault(algorithm, _Updater(algorithm))
            updater.nodes.append(node)
            for weight, slots in inputs.items():
                updater.slots[weight] = {
                    slot: name for slot, name in slots.items() if name in self._initializers
                }
        return list(updaters.values())

    def _by_name(self, updaters: list[_Updater]) -> dict[str, _Updater]:
        """Name a lone optimizer "main", unless PopART's state has that name, and else by kind."""
        if not updaters:
            return {}
        has_popart_state = any(map(popart_names.is_state, self._document.tensors))
        namer = Namer([popart_names.OPTIMIZER_NAME] if has_popart_state else [])
        if len(updaters) == 1:
            return {namer.claim("main"): updaters[0]}
        return {namer.claim(updater.algorithm or ""): updater for updater in updaters}

    def _state_of(self, updater: _Updater) -> Iterator[str]:
        """Yield the names of the initializers with an optimizer's slots, rates and counters."""
        for slots in updater.slots.values():
            yield from slots.values()
        for node in updater.nodes:
            if self._learning_rate(node) is not None:
                yield node.input[nodes.RATE_INPUT]
            if (counter := self._counter(node)) is not None:
                yield counter.name

    def _read_optimizer(self, updater: _Updater, assumed: Assumptions) -> Optimizer:
        slots: dict[str, dict[str, Any]] = {
            parameter: {slot: self._tensor(name) for slot, name in initializers.items()}
            for parameter, initializers in updater.slots.items()
        }
        facts: dict[str, Any] = {variant.FRAMEWORK: _FRAMEWORK, variant.FIXED_SLOTS: True}
        roles, steps = {}, []
        for node in updater.nodes:
            operator = nodes.OPERATORS[node.op_type]
            facts |= operator.variant
            roles = dict(operator.slots)
            step = self._completed_updates(node)
            if operator.count_lead is not None:  # The update depends on the step.
                if step is None:
                    step = as_counter(assumed.number("step"))
                if step is None:
                    facts[variant.UNEXPLAINED] = ["step"]
                else:
                    for weight in nodes.slot_inputs(node):
                        slots[weight]["step"] = step
            steps.append(step)
        return Optimizer(
            algorithm=updater.algorithm,
            variant=facts,
            groups=self._groups(updater),
            step=shared_counter(steps),
            slots=slots,
            roles=roles,
        )

    def _groups(self, updater: _Updater) -> list[Group]:
        """Make one group of the nodes that have the same attributes and the same input R."""
        groups: dict[tuple[Any, ...], tuple[list[str], dict[str, Any]]] = {}
        for node in updater.nodes:
            settings = nodes.hyperparameters(node)
            if (rate := self._learning_rate(node)) is not None:
                settings = {"lr": rate, **settings}
            key = (node.input[nodes.RATE_INPUT], *settings.items())
            parameters, _ = groups.setdefault(key, ([], settings))
            parameters.extend(nodes.slot_inputs(node))
        return [Group(parameters, settings) for parameters, settings in groups.values()]

    def _initializer_values(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
        """Yield the tensor or number for each initializer, once for each parameter that uses it."""
        for name in self._training_only_weights:
            yield name, checkpoint.weights.get(name, self._tensor(name))
        for name, updater in self._updaters.items():
            optimizer = checkpoint.optimizers[name]
            for parameter, slots in updater.slots.items():
                for slot, initializer in slots.items():
                    yield initializer, optimizer.slots[parameter][slot]
            for node in updater.nodes:
                if self._learning_rate(node) is not None:
                    rate = _settings_for(node, optimizer)["lr"]
                    yield node.input[nodes.RATE_INPUT], float(np.asarray(rate))
                yield from self._counter_values(node, optimizer, checkpoint.step)

    def _counter_values(
        self, node: NodeProto, optimizer: Optimizer, checkpoint_step: int | None
    ) -> Iterator[tuple[str, Any]]:
        """Yield the value of a node's counter that each of its weights calls for."""
        counter = self._counter(node)
        if counter is None:
            return
        old_step = self._completed_updates(node)
        for weight in nodes.slot_inputs(node):
            step = as_counter(optimizer.slots.get(weight, {}).get("step", optimizer.step))
            if step is None:
                # torch's SGD doesn't count, but has a momentum only after an update.
                step = checkpoint_step or old_step or 1
            if step == old_step:
                yield counter.name, self._tensor(counter.name)
            else:
                yield counter.name, step + counter.offset

    def _learning_rate(self, node: NodeProto) -> float | None:
        """Return the learning rate, unless the caller feeds it in or the graph works it out."""
        name = node.input[nodes.RATE_INPUT]
        if name not in self._initializers:
            return None
        tensor = self._tensor(name)
        if tensor.size != 1 or tensor.dtype.kind != "float":
            return None
        return nodes.as_written(tensor.numpy().flat[0])

    def _counter(self, node: NodeProto) -> _Counter | None:
        """Return the initializer behind T, which a graph may raise before or after the update."""
        name, increment = node.input[nodes.COUNT_INPUT], 0
        producer = self._producers.get(name)
        if producer is not None and producer.op_type == "Add":
            counters = [operand for operand in producer.input if operand in self._updated_names]
            constants = [
                self._integer_constant(operand)
                for operand in producer.input
                if operand not in self._updated_names
            ]
            if len(counters) == len(constants) == 1 and constants[0] is not None:
                name, increment = counters[0], constants[0]
        if name not in self._initializers or as_counter(self._tensor(name)) is None:
            return None
        lead = nodes.OPERATORS[node.op_type].count_lead
        return _Counter(name, offset=0 if lead is None else lead - increment)

    def _completed_updates(self, node: NodeProto) -> int | None:
        counter = self._counter(node)
        if counter is None:
            return None
        count = as_counter(self._tensor(counter.name))
        assert count is not None
        # Adam also accepts a T of 0, as a first update without bias correction.
        return max(0, count - counter.offset)

    def _integer_constant(self, name: str) -> int | None:
        """Return the whole number that a Constant node or an initializer gives a value."""
        node = self._producers.get(name)
        if node is not None and node.op_type == "Constant" and node.attribute:
            attribute = node.attribute[0]
            if attribute.HasField("t"):
                return as_counter(self._document.reader.dense(attribute.t, name))
            return attribute.i if attribute.name == "value_int" else None
        return as_counter(self._tensor(name)) if name in self._initializers else None

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._document.reader.dense(self._initializers[name], name)
        return self._tensors[name]


def _settings_for(node: NodeProto, optimizer: Optimizer) -> dict[str, Any]:
    """Return the hyperparameters of the group that a node's weights are in."""
    weight = next(iter(nodes.slot_inputs(node)))
    groups = [group for group in optimizer.groups if weight in group.parameters]
    return dict(groups[-1].hyperparameters)
