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
class Extent:
    """The bytes that one call of torch.save added to a file: a whole archive."""

    file: str
    blob: Blob


@dataclass(frozen=True, slots=True)
class Chunk:
    """The box of a tensor that one rank saved."""

    offsets: Shape
    shape: Shape
    extent: Extent


@dataclass(frozen=True, slots=True)
class Sharded:
    """A tensor, with the chunks of it that are not empty."""

    dtype: DType
    shape: Shape
    chunks: list[Chunk]


@dataclass(frozen=True, slots=True)
class Item:
    """One value of the flattened state dict: a tensor in chunks, or any object saved whole."""

    key: str
    path: Path
    stored: Sharded | Extent


@dataclass(frozen=True)
class Metadata:
    """A folder's items, in the order of the saved dict, and what the user should know of them."""

    items: list[Item]
    notes: tuple[str, ...]
    left_out: tuple[str, ...]


def read_metadata(source: Source) -> Metadata:
    """Read a folder's index. Its objects go by their fields, since trainers subclass them."""
    blob = _open_pickle(source)
    notes, left_out = [], []
    with parsing(METADATA):
        raw, _ = pickle_machine.run(io.BytesIO(blob.read()))
        fields = Resolver(blob.size).resolve(raw).state
        if unknown := [name for name in fields if name not in _FIELDS and fields[name] is not None]:
            left_out.append(f"the fields {quote_names(unknown)} of {METADATA}")
        descriptions = fields["state_dict_metadata"]
        extents = _extents(source, fields["storage_data"])

        # A key is its path joined with dots, which names have too. Other planners keep no paths.
        paths = {}
        planner_data = fields.get("planner_data")
        if _is_table_of_paths(planner_data):
            paths = dict(planner_data)
        elif planner_data:
            notes.append(
                "its planner's data is of an unknown kind, so its keys were not taken apart"
            )
        items = _items(descriptions, paths, extents)
    return Metadata(items, tuple(notes), tuple(left_out))


def _open_pickle(source: Source) -> Blob:
    """Return the bytes of a folder's metadata, or say why it has none."""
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


def _is_table_of_paths(planner_data: Any) -> bool:
    """Tell whether a planner's data is what the default planner keeps: key → path."""
    return isinstance(planner_data, dict) and all(map(_is_path, planner_data.values()))


def _is_path(path: Any) -> bool:
    return type(path) is tuple and len(path) > 0 and all(type(key) in (str, int) for key in path)


def _extents(source: Source, storage_data: dict[Any, Any]) -> dict[Any, dict[Shape, Extent]]:
    """Return key → a chunk's offsets → where it is. An object that is saved whole is at ()."""
    extents: dict[Any, dict[Shape, Extent]] = defaultdict(dict)
    byte_ranges = []
    for index, location in storage_data.items():
        key, offsets = index.state["fqn"], index.state.get("offset")
        if transforms := location.state.get("transform_descriptors"):
            names = quote_names(transforms)
            raise UnsupportedError(
                f"{key!r} was saved through the extension {names}; save it without"
            )
        file_name = location.state["relative_path"]
        start, length = location.state["offset"], location.state["length"]
        if type(start) is not int or type(length) is not int:
            raise TypeError("an offset or a length is not an integer")
        data = source.sibling(file_name)
        file = f"{source.name}/{file_name}"
        with errors_at(file):
            extent = Extent(file, data.window(start, length))
        extents[key][() if offsets is None else _shape(offsets, key)] = extent
        byte_ranges.append((file_name, start, start + length))
    _check_disjoint(byte_ranges)
    return extents


def _check_disjoint(byte_ranges: list[tuple[str, int, int]]) -> None:
    """Refuse ranges, each a file's name with a start and an end, of which two overlap."""
    for (name, _, end), (next_name, next_start, _) in pairwise(sorted(byte_ranges)):
        if name == next_name and next_start < end:
            raise InvalidFileError(f"{METADATA} has two entries for the same bytes of {name!r}")


def _items(
    descriptions: dict[Any, Any], paths: dict[Any, Path], extents: dict[Any, dict[Shape, Extent]]
) -> list[Item]:
    if lacking := [key for key in paths if key not in descriptions]:
        raise InvalidFileError(f"{METADATA} names {quote_names(lacking)}, but has no data for that")
    items = []
    for key in paths | descriptions:  # The paths have the order of the saved dict.
        if type(key) is not str:
            raise TypeError("a key is not text")
        stored = _stored(key, descriptions[key].state, extents[key])
        items.append(Item(key, paths.get(key, (key,)), stored))
    return items


def _stored(key: str, fields: Any, extents: dict[Shape, Extent]) -> Sharded | Extent:
    """Return where an item is, given the fields of its description. An object's has none."""

    def extent_at(offsets: Shape) -> Extent:
        if offsets not in extents:
            raise InvalidFileError(f"{METADATA} doesn't say where all of {key!r} is")
        return extents[offsets]

    if not fields or "chunks" not in fields:
        return extent_at(())
    properties = fields["properties"].state
    # Older releases pickle the properties as a dict.
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if dtype not in DTYPES:
        raise UnsupportedError(f"tensor {key!r} is of the unknown type {str(dtype)!r}")
    chunks = []
    for chunk in fields["chunks"]:
        offsets = _shape(chunk.state["offsets"], key)
        shape = _shape(chunk.state["sizes"], key)
        if 0 not in shape:
            chunks.append(Chunk(offsets, shape, extent_at(offsets)))
    return Sharded(DTYPES[dtype], _shape(fields["size"], key), chunks)


def _shape(size: Any, key: str) -> Shape:
    """Return the numbers in the record of a torch.Size, or in a plain sequence."""
    return checked_shape(size if type(size) in (tuple, list) else size.args[0], key)
