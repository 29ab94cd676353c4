"""Converting between formats."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ckptfmt._files import io, registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import dtype_named
from ckptfmt._model.errors import RefusedError, UsageError, quote_names
from ckptfmt._model.report import Change, Progress, Report, counted, counting
from ckptfmt._model.tree import path_text
from ckptfmt._rules.outcome import Outcome
from ckptfmt._storage.files import Location, is_remote, name_of, path_of
from ckptfmt._storage.loss import tensor_count
from ckptfmt._storage.output import WriteOptions
from ckptfmt._storage.sizes import Size, in_bytes
from ckptfmt._storage.source import accessing, errors_at
from ckptfmt._storage.stores import store_for

if TYPE_CHECKING:
    from ckptfmt._rules.files import RulesLike


@dataclass(frozen=True, kw_only=True)
class ConvertReport(Report):
    """What a conversion wrote.

    Attributes:
        weights: how many weights were written.
        slots: how many of the optimizers' tensors were written.
        step: the step, if it was written.
        changes: what the rules made from what.
        dropped: what was left out on request, by a rule, `weights_only` or `allow_loss`.
        notes: what was assumed, and what the source holds besides a checkpoint.
    """

    source: str
    source_format: str
    destination: str
    destination_format: str
    weights: int
    slots: int
    step: int | None
    changes: list[Change]
    dropped: list[str]
    notes: list[str]


def convert(
    source: Location,
    destination: Location,
    *,
    format: str | None = None,
    source_format: str | None = None,
    weights_only: bool = False,
    rules: RulesLike = None,
    dtype: Any = None,
    allow_loss: bool = False,
    trust_records: bool = False,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    max_shard_size: Size | None = None,
    fsync: bool = True,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ConvertReport:
    """Copy a checkpoint into another format, a chunk at a time.

    Args:
        weights_only: for publishing; drop optimizers, counters, state and origin. A Hugging
            Face folder keeps its config and tokenizer, and stays a folder unless the
            destination's suffix or `format` says otherwise.
        rules: a rules file, or `ckptfmt.rules` objects.
        dtype: round the floating-point weights to this. Slots keep theirs.
        dry_run: read and check all that would be written, and write nothing.
        allow_loss: write what the format can hold, instead of refusing.
        progress: called with the bytes done and the total.

    The other arguments are those of `load` and `save`.
    """
    apply_rules = Outcome if rules is None and dtype is None else _applier(rules, dtype)
    target = registry.for_output(destination, format)
    file = io.read(source, format=source_format, ignore_manifest=ignore_manifest, assume=assume)
    with file.checkpoint as checkpoint, errors_at(file.name):
        if file.result.left_out and _is_same_file(source, destination):
            raise RefusedError(f"converting it onto itself would lose {file.result.left_out[0]}")
        if weights_only and file.format.publish and _may_be_folder(destination):
            target = registry.for_output(destination, format, default=file.format)
        outcome = apply_rules(checkpoint)
        checkpoint, dropped = outcome.checkpoint, [*outcome.dropped, *outcome.stranded]
        if outcome.stranded and not (weights_only or allow_loss):
            raise RefusedError(
                f"{quote_names(outcome.stranded)} cannot follow their weights: "
                f'{next(iter(outcome.stranded.values()))}. Say slots = "drop" in the rule, or pass '
                "--weights-only or --allow-loss."
            )
        if weights_only:
            public = (target.publish or _weights_of)(checkpoint)
            dropped += _besides(public, checkpoint)
            checkpoint = public
        options = WriteOptions(
            fsync=fsync,
            dry_run=dry_run,
            read_once=is_remote(source),
            allow_loss=allow_loss,
            trust_records=trust_records,
            max_shard_size=in_bytes(max_shard_size),
            progress=counting(progress, checkpoint),
        )
        losses = io.write(checkpoint, destination, target, options)
    slots = sum(map(tensor_count, checkpoint.optimizers.values()))
    slots -= sum(loss.slots for loss in losses)
    notes = [*file.result.notes, *(file.result.binding_notes if slots else ())]
    left_out = [f"{item} is no part of a checkpoint, and was not copied" for item in file.left_out]
    return ConvertReport(
        source=name_of(source),
        source_format=file.format.name,
        destination=name_of(destination),
        destination_format=target.name,
        weights=len(checkpoint.weights) - sum(loss.weights for loss in losses),
        slots=slots,
        step=None if any(loss.step for loss in losses) else checkpoint.step,
        changes=outcome.changes,
        dropped=[*dropped, *(loss.text for loss in losses)],
        notes=[*notes, *left_out],
    )


def _applier(given: RulesLike, dtype: Any) -> Callable[[Checkpoint], Outcome]:
    # Importing these takes as long as converting a small file.
    from ckptfmt._rules import engine
    from ckptfmt._rules.files import as_rules
    from ckptfmt._rules.rules import Move
    from ckptfmt._rules.steps import Cast

    rules = as_rules(given)
    if dtype is not None:
        if dtype_named(dtype).kind != "float":
            raise UsageError(f"--dtype rounds to a floating-point type, and {dtype} is not one")
        rules = replace(rules, rules=[*rules.rules, Move("*", steps=[Cast(dtype)])])
    return lambda checkpoint: engine.apply(checkpoint, rules)


def _is_same_file(a: Location, b: Location) -> bool:
    first, second = path_of(a), path_of(b)
    if first and second and os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return first is not None and first == second


def _may_be_folder(destination: Location) -> bool:
    path = path_of(destination)
    if path is None:
        return False
    with accessing(name_of(path)):
        found = store_for(path).facts(path)
    return found is None or found.is_folder


def _weights_of(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint(weights=checkpoint.weights, kinds=checkpoint.kinds)


def _besides(public: Checkpoint, checkpoint: Checkpoint) -> list[str]:
    counters = {"step": checkpoint.step, "epoch": checkpoint.epoch}
    return [
        *(
            f"optimizer {name!r}, with the slots of {counted(len(optimizer.slots), 'parameter')}"
            for name, optimizer in checkpoint.optimizers.items()
        ),
        *(f"{name} {count}" for name, count in counters.items() if count is not None),
        *(
            f"{'the private paths in ' * (key in public.state)}state {path_text((key,))!r}"
            for key, value in checkpoint.state.items()
            if key not in public.state or public.state[key] is not value
        ),
    ]
