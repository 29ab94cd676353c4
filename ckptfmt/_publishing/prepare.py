"""From a checkpoint to the one that is written, which computes the same or is refused."""

from collections.abc import Callable
from dataclasses import replace

from ckptfmt._frameworks.torch import state_dicts
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.options import option
from ckptfmt._model.privacy import public_metadata
from ckptfmt._model.report import counted
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text
from ckptfmt._publishing import casting, defects, evaluation, settings
from ckptfmt._publishing.averages import ONLINE_MODEL, Average, find_averages, with_slots
from ckptfmt._rules.outcome import Outcome
from ckptfmt._storage.format import Format
from ckptfmt.converters import huggingface
from ckptfmt.converters.huggingface import configs
from ckptfmt.converters.safetensors import metadata


def prepare(
    checkpoint: Checkpoint,
    format: Format,
    *,
    weights_only: bool = False,
    ema: bool = False,
    dtype: DType | None = None,
    apply_rules: Callable[[Checkpoint], Outcome] = Outcome,
    allow_loss: bool = False,
) -> Outcome:
    """Return the checkpoint to write in a format, with an account of what changed and what went.

    Args:
        weights_only: keep only the weights to evaluate, and the settings that they need.
        ema: likewise, with the averages for those weights.
        dtype: round the ordinary floating-point weights to this; `settings.float_dtype` gives it.
        apply_rules: runs once the weights have been chosen, and before they are rounded.
        allow_loss: accept an output that lacks settings. One that lacks weights is never published.

    Raises:
        RefusedError: the output would not compute what the checkpoint does.
    """
    is_published = weights_only or ema
    source, averages = checkpoint, []
    if dtype is not None:
        source = evaluation.with_masters(source, dtype)
    if is_published:
        averages = find_averages(source)
        source = evaluation.in_eval_mode(with_slots(source, averages), trust_mode=allow_loss)
    if ema:
        _check_paired(averages)
        source = evaluation.with_averages(source, keep_dtypes=dtype is None)

    outcome = apply_rules(source)
    casting.check_rules_kept_quantized(source, outcome)
    result, changes = outcome.checkpoint, outcome.changes
    dropped = list(outcome.dropped)
    if is_published:
        result, copies = _without_copies(
            result, [a for a in averages if ema or a.is_certain], outcome
        )
        dropped += copies
    if dtype is not None:
        result, casts = casting.with_dtype(result, dtype, _exact_parts(result))
        changes = [*changes, *casts]

    contradictions: list[str] = []
    if dtype is not None or outcome.changes or outcome.dropped:
        result, contradictions = configs.follow_weights(
            checkpoint, result, dtype, set(outcome.dropped)
        )
    found = []
    if is_published:
        found = defects.defects(result)
    elif dtype is not None:
        found = defects.missing_weights(result)
    contradictions += [defect.message for defect in found if defect.id == defects.CONFIG_MISMATCH]
    if fatal := [defect.message for defect in found if defect.id != defects.CONFIG_MISMATCH]:
        raise RefusedError(fatal)
    if contradictions and format.name == huggingface.FORMAT.name:
        dropped += _accepted(contradictions, "change the config to fit", allow_loss=allow_loss)

    if is_published:
        result, left_out = _published(result, format, allow_loss=allow_loss)
        dropped += left_out
    dropped += settings.lost_metadata(
        result, format, allow_loss=allow_loss, is_published=is_published
    )
    return replace(outcome, checkpoint=result, changes=changes, dropped=dropped)


def _check_paired(averages: list[Average]) -> None:
    if unpaired := [average.name for average in averages if not average.tensors]:
        raise RefusedError(
            f"the file doesn't say which weight each tensor of the average {quote_names(unpaired)} "
            "belongs to; copy the average into the live model, and publish that"
        )


