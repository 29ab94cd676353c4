"""From a checkpoint to the tensors that a container stores, and the manifest that explains them."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.collector import gc_paused
from ckptfmt._model.dtypes import BY_NAME, DType
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.flat import Namer, entries, tree_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path
from ckptfmt._native import container, schema
from ckptfmt._native.nodes import SLOT_DEPTH, Encoder, check_rank
from ckptfmt._storage.checksums import BLANK_DIGEST, chunk_count, seal
from ckptfmt._storage.drafts import changed_while_saved

MANIFEST_START = b'{"ckptfmt":1,"checksum":"'


@dataclass(frozen=True, kw_only=True)
class Carrier:
    """How a container differs from the others.

    Attributes:
        name: its name in the manifest.
        holds: whether it can hold a tensor as it is.
        key: makes a flat name legal in it.
        reserved: given the keys that are wanted, those that none may have.
        copies: whether a tied weight is stored under each of its names.
    """

    name: str
    holds: Callable[[Tensor], bool] = lambda tensor: True
    key: Callable[[str], str] = lambda name: name
    reserved: Callable[[list[str]], Container[str]] = lambda keys: ()
    copies: bool = True


NATIVE_FILE = Carrier(
    name=schema.NATIVE, holds=container.holds, reserved=lambda _: {container.METADATA}, copies=False
)
# Stand-ins are chosen for each piece.
NATIVE_FOLDER = Carrier(name=schema.FOLDER, reserved=NATIVE_FILE.reserved, copies=False)


def held_as(tensor: Tensor, holds: Callable[[Tensor], bool]) -> Tensor:
    """Return the tensor itself if the container holds it, or else its stand-in."""
    if holds(tensor):
        return tensor
    return Tensor._lazy(*stand_in(tensor.dtype, tensor.shape), tensor._blob)


def stand_in(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """Return the dtype and shape in which a container that lacks a dtype holds its bytes."""
    if 8 <= dtype.bits <= 64:
        return BY_NAME[f"uint{dtype.bits}"], shape
    return DType.UINT8, (dtype.nbytes(shape),)


def check_manifest_size(text: bytes, name: str) -> None:
    """Refuse to write a folder's manifest or index that no reader would take."""
    if len(text) > limits.MANIFEST_BYTES:
        raise UnsupportedError(
            f"{name} would take {len(text):,} bytes, over the limit of "
            f"{limits.MANIFEST_BYTES:,}; keep bulky state as arrays, not as lists"
        )


