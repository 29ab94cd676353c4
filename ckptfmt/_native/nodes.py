"""The typed tree, to and from the manifest's nodes."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.dtypes import BY_NAME, Array, DType, from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.plain import array_from_bytes, from_record, to_record
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tree import Path, path_text, unstorable
from ckptfmt._native import schema
from ckptfmt._native.schema import Node
from ckptfmt._native.strict_json import too_deep

# Longer byte strings are kept as tensors, since the header has a size limit.
_INLINE_BYTES = 2**16

# A slot's value lies in its parameter's slots, which count as a level of nesting.
SLOT_DEPTH = 1

_TYPE_STRING = re.compile(
    r"[<>|]([biufcSUV][1-9][0-9]{0,7}|[Mm]8(\[([1-9][0-9]{0,8})?([YMWDhm]|[munpfa]?s)\])?)"
)
# What `dtype.isbuiltin` says of a type that another package has added to NumPy.
_USER_DEFINED = 2
_BARE = frozenset({type(None), bool, int, str})
_CONTAINERS = (schema.ListNode, schema.TupleNode, schema.DictNode, schema.RecordNode)


class Encoder:
    """The encoder of the trees of one manifest. `store` gives a tensor its index there."""

    def __init__(self, store: Callable[[Path, Tensor], int]) -> None:
        self._store = store
        self._record_ids: dict[Record, int] = {}
        self._longest_path = 0

    def tree(self, value: Any, path: Path, depth: int = 0) -> Node:
        """Encode a whole tree, which lies `depth` levels down already."""
        self._begin(path, depth)
        return self._node(value, path)

    def mapping(self, value: Mapping[Any, Any], path: Path) -> schema.DictTree:
        """Encode a tree whose root is a dict."""
        self._begin(path, 0)
        return schema.DictTree("dict", self._pairs(value.items(), path))

    def _begin(self, path: Path, depth: int) -> None:
        self._record_ids = {}
        self._longest_path = len(path) + limits.NESTING - depth - 1

    def _node(self, value: Any, path: Path) -> Node:
        cls = type(value)
        if value is None or cls is bool:
            return value  # type: ignore[no-any-return]
        if cls is str:
            if is_name(value):
                return str(value)
            return schema.TextNode(value.encode(errors="surrogatepass"))
        if cls is int:
            return value if abs(value) <= schema.SAFE_INTEGER else schema.IntNode(f"{value:x}")
        if cls is float:
            negative_nan = math.isnan(value) and math.copysign(1, value) < 0
            return schema.FloatNode("-nan" if negative_nan else repr(value))
        if cls is bytes:
            if len(value) <= _INLINE_BYTES:
                return schema.BytesNode(value)
            as_tensor = Tensor(np.frombuffer(value, np.uint8))
            return schema.StoredNode(self._store(path, as_tensor), "bytes")
        if cls is list:
            return schema.ListNode(self._items(value, path))
        if cls is tuple:
            return schema.TupleNode(self._items(value, path))
        if cls is dict:
            return schema.DictNode(self._pairs(value.items(), path))
        if cls is Tensor:
            return schema.TensorNode(self._store(path, value), value._tags)
        if cls is Global:
            return schema.GlobalNode(value.module, value.name)
        if cls is Record:
            if value in self._record_ids:
                return schema.RefNode(self._record_ids[value])
            self._record_ids[value] = len(self._record_ids)
            return self._record(value, self._record_ids[value], path)
        if isinstance(value, np.ndarray | np.generic) and _is_flat(value.dtype):
            return self._numpy(value, path)
        record = to_record(value)
        if record is None:  # It was put into a nested list after the checkpoint was made.
            raise unstorable(value, path)
        return self._record(record, None, path)

    def _numpy(self, value: Any, path: Path) -> Node:
        check_rank(value.ndim, path)
        known = from_numpy(value.dtype) if value.dtype.isnative else None
        is_array = isinstance(value, np.ndarray)
        if is_array and known:
            return schema.StoredNode(self._store(path, Tensor(value)), "array")
        shape = list(value.shape) if is_array else None
        return schema.NumpyNode(known.value if known else value.dtype.str, shape, value.tobytes())

    def _record(self, record: Record, id: int | None, path: Path) -> schema.RecordNode:
        return schema.RecordNode(
            self._node(record.cls, (*path, "class")),
            id,
            self._items(record.args, path),
            [(key, self._node(value, (*path, key))) for key, value in record.kwargs.items()],
            record.new,
            self._node(record.state, (*path, "state")),
            self._items(record.items, path),
            self._pairs(record.entries, path),
        )

    def _items(self, items: Any, path: Path) -> list[Node]:
        self._check_depth(path)
        return [self._node(item, (*path, index)) for index, item in enumerate(items)]

    def _pairs(self, pairs: Any, path: Path) -> list[tuple[Node, Node]]:
        self._check_depth(path)
        return [
            (self._node(key, (*path, key)), self._node(value, (*path, key))) for key, value in pairs
        ]

    def _check_depth(self, path: Path) -> None:
        # The model counts a structured array as a leaf, but here it takes several levels.
        if len(path) > self._longest_path:
            raise UnsupportedError(
                f"{path_text(path[:4])}/... would be nested more than {limits.NESTING} deep"
            )


def check_rank(rank: int, path: Path) -> None:
    """Refuse more dimensions than a reader would take, which NumPy allows."""
    if rank > limits.RANK:
        raise UnsupportedError(
            f"{path_text(path)!r} has {rank} dimensions, over the limit of {limits.RANK}"
        )


def _is_flat(dtype: np.dtype[Any]) -> bool:
    """Return whether a name or a type string says all there is to say about a dtype."""
    simple = dtype.names is None and not dtype.hasobject and dtype.itemsize > 0
    return simple and (dtype.isbuiltin != _USER_DEFINED or from_numpy(dtype) is not None)


class Decoder:
    """The decoder of the trees of one manifest. `tensor` looks one up by its index there."""

    def __init__(self, tensor: Callable[[int], Tensor]) -> None:
        self._tensor = tensor
        self._records: dict[int, Record] = {}
        self._stored: set[int] = set()

    def tree(self, node: Node, depth: int = 0) -> Any:
        """Decode a whole tree, which lies `depth` levels down already."""
        self._records = {}
        return self._value(node, depth)

    def mapping(self, root: schema.DictTree) -> Any:
        """Decode a tree whose root is a dict."""
        return self.tree(schema.DictNode(root.items))

    def _value(self, node: Node, depth: int) -> Any:
        if node is None or isinstance(node, int | str):
            return node
        if depth >= limits.NESTING and isinstance(node, _CONTAINERS):
            raise too_deep("the manifest")
        match node:
            case schema.TensorNode():
                tensor = self._tensor(node.tensor)
                return tensor._tagged(node.tags) if node.tags else tensor
            case schema.FloatNode():
                return float(_one_line(node.value))
            case schema.IntNode():
                return int(_one_line(node.hex), 16)
            case schema.BytesNode():
                return node.data
            case schema.ListNode():
                return self._items(node.items, depth)
            case schema.TupleNode():
                return tuple(self._items(node.items, depth))
            case schema.DictNode():
                return _unique_dict(self._pairs(node.items, depth))
            case schema.StoredNode():
                return self._read_stored(node)
            case schema.GlobalNode():
                return Global(node.module, node.name)
            case schema.RecordNode():
                return self._record(node, depth)
            case schema.RefNode():
                if node.id not in self._records:
                    raise _bad_reference(f"record {node.id} is referred to before it is defined")
                return self._records[node.id]
        return _raw_value(node)

    def _read_stored(self, node: schema.StoredNode) -> Array | bytes:
        tensor = self._tensor(node.tensor)
        # Each use is read into memory, so repeating one would be a bomb.
        if node.tensor in self._stored:
            raise InvalidFileError(
                f"tensor number {node.tensor} is used by two stored nodes", rule="tensor-use"
            )
        self._stored.add(node.tensor)
        if node.kind == "array":
            return tensor.numpy()
        if tensor.dtype != DType.UINT8 or tensor.ndim != 1:
            raise _bad_value(f"a byte string is stored as {describe(tensor)}")
        return tensor.tobytes()

    def _record(self, node: schema.RecordNode, depth: int) -> Any:
        record = Record(Global("", ""), new=node.new)
        if node.id is not None and self._records.setdefault(node.id, record) is not record:
            raise _bad_reference(f"record {node.id} is defined twice")
        has_id = isinstance(node.cls, schema.RecordNode) and node.cls.id is not None
        if not has_id and not isinstance(node.cls, schema.GlobalNode | schema.RefNode):
            raise _bad_value("a record's class is neither a name nor a record with an id")
        record.cls = self._value(node.cls, depth + 1)
        record.args = tuple(self._items(node.args, depth))
        record.kwargs = _unique_dict(self._pairs(node.kwargs, depth))
        record.state = self._value(node.state, depth + 1)
        record.items = self._items(node.items, depth)
        record.entries = self._pairs(node.entries, depth)
        return from_record(record) if node.id is None else record

    def _items(self, nodes: list[Node], depth: int) -> list[Any]:
        if _BARE.issuperset(map(type, nodes)):
            return nodes
        return [self._value(node, depth + 1) for node in nodes]

    def _pairs(self, pairs: Any, depth: int) -> list[tuple[Any, Any]]:
        return [(self._value(key, depth + 1), self._value(item, depth + 1)) for key, item in pairs]


def _one_line(number: str) -> str:
    """Refuse a final newline, which the "$" of the schema's patterns lets pass in Python alone."""
    if number.endswith("\n"):
        raise InvalidFileError("a number's text ends with a newline", rule="manifest-schema")
    return number


