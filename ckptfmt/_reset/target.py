"""The protocol of whatever a reset can give values to."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import Caution, Finding
from ckptfmt._model.flat import entries
from ckptfmt._model.frozen_weights import Signatures
from ckptfmt._model.graph import Graph
from ckptfmt._model.pieces import Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.undo import Undo
from ckptfmt._storage.checksums import signatures


@dataclass(frozen=True)
class View:
    """Both sides of a reset, as checkpoints that can be paired.

    Attributes:
        target: the target as it is now.
        source: the source, less what is mere habit of the target's framework, such as the names
            of wrappers.
        graph: the graph around the target's weights, if there is one.
        optional: the flat names that either side may lack.
        shapeless: the target's weights that take any shape, as a lazy layer's do.
    """

    target: Checkpoint
    source: Checkpoint
    graph: Graph | None = None
    optional: Set[str] = frozenset()
    findings: Sequence[Finding] = ()
    shapeless: Set[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    """What a reset is about to do, if nothing stands in the way.

    Attributes:
        source: the source as the rules left it. The findings use its names.
        result: the target as it would be. A weight or an optimizer that stays as it is, is the
            very same object as in the view.
        skipped: the frozen weights that the source left out.
    """

    view: View
    source: Checkpoint
    result: Checkpoint
    findings: Sequence[Finding]
    skipped: Signatures

    def changed_weights(self) -> dict[str, Tensor]:
        """Return the weights that get a new value."""
        old = self.view.target.weights
        return {name: new for name, new in self.result.weights.items() if new is not old.get(name)}

    def local_values(self) -> Iterator[Tensor]:
        """Yield the result's weights and slots; of a sharded one, this process's part."""
        weights = self.view.target.weights
        for entry in entries(self.result):
            live = weights.get(entry.name if entry.part == "weight" else entry.parameter)
            if live is None:
                continue
            if type(live._blob) is not Part or not entry.tensor.shape:
                yield entry.tensor
            elif entry.tensor.shape == live.shape and type(entry.tensor._blob) is not Part:
                yield entry.tensor._box(live._blob.box)


class Target(ABC):
    """A file, a graph, a dict of arrays or a live run. The driver calls each method once, in order.

    Until `commit`, whatever a method changes it must add to `undo`. After a failure, the driver may
    begin again with another source.

    Attributes:
        prefetches: whether values from a URL are fetched ahead. They wait in memory until they
            are read, so it must read all of `Plan.local_values`, and have room for them.
    """

    prefetches = False

    @abstractmethod
    def view(self, source: Checkpoint, undo: Undo) -> View:
        """Show the target as a checkpoint. Some can tell what they hold only given the source."""

    def signatures_of(self, weights: Mapping[str, Tensor]) -> Signatures:
        """Identify those of the view's weights that the source has left out, if it has any."""
        return signatures(weights)

    def prepare(self, plan: Plan) -> list[Finding]:
        """Pair what the view doesn't show, such as a scheduler, and report. Change nothing."""
        return []

    def write_graph(self, plan: Plan, path: str) -> None:
        """Write the plan's result as an ONNX file, for a check to run. Only graphs are asked to."""
        raise NotImplementedError

    @abstractmethod
    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        """Do all that can fail: read and verify the values, and make changes that can be undone."""

    @abstractmethod
    def commit(self) -> None:
        """Make the changes that can't be undone. Signals wait until this returns."""
