"""`keep=`: the layers that a warm start leaves as they are, such as a new head."""

from collections.abc import Collection, Iterable

from ckptfmt._model.errors import UsageError
from ckptfmt._rules.patterns import Patterns, literal

# With more than this, the source is more likely the wrong file than the body of this model.
_MOST_SUGGESTED = 8


def names_kept(layers: Iterable[str], names: Collection[str]) -> set[str]:
    """Return the weights that are, or are within, these layers. Each may be a pattern."""
    kept = set()
    for layer in layers:
        patterns = Patterns([layer, f"{layer}.*"])
        found = {name for name in names if name in patterns}
        if not found:
            raise UsageError(f"keep names {layer!r}, and neither side has such a weight or layer")
        kept |= found
    return kept


def suggestion(troubled: Collection[str], sound: Collection[str]) -> str | None:
    """Spell the `keep=` that takes in the troubled weights and none of the sound ones."""
    holders = {name[:end] for name in sound for end, letter in enumerate(name) if letter == "."}

    def outermost_layer(name: str) -> str:
        layers = (name[:end] for end, letter in enumerate(name) if letter == ".")
        return next((layer for layer in layers if layer not in holders), name)

    layers = [f'"{literal(layer)}"' for layer in dict.fromkeys(map(outermost_layer, troubled))]
    if not sound or not layers or len(layers) > _MOST_SUGGESTED:
        return None
    return f"keep={layers[0]}" if len(layers) == 1 else f"keep=[{', '.join(layers)}]"
