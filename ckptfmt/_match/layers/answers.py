"""The user's answers to what the files leave open, which come as assumptions."""

from collections.abc import Mapping

from ckptfmt._frameworks.layers import Layer
from ckptfmt._match.layers.networks import Network
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.options import option
from ckptfmt._storage.assumptions import Assumptions


def given_pairs(assumed: Assumptions, target: Network, source: Network) -> dict[Layer, Layer]:
    """Return the source's layer for each of the target's that the user has paired."""
    table = _table(assumed, "pairs")
    if table is None:
        return {}
    return {_layer(target, name): _layer(source, other) for name, other in table.items()}


def given_layers(assumed: Assumptions, key: str, network: Network) -> set[Layer] | None:
    """Return the layers that the user has listed under a key; None if it wasn't used."""
    table = _table(assumed, key)
    return None if table is None else {_layer(network, name) for name in table}


def given_channels(assumed: Assumptions, key: str, network: Network) -> dict[Layer, int] | None:
    """Return the channels that the user has given for dense layers; None if the key wasn't used."""
    table = _table(assumed, key)
    if table is None:
        return None
    channels = {}
    for name, value in table.items():
        layer = _layer(network, name)
        if not value.isdecimal() or int(value) == 0 or "dense" not in layer.kinds:
            raise UsageError(
                f"{option('assume')} {key} takes DENSE_LAYER:CHANNELS, not {name}:{value}"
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


def _layer(network: Network, name: str) -> Layer:
    """Return the layer that the user has named."""
    for layer in network.layers:
        if layer.name == name:
            return layer
    names = quote_names([layer.name for layer in network.layers], 20)
    raise UsageError(
        f"{option('assume')} names {name!r}, but the {network.conventions.name} layers are {names}"
    )
