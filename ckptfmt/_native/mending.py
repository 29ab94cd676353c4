"""Making a damaged shared shard anew, from weights that still have its values.

On a disk such a shard is one file in many folders, so damage to it would cost them all.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.pieces import Box, Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import folder_reader, schema, shards, sharing, unpacking
from ckptfmt._native.folder_layout import Layout
from ckptfmt._native.folder_writer import MANIFEST, as_cut
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import Source, accessing
from ckptfmt._storage.stores import FileInfo, store_for


def mend(folders: Iterable[str], weights: Mapping[str, Tensor]) -> list[str]:
    """Replace the folders' shared shards that are damaged, and return the folders that changed.

    A shard is replaced only by one of the same name, which is to say by what it once was. One
    that these weights don't make up, or that can't be written, is left as it is.
    """
    mender = _Mender(weights)
    mended = []
    for folder in folders:
        with suppress(CheckpointError), accessing(folder):
            if mender.mend(folder):
                mended.append(folder)
    return mended


class _Mender:
    """Mends one folder after another, and reads or makes no shard twice."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        # By a shard's name and stamp, which its links have in common.
        self._verdicts: dict[tuple[str, object], bool] = {}
        # By a shard's name: whether the weights have its values, and where a sound one lies.
        self._can_make: dict[str, bool] = {}
        self._sound: dict[str, tuple[str, FileInfo]] = {}

    def mend(self, folder: str) -> bool:
        """Mend what can be mended in a folder, and return whether that was anything."""
        with Source(os.path.join(folder, MANIFEST)) as source:
            manifest = folder_reader.read_manifest(source)
        has_changed = False
        for number, pieces in self._pieces_by_shard(manifest).items():
            name = manifest.shards[number].name
            if sharing.SHARED_NAME.fullmatch(name) and not self._is_sound(folder, name):
                has_changed |= self._replace(folder, name, pieces)
        return has_changed

    def _pieces_by_shard(self, manifest: schema.Manifest) -> dict[int, dict[str, Tensor]]:
        """Cut the weights as the manifest's are cut, as far as this process holds them."""
        layout = Layout(manifest)
        by_shard: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for number, entry in enumerate(manifest.tensors):
            weight = self._weights.get(unpacking.name_of(entry))
            if weight is None or (weight.dtype, weight.shape) != layout.forms[number]:
                continue
            grid = layout.grids[number]
            for cell in grid.cells():
                if (piece := _piece_of(as_cut(weight), grid.box(cell))) is not None:
                    by_shard[layout.shard_of(number, cell)][entry.key] = piece
        return by_shard

    def _is_sound(self, folder: str, name: str) -> bool:
        path = os.path.join(folder, name)
        info = store_for(path).stat(path)
        if info is None:
            return False
        if (name, info.stamp) not in self._verdicts:
            self._verdicts[name, info.stamp] = shards.is_sound(path)
        if self._verdicts[name, info.stamp]:
            self._sound.setdefault(name, (path, info))
        return self._verdicts[name, info.stamp]

    def _replace(self, folder: str, name: str, pieces: Mapping[str, Tensor]) -> bool:
        """Put a shard back, if these are its pieces, and return whether they are."""
        label = name.removeprefix("shard-").rpartition("-")[0]
        pieces = dict(sorted(pieces.items()))
        if name not in self._can_make:
            self._can_make[name] = sharing.entry_for(label, pieces, {}).name == name
        if not self._can_make[name]:
            return False
        with writing(os.path.join(folder, MANIFEST), WriteOptions()) as output:
            if name not in self._sound or not output.keep_shared(*self._sound[name], name):
                shards.write(output, label, pieces)
        return self._is_sound(folder, name)


def _piece_of(weight: Tensor, box: Box) -> Tensor | None:
    """Return a box of a weight, unless the weight is sharded and this process has another."""
    blob = weight._blob
    if type(blob) is not Part:
        return weight._box(box)
    return Tensor._lazy(weight.dtype, box.shape, blob.local) if blob.box == box else None
