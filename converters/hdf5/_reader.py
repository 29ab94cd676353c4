"""Reading HDF5, with our manifest or without."""

from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.compare import same
from ckptfmt._model.errors import InvalidFileError, quote_names
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage.source import Source
from ckptfmt.converters.hdf5._writer import ATTRIBUTES, CARRIER, DATASETS, MANIFEST
from ckptfmt.converters.hdf5.contents import contents_of


def read(source: Source) -> Checkpoint:
    contents = source.once(contents_of)
    tensors = dict(contents.tensors)
    manifest = tensors.pop(MANIFEST, None)
    state = {ATTRIBUTES: contents.attributes, DATASETS: contents.others}
    if manifest is not None and source.use_manifest:
        checkpoint = unpack(source, CARRIER.name, manifest.tobytes(), tensors)
        _check_unedited(state, checkpoint)
        return checkpoint
    return Checkpoint(
        weights=tensors,
        state={key: value for key, value in state.items() if value},
        origin=Origin(CARRIER.name, {"groups": contents.groups}),
    )


def _check_unedited(found: dict[str, dict[str, Any]], checkpoint: Checkpoint) -> None:
    """The manifest has its own copy of attributes and text, which would hide an edit to them."""
    written = checkpoint.state if layout_of(checkpoint, CARRIER.name) else {}
    for kind, by_path in found.items():
        own = written.get(kind)
        own = own if isinstance(own, dict) else {}
        if edited := [path for path, value in by_path.items() if not same(value, own.get(path))]:
            raise InvalidFileError(
                f"the file doesn't match its manifest: it has other {kind} at {quote_names(edited)}. "
                f"{IF_EDITED}",
                rule="manifest-match",
            )
