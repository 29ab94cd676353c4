"""The mean of several checkpoints' weights, computed as it is read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._frameworks.buffers import is_buffer, is_running_statistic, may_be_mask
from ckptfmt._frameworks.quantization import quantized_parts
from ckptfmt._model.arithmetic import rounded
from ckptfmt._model.blob import Generated, bytes_of
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.frozen_weights import skipped_weights, with_skipped, without_signatures
from ckptfmt._model.options import command, option
from ckptfmt._model.report import counted
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, describe, same_bits
from ckptfmt._publishing import evaluation
from ckptfmt._publishing.prepare import prepare, special_entries
from ckptfmt._storage.format import Format
from ckptfmt._storage.source import errors_at
from ckptfmt.converters import huggingface
from ckptfmt.converters.huggingface import configs

# With other values of these, equal LoRA weights stand for other updates.
_LORA_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
# A config's entries that say nothing of what the model computes when it is evaluated.
_INCIDENTAL = re.compile(r"^_|(version|path|dtype|dropout|pdrop|use_cache|inference_mode)$")


class Term(NamedTuple):
    """A checkpoint, what to call it, and its share of the mean. The shares add up to 1."""

    name: str
    checkpoint: Checkpoint
    share: float


class Mean(NamedTuple):
    """The checkpoint to write.

    Attributes:
        copied: the weights that are the newest source's, since they are no floats.
    """

    checkpoint: Checkpoint
    copied: list[str]
    notes: list[str]


def mean(
    terms: Sequence[Term],
    format: Format,
    *,
    dtype: DType | None,
    allows_inf: Callable[[str], bool],
    allow_loss: bool,
) -> Mean:
    """Return the mean of the weights to evaluate, with the settings that they need in a format.

    Args:
        terms: oldest first.
        allows_inf: tells by its name whether the user has said that a weight is a mask.
    """
    _check_same_base(terms)
    _check_same_lora_scaling(terms)
    if not allow_loss:
        _check_same_configs(terms)
    skipped = skipped_weights(terms[-1].checkpoint)
    # The newest that has a config lends it.
    lender = max(reversed(range(len(terms))), key=lambda at: _has_config(terms[at].checkpoint))
    terms = [_published(term, format, dtype, allow_loss=allow_loss) for term in terms]
    frame = terms[lender].checkpoint
    if not allow_loss:
        _check_same_special_entries(terms, frame)
    terms = _with_tied_names(terms)
    _check_alike(terms)

    newest = terms[-1].checkpoint
    kinds = {name: kind for term in terms for name, kind in term.checkpoint.kinds.items()}
    described = replace(newest, kinds=kinds)
    ties = _shared_ties(terms)
    weights, copied = {}, []
    for name, tensor in newest.weights.items():
        if not tensor.dtype.inexact:
            weights[name] = tensor._untied()
            copied.append(name)
        elif name not in ties:
            is_mask = allows_inf(name) or may_be_mask(described, name)
            weights[name] = _mean_tensor(name, terms, dtype, is_mask=is_mask)._tagged(tensor._tags)
    # A folder leaves a tied weight's further names to its config, and other formats list them.
    names = frame.weights if format.name == huggingface.FORMAT.name else newest.weights
    weights = {name: weights[ties.get(name, name)] for name in names}

    result = replace(frame, weights=weights, kinds=kinds)
    if dtype is None:
        result, _ = configs.follow_weights(frame, result, None)
    else:
        result = prepare(result, format, dtype=dtype, allow_loss=allow_loss).checkpoint
    return Mean(with_skipped(result, skipped), copied, list(_notes(result, len(skipped))))


def _has_config(checkpoint: Checkpoint) -> bool:
    return any(type(key) is str and key.endswith("config.json") for key in checkpoint.state)


def _published(term: Term, format: Format, dtype: DType | None, *, allow_loss: bool) -> Term:
    """Return a term with only what would be published of it, or refuse it if it is quantized."""
    checkpoint = without_signatures(term.checkpoint)
    with errors_at(term.name):
        if quantized := _quantized_weights(checkpoint):
            raise RefusedError(
                f"{quote_names(quantized)} are quantized or packed, and a mean of codes and scales "
                "is no mean of the weights; average the models from before they were quantized"
            )
        if dtype is not None:
            checkpoint = evaluation.with_masters(checkpoint, dtype)
        outcome = prepare(checkpoint, format, weights_only=True, allow_loss=allow_loss)
    return term._replace(checkpoint=outcome.checkpoint)


def _quantized_weights(checkpoint: Checkpoint) -> list[str]:
    names = list(quantized_parts(checkpoint.weights))
    names += [name for name, entry in special_entries(checkpoint).items() if entry.kind != "other"]
    for name, tensor in checkpoint.weights.items():
        is_layer_weight = name.endswith(("weight", "kernel")) and tensor.ndim > 1
        is_integer = tensor.dtype.kind == "int" and tensor.dtype.bits < 64
        if tensor.dtype.bits < 8 or (
            is_integer and is_layer_weight and not is_buffer(checkpoint, name)
        ):
            names.append(name)
    return list(dict.fromkeys(names))


def _check_same_base(terms: Sequence[Term]) -> None:
    """Refuse saves that have left out different frozen weights."""
    newest = skipped_weights(terms[-1].checkpoint)
    for term in terms:
        skipped = skipped_weights(term.checkpoint)
        if names := [
            name for name in {**skipped, **newest} if skipped.get(name) != newest.get(name)
        ]:
            raise RefusedError(
                f"it and {terms[-1].name} have not left out the same frozen weights: "
                f"{quote_names(names)} differ; restore each into its base model, save it whole, "
                "and average those",
                path=term.name,
            )


def _check_same_lora_scaling(terms: Sequence[Term]) -> None:
    first: dict[str, tuple[str, Any]] = {}
    for term in terms:
        with errors_at(term.name):
            settings = json.loads(configs.adapter_settings(term.checkpoint) or "{}")
        for key, value in settings.items():
            other_name, other_value = first.setdefault(key, (term.name, value))
            if key.endswith(_LORA_SCALING) and value != other_value:
                raise RefusedError(
                    f"its {key.rpartition('.')[2]} is {value}, and that of {other_name} is "
                    f"{other_value}; merge each with {command('convert')}, and average those",
                    path=term.name,
                )


def _check_same_configs(terms: Sequence[Term]) -> None:
    """Refuse folders whose configs give one setting different values."""
    first: dict[tuple[str, str], tuple[str, Any]] = {}
    for term in terms:
        with errors_at(term.name):
            models = list(configs.configured(term.checkpoint))
        for model in models:
            for key, value in _settings(model.config):
                other_name, other_value = first.setdefault((model.file, key), (term.name, value))
                if value != other_value:
                    raise RefusedError(
                        f"its {model.file} has {key} {value}, and that of {other_name} has "
                        f"{other_value}; {option('allow_loss', True)} takes the newest config",
                        path=term.name,
                    )


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a config's entries that matter, at any depth, each with its value as JSON."""
    pending = [("", config)]
    while pending:
        prefix, entries = pending.pop()
        for key, value in entries.items():
            if _INCIDENTAL.search(key):
                continue
            if type(value) is dict:
                pending.append((f"{prefix}{key}.", value))
            elif type(value) is list and key.endswith("modules"):  # PEFT writes these from a set.
                yield prefix + key, json.dumps(sorted(map(str, value)))
            elif type(value) is float and value.is_integer():
                yield prefix + key, json.dumps(int(value))
            else:
                yield prefix + key, json.dumps(value)


