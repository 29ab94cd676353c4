"""A data loader that continues in the middle of an epoch."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ckptfmt._model.errors import RefusedError, UsageError, warn
from ckptfmt.torch import _rng
from ckptfmt.torch._pipeline import generator_states, set_generator_states

Batch = TypeVar("Batch")


class ResumableLoader(Generic[Batch]):
    """A wrapper for a DataLoader, or any iterable, with which a restored run continues mid-epoch.

    It notes the random generators' states as each epoch begins. After a restore it starts the
    epoch from those and discards the batches already used, which brings the shuffle and every
    worker's generators to where they were.

    A loop that is left early and entered again continues the same epoch, restored or not.
    The wrapped loader's attributes, such as `dataset` and `sampler`, can be read here too.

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

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):  # As copy and pickle ask of an empty object.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        while True:
            if self._batches is None:  # Also after a restore in the body of the caller's loop.
                self._batches = self._begin()
            try:
                batch = next(self._batches)
            except StopIteration:
                break
            self.position += 1
            yield batch
        self.position, self._epoch_start, self._batches = 0, None, None

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the generators' states now and at the epoch's start."""
        return {
            "position": self.position,
            "epoch_start": self._epoch_start,
            "extent": self._extent(),
            **generator_states(self.loader),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. The epoch is replayed when the next batch is asked for."""
        if state["epoch_start"] is not None and state["extent"] != self._extent():
            raise RefusedError(
                f"the loader was saved mid-epoch with {state['extent']}, and now has "
                f"{self._extent()}; leave it out of the restore to begin the epoch again"
            )
        set_generator_states(self.loader, state)
        self.position = state["position"]
        self._epoch_start = state["epoch_start"]
        self._batches = None

    def _extent(self) -> dict[str, int | None]:
        """Return what must stay the same for a position to keep its meaning."""
        try:
            batches = len(self)
        except TypeError:
            batches = None
        return {"batches": batches, "batch_size": getattr(self.loader, "batch_size", None)}

    def _begin(self) -> Iterator[Batch]:
        """Return the wrapped loader's iterator: for a new epoch, or at the saved position."""
        now = {"global": _rng.global_state(), **generator_states(self.loader)}
        if self._epoch_start is None:
            self._epoch_start = now
            return iter(self.loader)
        self._set_generators(self._epoch_start)
        try:
            batches, watch = iter(self.loader), _OrderWatch()
            replayed = watch.skip(self.loader, batches, self.position)
            # A generator that the replay has brought to its saved state had no other user.
            shared = watch.drawn & _rng.moved_since(now["global"])
        finally:
            self._set_generators(now)
        if replayed < self.position:
            raise RefusedError(f"the epoch had {self.position} batches or more, and now {replayed}")
        if shared:
            warn(
                f"the loader draws from the global {' and '.join(sorted(shared))} generator "
                "between batches, as does other code. If the order of the data depends on those "
                "draws, this resume is not exact; give the dataset or sampler its own generator"
            )
        return batches

    def _set_generators(self, state: Mapping[str, Any]) -> None:
        _rng.set_global_state(state["global"])
        set_generator_states(self.loader, state)


def is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader | ResumableLoader)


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
        skipped = sum(1 for _ in islice(batches, min(count, 1)))
        rest = islice(batches, count - skipped)
        indices = getattr(batches, "_sampler_iter", None)
        if indices is None or isinstance(getattr(loader, "dataset", None), IterableDataset):
            return skipped + sum(1 for _ in self._watched(rest))
        # What a map-style dataset draws, it draws for one sample. Only the sampler has memory.
        vars(batches)["_sampler_iter"] = self._watched(indices)
        try:
            return skipped + sum(1 for _ in rest)
        finally:
            vars(batches)["_sampler_iter"] = indices

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items, and note the generators that move while each is made."""
        before = _rng.cpu_state()
        for item in items:
            self.drawn |= _rng.moved_since(before)
            yield item
            before = _rng.cpu_state()
