"""Keras's containers: the `.keras` archive, `.weights.h5` or its shards, and Keras 2's `.h5`.

What their variables mean is in `ckptfmt._frameworks.keras`.
"""

from ckptfmt._frameworks.keras.layout import NAME, SUFFIXES
from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters import hdf5
from ckptfmt.converters.keras import _shards
from ckptfmt.converters.keras._archive import is_archive, member_names

_is_keras_hdf5 = deferred(f"{__name__}._files", "is_keras_hdf5")


def _detect(source: Source) -> bool:
    if _shards.is_index(source):
        return True
    if names := member_names(source):
        return is_archive(names)
    return hdf5.FORMAT.detect(source) and bool(_is_keras_hdf5(source))


FORMAT = Format(
    name=NAME,
    suffixes=tuple(SUFFIXES.values()),
    summary="Keras 3 archives and weights; the legacy .h5 is only read",
    detect=_detect,
    read=deferred(f"{__name__}._files", "read"),
    write=deferred(f"{__name__}._files", "write"),
    holds=("weights", "slots", "hyperparameters", "step"),
)
