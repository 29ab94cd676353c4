"""Keras: the `.keras` archive, `.weights.h5`, and the legacy `.h5` of Keras 2."""

from ckptfmt._frameworks.keras.layout import CONFIG, METADATA, NAME, SUFFIXES
from ckptfmt._storage import zip_reader
from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters import hdf5

_is_keras_hdf5 = deferred(f"{__name__}._reader", "is_keras_hdf5")


def _detect(source: Source) -> bool:
    if members := {*zip_reader.directory(source), *source.listing()}:
        has_weights = any(name.startswith("model.weights.") for name in members)
        return has_weights and {CONFIG, METADATA} <= members
    return hdf5.FORMAT.detect(source) and bool(_is_keras_hdf5(source))


FORMAT = Format(
    name=NAME,
    suffixes=tuple(SUFFIXES.values()),
    summary="Keras 3 archives and weights; the legacy .h5 is only read",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    holds=("weights", "slots", "hyperparameters", "step"),
)
