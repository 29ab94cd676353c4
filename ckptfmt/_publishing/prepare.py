"""From a checkpoint to the one that is written, which computes the same or is refused."""

from collections.abc import Callable
from dataclasses import replace

from ckptfmt._frameworks.torch import state_dicts
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.options import option
from ckptfmt._model.privacy import public_metadata
from ckptfmt._model.report import Change, counted
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text
from ckptfmt._publishing import casting, defects, evaluation, settings
from ckptfmt._publishing.averages import ONLINE_MODEL, Average, find_averages, with_slots
from ckptfmt._rules.outcome import Outcome
from ckptfmt._storage.format import Format
from ckptfmt.converters import huggingface
from ckptfmt.converters.huggingface import configs, fit
from ckptfmt.converters.safetensors import metadata

_KEEP_NAMES = (
    "keep their names, first cut the layers or the head from the source's config (by its number "
    'of layers or its "architectures"), write the weights alone to a .safetensors file'
)


def prepare(
    checkpoint: Checkpoint,
    format: Format,
    *,
    weights_only: bool = False,
    ema: bool = False,
    dtype: DType | None = None,
    apply_rules: Callable[[Checkpoint], Outcome] = Outcome,
    allow_loss: bool = False,
    trust_records: bool = False,
) -> Outcome:
    """Return the checkpoint to write in a format, with an account of what changed and what went.

    Args:
        weights_only: keep only the weights to evaluate, and the settings that they need.
        ema: likewise, with the averages for those weights.
        dtype: round the ordinary floating-point weights to this; `settings.float_dtype` gives it.
        apply_rules: runs once the weights have been chosen, and before they are rounded.
        allow_loss: accept an output that lacks settings, or that its config does not fit.
        trust_records: whether the writer will put pickled objects, such as subclasses, back.

    Raises:
        RefusedError: the output would not compute what the checkpoint does.
    """
    is_published = weights_only or ema
    source = checkpoint if dtype is None else evaluation.with_masters(checkpoint, dtype)
    averages = find_averages(source) if is_published else []
    if is_published:
        source = evaluation.in_eval_mode(with_slots(source, averages), trust_mode=allow_loss)
    if ema:
        _check_paired(averages)
        source = evaluation.with_averages(source, keep_dtypes=dtype is None)

    outcome = apply_rules(source)
    result, changes, dropped = outcome.checkpoint, list(outcome.changes), list(outcome.dropped)
    gone = set(dropped) - result.weights.keys()
    casting.check_rules_kept_quantized(source, outcome, gone)
    unwanted = [average for average in averages if ema or average.is_certain]
    result, copies = _without_copies(result, unwanted, gone, may_rename=not changes)
    dropped += copies
    if dtype is not None:
        result, casts = casting.with_dtype(result, dtype, _exact_parts(result))
        changes += casts

    if is_published:
        _refuse(defects.defects_of_files(result))
        result, renamings = _unwrapped(result)
        checkpoint, _ = _unwrapped(checkpoint)
        changes += renamings
    elif dtype is not None:
        _refuse(defects.missing_weights(result))

    contradictions: list[str] = []
    if dtype is not None or changes or gone:
        result, contradictions = configs.follow_weights(checkpoint, result, dtype)
    if is_published:
        contradictions += configs.wrong_vocabularies(result)
    is_folder = format.name == huggingface.FORMAT.name
    has_rules = bool(outcome.changes or gone)
    if contradictions and is_folder:
        dropped += _accepted(contradictions, "change the config to fit", allow_loss=allow_loss)
    if is_folder and has_rules and (lost := list(fit.lost_weights(source, outcome.checkpoint))):
        dropped += _accepted(lost, _KEEP_NAMES, allow_loss=allow_loss)
    # Rules may take a part of a model, for a file that has no config.
    if is_published and (is_folder or not has_rules):
        for gap in fit.gaps(result):
            dropped += _accepted([gap.problem], gap.remedy, allow_loss=allow_loss)

    if is_published:
        published = _with_public_metadata(result, _bare(result, format), format)
        dropped += _unpublished_parts(result, published)
        dropped += _unpublished_entries(
            result, published, allow_loss=allow_loss, trust_records=trust_records
        )
        result = published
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


def _refuse(found: list[defects.Defect]) -> None:
    if found:
        raise RefusedError([defect.message for defect in found])


