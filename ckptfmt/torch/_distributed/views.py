"""One checkpoint from each rank's view of a run, planned by torch.distributed.checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save

from ckptfmt._live import per_rank
from ckptfmt._live.ranks import Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, UsageError
from ckptfmt._model.flat import entries
from ckptfmt._model.pieces import Box, Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.container import METADATA
from ckptfmt._native.folder_writer import as_cut
from ckptfmt._native.sharing import Sharing
from ckptfmt._storage.checksums import tensor_digest
from ckptfmt._storage.processes import account_of, failure_on
from ckptfmt._storage.threads import for_each
from ckptfmt.torch._distributed.outlines import Assembly, Reference, outline
from ckptfmt.torch._distributed.writer import PieceWriter
from ckptfmt.torch._tensors import torch_dtype


@dataclass
class _Offer:
    """A tensor of this rank's, for the planner.

    The planner takes items of one name for replicas. So the name of a tensor that isn't sharded
    has its digest in it, and only what is equal is written once.
    """

    key: str
    tensor: Tensor
    digest: str | None = None

    @property
    def name(self) -> str:
        return self.key if self.digest is None else f"{self.key}@{self.digest}"

    def piece(self) -> tuple[Box, Tensor]:
        """Return the box that this rank holds, and its values."""
        blob, whole = self.tensor._blob, as_cut(self.tensor)
        if type(blob) is Part:
            return blob.box, Tensor._lazy(whole.dtype, blob.box.shape, blob.local)
        return Box.whole(whole.shape), whole

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        """Describe the piece to the planner, as a DTensor does."""
        box, piece = self.piece()
        chunk = ChunkStorageMetadata(torch.Size(box.corner), torch.Size(box.shape))
        size = torch.Size(as_cut(self.tensor).shape)
        data = TensorWriteData(chunk, TensorProperties(torch_dtype(piece.dtype)), size)
        item = WriteItem(MetadataIndex(name, box.corner), WriteItemType.SHARD, tensor_data=data)
        return [item] if piece.size else []


class _ViewPlanner(DefaultSavePlanner):
    """A planner for a view's tensors.

    It reads them while planning, since an error in that stage reaches every rank.
    """

    def __init__(self, view: Checkpoint, *, shares: bool) -> None:
        # Balancing the replicas would move frozen ones to another rank, and so to another shard.
        super().__init__(
            flatten_state_dict=False,
            flatten_sharded_tensors=False,
            dedup_save_to_lowest_rank=shares,
        )
        self.view = view
        self.offers: dict[object, _Offer] = {}

    def create_local_plan(self) -> SavePlan:
        for entry in entries(self.view):
            # A shard is a safetensors file, in which that key is taken.
            key = f"{METADATA}~2" if entry.name == METADATA else entry.name
            self.offers.setdefault(entry.tensor._identity, _Offer(key, entry.tensor))

        def identify(offer: _Offer) -> None:
            offer.digest = tensor_digest(offer.tensor)

        unsharded = [
            offer for offer in self.offers.values() if type(offer.tensor._blob) is not Part
        ]
        for_each(identify, unsharded)
        self.state_dict = {offer.name: offer for offer in self.offers.values()}
        return super().create_local_plan()


class _ViewWriter(PieceWriter):
    """The storage writer that goes with a `_ViewPlanner`."""

    def __init__(
        self,
        path: str,
        rank_count: int,
        *,
        fsync: bool,
        max_shard_size: int | None,
        sharing: Sharing | None,
    ) -> None:
        super().__init__(path, fsync=fsync, max_shard_size=max_shard_size)
        self._rank_count, self._sharing = rank_count, sharing

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # Without a process group, torch lets each rank go on as if it were the only one.
        if len(plans) != self._rank_count:
            raise UsageError(
                "the process group was destroyed during a background save, which is lost; call "
                "the Manager's wait() first"
            )
        return super().prepare_global_plan(plans)

    def _outline(self, planner: _ViewPlanner) -> bytes:
        def refer(tensor: Tensor) -> Reference:
            offer = planner.offers[tensor._identity]
            return Reference(offer.name, tensor.dtype, tensor.shape, offer.digest)

        return outline(planner.view, refer)

    def _piece(self, item: WriteItem, planner: _ViewPlanner) -> tuple[str, Tensor, str | None]:
        offer = planner.state_dict[item.index.fqn]
        return offer.key, offer.piece()[1], offer.digest

    def _identity(self, item: WriteItem, planner: _ViewPlanner) -> object:
        return planner.state_dict[item.index.fqn].tensor._identity

    def _checkpoint(self, outlines: list[bytes], assembly: Assembly) -> Checkpoint:
        return per_rank.merged(map(assembly.read, outlines), assembly.digest_of)


def save_view(
    view: Checkpoint,
    path: str,
    ranks: Ranks,
    group: Any,
    *,
    fsync: bool,
    max_shard_size: int | None,
    sharing: Sharing | None = None,
) -> None:
    """Write this rank's view into one folder. Every rank of the process group must call this."""
    writer = _ViewWriter(
        path, ranks.size, fsync=fsync, max_shard_size=max_shard_size, sharing=sharing
    )
    planner = _ViewPlanner(view, shares=sharing is not None)
    try:
        save({}, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as failure:
        raise _error_for(ranks.rank, failure) from None
    finally:
        writer.reset()


def _error_for(rank: int, failure: CheckpointException) -> BaseException:
    """Return what this rank is to raise, of all the errors that the ranks had."""
    local_error, _ = failure.failures.get(rank, (None, None))
    if local_error is not None and not isinstance(local_error, Exception):
        return local_error  # An interrupt or an exit stays one.
    first_rank, (error, _) = min(failure.failures.items())
    if first_rank == 0 and isinstance(error, CheckpointError):  # The coordinator speaks for all.
        return error
    return failure_on(first_rank, *account_of(error))
