"""The formats. Each is imported when it is first considered, and plug-ins come last."""

import os
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from ckptfmt._model.errors import UnsupportedError, UsageError, some, warn
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._ops.lookalikes import explain, explain_folder
from ckptfmt._storage.files import Location, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.source import Source, blaming

ENTRY_POINTS = "ckptfmt.formats"

# Formats with a magic number go before those that are known by a pattern.
_BUILT_IN = (
    "dcp",
    "snnlab",
    "torch",
    "keras",
    "npz",
    "hdf5",
    "huggingface",
    "safetensors",
    "flax",
    "orbax",
    "onnx",
    "popart",
)


def formats() -> Iterator[Format]:
    yield NATIVE
    for name in _BUILT_IN:
        yield import_module(f"ckptfmt.converters.{name}").FORMAT
    yield from _plug_ins()


@cache
def _plug_ins() -> list[Format]:
    from importlib.metadata import entry_points

    found = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            format = entry.load()
            if not isinstance(format, Format):
                raise TypeError(f"it is a {type(format).__name__}, not a Format")
            found.append(format)
        except Exception as error:  # One broken plug-in must not take the others with it.
            warn(f"the format plug-in {entry.value} is skipped: {error}")
    return found


def by_name(name: str) -> Format:
    for format in formats():
        if name.lower() in (format.name, *(suffix[1:] for suffix in format.suffixes)):
            return format
    known = ", ".join(format.name for format in formats())
    raise UsageError(f"there is no format {name!r}; there are {known}")


def for_input(source: Source, name: str | None) -> Format:
    """By name, or else by content, since suffixes lie."""
    considered = formats if name is None else lambda: iter([by_name(name)])
    if source.is_folder and not any(format.detect(source) for format in considered()):
        source.enter(_only_checkpoint_in(source))
    for format in considered():
        if name is not None or format.detect(source):
            return format
    raise UnsupportedError(explain(source))


def _only_checkpoint_in(folder: Source) -> str:
    if explanation := explain_folder(folder):
        raise UnsupportedError(explanation)
    found = []
    for name in folder.listing():
        path = os.path.join(folder.name, name)
        if os.path.isfile(path) and not name.startswith("."):
            with Source(path) as file, blaming(path):
                found += [name] * any(format.detect(file) for format in formats())
    if len(found) != 1:
        holds = f"several checkpoints; name one of {some(found)}" if found else "no checkpoint"
        raise UnsupportedError(f"this folder holds {holds}")
    return found[0]


def for_output(destination: Location, name: str | None, default: Format = NATIVE) -> Format:
    """By name, or else by suffix, or else the default."""
    path = (path_of(destination) or "").lower()
    by_suffix = (format for format in formats() if path and path.endswith(format.suffixes))
    format = next(by_suffix, default) if name is None else by_name(name)
    if format.write is None:
        raise UsageError(f"the format {format.name} is only read; choose another with --to")
    return format
