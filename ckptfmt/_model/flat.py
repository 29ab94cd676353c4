"""A checkpoint's tensors as one list, each under a distinct flat name."""

from collections.abc import Container, Iterator
from typing import Any, Literal

from msgspec import Struct

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text, walk


class Entry(Struct, gc=False):
    """A tensor under its flat name. The last three fields tell where optimizer state belongs."""

    name: str
    tensor: Tensor
    part: Literal["weight", "slot", "optimizer", "state"]
    optimizer: str = ""
    parameter: str = ""
    slot: str = ""


class Namer:
    """A source of distinct names. A name that is taken gets "~2", or "~3" and so on."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self._next_suffix: dict[str, int] = {}

    def is_free(self, name: str) -> bool:
        return name not in self._next_suffix and name not in self._reserved

    def claim(self, wanted: str) -> str:
        """Take the wanted name, or else the first of its kind that is free."""
        name = wanted
        while name in self._next_suffix or name in self._reserved:
            suffix = self._next_suffix.get(wanted, 2)
            self._next_suffix[wanted] = suffix + 1
            name = f"{wanted}~{suffix}"
        self._next_suffix[name] = 2
        return name


def slot_name(optimizer: str, parameter: str, slot: str) -> str:
    """Return a slot's flat name."""
    return f"optimizers/{optimizer}/{parameter}/{slot}"


def tree_name(path: Path) -> str:
    """Return the flat name of a tensor in a tree, which must be valid UTF-8."""
    return path_text(path).encode(errors="replace").decode()


def entries(checkpoint: Checkpoint) -> list[Entry]:
    """List every weight under each of its names, then every slot, then all other tensors once."""
    listed = [Entry(name, tensor, "weight") for name, tensor in checkpoint.weights.items()]
    namer = Namer(checkpoint.weights)
    for name, optimizer in checkpoint.optimizers.items():
        for parameter, slots in optimizer.slots.items():
            for slot, value in slots.items():
                if isinstance(value, Tensor):
                    flat = namer.claim(slot_name(name, parameter, slot))
                    listed.append(Entry(flat, value, "slot", name, parameter, slot))
    seen = {entry.tensor._identity for entry in listed}
    for root, tree in trees(checkpoint):
        for path, value in walk(tree, root, atoms=False):
            if isinstance(value, Tensor) and value._identity not in seen:
                seen.add(value._identity)
                flat = namer.claim(tree_name(path))
                if root[0] == "optimizers":
                    listed.append(Entry(flat, value, "optimizer", root[1]))
                else:
                    listed.append(Entry(flat, value, "state"))
    return listed


def trees(checkpoint: Checkpoint) -> Iterator[tuple[Path, Any]]:
    """Yield every typed tree in a checkpoint, with the path that it goes by."""
    for name, optimizer in checkpoint.optimizers.items():
        root = ("optimizers", name)
        yield (*root, "variant"), optimizer.variant
        for index, group in enumerate(optimizer.groups):
            yield (*root, "groups", index), group.hyperparameters
        for parameter, slots in optimizer.slots.items():
            for slot, value in slots.items():
                if not isinstance(value, Tensor):
                    yield (*root, parameter, slot), value
        yield (*root, "shared"), optimizer.shared
    yield ("state",), checkpoint.state
    if checkpoint.origin is not None:
        yield ("origin",), checkpoint.origin.layout
