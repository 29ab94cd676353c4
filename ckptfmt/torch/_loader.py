"""A data loader that continues in the middle of an epoch."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from torch.utils.data import DataLoader

from ckptfmt._model.errors import RefusedError, warn
from ckptfmt.torch import _pipeline, _replay, _rng, _streams, _workers

Batch = TypeVar("Batch")


@dataclass(eq=False)
class _Pass:
    """How far one iteration over the wrapped loader has come.

    Attributes:
        start: the states of the generators and streams as it began.
        before_last: the global generators before its last batch, for a loader that reads ahead.
        after_first: the streams' states after its first batch, or where it was continued.
        is_drained: whether the dataset ran out while its last batch was being filled.
        is_alone: whether no other pass has moved the streams since it began.
        is_early: whether it began before any epoch had ended, as a look at one batch does.
    """

    start: Mapping[str, Any]
    position: int = 0
    before_last: Mapping[str, Any] | None = None
    after_first: list[Any] | None = None
    is_drained: bool = False
    is_alone: bool = True
    is_early: bool = False
    has_ended: bool = False


@dataclass
class _Resumption:
    """The pass that continues a restored one, for as long as it may be a mere peek.

    Attributes:
        before, after: the global generators around its first batch.
    """

    restored: Mapping[str, Any]
    progress: _Pass
    before: Mapping[str, Any]
    after: Mapping[str, Any]


class ResumableLoader(Generic[Batch]):
    """A wrapper for a DataLoader, or any iterable, with which a restored run continues mid-epoch.

    It yields what the wrapped loader does, except that the first pass after a restore continues
    the pass that was under way at the save. A stream with a position of its own is put there.
    Otherwise the pass is begun again from the random states that it began with, and the batches
    already used are discarded.

    The wrapped loader's attributes, such as `dataset` and `sampler`, can be read here too.

    Attributes:
        loader: the wrapped loader.
    """

    def __init__(self, loader: Iterable[Batch]) -> None:
        self.loader = loader
        # The iterators that the program still holds, with the one that it used last at the end.
        self._iterators: list[weakref.ref[_Batches[Batch]]] = []
        self._last_pass: _Pass | None = None
        self._has_ended_a_pass = False
        # Whether the program takes len(loader) batches, and never asks for one more.
        self._counts_batches = False
        self._workers: _workers.History = None
        # A state that was restored, until a pass has taken it up.
        self._restored: Mapping[str, Any] | None = None
        self._resumption: _Resumption | None = None
        self._passes_begun = 0
        # Whether the run began with a look at one batch, and whether that is yet to come again.
        self._peeks = self._awaits_peek = False

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):  # As copy and pickle ask of an empty object.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterators": []}

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        iterator = _Batches(self)
        # A pass is continued only when a batch is asked for, since some trainers call this twice.
        if not _is_mid_pass(self._restored):
            self._begin(iterator)
        return iterator

    @property
    def position(self) -> int:
        """How many batches the running pass has handed out, or the next one will have skipped."""
        if self._restored is not None:
            return int(self._restored["position"]) if _is_mid_pass(self._restored) else 0
        if (running := self._running()) is not None and running.progress is not None:
            return running.progress.position
        last = self._last_pass
        goes_on = isinstance(self.loader, Iterator) and last is not None and not last.has_ended
        return last.position if goes_on and last is not None else 0

    def end_epoch(self) -> None:
        """Count a pass that was left early, or restored, as finished, so none continues it."""
        self._iterators, self._last_pass, self._resumption = [], None, None
        if _is_mid_pass(self._restored):
            self._restored = {**(self._restored or {}), "epoch_start": None}

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the generators' states now and as the pass began."""
        return {
            **(self._progress() if self._restored is None else self._restored),
            "extent": self._extent(),
            **_pipeline.generator_states(self.loader),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a saved position, to which the next pass goes."""
        if _is_mid_pass(state) and state["extent"] != self._extent():
            raise RefusedError(
                f"the loader was saved mid-epoch with {state['extent']}, and now has "
                f"{self._extent()}; leave it out of the restore to begin the epoch again"
            )
        _pipeline.set_generator_states(self.loader, state)
        _streams.set_states(self.loader, state.get("streams"))
        is_same_data = state["extent"] == self._extent()
        self._restored = dict(state) if is_same_data else {**state, "epoch_start": None}
        self._counts_batches = state.get("counts_batches", False)
        self._peeks = state.get("peeks", False)
        self._awaits_peek = self._peeks and not self._passes_begun
        self._resumption = None

    def _extent(self) -> dict[str, int | None]:
        """Return what must stay the same for a position to keep its meaning."""
        return {"batches": self._length(), "batch_size": getattr(self.loader, "batch_size", None)}

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def _held(self) -> list["_Batches[Batch]"]:
        return [iterator for ref in self._iterators if (iterator := ref()) is not None]

    def _running(self) -> "_Batches[Batch] | None":
        """Return the iterator of the loop that the program is in, or the innermost of several."""
        furthest = 0 if self._last_pass is None else self._last_pass.position
        for iterator in reversed(self._held()):
            progress = iterator.progress
            if progress is None or progress.has_ended:
                continue
            is_old_peek = progress.is_early and progress.position <= 1 < furthest
            if not is_old_peek:
                return iterator
        return None

    def _progress(self) -> dict[str, Any]:
        """Describe the running pass, or else the last one if it was left before its end."""
        running = self._running()
        progress = self._last_pass if running is None else running.progress
        state = {
            "position": 0,
            "epoch_start": None,
            "streams": _streams.states(self.loader),
            "workers": self._workers,
            "counts_batches": self._counts_batches,
            "peeks": self._peeks,
        }
        if progress is None or progress.has_ended:
            return state
        is_over = running is None and progress.position == self._length()
        if is_over and (self._counts_batches or not _replay.has_memory(self.loader)):
            return state
        state |= {
            "position": progress.position,
            "epoch_start": progress.start,
            "before_last": progress.before_last,
            # The loop broke off at the last batch, where an unbroken one asks for one more.
            "is_over": is_over,
        }
        if progress.is_alone and progress.position and not is_over:
            earlier = (
                progress.start.get("streams") if progress.position == 1 else progress.after_first
            )
            state["bookmark"] = _streams.bookmark(self.loader, earlier, progress.is_drained)
        return state

    def _begin(self, iterator: "_Batches[Batch]") -> None:
        """Start a pass, as the wrapped loader would."""
        self._warn_of_lost_position()
        self._note_peek()
        if self._restored is not None:
            restored = self._take_restored()
            if restored["epoch_start"] is not None:
                _replay.run_out(self.loader, restored)
            self._has_ended_a_pass = True
        last = self._last_pass
        if last is not None and not last.has_ended and last.position == self._length():
            self._has_ended_a_pass = True
            self._counts_batches = all(held.progress is not last for held in self._held())
        start = {**_replay.state_now(self.loader), "workers": self._workers}
        self._workers = _workers.with_next_pass(self.loader, self._workers)
        batches = iter(self.loader)
        progress = _Pass(start, is_early=not self._has_ended_a_pass)
        if batches is self.loader and last is not None:
            progress = last
        for other in self._held():
            if other.batches is batches:  # Persistent workers have one iterator, and reset it.
                other.progress = progress
        iterator.batches, iterator.progress = batches, progress
        self._note_use(iterator)

    def _continue(self, iterator: "_Batches[Batch]") -> None:
        """Bring an iterator to where the restored pass was."""
        restored = self._take_restored()
        self._passes_begun += 1
        try:
            iterator.batches = _replay.continued(self.loader, restored)
        except BaseException:
            self._restored = restored  # Or the next pass would begin the epoch again unnoticed.
            raise
        iterator.progress = _Pass(
            restored["epoch_start"], restored["position"], after_first=restored.get("streams")
        )

    def _note_peek(self) -> None:
        """Count a new pass, and note if the only one before it was a look at one batch."""
        last = self._last_pass
        if self._passes_begun == 1 and last is not None and last.is_early and not self._held():
            self._peeks = last.position == 1 and not last.has_ended
        self._passes_begun += 1

    def _undo_peek(self, resumption: _Resumption) -> None:
        """Take the restored position again, if the pass that was just left only looked at it.

        A loop that stops after one more batch looks the same, so the saved run must have begun
        with a peek too, and nothing may have drawn random numbers meanwhile.
        """
        if not self._awaits_peek or resumption.progress.has_ended:
            return
        if not _rng.moved_since(resumption.after):
            self.load_state_dict(resumption.restored)
            _rng.set_global_state(resumption.before)

    def _warn_of_lost_position(self) -> None:
        """Warn if a new pass begins where a peek may have used up the restored one."""
        resumption, self._resumption = self._resumption, None
        if resumption is None or self._running() is not None:
            return
        progress = resumption.progress
        is_finished = progress.has_ended or progress.position == self._length()
        if self._awaits_peek or not is_finished:
            warn(
                "the pass that the loader resumed was left after one batch at most, and this one "
                "starts from the beginning. If that was a peek, data is repeated: peek before the "
                "restore. If the epoch was over, end_epoch() says so"
            )

    def _take_restored(self) -> Mapping[str, Any]:
        restored = self._restored
        assert restored is not None
        # A stream that was also passed by keyword may have been set since.
        _streams.rewind(self.loader)
        _workers.restart(self.loader, (restored["epoch_start"] or restored).get("workers"))
        self._workers = restored.get("workers")
        self._restored, self._iterators, self._last_pass = None, [], None
        return restored

    def _next(self, iterator: "_Batches[Batch]") -> Batch:
        # A restore in the body of a loop takes that loop back too.
        if _is_mid_pass(self._restored):
            return self._resume(iterator)
        if self._resumption is not None and self._resumption.progress is iterator.progress:
            self._resumption = None  # No peek asks twice.
        if self._restored is not None or iterator.progress is None:
            self._begin(iterator)
        return self._advance(iterator)

    def _resume(self, iterator: "_Batches[Batch]") -> Batch:
        """Continue the restored pass, and return its next batch."""
        restored, before = self._restored, _rng.cpu_state()
        self._continue(iterator)
        assert restored is not None
        assert iterator.progress is not None
        try:
            return self._advance(iterator)
        finally:  # A stream reads the state that it was given only as it makes a batch.
            _streams.rewind(self.loader)
            self._resumption = _Resumption(restored, iterator.progress, before, _rng.cpu_state())

    def _advance(self, iterator: "_Batches[Batch]") -> Batch:
        progress = iterator.progress
        assert progress is not None
        self._note_use(iterator)
        before = _rng.cpu_state() if _replay.reads_ahead(self.loader) else None
        try:
            batch = next(iterator.batches)
        except StopIteration:
            progress.has_ended = self._has_ended_a_pass = True
            self._counts_batches = False
            raise
        progress.position += 1
        progress.before_last = before
        progress.is_drained = _streams.is_drained(iterator.batches)
        if progress.position == 1:
            progress.after_first = _streams.states(self.loader)
        return batch

    def _note_use(self, iterator: "_Batches[Batch]") -> None:
        progress, last = iterator.progress, self._last_pass
        if progress is last and self._iterators and self._iterators[-1]() is iterator:
            return
        others = [held for held in self._held() if held is not iterator]
        for other in others:
            if other.progress is not None and other.progress is not progress:
                other.progress.is_alone = False
        self._iterators = [weakref.ref(held) for held in (*others, iterator)]
        self._last_pass = progress

    def _note_left(self, iterator: "_Batches[Batch]") -> None:
        """Note that the program lets go of an iterator, perhaps after other passes within it."""
        if self._running() is iterator:
            self._last_pass = iterator.progress
        if self._resumption is not None and self._resumption.progress is iterator.progress:
            self._undo_peek(self._resumption)


class _Batches(Generic[Batch]):
    """The iterator of a ResumableLoader.

    Attributes:
        batches: the wrapped loader's iterator.
        progress: None until the pass has begun.
    """

    def __init__(self, loader: ResumableLoader[Batch]) -> None:
        self._loader = loader
        self.batches: Iterator[Batch] = iter(())
        self.progress: _Pass | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Batch:
        return self._loader._next(self)

    def __del__(self) -> None:
        self._loader._note_left(self)


def _is_mid_pass(state: Mapping[str, Any] | None) -> bool:
    return state is not None and state["epoch_start"] is not None and not state.get("is_over")


def is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader | ResumableLoader)
