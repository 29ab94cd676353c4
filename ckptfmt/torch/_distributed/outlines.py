"""What the coordinator learns of each rank: its values, with references for its tensors.

An outline is pickled like any message of torch.distributed, and never stored.
"""

import io
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, UnsupportedError, quote_names
from ckptfmt._model.flat import entries
from ckptfmt._model.pieces import Box, Grid, Part
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.folder_writer import Written
from ckptfmt._native.packing import stand_in
from ckptfmt._storage.checksums import tensor_digest


class Reference(NamedTuple):
    """A tensor, by its name in the plan.

    Attributes:
        digest: of this rank's values, unless it is sharded.
        content: the values themselves, for a small tensor that may differ between ranks.
        piece: this rank's box and its digest, if other ranks may have another tensor of this name.
    """

    name: str
    dtype: DType
    shape: Shape
    digest: str | None
    content: bytes | None = None
    tags: tuple[str, ...] = ()
    piece: tuple[Box, str] | None = None


class Placed(NamedTuple):
    """A piece that a rank has written.

    Attributes:
        name: its tensor's name in the plan.
        key: its name in the shard.
        digest: of its values, if it is a whole tensor.
    """

    name: str
    key: str
    box: Box
    digest: str | None
    shard: str


def outline(value: Any, refer: Callable[[Tensor], Reference]) -> bytes:
    """Pickle a value, with a reference in the place of each tensor."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) is not Tensor:
                return None
            return tuple(refer(value)._replace(tags=value._tags, piece=_piece_of(value)))

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _piece_of(tensor: Tensor) -> tuple[Box, str] | None:
    """Return this rank's box and its digest, for a DTensor whose mesh is not the whole world."""
    blob = tensor._blob
    if type(blob) is not Part or blob.is_unique or not blob.local.size:
        return None
    return blob.box, tensor_digest(Tensor._lazy(tensor.dtype, blob.box.shape, blob.local))


class Assembly:
    """The ranks' pieces as whole tensors. Equal references give tensors of one blob."""

    def __init__(self, placed: Iterable[Placed]) -> None:
        self._placed: dict[str, list[Placed]] = defaultdict(list)
        for piece in placed:
            self._placed[piece.name].append(piece)
        # By name and digest.
        self._tensors: dict[tuple[str, str | None], Tensor] = {}
        self._piece_digests: dict[tuple[str, Box], str] = {}
        self._digests: dict[object, str | None] = {}

    def read(self, outline: bytes) -> Any:
        """Unpickle an outline, with a tensor in the place of each reference."""
        tensor = self._tensor

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Tensor:
                return tensor(Reference(*reference))

        return Unpickler(io.BytesIO(outline)).load()

    def digest_of(self, tensor: Tensor) -> str | None:
        return self._digests[tensor._blob]

    def check_used_once(self, checkpoint: Checkpoint) -> None:
        """Refuse unless each written tensor is one of the checkpoint's, or it couldn't be read."""
        tensors = {entry.tensor._identity: entry.tensor for entry in entries(checkpoint)}
        uses = Counter(tensor._blob for tensor in tensors.values())
        used_once = {
            name
            for (name, _), tensor in self._tensors.items()
            if type(tensor._blob) is Written and uses[tensor._blob] == 1
        }
        if misfits := [name for name in self._placed if name not in used_once]:
            raise UnsupportedError(f"{quote_names(misfits)} can't be stored as the ranks hold them")

    def _tensor(self, reference: Reference) -> Tensor:
        """Return the tensor that a reference stands for."""
        self._check_piece(reference)
        key = reference.name, reference.digest
        if key not in self._tensors:
            blob = self._blob(reference)
            self._tensors[key] = Tensor._lazy(reference.dtype, reference.shape, blob)
            self._digests[blob] = reference.digest
        tensor = self._tensors[key]
        if (tensor.dtype, tensor.shape) != (reference.dtype, reference.shape):
            raise RefusedError(
                f"the ranks disagree on the dtype or the shape of {reference.name!r}"
            )
        return tensor._tagged(reference.tags)

    def _check_piece(self, reference: Reference) -> None:
        """Refuse a piece that another rank has with other values. Only one of them was written."""
        if reference.piece is None:
            return
        box, digest = reference.piece
        if self._piece_digests.setdefault((reference.name, box), digest) != digest:
            raise RefusedError(
                f"{reference.name!r} has other values on one device mesh than on another. Give "
                "different layers different names, or save each model with its own process_group "
                "and path. Nothing was saved."
            )

    def _blob(self, reference: Reference) -> Blob:
        """Return a tensor's bytes: those that were written, or else those that were sent along."""
        pieces = self._placed.get(reference.name, [])
        if pieces and pieces[0].digest == reference.digest:
            return _written(reference, pieces)
        if reference.content is None and 0 not in reference.shape:
            raise RefusedError(
                f"{reference.name!r} differs between the ranks, though it is no DTensor. Give it a "
                "key of its own on each, or use ckptfmt.torch.save. Nothing was saved."
            )
        return InMemory(reference.content or b"")


def _written(reference: Reference, pieces: list[Placed]) -> Written:
    """Return the blob of a tensor whose pieces are in the shards. They must tile it."""
    dtype, shape = reference.dtype, reference.shape
    cut = shape if dtype.bits >= 8 else stand_in(dtype, shape)[1]
    grid = Grid.around(cut, [piece.box for piece in pieces])
    homes = {piece.box: piece.shard for piece in pieces}
    is_tiling = grid.shape == cut and prod(grid.counts) == len(homes) == len(pieces)
    if not is_tiling or any(grid.box(cell) not in homes for cell in grid.cells()):
        raise RefusedError(
            f"the ranks' pieces of {reference.name!r} overlap, leave a gap or don't line up; "
            "every rank that holds a part of it must save. Nothing was saved."
        )
    shards = [homes[grid.box(cell)] for cell in grid.cells()]
    blob = Written(dtype.nbytes(shape), pieces[0].key, grid, shards)
    if reference.content is not None:
        blob.content = InMemory(reference.content)
    return blob
