"""The account of a reset: what becomes of every tensor on both sides."""

from dataclasses import dataclass, field

from ckptfmt._model.findings import Assignment
from ckptfmt._model.report import Change, Report
from ckptfmt._optimizers.verdict import Handover


@dataclass(frozen=True)
class Item:
    """A tensor by its flat name, and what it is, such as "weight" or "momentum"."""

    name: str
    role: str


@dataclass(frozen=True, kw_only=True)
class ResetReport(Report):
    """Every tensor of the source is in `assigned`, `ignored` or `extra`.

    Attributes:
        assigned: the target's tensors that take a value from the source.
        ignored: the source's tensors that are not used, as was asked.
        kept: the target's tensors that keep their value, as was asked.
        extra: the source's tensors that have no place in the target.
        missing: the target's tensors that the source has no value for.
        constants: the graph's tensors that owe nothing to the weights, and stay.
        changes: what the rules made of the source, before it was paired.
        handovers: the verdict on each optimizer that goes to another framework.
        conflicts: whatever else stands in the way.
    """

    assigned: list[Assignment] = field(default_factory=list)
    ignored: list[Item] = field(default_factory=list)
    kept: list[Item] = field(default_factory=list)
    extra: list[Item] = field(default_factory=list)
    missing: list[Item] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
