"""Where trainers put things. A file that follows none of these is searched by structure."""

from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._frameworks.torch.vocabulary import FORMAT_NAME
from ckptfmt._model.tree import Path


@dataclass(frozen=True, kw_only=True)
class Convention:
    """One trainer's layout. Where there are several paths, the first that exists counts.

    Attributes:
        name: what the checkpoint's origin is called.
        marks: sets of top-level keys, any one of which tells the layout.
        models: all the state dicts of weights; None if they are to be searched for.
        averages: the state dicts of averaged weights.
        step, epoch: the counters.
        position: the number of batches of the epoch that have been used.
        flat_if: a path, and its value if the optimizer trains one vector of all parameters.
    """

    name: str
    marks: tuple[set[str], ...] = ()
    models: tuple[Path, ...] | None = None
    averages: tuple[Path, ...] = ()
    step: tuple[Path, ...]
    epoch: tuple[Path, ...]
    position: tuple[Path, ...] = ()
    flat_if: tuple[Path, str] | None = None


_LIGHTNING = Convention(
    name="lightning",
    marks=(
        {"state_dict", "pytorch-lightning_version"},
        {"state_dict", "optimizer_states", "lr_schedulers", "global_step"},
    ),
    models=(("state_dict",),),
    step=(("global_step",),),
    epoch=(("epoch",),),
    position=(("loops", "fit_loop", "epoch_loop.batch_progress", "current", "processed"),),
)
# The WeightAveraging callback puts the average where the weights were.
_AVERAGING_LIGHTNING = replace(
    _LIGHTNING,
    marks=({"state_dict", "current_model_state", "averaging_state"},),
    models=(("current_model_state",),),
    averages=(("state_dict",),),
)
_FAIRSEQ = Convention(
    name="fairseq",
    marks=({"model", "optimizer_history", "extra_state"},),
    models=(("model",), ("criterion",)),
    averages=(("extra_state", "ema"),),
    step=(("optimizer_history", -1, "num_updates"),),
    epoch=(("extra_state", "train_iterator", "epoch"), ("extra_state", "epoch")),
    position=(
        ("extra_state", "train_iterator", "iterations_in_epoch"),
        ("extra_state", "batch_offset"),
    ),
    flat_if=(("optimizer_history", -1, "optimizer_name"), "FP16Optimizer"),
)
_STEP_KEYS = ("global_step", "step", "num_updates", "iteration", "iter", "iter_num", "global_steps")
_GENERIC = Convention(
    name=FORMAT_NAME,
    step=(*((key,) for key in _STEP_KEYS), *_FAIRSEQ.step, ("optim", "_step"), ("meta", "iter")),
    epoch=(("epoch",), ("current_epoch",), _FAIRSEQ.epoch[0], ("meta", "epoch")),
)
# A model file that is read alone. It has a second copy of the frozen weights, which is no model.
_DEEPSPEED = replace(_GENERIC, marks=({"module", "ds_version"},), models=(("module",),))
CONVENTIONS = (_AVERAGING_LIGHTNING, _LIGHTNING, _FAIRSEQ, _DEEPSPEED, _GENERIC)


def convention_of(root: Any) -> Convention:
    """Return the convention that a saved object's top-level keys point to."""
    if isinstance(root, dict):
        for convention in CONVENTIONS:
            if any(mark <= root.keys() for mark in convention.marks):
                return convention
    return _GENERIC
