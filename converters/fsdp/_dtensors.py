"""A rank's piece of a DTensor, and the whole tensor from the pieces of all the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.pieces import Box, Grid, Tiled
from ckptfmt._model.records import Global, Record
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, checked_shape, describe
from ckptfmt._model.tree import walk

_MOST_RANKS = 2**20  # A damaged count must not cost time.


class Placement(NamedTuple):
    """How a tensor lies along one axis of the mesh.

    Attributes:
        kind: the name of torch's class.
        numbers: for a shard, the tensor's axis; for a strided one, also its split factor.
    """

    kind: str
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """What one rank saved of a DTensor.

    Attributes:
        shape: that of the whole tensor.
        mesh: the number of ranks along each axis of the mesh.
        coordinate: this rank's place in the mesh; None if it is outside.
        ranks: the ranks of the mesh in order, where the file tells them.
    """

    local: Any
    shape: Shape
    placements: tuple[Placement, ...]
    mesh: Shape
    coordinate: Shape | None
    ranks: Sequence[int]

    @property
    def is_whole(self) -> bool:
        axes = zip(self.placements, self.mesh, strict=True)
        return all(placement.kind == "Replicate" or size == 1 for placement, size in axes)

    def rank_at(self, coordinate: Shape) -> int:
        """Return the rank at a place in the mesh, or else the number of that place."""
        number = Box(coordinate, ()).offset_in(self.mesh)
        return self.ranks[number] if len(self.ranks) == prod(self.mesh) else number


def piece_of(value: Any) -> Piece | None:
    """Return the piece that a record describes, or None if it is no DTensor."""
    if type(value) is Record and value.cls == vocabulary.REBUILD_PARAMETER and value.args:
        value = value.args[0]
    if type(value) is not Record or value.cls != vocabulary.FROM_TYPE or len(value.args) != 4:
        return None
    _, cls, arguments, state = value.args
    if type(cls) is not Global or cls.name != "DTensor":
        return None
    attributes = state[1] if type(state) is tuple else state  # A class with slots pickles a pair.
    spec = attributes["_spec"].state
    mesh = spec["mesh"].state
    sizes, coordinate = _mesh_shape(mesh), mesh["_coordinate_on_dim"]
    placements = tuple(map(_placement, spec["placements"]))
    if not 0 < prod(sizes) <= _MOST_RANKS or len(sizes) != len(placements):
        raise ValueError("a DTensor's placements don't fit its mesh")
    if coordinate is not None:
        coordinate = checked_shape(coordinate, "a mesh")
        if any(at >= size for at, size in zip(coordinate, sizes, strict=True)):
            raise ValueError("a rank lies outside its mesh")
    return Piece(
        local=attributes["_local_tensor"],
        shape=checked_shape(arguments[2], "a DTensor"),
        placements=placements,
        mesh=sizes,
        coordinate=coordinate,
        ranks=mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or (),
    )


def pieces_in(saved: Any) -> Iterator[Piece]:
    """Yield the pieces in a saved object that are less than a whole tensor."""
    for _, value in walk(saved, ()):
        if (piece := piece_of(value)) and not piece.is_whole:
            yield piece


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Return a mesh's shape. Older releases keep its ranks as a tensor, and newer ones a layout."""
    if "_layout" not in mesh:
        return checked_shape(mesh["mesh"].shape, "a mesh")
    layout = mesh["_layout"].state
    if "axes" in layout:
        axes = [axis.state["shape"] for axis in layout["axes"]]
    else:
        axes = _as_list(layout["shape"])
    return checked_shape([prod(checked_shape(_as_list(axis), "a mesh")) for axis in axes], "a mesh")


def _as_list(sizes: Any) -> list[Any]:
    return [sizes] if type(sizes) is int else list(sizes)


