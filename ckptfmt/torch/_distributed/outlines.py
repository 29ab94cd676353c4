"""What the coordinator learns of each rank: its values, with references for its tensors.

An outline is pickled like any message of torch.distributed, and never stored.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

from ckptfmt._model.blob import InMemory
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
    """A piece that a rank has written."""

    name: str
    key: str
    box: Box
    digest: str | None
    shard: str


def outline(value: Any, refer: Callable[[Tensor], Reference]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return (
                tuple(refer(value)._replace(tags=value._tags, piece=_piece_of(value)))
                if type(value) is Tensor
                else None
            )

        def reducer_override(self, value: Any) -> Any:
            return (
                (_read_only, (dict(value),)) if type(value) is MappingProxyType else NotImplemented
            )

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _piece_of(tensor: Tensor) -> tuple[Box, str] | None:
    blob = tensor._blob
    if type(blob) is not Part or blob.is_unique or not blob.local.size:
        return None
    return blob.box, tensor_digest(Tensor._lazy(tensor.dtype, blob.box.shape, blob.local))


def _read_only(mapping: dict[Any, Any]) -> Any:
    return MappingProxyType(mapping)


class Assembly:
    """The ranks' pieces as whole tensors. Equal references give tensors of one blob."""

    def __init__(self, placed: Iterable[Placed]) -> None:
        self._placed: dict[str, list[Placed]] = defaultdict(list)
        for piece in placed:
            self._placed[piece.name].append(piece)
        self._tensors: dict[tuple[str, str | None], Tensor] = {}
        self._pieces: dict[tuple[str, Box], str] = {}
        self._digests: dict[object, str | None] = {}

    def read(self, outline: bytes) -> Any:
        tensor = self._tensor

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Tensor:
                return tensor(Reference(*reference))

        return Unpickler(io.BytesIO(outline)).load()

    def digest_of(self, tensor: Tensor) -> str | None:
        return self._digests[tensor._blob]

    def check_used_once(self, checkpoint: Checkpoint) -> None:
        """A manifest that disagreed with its shards could not be read."""
        tensors = {entry.tensor._identity: entry.tensor for entry in entries(checkpoint)}
        uses: dict[object, int] = defaultdict(int)
        for tensor in tensors.values():
            uses[tensor._blob] += 1
        written = {name: t for (name, _), t in self._tensors.items() if type(t._blob) is Written}
        if odd := [n for n in self._placed if n not in written or uses[written[n]._blob] != 1]:
            raise UnsupportedError(f"{quote_names(odd)} can't be stored as the ranks hold them")

    def _tensor(self, reference: Reference) -> Tensor:
        name, dtype, shape, digest, content, tags, piece = reference
        if piece is not None and self._pieces.setdefault((name, piece[0]), piece[1]) != piece[1]:
            raise RefusedError(
                f"{name!r} has other values on one device mesh than on another. Give different "
                "layers different names, or save each model with its own process_group and path. "
                "Nothing was saved."
            )
        if (name, digest) not in self._tensors:
            pieces = self._placed.get(name, [])
            if pieces and pieces[0].digest == digest:
                blob: Any = _written(reference, pieces)
                blob.content = None if content is None else InMemory(content)
            elif content is not None or not prod(shape):
                blob = InMemory(content or b"")
            else:
                raise RefusedError(
                    f"{name!r} differs between the ranks, though it is no DTensor. Give it a key "
                    "of its own on each, or use ckptfmt.torch.save. Nothing was saved."
                )
            self._tensors[name, digest] = Tensor._lazy(dtype, shape, blob)
            self._digests[blob] = digest
        tensor = self._tensors[name, digest]
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise RefusedError(f"the ranks disagree on the dtype or the shape of {name!r}")
        return tensor._tagged(tags)


def _written(reference: Reference, pieces: list[Placed]) -> Written:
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
    return Written(dtype.nbytes(shape), pieces[0].key, grid, shards)
