"""The manifest's JSON form. spec/manifest.schema.json is generated from these types."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

VERSION = 1
NATIVE = "ckptfmt"
FOLDER = "ckptfmt-folder"
FEATURES: frozenset[str] = frozenset()

# Larger integers would not survive a parser that holds every number as a double.
SAFE_INTEGER = 2**53 - 1

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
SmallInt: TypeAlias = Annotated[int, Meta(ge=-SAFE_INTEGER, le=SAFE_INTEGER)]


class _Object(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class IntNode(_Object, tag="int"):
    hex: Annotated[str, Meta(pattern="^-?[0-9a-f]+$")]


class FloatNode(_Object, tag="float"):
    value: Annotated[str, Meta(pattern=r"^-?(inf|nan|[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?)$")]


class BytesNode(_Object, tag="bytes"):
    data: bytes


class TextNode(_Object, tag="text"):
    """A string with unpaired surrogates, which JSON parsers disagree about."""

    data: bytes


class ListNode(_Object, tag="list"):
    items: list[Node]


class TupleNode(_Object, tag="tuple"):
    items: list[Node]


class DictNode(_Object, tag="dict"):
    items: list[tuple[Node, Node]]


class TensorNode(_Object, tag="tensor"):
    tensor: Count
    tags: tuple[str, ...] = ()


class StoredNode(_Object, tag="stored"):
    """A NumPy array or a long byte string, kept as a tensor."""

    tensor: Count
    kind: Literal["array", "bytes"]


class NumpyNode(_Object, tag="numpy"):
    """A NumPy scalar, or an array whose type no tensor has."""

    dtype: str
    shape: list[Count] | None
    data: bytes


class GlobalNode(_Object, tag="global"):
    module: str
    name: str


class RecordNode(_Object, tag="record"):
    cls: Node
    id: Count | None = None
    args: list[Node] = []
    kwargs: list[tuple[str, Node]] = []
    new: bool = False
    state: Node = None
    items: list[Node] = []
    entries: list[tuple[Node, Node]] = []


class RefNode(_Object, tag="ref"):
    id: Count


Node: TypeAlias = (
    bool
    | SmallInt
    | str
    | IntNode
    | FloatNode
    | BytesNode
    | TextNode
    | ListNode
    | TupleNode
    | DictNode
    | TensorNode
    | StoredNode
    | NumpyNode
    | GlobalNode
    | RecordNode
    | RefNode
    | None
)


class DictTree(_Object):
    """A tree whose root is a dict node."""

    # Not DictNode itself: outside a union, msgspec lets a tag be left out.
    type: Literal["dict"]
    items: list[tuple[Node, Node]]


class TensorEntry(_Object):
    key: str
    dtype: str
    shape: tuple[int, ...]
    xxh3: str
    name: str | None = None
    copies: tuple[str, ...] = ()
    grid: Count | None = None


class ShardEntry(_Object):
    name: str
    size: Count


class GridEntry(_Object):
    lengths: tuple[tuple[Count, ...], ...]
    shards: tuple[Count, ...]


class WeightEntry(_Object):
    name: str
    tensor: Count
    kind: Literal["parameter", "buffer"] | None = None
    tags: tuple[str, ...] = ()


class GroupEntry(_Object):
    parameters: list[str]
    hyperparameters: DictTree


class SlotsEntry(_Object):
    parameter: str
    values: list[tuple[str, Node]]


class OptimizerEntry(_Object):
    name: str
    algorithm: str | None
    step: Count | None
    binding: Literal["recorded", "inferred", "unbound"]
    roles: list[tuple[str, str]]
    variant: DictTree
    groups: list[GroupEntry]
    slots: list[SlotsEntry]
    shared: DictTree


class OriginEntry(_Object):
    format: str
    layout: Node


class Manifest(_Object):
    """The manifest of a ckptfmt checkpoint, format version 1."""

    ckptfmt: Literal[1]
    checksum: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
    requires: list[str]
    container: str
    step: Count | None
    epoch: Count | None
    tensors: list[TensorEntry]
    weights: list[WeightEntry]
    optimizers: list[OptimizerEntry]
    state: DictTree
    origin: OriginEntry | None
    shards: list[ShardEntry] = []
    grids: list[GridEntry] = []


class Preamble(Struct):
    """The members that every version of the manifest has."""

    ckptfmt: int
    requires: list[str] = []