def _without_copies(
    checkpoint: Checkpoint, averages: list[Average], outcome: Outcome
) -> tuple[Checkpoint, list[str]]:
    """Return the model without the weights that hold its averages, and a line on each average."""
    weights, lines = dict(checkpoint.weights), []
    removed = set(outcome.dropped)
    for average in averages:
        copies = average.copies & weights.keys()
        # Rules that drop the trained weights have chosen the copy for the model.
        if copies and not average.tensors.keys() <= removed:
            weights = {name: tensor for name, tensor in weights.items() if name not in copies}
            lines.append(f"{counted(len(copies), 'tensor')} of the average {average.name!r}")
    kinds = checkpoint.kinds
    if lines and not outcome.changes and all(name.startswith(ONLINE_MODEL) for name in weights):
        weights = {name.removeprefix(ONLINE_MODEL): tensor for name, tensor in weights.items()}
        kinds = {name.removeprefix(ONLINE_MODEL): kind for name, kind in kinds.items()}
    return replace(checkpoint, weights=weights, kinds=kinds), lines


def _special_entries(checkpoint: Checkpoint) -> dict[str, state_dicts.SpecialEntry]:
    files = [checkpoint, *configs.model_files(checkpoint)]
    return {
        name: entry for file in files for name, entry in state_dicts.special_entries(file).items()
    }


def _exact_parts(checkpoint: Checkpoint) -> list[str]:
    """Return the weights that torch's quantized tensors are made of, which keep their dtypes."""
    entries = _special_entries(checkpoint).values()
    has_subclasses = settings.SUBCLASSES in metadata.in_origin(checkpoint.origin)
    if has_subclasses or any(entry.is_subclass for entry in entries):
        raise RefusedError(
            "its weights in tensor subclasses compute in the dtype that they were made in; "
            f"leave out {option('dtype')}, or cast the model before quantizing it"
        )
    return [part for entry in entries for part in entry.parts]


def _published(
    checkpoint: Checkpoint, format: Format, *, allow_loss: bool
) -> tuple[Checkpoint, list[str]]:
    """Return the weights with what they need beside them in a format, and what was left out."""
    if format.publish is not None:
        published = format.publish(checkpoint)
    else:
        published = Checkpoint(weights=checkpoint.weights, kinds=checkpoint.kinds)
    left_out = _unpublished_parts(checkpoint, published)

    kept_entries = _special_entries(published)
    if lost := [name for name in _special_entries(checkpoint) if name not in kept_entries]:
        loss = f"{quote_names(lost)} would no longer load, since they are no plain tensors"
        remedy = "write a torch file in which they keep their names"
        left_out += _accepted([loss], remedy, allow_loss=allow_loss)

    header = metadata.in_origin(checkpoint.origin)
    public = public_metadata(header)
    left_out += [
        f"what is private in the metadata {key!r}"
        for key in header
        if public.get(key) != header[key]
    ]
    is_folder = format.name == huggingface.FORMAT.name
    if (
        format.metadata == "kept"
        and not is_folder
        and (lora := configs.adapter_settings(checkpoint))
    ):
        public = public_metadata({settings.LORA: lora}) | public
    return metadata.with_metadata(published, public), left_out


def _accepted(losses: list[str], remedy: str, *, allow_loss: bool) -> list[str]:
    """Return what stands in the way of a right output, or refuse it unless loss is allowed."""
    if not allow_loss:
        raise RefusedError(f"{'; '.join(losses)}; {remedy}, or pass {option('allow_loss', True)}")
    return [f"what the model needs in order to load: {loss}" for loss in losses]


def _unpublished_parts(checkpoint: Checkpoint, published: Checkpoint) -> list[str]:
    """List what publishing has left out of a checkpoint."""
    parts = [
        f"optimizer {name!r}, with the slots of {counted(len(optimizer.slots), 'parameter')}"
        for name, optimizer in checkpoint.optimizers.items()
    ]
    if checkpoint.step is not None:
        parts.append(f"step {checkpoint.step}")
    if checkpoint.epoch is not None:
        parts.append(f"epoch {checkpoint.epoch}")
    for key, value in checkpoint.state.items():
        entry = f"state {path_text((key,))!r}"
        if key not in published.state:
            parts.append(entry)
        elif type(value) is Tensor and published.state[key] is not value:
            parts.append(f"the private paths in {entry}")
    return parts