class Packing:
    """A checkpoint laid out for one container.

    Attributes:
        tensors: key → what the container must store under it.
        stand_ins: key → the true dtype, where the container gets bare bits.
        entries: the manifest's stored tensors.
    """

    def __init__(self, checkpoint: Checkpoint, carrier: Carrier) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.stand_ins: dict[str, DType] = {}
        self._carrier = carrier
        self._names: list[str] = []
        self._added: list[Tensor] = []
        self._indices: dict[object, int] = {}
        self.entries: list[schema.TensorEntry] = []
        with gc_paused(len(checkpoint.weights)):
            self._lay_out(checkpoint)

    def _lay_out(self, checkpoint: Checkpoint) -> None:
        carrier = self._carrier
        for entry in entries(checkpoint):
            if carrier.copies or entry.tensor._identity not in self._indices:
                self._add(entry.name, entry.tensor)
        self._manifest = self._describe(checkpoint)
        wanted = list(map(carrier.key, self._names))
        self._namer = Namer(carrier.reserved(wanted))
        for key, name, tensor in zip(wanted, self._names, self._added, strict=True):
            self._place(self._namer.claim(key), name, tensor)

    def reserve(self, wanted: str) -> str:
        """Claim and return a key that no tensor has."""
        return self._namer.claim(wanted)

    def include(self, wanted: str, tensor: Tensor) -> str:
        """Add a tensor of the container's own, so that it is checked too. Returns its key."""
        key = self.reserve(wanted)
        self._add(key, tensor)
        self._place(key, key, tensor)
        return key

    def add_folder(self, shards: list[schema.ShardEntry], grids: list[schema.GridEntry]) -> None:
        """Put a folder's shards and grids into the manifest."""
        self._manifest.shards, self._manifest.grids = shards, grids

    def key_of(self, tensor: Tensor) -> str | None:
        """Return the first key under which a tensor is stored, if it is."""
        index = self._indices.get(tensor._identity)
        return None if index is None else self.entries[index].key

    def manifest(self, digests: Mapping[str, str] | None = None) -> bytes:
        """Return the manifest's text, given each key's digests. Without them it is as long."""
        if digests is not None:
            for entry in self.entries:
                entry.xxh3 = digests[entry.key]
                for key in entry.copies:
                    if digests.get(key, entry.xxh3) != entry.xxh3:
                        raise changed_while_saved()
        return seal(msgspec.json.encode(self._manifest), len(MANIFEST_START))

    def _add(self, name: str, tensor: Tensor) -> int:
        """Note a tensor that is to be stored under a name, and return its index."""
        check_rank(len(tensor._shape), (name,))
        self._names.append(name)
        self._added.append(tensor)
        return self._indices.setdefault(tensor._identity, len(self._indices))

    def _store(self, path: Path, tensor: Tensor) -> int:
        """Return the index of a tensor in a tree, which is added if it is new."""
        index = self._indices.get(tensor._identity)
        return self._add(tree_name(path), tensor) if index is None else index

    def _place(self, key: str, name: str, tensor: Tensor) -> None:
        """Give a tensor its key, in a new entry or as a copy in the one that it has."""
        index = self._indices[tensor._identity]
        if index < len(self.entries):
            self.entries[index].copies += (key,)
        else:
            blank = BLANK_DIGEST * chunk_count(tensor._blob.size)
            shown = None if name == key else name
            self.entries.append(schema.TensorEntry(key, tensor._dtype, tensor._shape, blank, shown))
        self.tensors[key] = held = held_as(tensor, self._carrier.holds)
        if held is not tensor:
            self.stand_ins[key] = tensor.dtype

    def _describe(self, checkpoint: Checkpoint) -> schema.Manifest:
        """Return the manifest, whose `tensors` are still to be filled in."""
        encoder = Encoder(self._store)
        kinds: Mapping[str, Any] = checkpoint.kinds
        return schema.Manifest(
            ckptfmt=1,
            checksum=BLANK_DIGEST,
            requires=[],
            container=self._carrier.name,
            step=checkpoint.step,
            epoch=checkpoint.epoch,
            tensors=self.entries,
            weights=[
                schema.WeightEntry(
                    name, self._indices[tensor._identity], kinds.get(name), tensor._tags
                )
                for name, tensor in checkpoint.weights.items()
            ],
            optimizers=[_optimizer(*item, encoder) for item in checkpoint.optimizers.items()],
            state=encoder.mapping(checkpoint.state, ("state",)),
            origin=_origin(checkpoint.origin, encoder),
        )


def _origin(origin: Origin | None, encoder: Encoder) -> schema.OriginEntry | None:
    if origin is None:
        return None
    return schema.OriginEntry(origin.format, encoder.tree(origin.layout, ("origin",)))


def _optimizer(name: str, optimizer: Optimizer, encoder: Encoder) -> schema.OptimizerEntry:
    root = ("optimizers", name)
    return schema.OptimizerEntry(
        name=name,
        algorithm=optimizer.algorithm,
        step=optimizer.step,
        binding=optimizer.binding,
        roles=sorted(optimizer.roles.items()),
        variant=encoder.mapping(optimizer.variant, (*root, "variant")),
        groups=[
            schema.GroupEntry(
                list(group.parameters),
                encoder.mapping(group.hyperparameters, (*root, "groups", index)),
            )
            for index, group in enumerate(optimizer.groups)
        ],
        slots=[
            schema.SlotsEntry(
                parameter,
                [
                    (slot, encoder.tree(value, (*root, parameter, slot), SLOT_DEPTH))
                    for slot, value in slots.items()
                ],
            )
            for parameter, slots in optimizer.slots.items()
        ],
        shared=encoder.mapping(optimizer.shared, (*root, "shared")),
    )
