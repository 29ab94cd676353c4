"""An ONNX model whose tensors are lazy, and the places in it where weights live."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.onnx._tensors import DTYPES, TensorReader, clear_data, empty_proto
from ckptfmt.converters.onnx._wire import RAW_DATA, Payload, Payloads

Body = GraphProto | FunctionProto


@dataclass(slots=True)
class Site:
    """An initializer, or the value of a Constant node.

    Attributes:
        value: its name in `body`, which a sibling subgraph may use too.
    """

    value: str
    body: Body
    holder: TensorProto | SparseTensorProto | AttributeProto
    tensor: Tensor
    is_initializer: bool


@dataclass
class Merged:
    """A weight that an exporter merged with an equal one, or left out.

    Attributes:
        base: the site that stands in for it; None for a bias of zeros.
        inputs: the nodes that use it, each with which of its inputs.
        identity: the node that gives it its name, if there is one.
    """

    tensor: Tensor
    body: GraphProto
    base: str | None
    inputs: list[tuple[NodeProto, int]] = field(default_factory=list)
    identity: NodeProto | None = None


class Document:
    def __init__(
        self, model: ModelProto, source: Source | None = None, payloads: Payloads | None = None
    ):
        """Without `payloads`, the model holds its own data, and is changed in place."""
        self.model, self.payloads = model, payloads
        # The weights that have no initializer of their own, once the graph has been described.
        self.merged: dict[str, Merged] = {}
        self.reader = TensorReader(source, payloads or Payloads())

    @cached_property
    def sites(self) -> dict[str, Site]:
        """Every numeric initializer, and every Constant that may be a weight, by distinct names."""
        found = [site for body in self.bodies() for site in self._sites_in(body)]
        first = {site.value: site for site in reversed(found)}
        namer = Namer(first)
        return {s.value if first[s.value] is s else namer.claim(s.value): s for s in found}

    def bodies(self) -> Iterator[Body]:
        """The main graph, the functions, and all the graphs inside them."""
        for body in (self.model.graph, *self.model.functions):
            yield from _with_subgraphs(body)

    def strings(self) -> dict[str, list[bytes]]:
        initializers = self.model.graph.initializer
        return {t.name: list(t.string_data) for t in initializers if t.data_type == t.STRING}

    def manifest(self) -> bytes | None:
        values = [entry.value for entry in self.model.metadata_props if _is_manifest(entry)]
        return _encoded(values[-1]) if values else None

    def drop_manifest(self) -> None:
        entries = self.model.metadata_props
        for index in reversed(range(len(entries))):
            if _is_manifest(entries[index]):
                del entries[index]

    def put(self, site: Site, tensor: Tensor) -> None:
        holder = site.holder
        if isinstance(holder, SparseTensorProto):
            elements = tensor.numpy().reshape(-1)
            # By its bits, so that -0.0 is kept.
            places = np.flatnonzero(elements.view(np.uint8).reshape(elements.size, -1).any(axis=1))
            for part, array in ((holder.values, elements[places]), (holder.indices, places)):
                part.CopyFrom(empty_proto(part.name, Tensor(array)))
                self.fill(part, Tensor(array))
        elif isinstance(holder, AttributeProto):
            holder.floats[:] = tensor.numpy().tolist()
        else:
            self.fill(holder, tensor)

    def fill(self, proto: TensorProto, tensor: Tensor) -> None:
        """Replace a proto's data. In a file, what was external stays external."""
        was_external = proto.data_location == TensorProto.EXTERNAL
        clear_data(proto)
        if self.payloads is None:
            proto.raw_data = tensor.tobytes()
            return
        proto.raw_data = self.payloads.marker(Payload(RAW_DATA, tensor._blob))
        if was_external:
            proto.data_location = TensorProto.EXTERNAL

    def _sites_in(self, body: Body) -> Iterator[Site]:
        if isinstance(body, GraphProto):
            for dense in body.initializer:
                if dense.data_type != TensorProto.STRING:
                    name = _name(dense.name)
                    yield Site(name, body, dense, self.reader.dense(dense, name), True)
            for sparse in body.sparse_initializer:
                name = _name(sparse.values.name)
                yield Site(name, body, sparse, self.reader.sparse(sparse, name), True)
        for node in body.node:
            if node.op_type == "Constant" and node.output and node.attribute:
                yield from self._constant(node, body)

    def _constant(self, node: NodeProto, body: Body) -> Iterator[Site]:
        name, attribute = _name(node.output[0]), node.attribute[0]
        dense, sparse = attribute.t, attribute.sparse_tensor
        if attribute.HasField("t") and _may_be_weight(dense.data_type, dense.dims):
            yield Site(name, body, dense, self.reader.dense(dense, name), False)
        elif _may_be_weight(sparse.values.data_type, sparse.dims):
            yield Site(name, body, sparse, self.reader.sparse(sparse, name), False)
        elif attribute.floats:
            yield Site(name, body, attribute, Tensor(np.array(attribute.floats, "<f4")), False)


def open_document(source: Source) -> Document:
    payloads = Payloads()
    skeleton = payloads.lift(source.blob)
    with parsing("the ONNX model"):
        model = ModelProto.FromString(skeleton)
    if not model.HasField("graph"):
        raise InvalidFileError("the ONNX model has no graph")
    return Document(model, source, payloads)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _with_subgraphs(body: Body) -> Iterator[Body]:
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from _with_subgraphs(graph)


def _may_be_weight(code: int, dims: Iterable[int]) -> bool:
    """Scalars, masks and wide integers in Constant nodes are shapes and settings of the graph."""
    dtype = DTYPES.get(code)
    if dtype is None or min(dims, default=0) <= 0:
        return False
    return dtype.inexact or (dtype.kind == "int" and dtype.bits <= 8)


def _is_manifest(entry: Any) -> bool:
    # Known by its key or by its text, so that damage to one can't make the file look plain.
    return entry.key == MANIFEST_KEY or _encoded(entry.value).startswith(b'{"ckptfmt":')


def _encoded(text: str | bytes) -> bytes:
    """protobuf hands over a string that isn't UTF-8 as bytes."""
    return text if isinstance(text, bytes) else text.encode()


def _name(name: str | bytes) -> str:
    if isinstance(name, bytes):
        raise InvalidFileError(f"the name {name!r} is not UTF-8")
    return name
