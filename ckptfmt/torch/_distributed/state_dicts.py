"""A storage writer for those who call torch.distributed.checkpoint themselves."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.planner import WriteItem

from ckptfmt._frameworks.torch.flat_keys import checkpoint_of
from ckptfmt._live import per_rank
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UnsupportedError, quote_names, warn
from ckptfmt._model.pieces import Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path
from ckptfmt._native.folder_writer import as_cut
from ckptfmt._storage.checksums import tensor_digest
from ckptfmt.torch import _tensors
from ckptfmt.torch._distributed.outlines import Assembly, Reference, outline
from ckptfmt.torch._distributed.writer import PieceWriter

# The planner has dropped all copies but one before the writer sees them. Up to this size each rank
# sends its copy along, in case they differ, as random states and running statistics do.
_SENT_BYTES = 2**16


class StorageWriter(PieceWriter):
    """A writer with which `torch.distributed.checkpoint.save` makes a native folder.

    Args:
        path: a path or a URL that every rank can reach.
        fsync: whether the folder is on the disk when the save returns.
        max_shard_size: the most that a rank puts into one file, though it cuts no piece.
    """

    def _outline(self, planner: Any) -> bytes:
        paths, items = getattr(planner, "mappings", {}), []
        self._digests: dict[str, str | None] = {}
        references: dict[object, Reference] = {}
        for name, value in planner.state_dict.items():
            if isinstance(value, torch.Tensor):
                if not _tensors.is_dense(value):
                    raise UnsupportedError(f"{name!r} is sparse; ckptfmt.torch.save can store it")
                value = _tensors.lazy(value, name)
                references[value._identity] = reference = _reference(name, value)
                self._digests[name] = reference.digest
            else:
                value = _tensors.to_tree(value, (name,))
            items.append((paths.get(name, (name,)), value))

        def refer(tensor: Tensor) -> Reference:
            # The planner knows nothing of a tensor inside another value, such as a tuple.
            if tensor._identity not in references:
                name, digest = f"#{len(references)}", tensor_digest(tensor)
                reference = Reference(name, tensor.dtype, tensor.shape, digest, tensor.tobytes())
                references[tensor._identity] = reference
            return references[tensor._identity]

        return outline(items, refer)

    def _piece(self, item: WriteItem, planner: Any) -> tuple[str, Tensor, str | None]:
        name = item.index.fqn
        return name, as_cut(_tensors.lazy(planner.resolve_data(item), name)), self._digests[name]

    def _checkpoint(self, outlines: list[bytes], assembly: Assembly) -> Checkpoint:
        # Ranks may have different keys, so each one's view has those of the others too.
        common: dict[Path, Any] = {}
        differences = []
        for items in map(assembly.read, outlines):
            differing = {}
            for path, value in items:
                if not per_rank.is_same(common.setdefault(path, value), value):
                    differing[path] = value
            differences.append(differing)
        first = checkpoint_of(common.items())
        if numbered := list(_numbered_keys(first.state)):
            warn(
                f"the planner has made text of the keys in {quote_names(numbered)}, which may "
                "have been numbers; ckptfmt.torch.save keeps them"
            )
        views = (
            checkpoint_of((common | differing).items()) if differing else first
            for differing in differences
        )
        return per_rank.merged(views, assembly.digest_of)


def _reference(name: str, tensor: Tensor) -> Reference:
    """Return the reference to a tensor that the planner knows by this name."""
    if type(tensor._blob) is Part:
        return Reference(name, tensor.dtype, tensor.shape, None)
    content = tensor.tobytes() if tensor.nbytes <= _SENT_BYTES else None
    return Reference(name, tensor.dtype, tensor.shape, tensor_digest(tensor), content)


def _numbered_keys(tree: Any, name: str = "") -> Iterator[str]:
    """Yield the name of each dict whose keys are all digits."""
    if isinstance(tree, Mapping):
        if tree and all(type(key) is str and key.isdigit() for key in tree):
            yield name
        for key, value in tree.items():
            yield from _numbered_keys(value, f"{name}.{key}".lstrip("."))
