"""Bringing a data loader back to where a saved pass over it was."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from ckptfmt._model.errors import RefusedError, warn
from ckptfmt.torch import _pipeline, _rng, _streams


def state_now(loader: Any) -> dict[str, Any]:
    """Return all that decides what a pass that begins now will yield."""
    return {**_pipeline.random_state(loader), "streams": _streams.states(loader)}


def _set_state(loader: Any, state: Mapping[str, Any]) -> None:
    _pipeline.set_random_state(loader, state)
    _streams.set_states(loader, state.get("streams"))


def has_memory(loader: Any) -> bool:
    """Tell whether the loader has any state that the end of a pass could change."""
    return any(_pipeline.generator_states(loader).values()) or bool(_streams.states(loader))


def reads_ahead(loader: Any) -> bool:
    """Tell whether this process makes each batch a step early, as Accelerate's loaders do."""
    return _pipeline.base_of(loader) is not loader and not loader.num_workers


def continued(loader: Iterable[Any], saved: Mapping[str, Any]) -> Iterator[Any]:
    """Return the loader's iterator at a saved position. The generators stay as they are."""
    now = state_now(loader)
    if saved.get("bookmark") is not None:
        try:
            return _streams.opened_at(loader, saved["bookmark"])
        finally:
            _pipeline.set_random_state(loader, now)
    position = saved["position"]
    _set_state(loader, saved["epoch_start"])
    try:
        batches, watch = iter(loader), _OrderWatch()
        if saved.get("before_last") is None:
            replayed = watch.skip(loader, batches, position)
        else:  # The batch that was read ahead has drawn from the generators as they were then.
            replayed = watch.skip(loader, batches, position - 1)
            _rng.set_global_state(saved["before_last"])
            replayed += _discard(batches, 1)
        # A generator that the replay has brought to its saved state had no other user.
        shared = watch.drawn & _rng.moved_since(now["global"])
    finally:
        _pipeline.set_random_state(loader, now)
    if "streams" in saved:
        _streams.set_states(loader, now["streams"])
    if replayed < position:
        raise RefusedError(f"the epoch had {position} batches or more, and now {replayed}")
    if shared:
        warn(
            f"the loader draws from the global {' and '.join(sorted(shared))} generator "
            "between batches, as does other code. If the order of the data depends on those "
            "draws, this resume is not exact; give the dataset or sampler its own generator"
        )
    return batches


def run_out(loader: Any, saved: Mapping[str, Any]) -> None:
    """End a pass that was saved after its last batch. Samplers draw or count as they end."""
    counters = _pipeline.counters(loader)
    is_set_by_user = counters != saved.get(_pipeline.COUNTERS)
    _discard(continued(loader, saved), 1)
    if is_set_by_user:
        _pipeline.set_counters(loader, counters)


def _discard(batches: Iterator[Any], count: int) -> int:
    """Discard up to `count` batches, and return how many there were."""
    return sum(1 for _ in islice(batches, count))


class _OrderWatch:
    """A watch on the global generators while an epoch's first batches are replayed.

    Attributes:
        drawn: the names of those that the loader draws its order from as the epoch goes on.
    """

    def __init__(self) -> None:
        self.drawn: set[str] = set()

    def skip(self, loader: Any, batches: Iterator[Any], count: int) -> int:
        """Discard up to `count` batches, and return how many there were."""
        # Nothing comes between the epoch's start and its first batch, so that one is safe.
        skipped = _discard(batches, min(count, 1))
        count -= skipped
        dataset = getattr(loader, "dataset", None)
        if dataset is None or isinstance(dataset, IterableDataset):
            return skipped + _discard(self._watched(batches), count)
        # What a map-style dataset draws, it draws for one sample. Only the sampler has memory.
        indices = getattr(batches, "_sampler_iter", None)
        if indices is None:
            return skipped + _discard(batches, count)
        vars(batches)["_sampler_iter"] = self._watched(indices)
        try:
            return skipped + _discard(batches, count)
        finally:
            vars(batches)["_sampler_iter"] = indices

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items, and note the generators that move while each is made."""
        before = _rng.cpu_state()
        for item in items:
            self.drawn |= _rng.moved_since(before)
            yield item
            before = _rng.cpu_state()
