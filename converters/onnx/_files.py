"""Streaming a model to disk, with external data where it has or needs it."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from onnx import ModelProto, TensorProto

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import CheckpointError, UnsupportedError
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import end_to_end, pump
from ckptfmt._storage.source import Source
from ckptfmt._storage.temporary import TemporaryFile
from ckptfmt.converters.onnx._document import Document, open_document
from ckptfmt.converters.onnx._tensors import DTYPES, clear_data
from ckptfmt.converters.onnx._wire import PROTOBUF_LIMIT, RAW_DATA, Payload

# Half of protobuf's limit, since tools copy an inline model several times over.
EXTERNAL_FROM = 2**30
# Shape inference reads small tensors, and can't follow a reference.
_SMALLEST_EXTERNAL = 1024
# Runtimes map a tensor that starts on a page.
_PAGE = 4096

Digests = Mapping[Blob, str]


def write_model(
    document: Document, output: Output, trailer: Callable[[Digests], bytes] | None
) -> None:
    """`trailer` makes the model's last field, from the digests of all the data."""
    assert document.payloads is not None
    outside = _take_external(document, output, may_move=trailer is not None)
    digests = _write_external(outside, output) if outside else {}
    pieces = document.payloads.restore(document.model.SerializeToString())
    size = sum(piece.size for piece in pieces)
    _check_size(size)
    file = output.main_file()
    digests |= _pump(file, end_to_end(0, pieces))
    if trailer is not None:
        last = trailer(digests)
        _check_size(size + len(last))
        file.write_at(size, last)
    if output.path is not None:
        output.supersede(_our_old_data_files(output.path))


def _take_external(
    document: Document, output: Output, *, may_move: bool
) -> list[tuple[TensorProto, Blob]]:
    """The tensors that go to the data file. A stream has none, so there they become inline."""
    payloads = document.payloads
    assert payloads is not None
    held = []
    for proto in _all_tensors(document.model):
        payload = payloads.find(proto.raw_data)
        if proto.data_location == TensorProto.EXTERNAL:
            dtype = DTYPES.get(proto.data_type)
            size = dtype.nbytes(tuple(proto.dims)) if dtype else None
            held.append((proto, payload.blob if payload else document.reader.external(proto, size)))
        elif payload and payload.number == RAW_DATA:
            held.append((proto, payload.blob))
    moves = may_move and sum(blob.size for _, blob in held) >= EXTERNAL_FROM
    outside = []
    for proto, blob in held:
        is_external = proto.data_location == TensorProto.EXTERNAL
        if is_external or (moves and blob.size >= _SMALLEST_EXTERNAL):
            clear_data(proto)
            if output.path is None:
                proto.raw_data = payloads.marker(Payload(RAW_DATA, blob))
            else:
                outside.append((proto, blob))
    return outside


def _write_external(tensors: list[tuple[TensorProto, Blob]], output: Output) -> dict[Blob, str]:
    placed, end = [], 0
    for _, blob in tensors:
        start = end + -end % (_PAGE if blob.size >= 16 * _PAGE else 64) * bool(blob.size)
        placed.append((start, blob))
        end = start + blob.size
    file = output.side_file()
    digests = _pump(file, placed)
    content = digest("".join(f"{start}:{digests[blob]}" for start, blob in placed).encode())
    name = f"{os.path.basename(output.name)}.{content}.data"
    output.keep(file, name)
    for (proto, blob), (start, _) in zip(tensors, placed, strict=True):
        proto.data_location = TensorProto.EXTERNAL
        for key, value in (("location", name), ("offset", start), ("length", blob.size)):
            proto.external_data.add(key=key, value=str(value))
    return digests


def _pump(file: TemporaryFile, placed: list[tuple[int, Blob]]) -> dict[Blob, str]:
    return {blob: sums.digests for (_, blob), sums in zip(placed, pump(file, placed), strict=True)}


def _check_size(size: int) -> None:
    if size > PROTOBUF_LIMIT:
        raise UnsupportedError(
            f"the model would take {size:,} bytes, and one ONNX file holds 2 GiB; "
            "write it to a path, with external data"
        )


def _all_tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.name not in ("value_info", "metadata_props"):
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _all_tensors(inner)


def _our_old_data_files(path: str) -> set[str]:
    ours = re.compile(re.escape(os.path.basename(path)) + r"\.[0-9a-f]{16}\.data")
    with suppress(CheckpointError), Source(path) as old:
        model: ModelProto = open_document(old).model
        named = {entry.value for proto in _all_tensors(model) for entry in proto.external_data}
        return {name for name in named if isinstance(name, str) and ours.fullmatch(name)}
    return set()
