"""Weights that no optimizer trains, known by a checkpoint's word or by their usual names."""

import re

from ckptfmt._model.checkpoint import Checkpoint

_RUNNING_STATISTIC = re.compile(
    r"(^|[./])(running_(mean|var)|moving_(mean|variance))(:0)?$|(^|[./])batch_stats[./]"
)
_MASK = re.compile(r"(^|[._/])mask(ed_bias)?$")


def is_running_statistic(name: str) -> bool:
    """Tell whether a weight is one of BatchNorm's means and variances."""
    return _RUNNING_STATISTIC.search(name) is not None


def is_buffer(checkpoint: Checkpoint, name: str) -> bool:
    """Tell whether a weight is a buffer. If the file doesn't say, its name and dtype tell."""
    if name in checkpoint.kinds:
        return checkpoint.kinds[name] == "buffer"
    dtype = checkpoint.weights[name].dtype
    is_counter_or_flag = dtype.kind == "bool" or (dtype.kind == "int" and dtype.bits == 64)
    return is_counter_or_flag or is_running_statistic(name) or _MASK.search(name) is not None


def may_be_mask(checkpoint: Checkpoint, name: str) -> bool:
    """Tell whether a weight may hold infinities by design."""
    return is_buffer(checkpoint, name) and not is_running_statistic(name)
