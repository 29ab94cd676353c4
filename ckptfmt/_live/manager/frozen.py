"""Which weights a Manager stores apart, since they are not expected to change.

That is only a forecast. What a save shares with an earlier one is settled by the values' digests.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ckptfmt._files.runs import health
from ckptfmt._files.runs.health import Fault
from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import entries
from ckptfmt._model.frozen_weights import FROZEN
from ckptfmt._model.pieces import held_part
from ckptfmt._model.roles import AVERAGING
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._storage.checksums import chunk_digests, digest

# Less than this many bytes, or this part of a save, is not worth making it a folder.
_LEAST_BYTES = 2**16
_LEAST_SHARE = 0.1
# A weight that changes after all has the rest of its group written again.
_GROUP_COUNT = 16
_SMALLEST_GROUP, _LARGEST_GROUP = 2**22, 2**29
_SAMPLE_BYTES = 4096


class Survey(NamedTuple):
    """What a look at the weights of a new save has found.

    Attributes:
        groups, digests: as a `Sharing` takes them. There are no groups if too little is frozen.
        faults: the weights that are not finite.
    """

    groups: dict[object, int]
    digests: dict[Blob, str]
    faults: list[Fault]


class FrozenWeights:
    """Follows one process's weights from save to save."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[str, str]] = {}
        self._samples: dict[str, str] = {}
        self._faults: list[Fault] = []

    def survey(self, checkpoint: Checkpoint) -> Survey:
        """Find the weights that look frozen, and have not changed since the last save."""
        weights = checkpoint.weights
        candidates = self._candidates(checkpoint)
        if not _is_worth_sharing(checkpoint, candidates):
            candidates = set()
        blobs = {name: held_part(weights[name]._blob) for name in candidates}
        digests = chunk_digests(blobs.values())
        values = {name: (describe(weights[name]), digests[blob]) for name, blob in blobs.items()}
        unchanged = {name for name in values if self._values.get(name) == values[name]}
        faults = health.find_faults(checkpoint, [name for name in weights if name not in unchanged])
        faults += [fault for fault in self._faults if fault.weight in unchanged]

        frozen = unchanged | (values.keys() - self._values.keys())
        self._values, self._faults = values, faults
        groups = _groups(checkpoint, frozen) if _is_worth_sharing(checkpoint, frozen) else {}
        return Survey(groups, digests, faults)

    def _candidates(self, checkpoint: Checkpoint) -> set[str]:
        """Return the weights that nothing seems to train."""
        weights, trained = checkpoint.weights, _trained(checkpoint)
        names = {name for name, tensor in weights.items() if FROZEN in tensor._tags}
        if trained:
            names |= {name for name in weights if weights[name]._identity not in trained}
        elif not checkpoint.kinds:
            names |= self._seemingly_unchanged(weights)
        buffers = {name for name, kind in checkpoint.kinds.items() if kind == "buffer"}
        # A small buffer is as a rule a running statistic.
        return names - buffers | {name for name in buffers if weights[name].nbytes >= _LEAST_BYTES}

    def _seemingly_unchanged(self, weights: Mapping[str, Tensor]) -> set[str]:
        """Return the weights of which a sample is as it was in the last save, unless all are."""
        if all(tensor.nbytes < _LEAST_BYTES for tensor in weights.values()):
            return set()
        earlier = self._samples
        self._samples = {
            name: digest(blob.read(blob.size // 2, min(_SAMPLE_BYTES, (blob.size + 1) // 2)))
            for name, tensor in weights.items()
            if (blob := tensor._blob).is_random_access and not blob.has_seams
        }
        names = {name for name, sample in self._samples.items() if earlier.get(name) == sample}
        return names if len(names) < len(weights) else set()


def _trained(checkpoint: Checkpoint) -> set[object]:
    """Return the identities of the weights that the optimizers update; none if they don't tell."""
    names: set[str] = set()
    for optimizer in checkpoint.optimizers.values():
        if optimizer.algorithm != AVERAGING:
            with_slots = [name for name, slots in optimizer.slots.items() if slots]
            names.update(with_slots or optimizer.parameters)
    if not names <= checkpoint.weights.keys():
        return set()
    return {checkpoint.weights[name]._identity for name in names}


def _is_worth_sharing(checkpoint: Checkpoint, names: Collection[str]) -> bool:
    """Tell whether these weights are enough to share. Buffers alone, such as masks, are not."""
    parameters = [name for name in names if checkpoint.kinds.get(name) != "buffer"]
    if not any(checkpoint.weights[name].nbytes for name in parameters):
        return False
    frozen = _bytes_of([checkpoint.weights[name] for name in names])
    whole = _bytes_of([entry.tensor for entry in entries(checkpoint)])
    return frozen >= max(_LEAST_BYTES, _LEAST_SHARE * whole)


def _bytes_of(tensors: list[Tensor]) -> int:
    return sum({tensor._identity: tensor.nbytes for tensor in tensors}.values())


def _groups(checkpoint: Checkpoint, frozen: Collection[str]) -> dict[object, int]:
    """Number the frozen weights by their place among all, so that unfreezing one moves no other."""
    total = _bytes_of(list(checkpoint.weights.values()))
    group_size = max(_SMALLEST_GROUP, min(total // _GROUP_COUNT, _LARGEST_GROUP))
    groups, aliases, offset = {}, checkpoint.aliases, 0
    for name, tensor in checkpoint.weights.items():
        if name in aliases:
            continue
        if name in frozen:
            doubt = _doubt_about(tensor, checkpoint.kinds.get(name))
            groups[tensor._identity] = 3 * (offset // group_size) + doubt
        offset += tensor.nbytes
    return groups


def _doubt_about(weight: Tensor, kind: str | None) -> int:
    """Rate from 0 to 2 how likely a weight is to change after all, and so spoil its shard."""
    if FROZEN in weight._tags:
        return 0
    return 2 if kind == "buffer" or weight.nbytes < _LEAST_BYTES else 1
