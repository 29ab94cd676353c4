"""An ONNX model whose tensors are lazy, and the places in it where weights live."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    StringStringEntryProto,
    TensorProto,
)

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.container import MANIFEST_KEY
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.onnx._payloads import RAW_DATA, Payload, Payloads
from ckptfmt.converters.onnx._tensors import DTYPES, TensorReader, clear_data, empty_proto

Body = GraphProto | FunctionProto


@dataclass(slots=True)
class Site:
    """An initializer, or the value of a Constant node.

    Attributes:
        value_name: its name in `body`, which a sibling subgraph may use too.
        proto: the message that has its values.
    """

    value_name: str
    body: Body
    proto: TensorProto | SparseTensorProto | AttributeProto
    is_initializer: bool


class Document:
    """A model to read. It is never changed, since lazy tensors go on reading from it.

    Args:
        source: the file that it came from, beside which its external data lies.
        payloads: the data that its markers stand for; None if the model holds its data itself.
    """

    def __init__(
        self, model: ModelProto, source: Source | None = None, payloads: Payloads | None = None
    ) -> None:
        self.model, self.source, self.payloads = model, source, payloads
        self.reader = TensorReader(source, payloads or Payloads())

    @cached_property
    def sites(self) -> dict[str, Site]:
        """Every numeric initializer, and every Constant that may be a weight, by distinct names."""
        all_sites = [site for body in self.bodies() for site in _sites_in(body)]
        namer = Namer({site.value_name for site in all_sites})
        sites: dict[str, Site] = {}
        for site in all_sites:
            name = namer.claim(site.value_name) if site.value_name in sites else site.value_name
            sites[name] = site
        return sites

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensor at each site."""
        return {name: self._read_site(site) for name, site in self.sites.items()}

    def bodies(self) -> Iterator[Body]:
        """Yield the main graph, the functions, and all the graphs inside them."""
        for body in (self.model.graph, *self.model.functions):
            yield from _with_subgraphs(body)

    def strings(self) -> dict[str, list[bytes]]:
        """Return the main graph's initializers that hold text."""
        return {
            proto.name: list(proto.string_data)
            for proto in self.model.graph.initializer
            if proto.data_type == TensorProto.STRING
        }

    def manifest(self) -> bytes | None:
        """Return the text of ckptfmt's manifest, if the model has one."""
        texts = [entry.value for entry in self.model.metadata_props if _is_manifest(entry)]
        return _as_bytes(texts[-1]) if texts else None

    def _read_site(self, site: Site) -> Tensor:
        if isinstance(site.proto, SparseTensorProto):
            return self.reader.sparse(site.proto, site.value_name)
        if isinstance(site.proto, AttributeProto):
            return Tensor(np.array(site.proto.floats, "<f4"))
        return self.reader.dense(site.proto, site.value_name)


class Draft(Document):
    """A copy of a model, less its manifest, for a writer to change.

    Its `tensors` stay those of the original, whatever is put into it.
    """

    def __init__(self, original: Document) -> None:
        model = ModelProto()
        model.CopyFrom(original.model)
        for index in reversed(range(len(model.metadata_props))):
            if _is_manifest(model.metadata_props[index]):
                del model.metadata_props[index]
        super().__init__(model, original.source, original.payloads)
        self.tensors = original.tensors

    def put(self, name: str, tensor: Tensor) -> None:
        """Replace the values at a site, keeping the kind of message that holds them."""
        proto = self.sites[name].proto
        if isinstance(proto, SparseTensorProto):
            elements = tensor.numpy().reshape(-1)
            # By its bits, so that -0.0 is kept.
            indices = np.flatnonzero(elements.view(np.uint8).reshape(elements.size, -1).any(axis=1))
            for part, array in ((proto.values, elements[indices]), (proto.indices, indices)):
                part.CopyFrom(empty_proto(part.name, Tensor(array)))
                self.fill(part, Tensor(array))
        elif isinstance(proto, AttributeProto):
            proto.floats[:] = tensor.numpy().tolist()
        else:
            self.fill(proto, tensor)

    def fill(self, proto: TensorProto, tensor: Tensor) -> None:
        """Replace a proto's data. In a file, what was external stays external."""
        was_external = proto.data_location == TensorProto.EXTERNAL
        clear_data(proto)
        if self.payloads is None:
            proto.raw_data = tensor.tobytes()
            return
        proto.raw_data = self.payloads.add(Payload(RAW_DATA, tensor._blob))
        if was_external:
            proto.data_location = TensorProto.EXTERNAL

    def add_initializer(self, graph: GraphProto, name: str, tensor: Tensor) -> None:
        graph.initializer.append(empty_proto(name, tensor))
        self.fill(graph.initializer[-1], tensor)


def open_document(source: Source) -> Document:
    """Parse a model's structure, and leave its large tensors in the file."""
    payloads = Payloads()
    skeleton = payloads.lift(source.blob)
    with parsing("the ONNX model"):
        model = ModelProto.FromString(skeleton)
    if not model.HasField("graph"):
        raise InvalidFileError("the ONNX model has no graph")
    return Document(model, source, payloads)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the graphs in a node's attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        else:
            yield from attribute.graphs


def _with_subgraphs(body: Body) -> Iterator[Body]:
    yield body
    for node in body.node:
        for graph in subgraphs(node):
            yield from _with_subgraphs(graph)


def _sites_in(body: Body) -> Iterator[Site]:
    if isinstance(body, GraphProto):
        for dense in body.initializer:
            if dense.data_type != TensorProto.STRING:
                yield Site(_checked_name(dense.name), body, dense, is_initializer=True)
        for sparse in body.sparse_initializer:
            yield Site(_checked_name(sparse.values.name), body, sparse, is_initializer=True)
    for node in body.node:
        if node.op_type == "Constant" and node.output and node.attribute:
            name = _checked_name(node.output[0])
            if (proto := _weight_in_constant(node.attribute[0])) is not None:
                yield Site(name, body, proto, is_initializer=False)


def _weight_in_constant(
    attribute: AttributeProto,
) -> TensorProto | SparseTensorProto | AttributeProto | None:
    """Return the message with a Constant node's values, if they may be a weight."""
    dense, sparse = attribute.t, attribute.sparse_tensor
    if attribute.HasField("t") and _may_be_weight(dense.data_type, dense.dims):
        return dense
    if _may_be_weight(sparse.values.data_type, sparse.dims):
        return sparse
    return attribute if attribute.floats else None


def _may_be_weight(data_type: int, dims: Iterable[int]) -> bool:
    """Rule out scalars, masks and wide integers, which are shapes and settings of the graph."""
    dtype = DTYPES.get(data_type)
    if dtype is None or min(dims, default=0) <= 0:
        return False
    return dtype.inexact or (dtype.kind == "int" and dtype.bits <= 8)


def _is_manifest(entry: StringStringEntryProto) -> bool:
    # Known by its key or by its text, so that damage to one can't make the file look plain.
    return entry.key == MANIFEST_KEY or _as_bytes(entry.value).startswith(b'{"ckptfmt":')


def _as_bytes(text: str | bytes) -> bytes:
    # protobuf hands over a string that isn't UTF-8 as bytes.
    return text if isinstance(text, bytes) else text.encode()


def _checked_name(name: str | bytes) -> str:
    if isinstance(name, bytes):
        raise InvalidFileError(f"the name {name!r} is not UTF-8")
    return name
