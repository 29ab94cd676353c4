"""The torch and safetensors files in a folder, each through its own format."""

from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._frameworks.torch.layout import BARE_VALUE
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters import safetensors, torch
from ckptfmt.converters.safetensors import single_file


def read(source: Source, name: str) -> tuple[Checkpoint, bool]:
    """One file's checkpoint, and whether it came from a manifest."""
    member = source.member(name)
    member.notes, member.left_out = [], []  # Its notes take it for a whole checkpoint.

    with errors_at(member.name):
        is_torch = not single_file.detect(member) and (
            torch.FORMAT.detect(member) or not _is_safe(name)
        )
        result = (torch if is_torch else safetensors).FORMAT.read_result(member)
    source.left_out += [f"{item} in {name!r}" for item in (*result.left_out, *member.left_out)]
    if result.checkpoint.weights:
        source.checksums = source.checksums or result.checksums or member.checksums
    return result.checkpoint, result.has_manifest or member.has_manifest


def _is_safe(name: str) -> bool:
    return name.endswith(".safetensors")


def write(name: str, checkpoint: Checkpoint, output: Output, *, is_vetted: bool = False) -> None:
    writer = (safetensors if _is_safe(name) else torch).FORMAT.write
    assert writer is not None
    with output.member(name) as member:
        if is_vetted:
            member.options = replace(member.options, trust_records=True)
        writer(checkpoint, member)


def saved_object(checkpoint: Checkpoint) -> Any:
    """What torch.load would return for a file."""
    return assemble(checkpoint, objects=True)


def of_object(value: Any) -> Checkpoint:
    return Checkpoint(state={BARE_VALUE: value}, origin=torch_origin({"part": "state"}))


def torch_origin(root: dict[str, Any]) -> Origin:
    return Origin(torch.FORMAT.name, {"root": root})
