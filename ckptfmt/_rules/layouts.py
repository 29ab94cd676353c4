"""How each framework lays out each kind of layer, as plain steps to and from torch's layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ckptfmt._model.arithmetic import derived, rounded, widened
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor, describe, filled
from ckptfmt._rules.steps import (
    Concatenate,
    Flip,
    Reorder,
    Reshape,
    Split,
    Step,
    Transpose,
    run,
)

TORCH, KERAS, FLAX = FRAMEWORKS = ("torch", "keras", "flax")
MERGED_BIASES = (
    "two biases on one side are one on the other, and a sum of two learns twice as fast; the "
    "outputs are the same, but training takes another course unless that bias's learning rate "
    "makes up for it"
)


@dataclass(frozen=True)
class _Sums(Step):
    """Each result is a sum of `terms`, and gets the same gradient as its one of `twins`."""

    terms: Sequence[Sequence[int]]
    twins: Sequence[int]

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        if len({describe(tensor) for tensor in tensors}) > 1:
            raise UsageError(f"{', '.join(map(describe, tensors))} must be alike")
        dtype, shape = tensors[0].dtype, tensors[0].shape

        def total(*arrays: Any) -> Any:
            return rounded(reduce(np.add, map(widened, arrays)), dtype, name)

        return [
            derived(dtype, shape, total, *(tensors[n] for n in own))
            if own
            else filled(dtype, shape, 0)
            for own in self.terms
        ]

    def _for_gradients(self) -> Step:
        return _Sums([[twin] for twin in self.twins], self.twins)


@dataclass(frozen=True)
class _Form:
    """One framework's layout of one kind.

    Attributes:
        there, back: the steps from torch's layout and to it, given the first tensor's shape and
            the value of the argument that `needs` names.
        rank, count: of the tensors in this layout, where those are fixed.
    """

    there: Callable[[Sequence[int], int], list[Step]] = lambda shape, n: []
    back: Callable[[Sequence[int], int], list[Step]] = lambda shape, n: []
    rank: int | None = None
    count: int | None = None
    needs: str | None = None


def _fixed(there: list[Step], back: list[Step], rank: int, count: int | None = None) -> _Form:
    return _Form(lambda shape, n: there, lambda shape, n: back, rank, count)


def _window_first(shape: Sequence[int], channels: tuple[int, int]) -> Step:
    return Transpose([*range(2, len(shape)), *channels])


def _window_last(shape: Sequence[int], channels: tuple[int, int]) -> Step:
    return Transpose([*(len(shape) - 2 + axis for axis in channels), *range(len(shape) - 2)])


def _swap(shape: Sequence[int], axis: int, blocks: tuple[int, int]) -> list[Step]:
    """Take an axis for two, and swap them."""
    axes = list(range(len(shape) + 1))
    axes[axis : axis + 2] = axis + 1, axis
    return [Reshape([*shape[:axis], *blocks, *shape[axis + 1 :]]), Transpose(axes), Reshape(shape)]


def _flattened(axis: int, rank: int) -> _Form:
    """Along this axis of torch's, channels vary slowest there and fastest elsewhere."""
    return _Form(
        lambda shape, channels: [*_swap(shape, axis, (channels, -1)), Transpose()],
        lambda shape, channels: [Transpose(), *_swap(shape[::-1], axis, (-1, channels))],
        rank,
        needs="channels",
    )


def _gates(count: int) -> _Form:
    return _fixed([Split(count), Transpose()], [Transpose(), Concatenate()], 2, count)


def _everywhere(form: _Form) -> dict[str, _Form]:
    return {TORCH: _Form(rank=form.rank), KERAS: form, FLAX: form}


_DENSE = _fixed([Transpose()], [Transpose()], 2)
_CONV = _Form(lambda s, _: [_window_first(s, (1, 0))], lambda s, _: [_window_last(s, (1, 0))])
_DEPTHWISE = _Form(
    lambda s, multiplier: [_window_first(s, (1, 0)), Reshape([*s[2:], -1, multiplier])],
    lambda s, _: [Reshape([*s[:-2], 1, -1]), _window_last(s, (1, 0))],
    needs="multiplier",
)
_FLIPPED = _Form(
    lambda s, _: [_window_first(s, (0, 1)), Flip(range(len(s) - 2))],
    lambda s, _: [Flip(range(len(s) - 2)), _window_last(s, (0, 1))],
)
_MERGE, _UNMERGE = _Sums([[0, 1]], [0]), _Sums([[0], []], [0, 0])
# torch's gates are r, z, n, and Keras's z, r, n.
_ZRN = Reorder([1, 0, 2])

