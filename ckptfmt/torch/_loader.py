"""A data loader that continues in the middle of an epoch."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from torch.utils.data import DataLoader

from ckptfmt._model.errors import RefusedError
from ckptfmt.torch import _pipeline, _replay, _rng, _streams, _workers
from ckptfmt.torch._peeks import Asks, Peeks, Resumption, is_in_for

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
    asks: Asks = field(default_factory=Asks)
    before_last: Mapping[str, Any] | None = None
    after_first: list[Any] | None = None
    is_drained: bool = False
    is_alone: bool = True
    is_early: bool = False
    has_ended: bool = False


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
        self._resumption: Resumption | None = None
        self._peeks = Peeks()

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):  # As copy and pickle ask of an empty object.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterators": [], "_resumption": None}

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        self._settle_resumption()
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
        if (peek := self._peek()) is not None and _is_mid_pass(peek.restored):
            return int(peek.restored["position"])
        if (running := self._running()) is not None and running.progress is not None:
            return running.progress.position
        last = self._last_pass
        goes_on = isinstance(self.loader, Iterator) and last is not None and not last.has_ended
        return last.position if goes_on and last is not None else 0

    def end_epoch(self) -> None:
        """Count a pass that was left early, or restored, as finished, so none continues it."""
        self._iterators, self._last_pass = [], None
        self._end_resumption()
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
        self._peeks.known = list(state.get("opening_peeks", []))
        self._end_resumption()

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
        loop = None if running is None or progress is None else progress.asks
        state = {
            "position": 0,
            "epoch_start": None,
            "streams": _streams.states(self.loader),
            "workers": self._workers,
            "counts_batches": self._counts_batches,
            "opening_peeks": self._peeks.before(loop),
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
        asks = Asks()
        if self._restored is not None:
            if self._peeks.are_awaited:
                self._resumption = Resumption(self._restored, _rng.cpu_state())
                asks = self._resumption.asks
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
        progress = _Pass(start, asks=asks, is_early=not self._has_ended_a_pass)
        if batches is self.loader and last is not None:
            progress = last
        for other in self._held():
            if other.batches is batches:  # Persistent workers have one iterator, and reset it.
                other.progress = progress
        iterator.batches, iterator.progress = batches, progress
        self._note_use(iterator)

    def _continue(self, iterator: "_Batches[Batch]") -> None:
        """Bring an iterator to where the restored pass was."""
        generators, restored = _rng.cpu_state(), self._take_restored()
        try:
            iterator.batches = _replay.continued(self.loader, restored)
        except BaseException:
            self._restored = restored  # Or the next pass would begin the epoch again unnoticed.
            raise
        self._resumption = Resumption(restored, generators)
        iterator.progress = _Pass(
            restored["epoch_start"],
            restored["position"],
            self._resumption.asks,
            after_first=restored.get("streams"),
        )

    def _peek(self) -> Resumption | None:
        """Return the first pass after the restore, if that is the saved run's peek once more."""
        resumption = self._resumption
        if resumption is None or resumption.has_trained:
            return None
        return resumption if self._peeks.is_repeated_by(resumption.asks) else None

    def _undo(self, peek: Resumption) -> None:
        """Go back to the restored state: the saved run had made its peek long before."""
        self.load_state_dict(peek.restored)
        _rng.set_global_state(peek.generators)

    def _settle_resumption(self) -> None:
        """Before another pass begins, see to a resumed one that has been asked only once."""
        resumption, last = self._resumption, self._last_pass
        if resumption is not None and last is not None and _is_mid_pass(resumption.restored):
            if self._peek() is not None:
                self._undo(resumption)
            elif resumption.has_trained:
                resumption.check_fit_for_training()
            elif not self._is_loop(last):
                raise RefusedError(
                    "the pass that the loader resumed was left after one batch, and no optimizer "
                    "has taken a step, so this one would repeat or skip data. If that was a peek, "
                    "make it before the restore. If the epoch was over, call end_epoch()"
                )
        self._end_resumption()

    def _is_loop(self, progress: _Pass) -> bool:
        """Tell whether a pass that was asked only once is a loop that has ended, or still runs."""
        if progress.has_ended or isinstance(self.loader, Iterator):
            return True
        if progress.position == self._length():
            return progress.asks.is_by_for or self._counts_batches
        return progress.asks.is_by_for and self._running() is not None

    def _end_resumption(self) -> None:
        resumption, self._resumption = self._resumption, None
        if resumption is not None:
            resumption.close()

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
        if self._restored is not None or iterator.progress is None:
            self._begin(iterator)
        self._note_ask(iterator)
        return self._advance(iterator)

    def _resume(self, iterator: "_Batches[Batch]") -> Batch:
        """Continue the restored pass, and return its next batch."""
        self._continue(iterator)
        self._note_ask(iterator)
        try:
            return self._advance(iterator)
        except StopIteration:
            if (peek := self._peek()) is None:
                raise
        finally:  # A stream reads the state that it was given only as it makes a batch.
            _streams.rewind(self.loader)
        peek.is_past_end = True
        return next(iter(self.loader))  # The saved run's peek got a batch too.

    def _note_ask(self, iterator: "_Batches[Batch]") -> None:
        assert iterator.progress is not None
        asks, resumption = iterator.progress.asks, self._resumption
        if not asks.count:
            asks.is_by_for = iterator.is_in_for
        asks.count += 1
        self._peeks.note(asks)
        if resumption is not None and resumption.asks is asks and asks.count > 1:
            resumption.check_fit_for_training()
            self._end_resumption()  # No peek asks twice.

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
        peek, progress = self._peek(), iterator.progress
        if peek is not None and progress is not None and progress.asks is peek.asks:
            self._undo(peek)


class _Batches(Generic[Batch]):
    """The iterator of a ResumableLoader.

    Attributes:
        batches: the wrapped loader's iterator.
        progress: None until the pass has begun.
        is_in_for: whether a `for` statement last asked for a batch.
    """

    def __init__(self, loader: ResumableLoader[Batch]) -> None:
        self._loader = loader
        self.batches: Iterator[Batch] = iter(())
        self.progress: _Pass | None = None
        self.is_in_for = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Batch:
        self.is_in_for = is_in_for(sys._getframe().f_back)
        return self._loader._next(self)

    def __del__(self) -> None:
        self._loader._note_left(self)


def _is_mid_pass(state: Mapping[str, Any] | None) -> bool:
    return state is not None and state["epoch_start"] is not None and not state.get("is_over")


def is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader | ResumableLoader)
