"""The frameworks whose layers are known. A new one is a `layers.py` and a line here."""

import re
from collections import Counter
from collections.abc import Collection

from ckptfmt._frameworks.flax import layers as flax
from ckptfmt._frameworks.keras import layers as keras
from ckptfmt._frameworks.layers import LayerConventions
from ckptfmt._frameworks.torch import layers as torch

CONVENTIONS = {layers.name: layers for layers in (torch.LAYERS, keras.LAYERS, flax.LAYERS)}


def conventions_of(weight_names: Collection[str]) -> LayerConventions | None:
    """Return the conventions that most of these names follow, if any does.

    Names tell in whatever format, since converting a file changes neither them nor the layouts.
    """
    telltales = {layers: re.compile(layers.telltale) for layers in CONVENTIONS.values()}
    votes = Counter(
        layers
        for name in weight_names
        for layers, telltale in telltales.items()
        if telltale.search(name)
    )
    return votes.most_common(1)[0][0] if votes else None
