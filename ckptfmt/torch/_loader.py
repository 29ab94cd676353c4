"""Continuing a data loader in the middle of an epoch."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, TypeVar

from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt.torch import _rng

Batch = TypeVar("Batch")

_GENERATORS = "generators"


class ResumableLoader(Generic[Batch]):
    """Wraps a DataLoader, or any iterable, so that a restored run continues mid-epoch.

    It notes the random generators' states as each epoch begins. After a restore it starts the
    epoch from those and discards the batches already used, which brings the shuffle and every
    worker's generators to where they were.

    A loop that is left early and entered again continues the same epoch, restored or not.

    Attributes:
        loader: the wrapped loader.
        position: how many batches of the current epoch have been handed out.
    """

    def __init__(self, loader: Iterable[Batch]) -> None:
        if getattr(loader, "persistent_workers", False):
            raise UsageError(
                "persistent workers carry their random state from epoch to epoch, where it "
                "cannot be saved; make the loader with persistent_workers=False"
            )
        self.loader = loader
        self.position = 0
        self._epoch_start: dict[str, Any] | None = None
        self._batches: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        if self._batches is None:
            self._batches = self._begin()
        for batch in self._batches:
            self.position += 1
            yield batch
        self.position, self._epoch_start, self._batches = 0, None, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "epoch_start": self._epoch_start,
            "extent": self._extent(),
            **generator_states(self.loader),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["epoch_start"] is not None and state["extent"] != self._extent():
            raise RefusedError(
                f"the loader was saved mid-epoch with {state['extent']}, and now has "
                f"{self._extent()}; leave it out of the restore to begin the epoch again"
            )
        set_generator_states(self.loader, state)
        self.position, self._epoch_start, self._batches = (
            state["position"],
            state["epoch_start"],
            None,
        )

    def _extent(self) -> dict[str, int | None]:
        try:
            batches = len(self)
        except TypeError:
            batches = None
        return {"batches": batches, "batch_size": getattr(self.loader, "batch_size", None)}

    def _begin(self) -> Iterator[Batch]:
        now = {"global": _rng.global_state(), **generator_states(self.loader)}
        if self._epoch_start is None:
            self._epoch_start = now
            return iter(self.loader)
        self._set_generators(self._epoch_start)
        try:
            batches = iter(self.loader)
            replayed = sum(1 for _ in islice(batches, self.position))
        finally:
            self._set_generators(now)
        if replayed < self.position:
            raise RefusedError(f"the epoch had {self.position} batches or more, and now {replayed}")
        return batches

    def _set_generators(self, state: Mapping[str, Any]) -> None:
        _rng.set_global_state(state["global"])
        set_generator_states(self.loader, state)


def _own_generators(loader: Any) -> list[_rng.Accessors]:
    """The generators that a loader, its samplers and its dataset hold as attributes."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders = [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
    holders += [getattr(loader, name, None) for name in ("sampler", "dataset")]
    values = {id(v): v for holder in holders for v in getattr(holder, "__dict__", {}).values()}
    return [found for value in values.values() if (found := _rng.accessors(value))]


def generator_states(loader: Any) -> dict[str, Any]:
    return {_GENERATORS: [get() for get, _ in _own_generators(loader)]}


def set_generator_states(loader: Any, state: Mapping[str, Any]) -> None:
    generators = _own_generators(loader)
    saved = state.get(_GENERATORS, [get() for get, _ in generators])
    if len(saved) != len(generators):
        raise RefusedError(f"the loader had {len(saved)} generators, and now has {len(generators)}")
    for (_, put), own in zip(generators, saved, strict=True):
        put(own)
