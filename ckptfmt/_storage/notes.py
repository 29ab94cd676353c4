"""Readers' notes that matter only to an operation that uses the optimizers' slots."""

from collections.abc import Iterable

_UNSAID = "the file doesn't say which weight each optimizer tensor belongs to"
BY_ORDER = f"{_UNSAID}; they were paired by shape, taking the optimizer to keep the model's order"
BY_SHAPE = f"{_UNSAID}; each was paired with the only weight of its shape"


def relevant(notes: Iterable[str], used: Iterable[str]) -> list[str]:
    """`used` has the flat names of the tensors that the operation took."""
    uses_slots = any(name.startswith("optimizers/") for name in used)
    return [note for note in notes if uses_slots or note not in (BY_ORDER, BY_SHAPE)]
