"""The user's answers to what the files leave open, which come as assumptions."""

from collections.abc import Mapping

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import ARRAY, Network
from ckptfmt._match.report import IN_ORDER
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.options import option
from ckptfmt._rules.patterns import Pattern, literal
from ckptfmt._storage.assumptions import Assumptions


def given_pairs(assumed: Assumptions, target: Network, source: Network) -> dict[Layer, Layer]:
    """Return the source's layer for each of the target's that the user has paired."""
    table = _table(assumed, "pairs")
    if table is None:
        return {}
    table.pop(IN_ORDER, None)
    pairs: dict[Layer, Layer] = {}
    for target_text, source_text in table.items():
        for layer, other in _pairs_by_pattern(target, target_text, source, source_text).items():
            if pairs.setdefault(layer, other) is not other:
                raise UsageError(f"{option('assume')} pairs has {layer.name!r} twice")
    return pairs


def _pairs_by_pattern(
    target: Network, target_text: str, source: Network, source_text: str
) -> dict[Layer, Layer]:
    """Pair the layers for whose names the wildcards of two patterns stand for the same texts."""
    targets, sources = _matching(target, target_text), _matching(source, source_text)
    pairs = {layer: sources[captures] for captures, layer in targets.items() if captures in sources}
    if not pairs:
        raise UsageError(
            f"{option('assume')} pairs: the wildcards of {target_text!r} and {source_text!r} "
            "stand for the same text in no two layers"
        )
    return pairs


def is_same_order(assumed: Assumptions) -> bool:
    """Tell whether the user says that both models make their like layers in the same order."""
    return IN_ORDER in (_table(assumed, "pairs") or ())


def given_layers(assumed: Assumptions, key: str, network: Network) -> set[Layer] | None:
    """Return the layers that the user has listed under a key; None if it wasn't used."""
    table = _table(assumed, key)
    return (
        None
        if table is None
        else {layer for text in table for layer in _matching(network, text).values()}
    )


def given_channels(assumed: Assumptions, key: str, network: Network) -> dict[Layer, int] | None:
    """Return the channels that the user has given for layers; None if the key wasn't used."""
    table = _table(assumed, key)
    if table is None:
        return None
    channels = {}
    for name, value in table.items():
        for layer in _matching(network, name).values():
            if not value.isdecimal() or int(value) == 0 or ARRAY in layer.kinds:
                raise UsageError(
                    f"{option('assume')} {key} takes LAYER:CHANNELS, not {name}:{value}"
                )
            channels[layer] = int(value)
    return channels


def _table(assumed: Assumptions, key: str) -> dict[str, str] | None:
    """Read "a:b,c:d" or "none"; or, from Python, a mapping or a list."""
    given = assumed.get(key)
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {name: str(value) for name, value in given.items()}
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    table = {}
    for item in map(str, items):
        if item.strip().lower() != "none":
            name, _, value = item.partition(":")
            table[name.strip()] = value.strip()
    return table


def _matching(network: Network, name: str) -> dict[frozenset[tuple[str | int, str]], Layer]:
    """Return the layers that a name or a pattern stands for, by what its wildcards stand for."""
    is_exact = any(layer.name == name for layer in network.layers)
    pattern = Pattern(literal(name) if is_exact else name)
    layers = {
        frozenset(captures.items()): layer
        for layer in network.layers
        if (captures := pattern.match(layer.name)) is not None
    }
    if layers:
        return layers
    names = quote_names([layer.name for layer in network.layers], 20)
    raise UsageError(
        f"{option('assume')} names {name!r}, but the {network.conventions.name} layers are {names}"
    )
