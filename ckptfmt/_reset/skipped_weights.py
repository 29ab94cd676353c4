"""A source that left its frozen weights out: the target must have those very weights already."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Conflict, Finding, Note, Remedy, Unplaced
from ckptfmt._model.frozen_weights import Signatures, skipped_weights
from ckptfmt._model.report import counted
from ckptfmt._model.tensor import Tensor

_LOAD_THE_BASE = Remedy(
    "first load the base model that the run was trained on, with the run's seed if any of it is new"
)


class Completed(NamedTuple):
    """A source that has the target's own weights in place of those that it left out.

    Attributes:
        skipped: the signatures of what it left out.
        borrowed: the target's weights that stand in for those.
    """

    checkpoint: Checkpoint
    skipped: Signatures
    borrowed: dict[str, Tensor]
    findings: list[Finding]

    def unborrowed(self, result: Checkpoint, target: Checkpoint) -> Checkpoint:
        """Return a result in which the target keeps the weights that it would give itself."""
        kept = {
            name: target.weights[name]
            for name, tensor in result.weights.items()
            if name in self.borrowed and tensor._blob is self.borrowed[name]._blob
        }
        return replace(result, weights={**result.weights, **kept}) if kept else result


def complete(
    source: Checkpoint,
    skipped: Signatures,
    target: Checkpoint,
    signatures_of: Callable[[Mapping[str, Tensor]], Signatures],
) -> Completed:
    """Fill a source's gaps from the target, and object to each weight that isn't the same there."""
    if not skipped:
        return Completed(source, {}, {}, [])
    wanted = [name for name in skipped if name not in source.weights]
    borrowed = {name: target.weights[name] for name in wanted if name in target.weights}
    found = {**skipped_weights(target), **signatures_of(borrowed)}
    findings: list[Finding] = [
        Unplaced(name, "frozen weight, left out of the save")
        for name in wanted
        if name not in found
    ]
    if differing := [name for name in wanted if found.get(name, skipped[name]) != skipped[name]]:
        findings.append(_other_base(differing, skipped, found))
    elif borrowed:
        count = counted(len(borrowed), "frozen weight")
        findings.append(Note(f"the source leaves out {count}, which the target has already"))
    return Completed(
        replace(source, weights={**borrowed, **source.weights}), skipped, borrowed, findings
    )


def _other_base(names: list[str], skipped: Signatures, found: Signatures) -> Conflict:
    old_form, new_form = (side[names[0]].rpartition(" ")[0] for side in (skipped, found))
    reason = (
        "The source leaves out its frozen weights, and the target has other values for "
        f"{quote_names(names)}"
    )
    if old_form != new_form:
        reason += f" (the first was {old_form!r}, and is {new_form!r})"
    return Conflict(reason, (_LOAD_THE_BASE,))
