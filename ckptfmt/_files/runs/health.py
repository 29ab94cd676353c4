"""Whether a save's weights have turned NaN or infinite."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ckptfmt._files.run_record import Health, NonFinite
from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.pieces import Part, held_part
from ckptfmt._model.strides import Shape
from ckptfmt._storage.threads import for_each


class Fault(NamedTuple):
    """A weight with values that are not finite. If it has both kinds, it counts as NaN.

    Attributes:
        amount: how many such values it has.
        corner: where the part that was read begins, if the weight is sharded.
    """

    weight: str
    kind: NonFinite
    is_buffer: bool
    amount: int
    corner: Shape = ()


def judge(
    faults: Iterable[Fault],
    earlier: Health,
    were_sound: Callable[[list[Fault]], Collection[Fault]],
) -> Health:
    """Tell the faults that a model has by design from those that training has brought about.

    Args:
        faults: those that any rank has found.
        earlier: the verdict on an earlier save.
        were_sound: returns those of some faults whose weights were better in that save.
    """
    faults = _merged(faults)
    diverged, doubtful = set(), []
    for fault in faults:
        if fault.kind == "nan" and not fault.is_buffer:
            diverged.add(fault.weight)
        elif fault.kind == "inf" and fault.is_buffer:
            continue  # Masks and running extremes turn infinite in the ordinary course of things.
        elif earlier.tolerated.get(fault.weight) != fault.kind or fault.amount > earlier.counts.get(
            fault.weight, 0
        ):
            doubtful.append(fault)
    if doubtful:
        diverged.update(fault.weight for fault in were_sound(doubtful))
    by_design = [fault for fault in faults if fault.weight not in diverged]
    return Health(
        len(diverged),
        min(diverged, default=""),
        tolerated={fault.weight: fault.kind for fault in by_design},
        counts={fault.weight: fault.amount for fault in by_design},
    )


def _merged(faults: Iterable[Fault]) -> list[Fault]:
    """Return one fault for each weight. Parts of it add up, and replicas don't."""
    by_weight: dict[str, list[Fault]] = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: fault.amount):
        by_weight[fault.weight].append(fault)
    merged = []
    for name, found in sorted(by_weight.items()):
        amount = sum({fault.corner: fault.amount for fault in found}.values())
        merged.append(Fault(name, max(fault.kind for fault in found), found[0].is_buffer, amount))
    return merged


def worse_than(earlier: Checkpoint, faults: list[Fault]) -> list[Fault]:
    """Return the faults of weights that an earlier save has, with a lesser fault or none."""
    shared = [fault for fault in faults if fault.weight in earlier.weights]
    old = find_faults(earlier, [fault.weight for fault in shared])
    amounts = {(fault.weight, fault.kind): fault.amount for fault in old}
    return [fault for fault in shared if fault.amount > amounts.get((fault.weight, fault.kind), 0)]


def judge_alone(faults: Iterable[Fault]) -> Health:
    """Judge a save that there is no earlier one to compare with."""
    return judge(faults, Health(), lambda doubtful: ())


class _Bits(NamedTuple):
    """How a float type spells what is not finite.

    Attributes:
        width: the bytes of one number.
        infinity: the bits of infinity. Without the sign, a NaN's are greater.
        has_infinity: False if those bits are the greatest finite number instead.
    """

    width: int
    infinity: int
    has_infinity: bool = True


_SINGLE, _DOUBLE = _Bits(4, 0x7F80_0000), _Bits(8, 0x7FF0_0000_0000_0000)
_BITS = {
    DType.FLOAT8_E4M3FN: _Bits(1, 0x7E, has_infinity=False),
    DType.FLOAT8_E5M2: _Bits(1, 0x7C),
    DType.BFLOAT16: _Bits(2, 0x7F80),
    DType.FLOAT16: _Bits(2, 0x7C00),
    DType.FLOAT32: _SINGLE,
    DType.FLOAT64: _DOUBLE,
    DType.COMPLEX64: _SINGLE,
    DType.COMPLEX128: _DOUBLE,
}
# These have no infinity, and one NaN.
_NAN_BYTES = {DType.FLOAT8_E4M3FNUZ: 0x80, DType.FLOAT8_E5M2FNUZ: 0x80, DType.FLOAT8_E8M0FNU: 0xFF}

