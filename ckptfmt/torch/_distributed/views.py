"""Saving each rank's view of a run as one checkpoint, planned by torch.distributed.checkpoint."""

from dataclasses import dataclass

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
from ckptfmt._live.ranks import account_of, failure_on
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, UsageError
from ckptfmt._model.flat import entries
from ckptfmt._model.pieces import Box, Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.container import METADATA
from ckptfmt._native.folder_writer import as_cut
from ckptfmt._storage.checksums import tensor_digest
from ckptfmt._storage.threads import for_each
from ckptfmt.torch._distributed.group import Group, lost_contact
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
        blob, whole = self.tensor._blob, as_cut(self.tensor)
        if type(blob) is Part:
            return blob.box, Tensor._lazy(whole.dtype, blob.box.shape, blob.local)
        return Box.whole(whole.shape), whole

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        box, piece = self.piece()
        chunk = ChunkStorageMetadata(torch.Size(box.corner), torch.Size(box.shape))
        size = torch.Size(as_cut(self.tensor).shape)
        data = TensorWriteData(chunk, TensorProperties(torch_dtype(piece.dtype)), size)
        item = WriteItem(MetadataIndex(name, box.corner), WriteItemType.SHARD, tensor_data=data)
        return [item] if piece.size else []


class _Offers(DefaultSavePlanner):
    """Reads the view while planning, where an error reaches every rank."""

    def __init__(self, view: Checkpoint) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.view = view
        self.offers: dict[object, _Offer] = {}

    def create_local_plan(self) -> SavePlan:
        for entry in entries(self.view):
            key = f"{METADATA}~2" if entry.name == METADATA else entry.name
            self.offers.setdefault(entry.tensor._identity, _Offer(key, entry.tensor))

        def identify(offer: _Offer) -> None:
            offer.digest = tensor_digest(offer.tensor)

        for_each(identify, (o for o in self.offers.values() if type(o.tensor._blob) is not Part))
        self.state_dict = {offer.name: offer for offer in self.offers.values()}
        return super().create_local_plan()


class _ViewWriter(PieceWriter):
    ranks: int

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # Without a process group, torch lets each rank go on as if it were the only one.
        if len(plans) != self.ranks:
            raise UsageError(
                "the process group was destroyed during a background save, which is lost; call "
                "the Manager's wait() first"
            )
        return super().prepare_global_plan(plans)

    def _outline(self, planner: _Offers) -> bytes:
        def refer(tensor: Tensor) -> Reference:
            offer = planner.offers[tensor._identity]
            return Reference(offer.name, tensor.dtype, tensor.shape, offer.digest)

        return outline(planner.view, refer)

    def _piece(self, item: WriteItem, planner: _Offers) -> tuple[str, Tensor, str | None]:
        offer = planner.state_dict[item.index.fqn]
        return offer.key, offer.piece()[1], offer.digest

    def _checkpoint(self, outlines: list[bytes], assembly: Assembly) -> Checkpoint:
        return per_rank.merged(map(assembly.read, outlines), assembly.digest_of)


def save_view(
    view: Checkpoint, path: str, ranks: Group, *, fsync: bool, max_shard_size: int | None
) -> None:
    writer = _ViewWriter(path, fsync=fsync, max_shard_size=max_shard_size)
    writer.ranks = ranks.size
    try:
        save({}, storage_writer=writer, planner=_Offers(view), process_group=ranks.group)
    except CheckpointException as failed:
        own, _ = failed.failures.get(ranks.rank, (None, None))
        if not isinstance(own, Exception | None):  # An interrupt or an exit stays one.
            raise own from None
        rank, (error, _) = min(failed.failures.items())
        if isinstance(error, CheckpointError) and rank == 0:  # The coordinator speaks for all.
            raise error from None
        raise failure_on(rank, *account_of(error)) from None
    except RuntimeError as error:
        raise lost_contact(error) from error
    finally:
        writer.reset()
