"""The formats. Each is imported when it is first considered, and plug-ins come last."""

import os
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from ckptfmt._files.lookalikes import explain, explain_folder
from ckptfmt._model.errors import RefusedError, UnsupportedError, UsageError, quote_names, warn
from ckptfmt._model.options import Spelling, assumption
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._storage import wrappers
from ckptfmt._storage.files import Location, name_of, path_of
from ckptfmt._storage.format import Format
from ckptfmt._storage.source import Source, errors_at
from ckptfmt._storage.stores import store_for

ENTRY_POINTS = "ckptfmt.formats"
# The assumption that names a file or folder in an archive.
_MEMBER = "member"

# Formats with a magic number go before those that are known by a pattern.
_BUILT_IN = (
    "dcp",
    "snnlab",
    "deepspeed",
    "sb3",
    "fsdp",
    "torch",
    "tensorflow",
    "keras",
    "npz",
    "hdf5",
    "huggingface",
    "safetensors",
    "flax",
    "orbax",
    "pickles",
    "onnx",
)
# Not ".tar", with which many torch files are named.
_COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".xz", ".zst")
# These promise a program for some runtime, which a file of weights is not.
_EXPORT_SUFFIXES = (
    ".gguf",
    ".ggml",
    ".tflite",
    ".pte",
    ".ort",
    ".engine",
    ".mlmodel",
    ".mlpackage",
)


def formats() -> Iterator[Format]:
    """Yield the formats in the order in which they are tried."""
    yield NATIVE
    for name in _BUILT_IN:
        yield import_module(f"ckptfmt.converters.{name}").FORMAT
    yield import_module("ckptfmt.converters.onnx").POPART
    yield from _plug_ins()


@cache
def _plug_ins() -> list[Format]:
    from importlib.metadata import entry_points

    from ckptfmt._files.plug_ins import confined

    plug_ins = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            format = entry.load()
            if not isinstance(format, Format):
                raise TypeError(f"it is a {type(format).__name__}, not a Format")
            plug_ins.append(confined(format))
        except Exception as error:  # One broken plug-in must not take the others with it.
            warn(f"the format plug-in {entry.value} is skipped: {error}")
    return plug_ins


def by_name(name: str) -> Format:
    """Return the format that has this name, or this suffix without its dot."""
    for format in formats():
        if name.lower() in (format.name, *(suffix[1:] for suffix in format.suffixes)):
            return format
    known = ", ".join(format.name for format in formats())
    raise UsageError(f"there is no format {name!r}; there are {known}")


def detect(source: Source, name: str | None = None) -> Format | None:
    """Return the first format that knows a source by its content; given a name, try only that."""
    considered = formats() if name is None else [by_name(name)]
    return next((format for format in considered if format.detect(source)), None)


def for_input(source: Source, name: str | None) -> Format:
    """Choose a source's format by name, or else by content, since suffixes lie.

    A wrapper is unpacked, and a folder that is no checkpoint is entered if it holds just one.
    """
    unwrap(source)
    if source.is_folder:
        if (format := detect(source, name)) is not None:
            return format
        source.enter(_only_checkpoint_in(source))
        return for_input(source, name)
    format = detect(source) if name is None else by_name(name)
    if format is None:
        raise UnsupportedError(explain(source))
    return format


def unwrap(source: Source) -> None:
    """Unpack a source until it is no wrapper. A zip archive of a format's own stays as it is."""
    is_outermost = not source.wrappers
    while (wrapper := wrappers.wrapper_of(source)) is not None and detect(source) is None:
        wrappers.unpack(source, wrapper)
        if wrapper.is_archive and is_outermost:
            _enter_member(source, str(source.assumed.get(_MEMBER) or ""))
            is_outermost = False


def _enter_member(archive: Source, path: str) -> None:
    for step in filter(None, path.split("/")):
        if step not in archive.listing():
            known = quote_names(archive.listing())
            raise UsageError(f"the archive has no member {step!r} there, but {known}")
        archive.enter(step)


def _only_checkpoint_in(folder: Source) -> str:
    """Return the name of the one checkpoint file in a folder, or raise."""
    if explanation := explain_folder(folder):
        raise UnsupportedError(explanation)
    # Pickles and wrappers may hold anything, so they count only where there is nothing else.
    names, doubtful = [], []
    for name in folder.listing():
        info = folder.facts(name)
        # A pipe has no size, and is left unread.
        if info is None or not (info.size or info.is_folder) or name.startswith("."):
            continue
        shown = os.path.join(folder.name, name)
        with Source(os.path.join(folder.path or "", name)) as member, errors_at(shown):
            if info.is_folder and NATIVE.detect(member):
                names.append(f"{name}/")
            elif not info.is_folder:
                format = detect(member)
                if format is not None and format.name != "pickle":
                    names.append(name)
                elif format is not None or wrappers.wrapper_of(member) is not None:
                    doubtful.append(name)
    # Paddle's optimizer is read with its weights.
    names = names or [name for name in doubtful if not name.endswith(".pdopt")]
    if folder.wrappers and (len(names) != 1 or names[0].endswith("/")):
        raise UnsupportedError(
            f"this archive is not one checkpoint; {assumption(_MEMBER)} chooses among "
            f"{quote_names(names or folder.listing()) or 'no files'}"
        )
    if not names:
        raise UnsupportedError("this folder holds no checkpoint")
    if len(names) > 1:
        raise UnsupportedError(
            f"this folder holds several checkpoints; name one of {quote_names(names)}"
        )
    if names[0].endswith("/"):
        raise UnsupportedError(f"this folder is no checkpoint; name {names[0]!r}, which is in it")
    return names[0]


def check_no_mixture(destination: Location, format: Format) -> None:
    """Refuse to let a native folder share its place with a checkpoint of another format."""
    path = path_of(destination)
    info = None if path is None else store_for(path).stat(path)
    if info is None or not info.is_folder:
        return
    with Source(destination) as folder:
        old = detect(folder, None if format.name == NATIVE.name else NATIVE.name)
    if old is not None and old.name != format.name:
        raise RefusedError(
            f"this folder holds a {old.name} checkpoint, which a {format.name} one can't replace "
            "in one step; choose another name, or delete it first"
        )


def by_suffix(name: str) -> Format | None:
    """Return the format that a file's name stands for, if any."""
    return next((format for format in formats() if name.lower().endswith(format.suffixes)), None)


def for_output(destination: Location, name: str | None, default: Format = NATIVE) -> Format:
    """Choose the format to write by name, or else by suffix, or else take the default."""
    if name is not None:
        format = by_name(name)
    elif path_of(destination):
        if name_of(destination).lower().endswith(_COMPRESSED_SUFFIXES):
            raise UsageError(
                "ckptfmt reads compressed files, but writes none; leave that suffix out, and "
                "compress the result",
                path=name_of(destination),
            )
        format = by_suffix(name_of(destination)) or default
        if format is default and name_of(destination).lower().endswith(_EXPORT_SUFFIXES):
            raise UsageError(
                "ckptfmt doesn't export a model for that runtime; write a format that its own "
                "converter reads, such as safetensors",
                path=name_of(destination),
            )
    else:
        format = default
    if format.write is None:
        remedy = Spelling("--to", "format=")
        raise UsageError(f"the format {format.name} is only read; choose another with {remedy}")
    return format