def _placement(record: Record) -> Placement:
    assert type(record.cls) is Global, "a placement has no class"
    fields = record.state or record.args
    if isinstance(fields, dict):
        fields = [fields[key] for key in ("dim", "split_factor") if key in fields]
    return Placement(record.cls.name, tuple(n for n in fields if type(n) is int))


def assemble(name: str, pieces: Sequence[Piece]) -> Tensor:
    """Return one lazy tensor that reads from the pieces."""
    first = pieces[0]
    if len({(piece.shape, piece.placements, piece.mesh) for piece in pieces}) > 1:
        raise InvalidFileError(f"the ranks' files are of different runs: {name!r} is not alike")
    order = _order_of_cuts(name, first)

    # Ranks whose coordinates differ only where nothing is cut hold copies of one piece.
    counts = [size if axis in order else 1 for axis, size in enumerate(first.mesh)]
    held: dict[Shape, Any] = {}
    for piece in pieces:
        if piece.coordinate is not None:
            place = tuple(at % count for at, count in zip(piece.coordinate, counts, strict=True))
            held.setdefault(place, piece.local)
    tiles: dict[Box, Tensor] = {}
    for place in product(*map(range, counts)):
        if place not in held:
            raise InvalidFileError(
                f"rank {first.rank_at(place)} is missing: no file here has its part of {name!r}. "
                "Put the files of all the ranks into one folder, named alike but for the rank"
            )
        box = _box_at(first, order, place)
        tiles[box] = _checked_tile(name, held[place], box)

    [dtype] = {tile.dtype for tile in tiles.values()}
    blobs = {box.corner: tile._blob for box, tile in tiles.items() if 0 not in box.shape}
    if len(blobs) <= 1:
        whole = next((tile for tile in tiles.values() if tile.size), next(iter(tiles.values())))
        return Tensor._lazy(dtype, first.shape, whole._blob)
    grid = Grid.around(first.shape, [box for box in tiles if 0 not in box.shape])
    data = Tiled(
        grid, dtype.bits // 8, lambda cell: blobs[grid.box(cell).corner], is_random_access=False
    )
    return Tensor._lazy(dtype, first.shape, data)


def _order_of_cuts(name: str, piece: Piece) -> list[int]:
    """Return the axes of the mesh along which the tensor was cut, in the order of the cuts.

    A strided shard is one that was cut after those to its right, as FSDP2 cuts what tensor
    parallelism has left.
    """
    plain, strided = [], []
    for axis, (kind, numbers) in enumerate(piece.placements):
        if kind == "Replicate" or piece.mesh[axis] == 1:
            continue
        later = zip(piece.placements[axis + 1 :], piece.mesh[axis + 1 :], strict=True)
        parts = prod(size for other, size in later if other.numbers[:1] == numbers[:1])
        if kind == "Shard":
            plain.append(axis)
        elif kind == "_StridedShard" and numbers[1] == parts:
            strided.append(axis)
        else:
            raise UnsupportedError(
                f"{name!r} has the placement {kind}, whose pieces are no plain parts of it; save "
                "its full_tensor()"
            )
    return [*plain, *reversed(strided)]


def _box_at(piece: Piece, order: Sequence[int], place: Shape) -> Box:
    """Return the elements of the rank at a place in the mesh. Each cut is that of torch.chunk."""
    spans = [range(length) for length in piece.shape]
    for mesh_axis in order:
        axis = piece.placements[mesh_axis].numbers[0]
        share = -(-len(spans[axis]) // piece.mesh[mesh_axis])
        spans[axis] = spans[axis][share * place[mesh_axis] :][:share]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _checked_tile(name: str, local: Any, box: Box) -> Tensor:
    if type(local) is not Tensor or local.dtype.bits < 8:
        raise UnsupportedError(f"the ranks' parts of {name!r} are no plain tensors")
    if local.shape != box.shape and (local.size or 0 not in box.shape):
        raise InvalidFileError(
            f"a rank's part of {name!r} is {describe(local)}, where its placement gives "
            f"{list(box.shape)}"
        )
    return local
