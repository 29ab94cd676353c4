"""The formats. Each is imported when it is first considered, and plug-ins come last."""

import os
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from ckptfmt._files.lookalikes import explain, explain_folder
from ckptfmt._model.errors import RefusedError, UnsupportedError, UsageError, quote_names, warn
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._storage.files import Location, name_of, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.source import Source, errors_at
from ckptfmt._storage.stores import store_for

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
)


def formats() -> Iterator[Format]:
    yield NATIVE
    for name in _BUILT_IN:
        yield import_module(f"ckptfmt.converters.{name}").FORMAT
    yield import_module("ckptfmt.converters.onnx").POPART
    yield from _plug_ins()


@cache
def _plug_ins() -> list[Format]:
    from importlib.metadata import entry_points

    from ckptfmt._files.plug_ins import confined

    found = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            format = entry.load()
            if not isinstance(format, Format):
                raise TypeError(f"it is a {type(format).__name__}, not a Format")
            found.append(confined(format))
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
        facts = folder.facts(name)
        # A pipe has no size, and is left unread.
        if facts and (facts.size or facts.is_folder) and not name.startswith("."):
            with Source(os.path.join(folder.path or "", name)) as file, errors_at(file.name):
                considered = [NATIVE] if facts.is_folder else formats()
                if any(format.detect(file) for format in considered):
                    found.append(f"{name}/" if facts.is_folder else name)
    if len(found) == 1 and found[0].endswith("/"):
        raise UnsupportedError(f"this folder is no checkpoint; name {found[0]!r}, which is in it")
    if len(found) != 1:
        holds = (
            f"several checkpoints; name one of {quote_names(found)}" if found else "no checkpoint"
        )
        raise UnsupportedError(f"this folder holds {holds}")
    return found[0]


def check_no_mixture(destination: Location, format: Format) -> None:
    """A native folder must not share its place with a checkpoint of another format."""
    path = path_of(destination)
    found = None if path is None else store_for(path).facts(path)
    if found is None or not found.is_folder:
        return
    with Source(destination) as folder:
        considered = formats() if format.name == NATIVE.name else [NATIVE]
        old = next((own for own in considered if own.detect(folder)), format)
    if old.name != format.name:
        raise RefusedError(
            f"this folder holds a {old.name} checkpoint, which a {format.name} one can't replace "
            "in one step; choose another name, or delete it first"
        )


def for_output(destination: Location, name: str | None, default: Format = NATIVE) -> Format:
    """By name, or else by suffix, or else the default."""
    path = name_of(destination).lower() if path_of(destination) else ""
    by_suffix = (format for format in formats() if path and path.endswith(format.suffixes))
    format = next(by_suffix, default) if name is None else by_name(name)
    if format.write is None:
        raise UsageError(f"the format {format.name} is only read; choose another with --to")
    return format
