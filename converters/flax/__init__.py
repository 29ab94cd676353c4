"""flax.serialization: a tree in MessagePack, with arrays as extension types.

What a tree means is in `ckptfmt._frameworks.flax`. The Orbax converter shares `decoder`.
"""

from ckptfmt._storage.format import Format, deferred

_holds_an_array = deferred(f"{__name__}.decoder", "holds_an_array")

FORMAT = Format(
    name="flax",
    suffixes=(".msgpack", ".mpk"),
    summary="flax's MessagePack tree, with optax state",
    detect=lambda source: _holds_an_array(source.blob),
    read=deferred(f"{__name__}._files", "read"),
    write=deferred(f"{__name__}._files", "write"),
)
