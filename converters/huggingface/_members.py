"""The torch and safetensors files in a folder, each read and written by its format."""

from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters import torch
from ckptfmt.converters.safetensors import single_file


class MemberReader:
    """A reader of a folder's files, which sums up what they show of the folder.

    A file's notes are not among that, since they take it for a whole checkpoint.
    """

    def __init__(self, folder: Source) -> None:
        self.folder = folder
        self._results: dict[str, ReadResult] = {}

    def read(self, name: str) -> ReadResult:
        """Read one file by its content, or by its suffix if it is too damaged for that."""
        file = self.folder.member(name)
        with errors_at(file.name):
            if single_file.detect(file) or (
                _is_safetensors(name) and not torch.FORMAT.detect(file)
            ):
                self._results[name] = single_file.read(file)
            else:
                self._results[name] = torch.FORMAT.read_result(file)
        return self._results[name]

    @property
    def left_out(self) -> tuple[str, ...]:
        """What the files that were read hold besides a checkpoint."""
        return tuple(
            f"{item} in {name!r}" for name, file in self._results.items() for item in file.left_out
        )

    @property
    def checksums(self) -> str | None:
        """The kind of checksums in the first file of weights that has any."""
        kinds = (file.checksums for file in self._results.values() if file.checkpoint.weights)
        return next(filter(None, kinds), None)


def write(name: str, checkpoint: Checkpoint, output: Output, *, is_vetted: bool = False) -> None:
    """Write one file of the folder. A vetted one gets its pickled objects without any option."""
    write_file = single_file.write if _is_safetensors(name) else torch.FORMAT.write
    assert write_file is not None
    with output.member(name) as member:
        if is_vetted:
            member.options = replace(member.options, trust_records=True)
        write_file(checkpoint, member)


def _is_safetensors(name: str) -> bool:
    return name.endswith(single_file.SUFFIX)
