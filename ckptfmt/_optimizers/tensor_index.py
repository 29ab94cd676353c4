"""A checkpoint's weights and optimizer tensors by name, as one side of a reset."""

from typing import TypeVar

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.file_names import file_names
from ckptfmt._model.findings import Unfilled, Unplaced
from ckptfmt._model.flat import Entry, entries
from ckptfmt._model.roles import role_of

_Leftover = TypeVar("_Leftover", Unplaced, Unfilled)


class TensorIndex:
    """Looks up a checkpoint's weights and optimizer tensors.

    Attributes:
        entries: flat name → tensor.
        by_any_name: the same, and also by the names that the tensors have in their file.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.entries = {entry.name: entry for entry in entries(checkpoint) if entry.part != "state"}
        self._slots = {
            (entry.optimizer, entry.parameter, entry.slot): entry
            for entry in self.entries.values()
            if entry.part == "slot"
        }
        self._file_names = {
            flat: name for flat, name in file_names(checkpoint).items() if flat in self.entries
        }
        self.by_any_name = {name: self.entries[flat] for flat, name in self._file_names.items()}
        self.by_any_name |= self.entries  # Flat names go last, and so win.

    def shown_name(self, entry: Entry) -> str:
        """Return the name that a tensor has in its file, where that is known."""
        return self._file_names.get(entry.name, entry.name)

    def slot(self, optimizer: str, parameter: str, slot: str) -> Entry | None:
        """Return a slot's entry; None if there is no such slot, or it is no tensor."""
        return self._slots.get((optimizer, parameter, slot))

    def of_optimizer(self, optimizer: str) -> list[Entry]:
        """Return all of an optimizer's tensors."""
        return [
            entry
            for entry in self.entries.values()
            if entry.part != "weight" and entry.optimizer == optimizer
        ]

    def leftover(
        self, kind: type[_Leftover], entry: Entry, *, is_harmless: bool = False
    ) -> _Leftover:
        """Describe a tensor that the other side has no counterpart of."""
        if entry.part == "weight":
            is_buffer = self.checkpoint.kinds.get(entry.name) == "buffer"
            return kind(entry.name, "buffer" if is_buffer else "weight", is_harmless=is_harmless)
        role, parameter = "optimizer state", None
        if entry.part == "slot":
            optimizer = self.checkpoint.optimizers[entry.optimizer]
            role = (role_of(optimizer, entry.slot) or "accumulator").replace("_", " ")
            parameter = entry.parameter
        return kind(
            self.shown_name(entry),
            role,
            parameter,
            is_optimizer_state=True,
            is_harmless=is_harmless,
        )
