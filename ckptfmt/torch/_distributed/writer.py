"""What the storage writers share: each rank writes shards, and one commits the manifest."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ckptfmt._files import registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.pieces import Box
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import folder_writer, schema, shards
from ckptfmt._native.format import FORMAT
from ckptfmt._native.sharing import Outgoing, Sharing, write_shards
from ckptfmt._storage.files import is_url, name_of, path_of
from ckptfmt._storage.output import Output, WriteOptions, writing
from ckptfmt._storage.processes import Failure, account_of, failure_on
from ckptfmt._storage.sizes import Size, in_bytes
from ckptfmt._storage.stores import store_for
from ckptfmt.torch._distributed.outlines import Assembly, Placed


@dataclass
class _Report:
    """What one rank tells the coordinator."""

    outline: bytes = b""
    shards: list[schema.ShardEntry] = field(default_factory=list)
    placed: list[Placed] = field(default_factory=list)
    failure: Failure | None = None


class PieceWriter(storage.StorageWriter):
    """A storage writer of native folders. Subclasses tell how their planner holds a run."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fsync: bool = True,
        max_shard_size: Size | None = None,
    ) -> None:
        self._path = path_of(path) or ""
        self._options = WriteOptions(fsync=fsync, max_shard_size=in_bytes(max_shard_size))
        self._sharing: Sharing | None = None
        # The coordinator's, from the global plan until the commit.
        self._open: tuple[ExitStack, Output] | None = None

    @abstractmethod
    def _outline(self, planner: Any) -> bytes:
        """Return all that this rank holds, but for the values of its tensors."""

    @abstractmethod
    def _piece(self, item: WriteItem, planner: Any) -> tuple[str, Tensor, str | None]:
        """Return an item's key in a shard, its values, and their digest if it is a whole tensor."""

    @abstractmethod
    def _checkpoint(self, outlines: list[bytes], assembly: Assembly) -> Checkpoint:
        """Return the one checkpoint that the ranks' outlines make up."""

    def _identity(self, item: WriteItem, planner: Any) -> object:
        """Return the identity of an item's tensor, by which `_sharing` knows it."""
        return None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._abandon()
        self._path = path_of(checkpoint_id or self._path) or ""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(path_of(checkpoint_id))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError(
                "one manifest commits all the ranks' shards, so use_collectives must be on"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Add this rank's destination to its plan, for the coordinator to compare."""
        if not getattr(plan, "usable", True):  # Plans are cached since torch 2.7.
            raise UsageError("plan caching is not supported")
        path = self._path if is_url(self._path) else os.path.normpath(self._path)
        return replace(plan, storage_data=path)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """On the coordinator, open the output, and tell each rank its folder and its number."""
        if len(paths := dict.fromkeys(plan.storage_data for plan in plans)) > 1:
            raise UsageError(
                f"the ranks must all save to one path, not {quote_names(map(name_of, paths), 2)}"
            )
        self._abandon()
        with ExitStack() as stack:
            output = stack.enter_context(writing(self._path, self._options))
            registry.check_no_mixture(self._path, FORMAT)
            folder = folder_writer.enter(output)
            stack.enter_context(_leaving_no_new_shards(folder))
            self._open = stack.pop_all(), output
        folder = folder if is_url(folder) else os.path.abspath(folder)
        return [replace(plan, storage_data=(folder, rank)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Write this rank's shards. The one result carries its report."""
        try:
            report = self._write_shards(plan, planner)
        except Exception as error:  # Raising would keep the coordinator from cleaning up.
            report = _Report(failure=account_of(error))
        size = sum(shard.size for shard in report.shards)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), size, report)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """On the coordinator, commit the manifest, or clean up if any rank has failed."""
        assert self._open is not None
        (stack, output), self._open = self._open, None
        reports: list[_Report] = [result.storage_data for (result,) in results]
        with stack:
            for rank, report in enumerate(reports):
                if report.failure is not None:
                    raise failure_on(rank, *report.failure)
            assembly = Assembly(placed for report in reports for placed in report.placed)
            checkpoint = self._checkpoint([report.outline for report in reports], assembly)
            assembly.check_used_once(checkpoint)
            written = [shard for report in reports for shard in report.shards]
            folder_writer.write(checkpoint, output, written)

    def _write_shards(self, plan: SavePlan, planner: SavePlanner) -> _Report:
        """Write the pieces that the plan gives to this rank."""
        folder, rank = plan.storage_data
        report = _Report(self._outline(planner))
        pieces, placed = [], []
        for item in plan.items:
            if item.tensor_data is not None and 0 not in item.tensor_data.chunk.sizes:
                key, piece, digest = self._piece(item, planner)
                box = Box(tuple(item.tensor_data.chunk.offsets), piece.shape)
                pieces.append(Outgoing(key, piece, self._identity(item, planner)))
                placed.append(Placed(item.index.fqn, key, box, digest, ""))
        manifest = os.path.join(folder, folder_writer.MANIFEST)
        with writing(manifest, self._options, name_of(self._path)) as output:
            report.shards, homes = write_shards(output, pieces, self._sharing, rank)
        report.placed = [piece._replace(shard=homes[piece.key].pop(0)) for piece in placed]
        return report

    def _abandon(self) -> None:
        """Give up a save that `finish` was never called for, as when a rank has died."""
        if self._open is not None:
            (stack, _), self._open = self._open, None
            with suppress(_Abandoned), stack:
                raise _Abandoned


class _Abandoned(Exception):
    """What is raised into an open output, so that it cleans up and commits nothing."""


@contextmanager
def _leaving_no_new_shards(folder: str) -> Iterator[None]:
    """After an error, delete what the ranks have added to a folder, unless a new save needs it."""
    store = store_for(folder)
    before = store.list(folder)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            after = store.list(folder)
            if after.get(folder_writer.MANIFEST) == before.get(folder_writer.MANIFEST):
                for name in filter(shards.NAME.fullmatch, after.keys() - before):
                    store.remove(os.path.join(folder, name))
        raise
