"""From a tree to a Checkpoint, whose origin is the tree's skeleton.

The skeleton has the tree's containers, empty ones too, and a tuple for each value that says
where in the checkpoint it went. It is the only record of the structure of an optax chain.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._frameworks.flax.chains import Chain, find_chains
from ckptfmt._frameworks.flax.optimizers import OptimizerReader, TreeSource
from ckptfmt._frameworks.flax.paths import (
    Reference,
    children,
    count_in,
    holders,
    is_branch,
    is_under,
    joined,
    node_at,
    shared_length,
    storage_of,
    tensors,
    unboxed,
)
from ckptfmt._frameworks.flax.weights import EPOCHS, STEPS, Weights
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.errors import UnsupportedError, quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text, rebuild
from ckptfmt._model.variant import FIXED_SLOTS

SKELETON = "skeleton"


def to_checkpoint(
    tree: Any,
    source: TreeSource,
    format: str,
    layout: dict[str, Any],
    *,
    none_is_empty: bool = False,
) -> Checkpoint:
    """`none_is_empty` if the container stores optax's empty states as None."""
    if not is_branch(tree) and not isinstance(tree, Tensor):
        raise UnsupportedError("it holds a single value, and no tree of arrays")
    tree = rebuild(tree, ())
    chains = list(find_chains(tree))
    weights = Weights(tree, chains)
    reader = _Reader(tree, chains, weights, none_is_empty)
    optimizers = reader.optimizers(source)
    step, epoch = reader.counter("step", STEPS), reader.counter("epoch", EPOCHS)
    reader.claim_own_steps(optimizers)
    if not reader.counters(STEPS):
        step = implied_step(optimizers)
    elif any(path[-1] == "gradient_step" for chain in chains for path in chain.counts):
        source.note("under MultiSteps the step counts batches, and the optimizer's counts updates")
    skeleton, state = reader.divide()
    if kept := [path_text(path) for path, tensor in tensors(state).items() if _is_heavy(tensor)]:
        source.note(f"arrays that belong to no model or optimizer are state: {quote_names(kept)}")
    return Checkpoint(
        weights={name: weights.arrays[path] for path, name in weights.names.items()},
        kinds={name: weights.kinds[p] for p, name in weights.names.items() if p in weights.kinds},
        optimizers=optimizers,
        step=step,
        epoch=epoch,
        state=state,
        origin=Origin(format, {SKELETON: skeleton, **layout}),
    )


def implied_step(optimizers: Mapping[str, Optimizer]) -> int | None:
    return shared_counter(own.step for own in optimizers.values() if own.step is not None)


def _is_heavy(tensor: Tensor) -> bool:
    """Whether it could be a weight."""
    return tensor.ndim > 0 and tensor.dtype.inexact


@dataclass
class _Reader:
    tree: Any
    chains: Sequence[Chain]
    weights: Weights
    none_is_empty: bool
    references: dict[Path, Reference] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for path, name in self.weights.names.items():
            self._refer(path, ("weight", name))

    def _refer(self, path: Path, reference: Reference) -> None:
        self.references[unboxed(path, node_at(self.tree, path))[0]] = reference

    def optimizers(self, source: TreeSource) -> dict[str, Optimizer]:
        found, namer = {}, Namer()
        roots = [chain.root for chain in self.chains]
        common = min((shared_length(roots[0], root) for root in roots), default=0)
        for chain in self.chains:
            own = joined(chain.root[common:]).removesuffix("opt_state").rstrip("._")
            name = namer.claim(own or "main")
            found[name] = OptimizerReader(name, chain, self.weights, self.references).read(source)
        for root, model in self.weights.averages.items():
            name, slots = namer.claim(str(root[-1])), {}
            for path, tensor in tensors(node_at(self.tree, root)).items():
                if parameter := self.weights.names.get(model + path):
                    slots[parameter] = {"average": tensor}
                    self._refer(root + path, ("slot", name, parameter, "average"))
            found[name] = Optimizer(
                algorithm=AVERAGING,
                variant={FIXED_SLOTS: True},
                slots=slots,
                roles={"average": Role.AVERAGE.value},
            )
        return found

    def counters(self, keys: Sequence[str]) -> dict[Path, Any]:
        """Those on the way to a model or an optimizer. One among the settings is not the run's."""
        roots = [chain.root for chain in self.chains]
        found = {}
        for holder in holders([*roots, *self.weights.names]):
            inner = children(node_at(self.tree, holder))
            for path in ((*holder, key) for key in keys if count_in(inner.get(key)) is not None):
                if path not in self.weights.names and not is_under(path, roots):
                    found[path] = unboxed(path, inner[path[-1]])[1]
        return found

    def counter(self, part: str, keys: Sequence[str]) -> int | None:
        found = self.counters(keys)
        depth = min(map(len, found), default=0)
        count = shared_counter(count_in(v) for path, v in found.items() if len(path) == depth)
        for path, value in found.items():
            if count_in(value) == count:
                self._refer(path, (part, *storage_of(value)))
        return count

    def claim_own_steps(self, optimizers: dict[str, Optimizer]) -> None:
        """Where several TrainStates differ in their step, each goes with its optimizer."""
        found = self.counters(STEPS)
        for chain, (name, optimizer) in zip(self.chains, optimizers.items(), strict=False):
            path = (*chain.root[:-1], "step")
            if path in found and count_in(found[path]) == optimizer.step:
                at = unboxed(path, node_at(self.tree, path))[0]
                self.references.setdefault(at, ("count", name, *storage_of(found[path])))

    def divide(self) -> tuple[Any, dict[Any, Any]]:
        """The skeleton, and the state: whatever has no other place."""
        roots = [chain.root for chain in self.chains]
        entered = set(holders([*self.references, *roots]))
        state: dict[Any, Any] = {}

        def visit(node: Any, path: Path) -> Any:
            if path in self.references:
                return self.references[path]
            in_optimizer = is_under(path, roots)
            if in_optimizer and not is_branch(node):
                return {} if self.none_is_empty else None
            if in_optimizer or path in entered:
                inner = {key: visit(child, (*path, key)) for key, child in children(node).items()}
                return inner if type(node) is dict else list(inner.values())
            if node is None or (is_branch(node) and not node):
                return node
            holder = state
            for key in path[:-1]:
                holder = holder.setdefault(key, {})
            holder[path[-1]] = node
            return ("state", *path)

        return visit(self.tree, ()), state