# Bytes that stay in a core's cache between the two passes over them.
_RUN = 2**19
# Smaller weights are scanned together: a NumPy call for each would cost more than the scan.
_SMALL = 2**16


class _Batch(NamedTuple):
    """One thread's work at a time: a stretch of a large weight, or several small weights."""

    dtype: DType
    parts: list[tuple[str, Blob]]


def can_diverge(dtype: DType) -> bool:
    return dtype in _BITS or dtype in _NAN_BYTES


def find_faults(checkpoint: Checkpoint, names: Iterable[str] | None = None) -> list[Fault]:
    """Read the weights, or the named ones, and return those that are not finite.

    Of a sharded weight, only this process's part is read.
    """
    seen: list[tuple[str, NonFinite, int]] = []

    def scan(batch: _Batch) -> None:
        if len(batch.parts) > 1:
            joined = b"".join([blob.tobytes() for _, blob in batch.parts])
            if _worst_kind(joined, batch.dtype) is None:
                return
        for name, blob in batch.parts:
            for chunk in blob.chunks():
                if (kind := _worst_kind(chunk, batch.dtype)) is not None:
                    seen.append((name, kind, _count_non_finite(chunk, batch.dtype)))

    for_each(scan, _batches(checkpoint, checkpoint.weights if names is None else names))
    faults: dict[str, Fault] = {}
    for name, kind, amount in sorted(seen):  # "nan" sorts after "inf", and takes its place.
        blob = checkpoint.weights[name]._blob
        faults[name] = Fault(
            name,
            kind,
            is_buffer=checkpoint.kinds.get(name) == "buffer",
            amount=amount + faults[name].amount if name in faults else amount,
            corner=blob.box.corner if type(blob) is Part else (),
        )
    return list(faults.values())


def _count_non_finite(data: Bytes, dtype: DType) -> int:
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero(~np.isfinite(np.frombuffer(data, dtype.numpy()))))


def _batches(checkpoint: Checkpoint, names: Iterable[str]) -> Iterator[_Batch]:
    small: dict[DType, list[tuple[str, Blob]]] = defaultdict(list)
    gathered_bytes = 0
    scanned = set()
    for name in names:
        tensor = checkpoint.weights[name]
        if not can_diverge(tensor.dtype) or tensor._identity in scanned:
            continue
        scanned.add(tensor._identity)
        blob = held_part(tensor._blob)
        if blob.size < _SMALL:
            small[tensor.dtype].append((name, blob))
            gathered_bytes += blob.size
        elif blob.is_random_access:
            for start in range(0, blob.size, CHUNK):
                stretch = blob.window(start, min(CHUNK, blob.size - start))
                yield _Batch(tensor.dtype, [(name, stretch)])
        else:
            yield _Batch(tensor.dtype, [(name, blob)])
        if gathered_bytes >= _RUN:
            yield from map(_Batch._make, small.items())
            small, gathered_bytes = defaultdict(list), 0
    yield from map(_Batch._make, small.items())


def _worst_kind(data: Bytes, dtype: DType) -> NonFinite | None:
    """Return what some floats hold that is not finite.

    Read as signed integers, their maximum is the largest positive one, and as unsigned, the
    largest negative one. That is several times as fast as `isfinite`, above all for narrow types.
    """
    if dtype in _NAN_BYTES:
        return "nan" if (np.frombuffer(data, np.uint8) == _NAN_BYTES[dtype]).any() else None
    width, infinity, has_infinity = _BITS[dtype]
    signed, unsigned = np.frombuffer(data, f"<i{width}"), np.frombuffer(data, f"<u{width}")
    sign, count = 1 << (8 * width - 1), _RUN // width
    magnitude = 0
    for start in range(0, signed.size, count):
        run = slice(start, start + count)
        magnitude = max(magnitude, int(signed[run].max()), int(unsigned[run].max()) - sign)
    if magnitude > infinity:
        return "nan"
    return "inf" if magnitude == infinity and has_infinity else None
