"""The step and the epoch, which trainer_state.json has if anything does."""

import math
from collections.abc import Iterable

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.counters import as_counter, shared_counter
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt.converters.huggingface import _documents
from ckptfmt.converters.huggingface._names import TRAINER_STATE


def read(document: Tensor | None, optimizers: Iterable[Optimizer]) -> tuple[int | None, int | None]:
    """The step, and the epochs that are complete. Accelerate's own "step" counts no updates."""
    saved = _documents.parse(document, TRAINER_STATE) if document is not None else {}
    step, epoch = as_counter(saved.get("global_step")), saved.get("epoch")
    if step is None:
        counting = [own for own in optimizers if any("step" in s for s in own.slots.values())]
        step = shared_counter(own.step for own in counting)
    is_fraction = type(epoch) is float and math.isfinite(epoch)
    return step, as_counter(math.floor(epoch or 0) if is_fraction else epoch)


def updated(
    document: Tensor | None, checkpoint: Checkpoint, optimizers: Iterable[Optimizer]
) -> Tensor | None:
    """The same file, unless a folder with it would give other counters than the checkpoint's."""
    step, epoch = read(document, optimizers)
    changes: dict[str, float] = {}
    if checkpoint.step is not None and checkpoint.step != step:
        changes["global_step"] = checkpoint.step
    if checkpoint.epoch is not None and checkpoint.epoch != epoch:
        changes["epoch"] = float(checkpoint.epoch)
    if not changes:
        return document
    if document is not None:
        return _documents.encode(_documents.parse(document, TRAINER_STATE) | changes)
    # Trainer would take a missing step for zero.
    known = {} if checkpoint.step is None else {"global_step": checkpoint.step}
    return _documents.encode(known | changes)
