"""The iterable datasets in a loader that keep a position of their own, in a state dict."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ckptfmt._live.objects import has_state_dict
from ckptfmt._model.errors import RefusedError
from ckptfmt.torch import _pipeline, _tensors


def states(loader: Any) -> list[Any]:
    """Return the states that the streams carry from one pass into the next."""
    return [copy.deepcopy(stream.state_dict()) for stream in _carrying(loader)]


def set_states(loader: Any, saved: list[Any] | None) -> None:
    """Set what `states` gave, if anything was saved."""
    if saved is None:
        return
    streams = _carrying(loader)
    if len(saved) != len(streams):
        raise RefusedError(f"the loader had {len(saved)} streams, and now has {len(streams)}")
    for stream, state in zip(streams, saved, strict=True):
        stream.load_state_dict(copy.deepcopy(state))


def rewind(loader: Any) -> None:
    """Have Hugging Face's streams forget a loaded state, from which every pass would start."""
    for stream in filter(_is_hugging_face, _streams(loader)):
        stream.load_state_dict(None)


def is_drained(batches: Iterator[Any]) -> bool:
    """Tell whether a DataLoader's iterator has seen its dataset end, and so has no more batches."""
    return bool(getattr(getattr(batches, "_dataset_fetcher", None), "ended", False))


def bookmark(loader: Any, earlier: list[Any] | None, is_drained: bool) -> dict[str, Any] | None:
    """Return the position of the running pass; None if only a replay can find it again.

    Args:
        earlier: the streams' states at an earlier batch. Equal ones hold no position.
    """
    holder = _holder_of_position(loader)
    if holder is None or any(map(_has_shuffle_buffer, _streams(loader))):
        return None
    if (
        earlier
        and not _is_stateful_loader(loader)
        and _tensors.same_values(earlier, states(loader))
    ):
        return None
    return {"state": copy.deepcopy(holder.state_dict()), "is_drained": is_drained}


def opened_at(loader: Iterable[Any], mark: Mapping[str, Any]) -> Iterator[Any]:
    """Return the loader's iterator at a bookmark, without reading what comes before."""
    if mark["is_drained"]:  # The stream may already be at the start of its next pass.
        return iter(())
    holder = _holder_of_position(loader)
    if holder is None:
        raise RefusedError(
            "the loader was saved at its stream's own position, which this one can't go to; "
            "build it as it was then, with the same number of workers"
        )
    holder.load_state_dict(copy.deepcopy(mark["state"]))
    return iter(loader)


def _holder_of_position(loader: Any) -> Any:
    """Return the object whose state dict is at the next batch, if there is one."""
    streams = _streams(loader)
    if not streams:
        return None
    if _is_stateful_loader(loader):  # torchdata's asks each worker for its stream's state.
        return loader
    if not isinstance(loader, DataLoader):
        return loader if streams[0] is loader else None
    # Workers have copies of the stream, and Accelerate's loaders are a batch ahead.
    is_in_step = not loader.num_workers and _pipeline.base_of(loader) is loader
    return loader.dataset if is_in_step and streams[0] is loader.dataset else None


def _is_stateful_loader(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and _pipeline.has_position(loader)


def _streams(loader: Any) -> list[Any]:
    """Return the streams in a pipeline, but not those within another's state."""
    if has_state_dict(loader) and not isinstance(loader, DataLoader):
        return [loader]
    return list(filter(_is_stream, _pipeline.stages(loader, is_final=_is_stream)))


def _is_stream(stage: Any) -> bool:
    return isinstance(stage, IterableDataset) and has_state_dict(stage)


def _carrying(loader: Any) -> list[Any]:
    """Leave out Hugging Face's streams, which begin each pass from the start."""
    return [stream for stream in _streams(loader) if not _is_hugging_face(stream)]


def _is_hugging_face(stream: Any) -> bool:
    return hasattr(stream, "_starting_state_dict")


def _has_shuffle_buffer(stream: Any) -> bool:
    """Tell whether a stream is one of Hugging Face's whose state omits the samples it buffers."""
    pending = [getattr(stream, "_ex_iterable", None)]
    while pending:
        stage = pending.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        if stage is not None:
            pending += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", [])]
    return False
