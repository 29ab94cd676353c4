"""Persistent workers, which a loader starts once and keeps from one epoch to the next."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptfmt._model.errors import warn
from ckptfmt.torch import _pipeline, _rng, _tensors

_PROBED_BATCHES = 4

# The generators' states at the workers' "start", and how many "passes" they have begun.
History = Mapping[str, Any] | None


def _are_persistent(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers


def with_next_pass(loader: Any, history: History) -> History:
    """Return the workers' history as it will be once a further pass has begun."""
    if not _are_persistent(loader):
        return None
    if history is None or _pipeline.base_of(loader)._iterator is None:
        return {"start": _pipeline.random_state(loader), "passes": 1}
    return {**history, "passes": history["passes"] + 1}


def restart(loader: Any, history: History) -> None:
    """Stop the workers, and start them with their first seed if they had been started.

    Starting them draws that seed, so a pass must find them running exactly if the saved one did.
    """
    if not _are_persistent(loader):
        return
    base = _pipeline.base_of(loader)
    base._iterator = None
    if _pipeline.has_position(base):
        base.load_state_dict({})  # torchdata's has more to forget.
    if history is None:
        return
    now = _pipeline.random_state(loader)
    try:
        _pipeline.set_random_state(loader, history["start"])
        # A worker's copy of an iterable dataset may count the passes, and shuffle by that.
        for _ in range(history["passes"] if isinstance(base.dataset, IterableDataset) else 1):
            iter(base)
        draws = _draws_random_numbers(base)
    finally:
        _pipeline.set_random_state(loader, now)
    if draws:
        warn(
            "persistent workers keep their random state from epoch to epoch, where it can't be "
            "saved. The sampler's order resumes exactly, but not what they draw, such as "
            "augmentations; with persistent_workers=False that does too"
        )


def _draws_random_numbers(loader: Any) -> bool:
    """Tell whether a worker draws as it makes the first few batches."""
    probe = _Probe(loader.worker_init_fn, loader.collate_fn)
    batching: dict[str, Any] = {"batch_size": loader.batch_size}
    if not isinstance(loader.dataset, IterableDataset):
        is_batched = loader.batch_sampler is not None
        indices = list(
            islice(loader.batch_sampler if is_batched else loader.sampler, _PROBED_BATCHES)
        )
        batching = {"batch_sampler": indices} if is_batched else {"sampler": indices, **batching}
    trial = DataLoader(
        loader.dataset,
        num_workers=1,
        worker_init_fn=probe.start,
        collate_fn=probe.has_drawn,
        multiprocessing_context=loader.multiprocessing_context,
        **batching,
    )
    return any(islice(trial, _PROBED_BATCHES))


class _Probe:
    """A worker's first function and its collate function, which watch its generators."""

    def __init__(self, worker_init_fn: Any, collate_fn: Any) -> None:
        self._worker_init_fn, self._collate_fn = worker_init_fn, collate_fn
        self._start: Any = None

    def start(self, worker: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        self._start = self._generators()

    def has_drawn(self, samples: Any) -> bool:
        self._collate_fn(samples)
        return not _tensors.same_values(self._start, self._generators())

    def _generators(self) -> Any:
        worker = get_worker_info()
        assert worker is not None
        return [_rng.cpu_state(), _pipeline.generator_states(worker.dataset)]
