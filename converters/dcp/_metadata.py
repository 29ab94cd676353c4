"""The pickle that says what a folder holds, and where."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ckptfmt._frameworks.torch.vocabulary import DTYPES
from ckptfmt._model import limits
from ckptfmt._model.blob import Blob
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import checked_shape
from ckptfmt._model.tree import Path
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.torch import pickle_machine
from ckptfmt.converters.torch.pickle_tree import Resolver

METADATA = ".metadata"
_FIELDS = {"state_dict_metadata", "planner_data", "storage_data", "storage_meta", "version"}


@dataclass(frozen=True, slots=True)
class Archive:
    """What one call of torch.save added to a data file."""

    file: str
    blob: Blob


@dataclass(frozen=True, slots=True)
class Chunk:
    offsets: Shape
    shape: Shape
    archive: Archive


@dataclass(frozen=True, slots=True)
class Sharded:
    """A tensor, with the chunks of it that are not empty."""

    dtype: DType
    shape: Shape
    chunks: list[Chunk]


@dataclass(frozen=True, slots=True)
class Item:
    key: str
    path: Path
    stored: Sharded | Archive


def read_items(source: Source) -> list[Item]:
    """In the order of the saved dict. Classes don't count, since trainers subclass them."""
    blob = _pickle_of(source)
    with parsing(METADATA):
        raw, _ = pickle_machine.run(io.BytesIO(blob.read()))
        fields = Resolver(blob.size).resolve(raw).state
        if others := [name for name in fields if name not in _FIELDS and fields[name] is not None]:
            source.left_out.append(f"the fields {quote_names(others)} of {METADATA}")
        described, archives = fields["state_dict_metadata"], _archives(source, fields)
        paths = _paths(fields.get("planner_data"), source)
        if lacking := [key for key in paths if key not in described]:
            raise InvalidFileError(
                f"{METADATA} names {quote_names(lacking)}, but has no data for that"
            )
        items = []
        for key in paths | described:
            if type(key) is not str:
                raise TypeError("a key is not text")
            stored = _stored(key, described[key].state or {}, archives[key])
            items.append(Item(key, paths.get(key, (key,)), stored))
        return items


def _pickle_of(source: Source) -> Blob:
    names = source.listing()
    if METADATA in names:
        blob = source.member(METADATA).blob
        if blob.size > limits.PICKLE_BYTES:
            raise UnsupportedError(f"{METADATA} is longer than {limits.PICKLE_BYTES:,} bytes")
        return blob
    if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
        raise UnsupportedError(
            "each rank saved its own part (use_collectives=False), and nothing says whether "
            "all of them finished; load it with torch, and save it with use_collectives=True"
        )
    raise InvalidFileError(
        f"this distributed checkpoint is unfinished: it has no {METADATA}, which is written "
        "last. If it was copied, the copy may have skipped that hidden file"
    )


def _paths(planner_data: Any, source: Source) -> dict[Any, Path]:
    """A key is its path joined with dots, which names have too. Other planners keep no paths."""
    is_default = isinstance(planner_data, dict) and all(
        type(path) is tuple and path and all(type(step) in (str, int) for step in path)
        for path in planner_data.values()
    )
    if planner_data and not is_default:
        source.note("its planner's data is of an unknown kind, so its keys were not taken apart")
    return dict(planner_data) if is_default else {}


def _archives(source: Source, fields: dict[str, Any]) -> dict[Any, dict[Shape, Archive]]:
    """Key → a chunk's offsets → where it is."""
    archives: dict[Any, dict[Shape, Archive]] = defaultdict(dict)
    extents = []
    for index, place in fields["storage_data"].items():
        key, offsets = index.state["fqn"], index.state.get("offset")
        if transforms := place.state.get("transform_descriptors"):
            raise UnsupportedError(
                f"{key!r} was saved through the extension {quote_names(transforms)}; save it without"
            )
        name, start, length = (place.state[f] for f in ("relative_path", "offset", "length"))
        if not type(start) is type(length) is int:
            raise TypeError("an offset or a length is not an integer")
        data, file = source.sibling(name), f"{source.name}/{name}"
        with errors_at(file):
            archive = Archive(file, data.window(start, length))
        archives[key][() if offsets is None else _size(offsets, key)] = archive
        extents.append((name, start, start + length))
    for (name, _, end), (next_name, start, _) in pairwise(sorted(extents)):
        if name == next_name and start < end:
            raise InvalidFileError(f"{METADATA} has two entries for the same bytes of {name!r}")
    return archives


def _stored(key: str, fields: dict[str, Any], archives: dict[Shape, Archive]) -> Sharded | Archive:
    def archive_at(offsets: Shape) -> Archive:
        if offsets not in archives:
            raise InvalidFileError(f"{METADATA} doesn't say where all of {key!r} is")
        return archives[offsets]

    if "chunks" not in fields:
        return archive_at(())
    properties = fields["properties"].state
    # Older releases pickle the properties as a dict.
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if dtype not in DTYPES:
        raise UnsupportedError(f"tensor {key!r} is of the unknown type {str(dtype)!r}")
    boxes = [
        (_size(chunk.state["offsets"], key), _size(chunk.state["sizes"], key))
        for chunk in fields["chunks"]
    ]
    chunks = [Chunk(at, shape, archive_at(at)) for at, shape in boxes if 0 not in shape]
    return Sharded(DTYPES[dtype], _size(fields["size"], key), chunks)


def _size(size: Any, key: str) -> Shape:
    """A torch.Size, or a plain sequence."""
    return checked_shape(size if type(size) in (tuple, list) else size.args[0], key)
