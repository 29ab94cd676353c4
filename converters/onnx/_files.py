"""The files of a model: the protobuf, and a data file where it has or needs external data."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onnx import TensorProto

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import CheckpointError, UnsupportedError
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.drafts import ANY_TARGET, TemporaryFile, is_draft
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import end_to_end, pump
from ckptfmt._storage.source import Source
from ckptfmt._storage.stores import store_for
from ckptfmt.converters.onnx._document import Draft, open_document
from ckptfmt.converters.onnx._payloads import PROTOBUF_LIMIT, RAW_DATA, Payload
from ckptfmt.converters.onnx._protobuf import looks_like_model
from ckptfmt.converters.onnx._tensors import DTYPES, clear_data

# Half of protobuf's limit, since tools copy an inline model several times over.
EXTERNAL_FROM = 2**30
# Shape inference reads small tensors, and can't follow a reference.
_SMALLEST_EXTERNAL = 1024
# Runtimes map a large tensor that starts on a page.
_PAGE = 4096
_SMALLEST_MAPPED = 16 * _PAGE
_ALIGNMENT = 64

# A data file is named after its model and its content, so it never replaces a different one.
_DATA_ENDING = r"\.[0-9a-f]{16}\.data"

Digests = Mapping[Blob, str]
ProtoWithData = tuple[TensorProto, Blob]


def write_model(
    draft: Draft, output: Output, make_trailer: Callable[[Digests], bytes] | None = None
) -> None:
    """Stream a model to an output. This uses the draft up.

    Args:
        make_trailer: makes the model's last field from the digests of all the data. Only a
            model that has one, and so is laid out by us, has inline data moved out for its size.
    """
    assert draft.payloads is not None
    old_data_files = output.old_side_files(
        re.compile(re.escape(os.path.basename(output.name)) + _DATA_ENDING)
    )
    external = _select_external(draft, may_move_out=make_trailer is not None)
    digests: dict[Blob, str] = {}
    if output.path is None:  # A stream has no place for a data file.
        for proto, blob in external:
            clear_data(proto)
            proto.raw_data = draft.payloads.add(Payload(RAW_DATA, blob))
    elif external:
        digests |= _write_data_file(external, output)

    pieces = draft.payloads.restore(draft.model.SerializeToString())
    size = sum(piece.size for piece in pieces)
    _check_size(size)
    file = output.main_file()
    digests |= _write_blobs(file, end_to_end(0, pieces))
    if make_trailer is not None:
        trailer = make_trailer(digests)
        _check_size(size + len(trailer))
        file.write_at(size, trailer)
    if old_data_files and output.path is not None:
        output.supersede(_unused_by_other_models(set(old_data_files), output.path))


def _select_external(draft: Draft, *, may_move_out: bool) -> list[ProtoWithData]:
    """Return the tensors that belong in the data file."""
    candidates = list(_tensors_with_lazy_data(draft))
    is_large = may_move_out and sum(blob.size for _, blob in candidates) >= EXTERNAL_FROM
    return [
        (proto, blob)
        for proto, blob in candidates
        if proto.data_location == TensorProto.EXTERNAL
        or (is_large and blob.size >= _SMALLEST_EXTERNAL)
    ]


def _tensors_with_lazy_data(draft: Draft) -> Iterator[ProtoWithData]:
    """Yield the tensors whose raw bytes are behind a marker, or in the template's data file."""
    assert draft.payloads is not None
    for proto in _all_tensors(draft.model):
        payload = draft.payloads.find(proto.raw_data)
        is_external = proto.data_location == TensorProto.EXTERNAL
        if payload is not None and (is_external or payload.number == RAW_DATA):
            yield proto, payload.blob
        elif is_external:
            dtype = DTYPES.get(proto.data_type)
            size = None if dtype is None else dtype.nbytes(tuple(proto.dims))
            yield proto, draft.reader.external(proto, size)


def _write_data_file(tensors: list[ProtoWithData], output: Output) -> dict[Blob, str]:
    """Write a data file, point the protos at it, and return the digests of its tensors."""
    placed, end = [], 0
    for _, blob in tensors:
        start = _aligned_start(end, blob.size)
        placed.append((start, blob))
        end = start + blob.size
    file = output.side_file()
    digests = _write_blobs(file, placed)
    content = digest("".join(f"{start}:{digests[blob]}" for start, blob in placed).encode())
    name = f"{os.path.basename(output.name)}.{content}.data"
    output.keep(file, name)
    for (proto, blob), (start, _) in zip(tensors, placed, strict=True):
        clear_data(proto)
        proto.data_location = TensorProto.EXTERNAL
        for key, value in (("location", name), ("offset", start), ("length", blob.size)):
            proto.external_data.add(key=key, value=str(value))
    return digests


def _aligned_start(previous_end: int, size: int) -> int:
    if size == 0:  # Padding could put an empty tensor past the end of the file.
        return previous_end
    alignment = _PAGE if size >= _SMALLEST_MAPPED else _ALIGNMENT
    return previous_end + -previous_end % alignment


def _write_blobs(file: TemporaryFile, placed: list[tuple[int, Blob]]) -> dict[Blob, str]:
    """Write each blob at its offset, and return their digests."""
    checksums = pump(file, placed)
    return {blob: sums.digests for (_, blob), sums in zip(placed, checksums, strict=True)}


def _check_size(size: int) -> None:
    if size > PROTOBUF_LIMIT:
        raise UnsupportedError(
            f"the model would take {size:,} bytes, and one ONNX file holds 2 GiB; "
            "write it to a path, with external data"
        )


def _all_tensors(message: Any) -> Iterator[TensorProto]:
    """Yield every TensorProto in a message, however deep."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is None or field.name in ("value_info", "metadata_props"):
            continue
        is_single = hasattr(value, "ListFields")
        for child in [value] if is_single else value:
            yield from _all_tensors(child)


def _unused_by_other_models(data_files: set[str], model_path: str) -> set[str]:
    """Return those of a model's old data files that no other model beside it refers to.

    A copy of a model, such as best.onnx of latest.onnx, goes on using the original's data file.
    """
    folder, model_name = os.path.split(model_path)
    unused = set(data_files)
    for name, info in store_for(model_path).list(folder).items():
        if name == model_name or name in data_files or is_draft(name, ANY_TARGET):
            continue
        if info.is_folder or info.size == 0:  # A pipe has no size, and must not be opened.
            continue
        try:
            unused -= _data_files_of(os.path.join(folder, name))
        except CheckpointError:
            if name.lower().endswith(".onnx"):  # We can't show that it doesn't need them.
                return set()
    return unused


def _data_files_of(path: str) -> set[str]:
    """Return the names of the data files that a file refers to, if it is an ONNX model."""
    with Source(path) as source:
        if not looks_like_model(source):
            return set()
        model = open_document(source).model
    return {
        os.path.normpath(entry.value)
        for proto in _all_tensors(model)
        for entry in proto.external_data
        if entry.key == "location"
    }
