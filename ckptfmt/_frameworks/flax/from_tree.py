"""From a tree to a Checkpoint, whose origin has the tree's skeleton."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptfmt._frameworks.flax.chains import GRADIENT_STEP, Chain, find_chains
from ckptfmt._frameworks.flax.optimizers import read_optimizer
from ckptfmt._frameworks.flax.paths import (
    Reference,
    children,
    count_in,
    holders,
    is_branch,
    is_under,
    joined,
    node_at,
    put,
    shared_length,
    storage_of,
    tensors,
    unboxed,
    unboxed_value,
)
from ckptfmt._frameworks.flax.skeleton import SKELETON, implied_step
from ckptfmt._frameworks.flax.weights import EPOCH_KEYS, STEP_KEYS, find_weights
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.errors import UnsupportedError, quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text, rebuild
from ckptfmt._model.variant import FIXED_SLOTS
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.format import ReadResult

# The one slot of an optimizer that stands for an averaged copy of a model.
_AVERAGE = "average"


def to_checkpoint(
    tree: Any,
    assumed: Assumptions,
    format: str,
    layout: Mapping[str, Any] | None = None,
    *,
    none_is_empty: bool = False,
) -> ReadResult:
    """Sort a tree's values into weights, optimizers, counters and state.

    Args:
        assumed: what the user says of the optimizers, which a tree doesn't describe.
        format, layout: the checkpoint's origin, to which the skeleton is added.
        none_is_empty: whether the container stores optax's empty states as None.
    """
    if not is_branch(tree) and not isinstance(tree, Tensor):
        raise UnsupportedError("it holds a single value, and no tree of arrays")
    reader = _TreeReader(rebuild(tree, ()))
    # Each step takes its values out of the tree, and what is left is state.
    weights, kinds = reader.take_weights()
    optimizers = reader.take_optimizers(assumed)
    step = reader.take_step(optimizers)
    epoch = reader.take_epoch()
    skeleton, state = reader.skeleton_and_state(none_is_empty)

    notes = reader.notes
    like_weights = [
        path_text(path)
        for path, tensor in tensors(state).items()
        if tensor.ndim > 0 and tensor.dtype.inexact
    ]
    if like_weights:
        notes.append(
            f"arrays that belong to no model or optimizer are state: {quote_names(like_weights)}"
        )
    checkpoint = Checkpoint(
        weights=weights,
        kinds=kinds,
        optimizers=optimizers,
        step=step,
        epoch=epoch,
        state=state,
        origin=Origin(format, {SKELETON: skeleton, **(layout or {})}),
    )
    return ReadResult(checkpoint, notes=tuple(dict.fromkeys(notes)))


class _TreeReader:
    """Takes a checkpoint's parts from a tree, and remembers where each value went."""

    def __init__(self, tree: Any) -> None:
        self.notes: list[str] = []
        self._tree = tree
        self._chains = list(find_chains(tree))
        self._optimizer_roots = [chain.root for chain in self._chains]
        self._weights = find_weights(tree, self._chains)
        self._references: dict[Path, Reference] = {}

    def take_weights(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the weights and their kinds, by name."""
        weights, kinds = {}, {}
        for path, name in self._weights.names.items():
            weights[name] = self._weights.arrays[path]
            if path in self._weights.kinds:
                kinds[name] = self._weights.kinds[path]
            self._references[self._value_path(path)] = ("weight", name)
        return weights, kinds

    def take_optimizers(self, assumed: Assumptions) -> dict[str, Optimizer]:
        """Return an optimizer for each chain, in order, and then one for each averaged model."""
        optimizers = {}
        namer = Namer()
        for chain in self._chains:
            name = namer.claim(self._name_of(chain))
            parsed = read_optimizer(name, chain, self._weights, assumed)
            optimizers[name] = parsed.optimizer
            self._references |= parsed.references
            self.notes += parsed.notes
        for root, model in self._weights.averages.items():
            name = namer.claim(str(root[-1]))
            optimizers[name] = self._take_average(name, root, model)
        return optimizers

    def _name_of(self, chain: Chain) -> str:
        """Name an optimizer by the part of its path that tells it from the others."""
        common = min(shared_length(chain.root, root) for root in self._optimizer_roots)
        return joined(chain.root[common:]).removesuffix("opt_state").rstrip("._") or "main"

    def _take_average(self, name: str, root: Path, model: Path) -> Optimizer:
        slots = {}
        for path, tensor in tensors(node_at(self._tree, root)).items():
            if parameter := self._weights.names.get(model + path):
                slots[parameter] = {_AVERAGE: tensor}
                reference = ("slot", name, parameter, _AVERAGE)
                self._references[self._value_path(root + path)] = reference
        return Optimizer(
            algorithm=AVERAGING,
            variant={FIXED_SLOTS: True},
            slots=slots,
            roles={_AVERAGE: Role.AVERAGE.value},
        )

    def take_step(self, optimizers: Mapping[str, Optimizer]) -> int | None:
        """Return the run's step: the tree's if it has one, and else that of its optimizers."""
        counters = self._counters(STEP_KEYS)
        if not counters:
            return implied_step(optimizers)
        step = self._take_outermost("step", counters)
        # Where several TrainStates differ in their step, each goes with its optimizer.
        for chain, (name, optimizer) in zip(self._chains, optimizers.items(), strict=False):
            path = (*chain.root[:-1], "step")
            if path in counters and count_in(counters[path]) == optimizer.step:
                reference = ("count", name, *storage_of(counters[path]))
                self._references.setdefault(self._value_path(path), reference)
        if any(path[-1] == GRADIENT_STEP for chain in self._chains for path in chain.counts):
            self.notes.append(
                "under MultiSteps the step counts batches, and the optimizer's counts updates"
            )
        return step

    def take_epoch(self) -> int | None:
        return self._take_outermost("epoch", self._counters(EPOCH_KEYS))

    def _counters(self, keys: Sequence[str]) -> dict[Path, Any]:
        """Find the counters with these keys, on the way to a model or an optimizer.

        One elsewhere, such as among the settings, is not the run's.
        """
        counters = {}
        for holder in holders([*self._optimizer_roots, *self._weights.names]):
            entries = children(node_at(self._tree, holder))
            for key in keys:
                if count_in(entries.get(key)) is None:
                    continue
                path = (*holder, key)
                if path not in self._weights.names and not is_under(path, self._optimizer_roots):
                    counters[path] = unboxed_value(entries[key])
        return counters

    def _take_outermost(self, part: str, counters: Mapping[Path, Any]) -> int | None:
        """Return the count that the outermost counters agree on, and take all that have it."""
        depth = min(map(len, counters), default=0)
        outermost = [value for path, value in counters.items() if len(path) == depth]
        count = shared_counter(map(count_in, outermost))
        for path, value in counters.items():
            if count_in(value) == count:
                self._references[self._value_path(path)] = (part, *storage_of(value))
        return count

    def _value_path(self, path: Path) -> Path:
        """Return the path of the value itself, which is longer if it is in a box."""
        return unboxed(path, node_at(self._tree, path))[0]

    def skeleton_and_state(self, none_is_empty: bool) -> tuple[Any, dict[Any, Any]]:
        """Return the tree's skeleton, and the state: whatever has not been taken."""
        partly_taken = set(holders([*self._references, *self._optimizer_roots]))
        state: dict[Any, Any] = {}

        def skeleton_of(node: Any, path: Path) -> Any:
            if path in self._references:
                return self._references[path]
            in_optimizer = is_under(path, self._optimizer_roots)
            if in_optimizer and not is_branch(node):
                return {} if none_is_empty else None
            if in_optimizer or path in partly_taken:
                parts = {key: skeleton_of(c, (*path, key)) for key, c in children(node).items()}
                return parts if type(node) is dict else list(parts.values())
            if node is None or (is_branch(node) and not node):
                return node
            put(state, path, node)
            return ("state", *path)

        return skeleton_of(self._tree, ()), state