def _unwrapped(checkpoint: Checkpoint) -> tuple[Checkpoint, list[Change]]:
    """Return a folder's weights without training wrappers in their names, and each renaming."""
    names = fit.wrapped_names(checkpoint)
    if not names:
        return checkpoint, []
    weights = {names.get(name, name): tensor for name, tensor in checkpoint.weights.items()}
    kinds = {names.get(name, name): kind for name, kind in checkpoint.kinds.items()}
    renamings = [Change([plain], [name], []) for name, plain in names.items()]
    return replace(checkpoint, weights=weights, kinds=kinds), renamings


def _without_copies(
    checkpoint: Checkpoint, averages: list[Average], gone: set[str], *, may_rename: bool
) -> tuple[Checkpoint, list[str]]:
    """Return the model without the weights that hold its averages, and a line on each average.

    Args:
        gone: the weights that rules have dropped.
        may_rename: whether a model that was alone in its wrapper may lose the wrapper's prefix.
    """
    weights, lines = dict(checkpoint.weights), []
    for average in averages:
        copies = average.copies & weights.keys()
        # Rules that drop the trained weights have chosen the copy for the model.
        if copies and not average.tensors.keys() <= gone:
            weights = {name: tensor for name, tensor in weights.items() if name not in copies}
            lines.append(f"{counted(len(copies), 'tensor')} of the average {average.name!r}")
    kinds = checkpoint.kinds
    if lines and may_rename and all(name.startswith(ONLINE_MODEL) for name in weights):
        weights = {name.removeprefix(ONLINE_MODEL): tensor for name, tensor in weights.items()}
        kinds = {name.removeprefix(ONLINE_MODEL): kind for name, kind in kinds.items()}
    return replace(checkpoint, weights=weights, kinds=kinds), lines


def special_entries(checkpoint: Checkpoint) -> dict[str, state_dicts.SpecialEntry]:
    """Return the entries that are no plain tensors, in a checkpoint or in its folder's files."""
    files = [checkpoint, *configs.model_files(checkpoint)]
    return {
        name: entry for file in files for name, entry in state_dicts.special_entries(file).items()
    }


def _exact_parts(checkpoint: Checkpoint) -> list[str]:
    """Return the weights that torch's quantized tensors are made of, which keep their dtypes."""
    entries = special_entries(checkpoint).values()
    has_subclasses = settings.SUBCLASSES in metadata.in_origin(checkpoint.origin)
    if has_subclasses or any(entry.kind == "subclass" for entry in entries):
        raise RefusedError(
            "its weights in tensor subclasses compute in the dtype that they were made in; "
            f"leave out {option('dtype')}, or cast the model before quantizing it"
        )
    return [part for entry in entries for part in entry.parts]


def _bare(checkpoint: Checkpoint, format: Format) -> Checkpoint:
    """Return the weights, with whatever the format needs beside them."""
    if format.publish is not None:
        return format.publish(checkpoint)
    return Checkpoint(weights=checkpoint.weights, kinds=checkpoint.kinds)


def _with_public_metadata(checkpoint: Checkpoint, bare: Checkpoint, format: Format) -> Checkpoint:
    """Give the bare weights the checkpoint's metadata, and an adapter's config if it has gone."""
    header = metadata.in_origin(checkpoint.origin)
    is_one_file = format.metadata == "kept" and format.name != huggingface.FORMAT.name
    if is_one_file and (lora := configs.adapter_settings(checkpoint)):
        header.setdefault(settings.LORA, lora)
    return metadata.with_metadata(bare, public_metadata(header))


def _unpublished_entries(
    checkpoint: Checkpoint, published: Checkpoint, *, allow_loss: bool, trust_records: bool
) -> list[str]:
    """List the special entries that are left out or in parts, and refuse those that are needed."""
    kept = special_entries(published)
    subclasses = [name for name, entry in kept.items() if entry.kind == "subclass"]
    if subclasses and not trust_records:
        raise RefusedError(
            f"{quote_names(subclasses)} are of a tensor subclass, which torch.load would import; "
            f"if you trust the source, {option('trust_records', True)} writes them"
        )
    lost = {name: entry for name, entry in special_entries(checkpoint).items() if name not in kept}
    lines = []
    if packed := [name for name, entry in lost.items() if entry.kind == "quantized"]:
        lines.append(f"the packing of {quote_names(packed)}, whose integers and scales are written")
    if needed := [name for name, entry in lost.items() if entry.kind != "quantized"]:
        loss = f"{quote_names(needed)} would no longer load, since they are no plain tensors"
        remedy = "write a torch file in which they keep their names"
        lines += _accepted([loss], remedy, allow_loss=allow_loss)
    return lines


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
    public = metadata.for_header(published)
    for key, text in metadata.in_origin(checkpoint.origin).items():
        if public.get(key) != text:
            parts.append(f"what is private in the metadata {key!r}")
    return parts
