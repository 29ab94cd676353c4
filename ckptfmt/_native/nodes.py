"""The typed tree, to and from the manifest's nodes."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.dtypes import BY_NAME, from_numpy
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.plain import array_from_bytes, from_record, to_record
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path
from ckptfmt._native import schema
from ckptfmt._native.schema import Node
from ckptfmt._native.strict_json import too_deep

# Longer byte strings are kept as tensors, since the header has a size limit.
_INLINE_BYTES = 2**16


class Encoder:
    """Encodes the trees of one manifest. `store` gives a tensor its index there."""

    def __init__(self, store: Callable[[Path, Tensor], int]) -> None:
        self._store = store
        self._record_ids: dict[Record, int] = {}

    def mapping(self, value: Mapping[Any, Any], path: Path) -> schema.DictNode:
        return schema.DictNode(self._pairs(value.items(), path))

    def node(self, value: Any, path: Path) -> Node:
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
            return self.mapping(value, path)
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
        assert record is not None, "a Checkpoint holds nothing else"
        return self._record(record, None, path)

    def _numpy(self, value: Any, path: Path) -> Node:
        known = from_numpy(value.dtype) if value.dtype.isnative else None
        is_array = isinstance(value, np.ndarray)
        if is_array and known:
            return schema.StoredNode(self._store(path, Tensor(value)), "array")
        shape = list(value.shape) if is_array else None
        return schema.NumpyNode(known.value if known else value.dtype.str, shape, value.tobytes())

    def _record(self, record: Record, id: int | None, path: Path) -> schema.RecordNode:
        return schema.RecordNode(
            self.node(record.cls, path),
            id,
            self._items(record.args, path),
            [(key, self.node(value, (*path, key))) for key, value in record.kwargs.items()],
            record.new,
            self.node(record.state, (*path, "state")),
            self._items(record.items, path),
            self._pairs(record.entries, path),
        )

    def _items(self, items: Any, path: Path) -> list[Node]:
        return [self.node(item, (*path, index)) for index, item in enumerate(items)]

    def _pairs(self, pairs: Any, path: Path) -> list[tuple[Node, Node]]:
        return [(self.node(key, path), self.node(value, (*path, key))) for key, value in pairs]


def _is_flat(dtype: np.dtype[Any]) -> bool:
    """Whether a name or a type string says all there is to say about a dtype."""
    simple = dtype.names is None and not dtype.hasobject and dtype.itemsize > 0
    return simple and (dtype.isbuiltin != 2 or from_numpy(dtype) is not None)


class Decoder:
    """Decodes the trees of one manifest, in the order in which they were encoded."""

    def __init__(self, tensor: Callable[[int], Tensor]) -> None:
        self._tensor = tensor
        self._records: dict[int, Record] = {}

    def value(self, node: Node, depth: int = 0) -> Any:
        if node is None or isinstance(node, int | str):
            return node
        if depth > limits.NESTING:
            raise too_deep("the manifest")
        match node:
            case schema.TensorNode():
                tensor = self._tensor(node.tensor)
                return tensor._tagged(node.tags) if node.tags else tensor
            case schema.FloatNode():
                return float(node.value)
            case schema.IntNode():
                return int(node.hex, 16)
            case schema.BytesNode():
                return node.data
            case schema.ListNode():
                return self._items(node.items, depth)
            case schema.TupleNode():
                return tuple(self._items(node.items, depth))
            case schema.DictNode():
                return _unique_dict(self._pairs(node.items, depth))
            case schema.StoredNode():
                tensor = self._tensor(node.tensor)
                return tensor.numpy() if node.kind == "array" else tensor.tobytes()
            case schema.GlobalNode():
                return Global(node.module, node.name)
            case schema.RecordNode():
                return self._record(node, depth)
            case schema.RefNode():
                if node.id not in self._records:
                    raise _bad_reference(f"record {node.id} is referred to before it is defined")
                return self._records[node.id]
        return _raw_value(node)

    def _record(self, node: schema.RecordNode, depth: int) -> Any:
        record = Record(Global("", ""), new=node.new)
        if node.id is not None and self._records.setdefault(node.id, record) is not record:
            raise _bad_reference(f"record {node.id} is defined twice")
        record.cls = self.value(node.cls, depth + 1)
        if not isinstance(record.cls, Global | Record):
            raise InvalidFileError("a record's class is not a name or a record", rule="tree-value")
        record.args = tuple(self._items(node.args, depth))
        record.kwargs = _unique_dict(self._pairs(node.kwargs, depth))
        record.state = self.value(node.state, depth + 1)
        record.items = self._items(node.items, depth)
        record.entries = self._pairs(node.entries, depth)
        return from_record(record) if node.id is None else record

    def _items(self, nodes: list[Node], depth: int) -> list[Any]:
        return [self.value(node, depth + 1) for node in nodes]

    def _pairs(self, pairs: Any, depth: int) -> list[tuple[Any, Any]]:
        return [(self.value(key, depth + 1), self.value(item, depth + 1)) for key, item in pairs]


def _raw_value(node: schema.TextNode | schema.NumpyNode) -> Any:
    try:
        if isinstance(node, schema.TextNode):
            return node.data.decode(errors="surrogatepass")
        if node.dtype in BY_NAME:
            dtype = BY_NAME[node.dtype].numpy()
        elif re.fullmatch(r"[<>|][biufcSUVMm]\d{1,9}(\[\w+\])?", node.dtype):
            dtype = np.dtype(node.dtype)
        else:
            raise ValueError
        array = array_from_bytes(node.data, dtype, node.shape or ())
    except (TypeError, ValueError):
        raise InvalidFileError(
            "the data of a text or numpy node doesn't fit its type", rule="tree-value"
        ) from None
    return array[()] if node.shape is None else array


def _unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    try:
        mapping = dict(pairs)
    except TypeError:
        mapping = {}
    if len(mapping) != len(pairs):
        raise InvalidFileError("a dict has a repeated key, or a mutable one", rule="tree-keys")
    return mapping


def _bad_reference(message: str) -> InvalidFileError:
    return InvalidFileError(message, rule="tree-refs")