def _raw_value(node: schema.TextNode | schema.NumpyNode) -> Any:
    """Decode a node that holds its value as bytes."""
    try:
        if isinstance(node, schema.TextNode):
            return node.data.decode(errors="surrogatepass")
        if node.dtype in BY_NAME:
            dtype = BY_NAME[node.dtype].numpy()
        elif _TYPE_STRING.fullmatch(node.dtype):
            dtype = np.dtype(node.dtype)
        else:
            raise ValueError
        if len(node.shape or ()) > limits.RANK:
            raise ValueError
        array = array_from_bytes(node.data, dtype, node.shape or ())
        if dtype.kind == "U":  # NumPy takes any 32 bits for a character, and fails later.
            node.data.decode(
                "utf-32-be" if dtype.byteorder == ">" else "utf-32-le", "surrogatepass"
            )
    except (TypeError, ValueError):
        raise _bad_value("the data of a text or numpy node doesn't fit its type") from None
    return array[()] if node.shape is None else array


def _unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    try:
        mapping = dict(pairs)
    except (TypeError, ValueError):
        mapping = {}
    if len(mapping) != len(pairs):
        raise InvalidFileError("a dict has a repeated key, or a mutable one", rule="tree-keys")
    return mapping


def _bad_value(message: str) -> InvalidFileError:
    return InvalidFileError(message, rule="tree-value")


def _bad_reference(message: str) -> InvalidFileError:
    return InvalidFileError(message, rule="tree-refs")
