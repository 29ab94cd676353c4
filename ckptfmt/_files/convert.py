"""The conversion of a checkpoint from one format to another."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptfmt._files import io, registry
from ckptfmt._files.merging import AdapterLike, input_paths, with_adapter
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError, quote_names
from ckptfmt._model.options import option
from ckptfmt._model.report import Change, Progress, Report, counting
from ckptfmt._publishing.settings import float_dtype, lost_metadata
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
    ema: bool = False,
    rules: RulesLike = None,
    adapter: AdapterLike = None,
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
        weights_only: publish the weights to evaluate, with the settings that they need, and drop
            all else. A Hugging Face folder keeps its config and tokenizer, and stays a folder
            unless the destination's suffix or `format` says otherwise.
        ema: publish likewise, with the weights' averages in their place.
        adapter: a LoRA to merge into the source, before the rules apply.
        rules: a rules file, or `ckptfmt.rules` objects.
        dtype: round the floating-point weights to this. Slots and quantized weights keep theirs.
        dry_run: read and check all that would be written, and write nothing.
        allow_loss: write what the format can hold, instead of refusing.
        progress: called with the bytes done and the total.

    The other arguments are those of `load` and `save`.
    """
    apply_rules, dtype = rule_applier(rules), float_dtype(dtype)
    is_published = weights_only or ema
    output_format = registry.for_output(destination, format)
    if ema and adapter is not None:
        raise UsageError(f"the averages lack the adapter; convert with {option('ema', True)} first")
    file = io.read(source, format=source_format, ignore_manifest=ignore_manifest, assume=assume)
    merging = with_adapter(file.result, adapter, dtype=dtype, ignore_manifest=ignore_manifest)
    with file.checkpoint, errors_at(file.name), merging as merged:
        if adapter is not None and file.checkpoint.optimizers and not (is_published or allow_loss):
            raise RefusedError(
                "its optimizer state would not fit the merged weights; pass "
                f"{option('weights_only', True)} or {option('allow_loss', True)}"
            )
        file = replace(file, result=merged)
        check_not_onto_wrapper(file, destination)
        if file.result.left_out and is_same_file(file.source.path, path_of(destination)):
            raise RefusedError(f"converting it onto itself would lose {file.result.left_out[0]}")
        is_for_loading = is_published or adapter is not None
        if is_for_loading and needs_its_folder(file) and may_be_folder(destination):
            output_format = registry.for_output(destination, format, default=file.format)
        outcome = Outcome(file.checkpoint)
        if is_published or rules is not None or dtype is not None:
            from ckptfmt._publishing.prepare import prepare  # A plain copy starts without it.

            outcome = prepare(
                file.checkpoint,
                output_format,
                weights_only=weights_only,
                ema=ema,
                dtype=dtype,
                apply_rules=apply_rules,
                allow_loss=allow_loss,
                trust_records=trust_records,
            )
        else:
            outcome.dropped += lost_metadata(file.checkpoint, output_format, allow_loss=allow_loss)
        if outcome.stranded and not (is_published or allow_loss):
            raise _stranded_slots_error(outcome)
        checkpoint, dropped = outcome.checkpoint, [*outcome.stranded, *outcome.dropped]
        options = WriteOptions(
            fsync=fsync,
            dry_run=dry_run,
            read_once=is_remote(source),
            allow_loss=allow_loss,
            trust_records=trust_records,
            max_shard_size=in_bytes(max_shard_size),
            sources=input_paths(source, adapter),
            progress=counting(progress, checkpoint),
        )
        losses = io.write(checkpoint, destination, output_format, options)
    slots = sum(map(tensor_count, checkpoint.optimizers.values()))
    slots -= sum(loss.slots for loss in losses)
    return ConvertReport(
        source=name_of(source),
        source_format=file.format.name,
        destination=name_of(destination),
        destination_format=output_format.name,
        weights=len(checkpoint.weights) - sum(loss.weights for loss in losses),
        slots=slots,
        step=None if any(loss.step for loss in losses) else checkpoint.step,
        changes=outcome.changes,
        dropped=[*dropped, *(loss.text for loss in losses)],
        notes=_notes(file, uses_slots=slots > 0 or ema or _rules_read_slots(outcome)),
    )


def rule_applier(rules: RulesLike) -> Callable[[Checkpoint], Outcome]:
    """Return a function that applies the rules. Bad ones are refused now."""
    if rules is None:
        return Outcome
    # Importing these takes as long as converting a small file.
    from ckptfmt._rules import engine
    from ckptfmt._rules.files import as_rules

    return partial(engine.apply, rules=as_rules(rules))


def _stranded_slots_error(outcome: Outcome) -> RefusedError:
    reason = next(iter(outcome.stranded.values()))
    return RefusedError(
        f"{quote_names(outcome.stranded)} cannot follow their weights: {reason}. "
        f'Say slots = "drop" in the rule, or pass {option("weights_only", True)} or '
        f"{option('allow_loss', True)}."
    )


def check_not_onto_wrapper(file: io.Opened, destination: Location) -> None:
    """Refuse to write over the archive or the compressed file that a checkpoint came out of."""
    if file.source.wrappers and is_same_file(file.source.given_path, path_of(destination)):
        raise RefusedError(
            "it is packed, and ckptfmt would write only what is in it; choose another name",
            path=file.name,
        )


def is_same_file(source: str | None, destination: str | None) -> bool:
    if source is None or destination is None:
        return False
    if os.path.exists(source) and os.path.exists(destination):
        return os.path.samefile(source, destination)
    return source == destination


def needs_its_folder(file: io.Opened) -> bool:
    """Tell whether a source's weights are published with other files of their folder."""
    is_folder = file.source.is_folder or not file.format.suffixes
    return is_folder and file.format.publish is not None


def may_be_folder(destination: Location) -> bool:
    """Tell whether a folder can be written to a destination, as it is no file or stream."""
    path = path_of(destination)
    if path is None:
        return False
    with accessing(name_of(path)):
        info = store_for(path).stat(path)
    return info is None or info.is_folder


def _rules_read_slots(outcome: Outcome) -> bool:
    sources = (name for change in outcome.changes for name in change.sources)
    return any(name.startswith("optimizers/") for name in sources)


def _notes(file: io.Opened, *, uses_slots: bool) -> list[str]:
    """List what the reader assumed, and what the source holds that was not copied."""
    notes = list(file.result.notes)
    if uses_slots:
        notes += file.result.binding_notes
    notes += [f"{item} is no part of a checkpoint, and was not copied" for item in file.left_out]
    return notes