_FORMS: dict[str, dict[str, _Form]] = {
    "dense": _everywhere(_DENSE),
    "dense_after_flatten": _everywhere(_flattened(1, 2)),
    "dense_before_unflatten": _everywhere(_flattened(0, 2)),
    "flattened": _everywhere(_flattened(0, 1)),
    "conv": _everywhere(_CONV),
    "depthwise": _everywhere(_CONV) | {KERAS: _DEPTHWISE},
    "conv_transpose": _everywhere(_CONV) | {FLAX: _FLIPPED},
    "embedding": dict.fromkeys(FRAMEWORKS, _Form(rank=2)),
    "norm": dict.fromkeys(FRAMEWORKS, _Form()),
    "lstm": {TORCH: _Form(rank=2, count=1), KERAS: _DENSE, FLAX: _gates(4)},
    "lstm_bias": {
        TORCH: _Form(rank=1, count=2),
        KERAS: _fixed([_MERGE], [_UNMERGE], 1, 1),
        FLAX: _fixed([_MERGE, Split(4)], [Concatenate(), _UNMERGE], 1, 4),
    },
    "gru": {
        TORCH: _Form(rank=2, count=1),
        KERAS: _fixed([_ZRN, Transpose()], [Transpose(), _ZRN], 2, 1),
        FLAX: _gates(3),
    },
    "gru_bias": {
        TORCH: _Form(rank=1, count=2),
        KERAS: _fixed(
            [_ZRN, Reshape([1, -1]), Concatenate()], [Split(2), Reshape([-1]), _ZRN], 2, 1
        ),
        FLAX: _fixed(
            [Split(3), _Sums([[0, 3], [1, 4], [2], [5]], [0, 1, 2, 5])],
            [_Sums([[0], [1], [2], [], [], [3]], [0, 1, 2, 0, 1, 3]), Concatenate(), Split(2)],
            1,
            4,
        ),
    },
    "attention_input": _everywhere(
        _Form(
            lambda s, heads: [Reshape([heads, -1, s[1]]), Transpose([2, 0, 1])],
            lambda s, _: [Transpose([1, 2, 0]), Reshape([-1, s[0]])],
            3,
            needs="heads",
        )
    )
    | {TORCH: _Form(rank=2)},
    "attention_bias": _everywhere(
        _Form(lambda s, n: [Reshape([n, -1])], lambda s, _: [Reshape([-1])], 2, needs="heads")
    )
    | {TORCH: _Form(rank=1)},
    "attention_output": _everywhere(
        _Form(
            lambda s, heads: [Transpose(), Reshape([heads, -1, s[0]])],
            lambda s, _: [Reshape([-1, s[2]]), Transpose()],
            3,
            needs="heads",
        )
    )
    | {TORCH: _Form(rank=2)},
}
CONVOLUTIONS = ("conv", "depthwise", "conv_transpose")


@dataclass(frozen=True)
class Layout(Step):
    """From one framework's layout of a kind of layer to another's.

    Attributes:
        source, to: "torch", "keras" or "flax". In a file, `source` is `from`.
        channels: of the feature map that is flattened or unflattened.
        heads: of an attention layer that comes from torch.
        multiplier: the depth multiplier of a depthwise convolution that goes to Keras.
    """

    kind: str
    source: str
    to: str
    channels: int | None = None
    heads: int | None = None
    multiplier: int = 1

    def __post_init__(self) -> None:
        for key, known in (("kind", _FORMS), ("source", FRAMEWORKS), ("to", FRAMEWORKS)):
            given = getattr(self, key)
            if (word := str(given).strip().lower().replace("-", "_")) not in known:
                raise UsageError(f"{given!r} is not one of {', '.join(known)}")
            object.__setattr__(self, key, word)
        ours, theirs = self._forms
        for key, default in (("channels", None), ("heads", None), ("multiplier", 1)):
            value = getattr(self, key)
            if value != default and key not in (form.needs for form in _FORMS[self.kind].values()):
                raise UsageError(f"{self.kind} takes no {key}")
            # Heads show in the shapes that have them, but a flattened map's channels never do.
            is_needed = key == theirs.needs or key == ours.needs == "channels"
            if is_needed and ours is not theirs and not (type(value) is int and value > 0):
                raise UsageError(f"{self.kind} needs {key}, as a positive number")

    @property
    def _forms(self) -> tuple[_Form, _Form]:
        return _FORMS[self.kind][self.source], _FORMS[self.kind][self.to]

    @property
    def _caveat(self) -> str | None:
        odd_one = {"lstm_bias": TORCH, "gru_bias": FLAX}.get(self.kind)
        return MERGED_BIASES if (self.source == odd_one) != (self.to == odd_one) else None

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        return run(self._plain(tensors), tensors, name)

    def _plain(self, tensors: list[Tensor]) -> list[Step]:
        ours, theirs = self._forms
        self._check(ours, tensors)
        if ours is theirs:
            return []
        back = ours.back(tensors[0].shape, self._argument(ours))
        between = run(back, tensors, self.kind)
        if self.kind == "depthwise" and between[0].shape[1] != 1:
            raise UsageError(f"{describe(tensors[0])} has several inputs to a group; it is a conv")
        return back + theirs.there(between[0].shape, self._argument(theirs))

    def _argument(self, form: _Form) -> int:
        return getattr(self, form.needs or "", None) or 0

    def _check(self, form: _Form, tensors: list[Tensor]) -> None:
        ranks = (3, 4, 5) if self.kind in CONVOLUTIONS else (form.rank,)
        what = f"{self.kind} in {self.source}"
        if form.count not in (None, len(tensors)):
            raise UsageError(f"{what} is {form.count} tensors, not {len(tensors)}")
        if ranks != (None,) and (odd := [t for t in tensors if t.ndim not in ranks]):
            axes = " or ".join(map(str, ranks))
            raise UsageError(f"{what} has {axes} axes, unlike {describe(odd[0])}")
        # The steps are worked out from the first tensor.
        if self.kind != "norm" and len({tensor.shape for tensor in tensors}) > 1:
            raise UsageError(f"{', '.join(map(describe, tensors))} differ; give each a rule")