def _check_same_special_entries(terms: Sequence[Term], frame: Checkpoint) -> None:
    """Refuse to copy what may have been trained and cannot be averaged, such as sparse tensors."""
    names = [name for name in special_entries(frame) if not name.endswith("_extra_state")]
    if names and not all(same(term.checkpoint.state, frame.state) for term in terms):
        raise RefusedError(
            f"{quote_names(names)} are no plain tensors, and differ among the sources; "
            f"{option('allow_loss', True)} takes them from the newest"
        )


def _with_tied_names(terms: Sequence[Term]) -> list[Term]:
    """Give a source that has a tied weight under one name the further names that others know."""
    pairs = {pair: None for term in terms for pair in term.checkpoint.aliases.items()}
    completed = []
    for term in terms:
        weights = dict(term.checkpoint.weights)
        for present, absent in (*pairs, *(pair[::-1] for pair in pairs)):
            if present in weights:
                weights.setdefault(absent, weights[present])
        completed.append(term._replace(checkpoint=replace(term.checkpoint, weights=weights)))
    return completed


def _shared_ties(terms: Sequence[Term]) -> dict[str, str]:
    """Return name → first name, for any source's ties that hold in all, if only as copies."""

    def holds(weights: Mapping[str, Tensor], name: str, first: str) -> bool:
        return same_bits(weights[name], weights[first])

    ties: dict[str, str] = {}
    for term in terms:
        for name, first in term.checkpoint.aliases.items():
            name, first = ties.get(name, name), ties.get(first, first)
            if name != first and all(holds(each.checkpoint.weights, name, first) for each in terms):
                ties = {alias: first if to == name else to for alias, to in ties.items()}
                ties[name] = first
    return ties


