"""The checkpoint that the ranks' files make together."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.containers import children, emptied, refilled
from ckptfmt._frameworks.torch.conventions import convention_of
from ckptfmt._frameworks.torch.layout import to_checkpoint
from ckptfmt._frameworks.torch.survey import survey
from ckptfmt._model.compare import same
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.flat import Namer, entries, tree_name
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.fsdp._dtensors import Piece, assemble, piece_of, pieces_in
from ckptfmt.converters.fsdp._families import Family, families_in, family_of
from ckptfmt.converters.torch import saved_objects

_OTHER_RANKS = "other_ranks"
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")

# A rank → its value at one place in the saved object.
_ByRank = Mapping[int, Any]


def read(source: Source) -> ReadResult:
    files, merger = saved_objects.TorchFiles(source), _Merger()
    with parsing("the ranks' files"):
        if source.is_folder:
            root = _read_folder(source, files, merger)
        else:
            root = merger.merge(_read_with_siblings(source, files), ())
        _check_differences(root, merger.differing)
    result = to_checkpoint(root)
    checkpoint, notes = result.checkpoint, result.notes
    if merger.differing:
        by_name = {tree_name(path): values for path, values in merger.differing.items()}
        key = Namer({key for key in checkpoint.state if type(key) is str}).claim(_OTHER_RANKS)
        checkpoint = replace(checkpoint, state={**checkpoint.state, key: by_name})
        notes += (
            f"the ranks differ in {quote_names(by_name)}; the first rank's values were taken, and "
            f"the others' are in the state {key!r}",
        )
    files.expect_expansion(sum(entry.tensor.nbytes for entry in entries(checkpoint)))
    return replace(result, checkpoint=checkpoint, notes=notes, checksums="crc32")


def _read_with_siblings(file: Source, files: saved_objects.TorchFiles) -> _ByRank:
    """Return what a rank's file holds, and what the other ranks' files beside it do."""
    family = None if file.path is None else family_of(file, os.path.basename(file.path))
    members = {} if family is None else family.members(_names_beside(file))
    if not members:
        return {0: saved_objects.load(file)}
    return {rank: files.load(name) for rank, name in members.items()}


def _names_beside(file: Source) -> list[str]:
    with Source(os.path.dirname(file.path or "") or ".") as folder:
        return folder.listing()


def _read_folder(folder: Source, files: saved_objects.TorchFiles, merger: "_Merger") -> Any:
    """Return a folder's one saved object, or a dict of a model's and those that go with it."""
    families = families_in(folder)
    if not families:
        raise UnsupportedError("no file here has its rank in its name; number them, as rank0.pt")
    folder.expect_to_read_all()

    def merged(family: Family, path: Path) -> Any:
        members = family.members(folder.listing())
        return merger.merge({rank: files.load(name) for rank, name in members.items()}, path)

    if len(families) == 1:
        return merged(families[0], ())
    if len({re.sub(r"\d+", "", family.key) for family in families}) == len(families):
        root = {family.key: merged(family, (family.key,)) for family in families}
        parts = survey(root, convention_of(root))
        if len({path[:1] for path in parts.models}) == 1:
            return root
    firsts = [next(iter(family.members(folder.listing()).values())) for family in families]
    raise UnsupportedError(
        f"this folder holds several checkpoints; name one of {quote_names(firsts)}"
    )


class _Merger:
    """Makes one saved object of those of all the ranks.

    Attributes:
        differing: path → the other ranks' values, wherever some are not the first rank's.
    """

    def __init__(self) -> None:
        self.differing: dict[Path, dict[int, Any]] = {}
        self._tensors: dict[tuple[Any, ...], Tensor] = {}

    def merge(self, values: _ByRank, path: Path) -> Any:
        first, *others = values.values()
        pieces = [piece for piece in map(piece_of, values.values()) if piece is not None]
        if len(pieces) == len(values):
            return self._tensor(tree_name(path), pieces)
        keys = [key for key, _ in children(first)]
        if keys and all([key for key, _ in children(other)] == keys for other in others):
            items = [
                (
                    key,
                    self.merge({rank: value[key] for rank, value in values.items()}, (*path, key)),
                )
                for key in keys
            ]
            return refilled(emptied(first), items)
        if any(next(pieces_in(value), None) for value in values.values()):
            raise UnsupportedError(
                f"the ranks' DTensors in {tree_name(path) or 'these files'!r} can't be paired. "
                "They are of different runs or of a pipeline's stages, or lie in a pickled "
                "object; save state dicts with torch.distributed.checkpoint"
            )
        if not all(same(first, other) for other in others):
            self.differing[path] = dict(list(values.items())[1:])
        return first

    def _tensor(self, name: str, pieces: list[Piece]) -> Tensor:
        """Return the whole tensor, which is the same one for each name of a tied weight."""
        tensor = assemble(name, pieces)
        parts = [piece.local for piece in pieces if type(piece.local) is Tensor]
        identities = tuple(part._identity for part in parts if part.size)
        if not identities:
            return tensor
        return self._tensors.setdefault((tensor.shape, pieces[0].placements, identities), tensor)


def _check_differences(root: Any, differing: Mapping[Path, Any]) -> None:
    """Refuse ranks that differ in more than buffers, random states and the like."""
    parts = survey(root, convention_of(root))
    for path in differing:
        in_optimizer = any(path[: len(start)] == start for start in parts.optimizers)
        if path in parts.counters.values() or (in_optimizer and path[-1:] == ("step",)):
            raise InvalidFileError(
                f"the ranks' files are of different steps: they differ in {tree_name(path)!r}"
            )
        is_parameter = path[:-1] in parts.models and _PARAMETER.search(tree_name(path[-1:]))
        if in_optimizer or is_parameter or path in parts.models:
            raise UnsupportedError(
                f"{tree_name(path)!r} differs between the ranks and is no DTensor, so nothing says "
                "how to put it together"
            )