def _check_alike(terms: Sequence[Term]) -> None:
    """Refuse weights with other names, shapes or kinds of number than the newest source's."""
    newest = terms[-1].checkpoint.weights
    for term in terms:
        weights, faults = term.checkpoint.weights, []
        if missing := [name for name in newest if name not in weights]:
            faults.append(f"  it lacks {quote_names(missing)}")
        if extra := [name for name in weights if name not in newest]:
            faults.append(f"  only it has {quote_names(extra)}")
        unlike = [
            name
            for name, tensor in weights.items()
            if name in newest
            and (tensor.shape, tensor.dtype.kind) != (newest[name].shape, newest[name].dtype.kind)
        ]
        if unlike:
            name, others = unlike[0], f", and {len(unlike) - 1} more differ" if unlike[1:] else ""
            shapes = f"{describe(weights[name])}, not {describe(newest[name])}"
            faults.append(f"  {name!r} is {shapes}{others}")
        if faults:
            advice = (
                f"if it is the same model, {command('convert')} can rename its weights by rules"
            )
            heading = f"its weights are not those of {terms[-1].name}:"
            raise RefusedError([heading, *faults, advice], path=term.name)


def _mean_dtype(dtypes: set[DType], wanted: DType | None) -> DType:
    """Return a type that is as precise as each source's, and from which `wanted` can be rounded."""
    widest = max(dtypes, key=lambda dtype: dtype.bits)
    if widest.kind == "complex" or (len(dtypes) == 1 and wanted in (None, widest)):
        return widest
    return DType.FLOAT64 if DType.FLOAT64 in (widest, wanted) else DType.FLOAT32


def _mean_tensor(
    name: str, terms: Sequence[Term], wanted: DType | None, *, is_mask: bool
) -> Tensor:
    tensors = [term.checkpoint.weights[name] for term in terms]
    dtype, shape = _mean_dtype({tensor.dtype for tensor in tensors}, wanted), tensors[0].shape

    def generate() -> Iterator[memoryview]:
        for values in zip(*(_runs_of(term, name) for term in terms), strict=True):
            yield bytes_of(rounded(_mean_run(name, terms, values, is_mask=is_mask), dtype, name))

    return Tensor._lazy(dtype, shape, Generated(dtype.nbytes(shape), generate))


def _runs_of(term: Term, name: str) -> Iterator[Array]:
    with errors_at(term.name):
        yield from runs(term.checkpoint.weights[name])


def _mean_run(name: str, terms: Sequence[Term], values: Sequence[Array], *, is_mask: bool) -> Array:
    """Sum one run of each source in double precision. What is the same in all stays exactly so."""
    newest = values[-1]
    total = np.zeros(newest.size, np.result_type(newest, float))
    is_constant = np.ones(newest.size, bool)
    with np.errstate(all="ignore"):
        for term, run in zip(terms, values, strict=True):
            total += np.multiply(run, term.share, dtype=total.dtype)
            is_constant &= run == newest
    np.copyto(total, newest, where=is_constant)
    is_sound = np.isfinite(total)
    if is_mask:
        is_sound |= is_constant
    if not is_sound.all():
        position = int(is_sound.argmin())
        at = int(np.argmin([np.isfinite(run[position]) for run in values]))
        advice = "leave that source out"
        if is_constant[position]:
            advice = f"if it is a mask, {option('allow_inf')} takes its name"
        message = f"{name!r} holds {values[at][position]}, which has no mean; {advice}"
        raise RefusedError(message, path=terms[at].name, tensor=name)
    return total


def _notes(result: Checkpoint, skipped: int) -> Iterator[str]:
    if any(map(is_running_statistic, result.weights)):
        yield (
            "BatchNorm's statistics were averaged too, and may not fit the mean weights; recompute "
            "them with a pass over the data, as torch.optim.swa_utils.update_bn does"
        )
    if any("lora_" in name for name in result.weights):
        yield (
            "a LoRA's two factors were averaged apart, which is near the mean update only for "
            "saves of one run; otherwise merge each adapter first"
        )
    if entries := list(special_entries(result)):
        yield f"{quote_names(entries)} are no plain tensors, and were copied from one source"
    if skipped:
        yield f"like its sources, it lacks {counted(skipped, 'frozen weight')} of the base model"
