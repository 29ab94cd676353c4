"""The step `layout`, which goes from one framework's layout of a weight to another's.

A framework describes each of its layouts as rearrangements of a reference layout. The step undoes
the source's rearrangements and makes the target's, each by a few plain steps.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ckptfmt._frameworks import layers
from ckptfmt._frameworks.layer_registry import CONVENTIONS
from ckptfmt._frameworks.layers import CONVOLUTIONS, Form, Rearrangement
from ckptfmt._model.arithmetic import derived, rounded, widened
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor, describe, filled
from ckptfmt._rules.steps import Concatenate, Flip, Reorder, Reshape, Split, Step, Transpose, run

_MERGED_BIASES = (
    "two biases on one side are one on the other, and a sum of two learns twice as fast; the "
    "outputs are the same, but training takes another course unless that bias's learning rate "
    "makes up for it"
)
# Each further argument of the step → its default, and the rearrangement that it is for.
_ARGUMENTS = {
    "channels": (None, layers.ChannelsLast),
    "heads": (None, layers.HeadAxis),
    "multiplier": (1, layers.MultiplierAxis),
}


@dataclass(frozen=True)
class Layout(Step):
    """A step from one framework's layout of a kind of layer to another's.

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
        object.__setattr__(self, "source", _keyword(self.source, CONVENTIONS))
        object.__setattr__(self, "to", _keyword(self.to, CONVENTIONS))
        target_forms = CONVENTIONS[self.to].forms
        kinds = [kind for kind in CONVENTIONS[self.source].forms if kind in target_forms]
        object.__setattr__(self, "kind", _keyword(self.kind, kinds))
        self._check_arguments()

    def _check_arguments(self) -> None:
        """Refuse an argument that the kind never takes, and the lack of one that it needs."""
        all_forms = [known.forms.get(self.kind, Form()) for known in CONVENTIONS.values()]
        for key, (default, rearrangement) in _ARGUMENTS.items():
            value = getattr(self, key)
            if value != default and not any(form.having(rearrangement) for form in all_forms):
                raise UsageError(f"{self.kind} takes no {key}")
            if self._needs(rearrangement) and not (type(value) is int and value > 0):
                raise UsageError(f"{self.kind} needs {key}, as a positive number")

    def _needs(self, rearrangement: type) -> bool:
        """Tell whether the step makes or undoes this rearrangement, and can't see its size."""
        if self._source_form == self._target_form:
            return False
        # Heads show in the shapes that have them, but a flattened map's channels never do.
        if rearrangement is layers.ChannelsLast and self._source_form.having(rearrangement):
            return True
        return bool(self._target_form.having(rearrangement))

    @property
    def _source_form(self) -> Form:
        return CONVENTIONS[self.source].forms[self.kind]

    @property
    def _target_form(self) -> Form:
        return CONVENTIONS[self.to].forms[self.kind]

    @property
    def _caveat(self) -> str | None:
        if self._source_form.having(layers.Summed) != self._target_form.having(layers.Summed):
            return _MERGED_BIASES
        return None

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        return run(self._plain_steps(tensors), tensors, name)

    def _plain_steps(self, tensors: list[Tensor]) -> list[Step]:
        self._check_tensors(tensors)
        if self._source_form == self._target_form:
            return []
        plain: list[Step] = []
        current = tensors
        for rearrangement in reversed(self._source_form.rearrangements):
            steps = self._undoing(rearrangement, current[0].shape)
            plain, current = plain + steps, run(steps, current, self.kind)
        if self.kind == "depthwise" and current[0].shape[1] != 1:
            raise UsageError(f"{describe(tensors[0])} has several inputs to a group; it is a conv")
        for rearrangement in self._target_form.rearrangements:
            steps = self._making(rearrangement, current[0].shape)
            plain, current = plain + steps, run(steps, current, self.kind)
        return plain

    def _check_tensors(self, tensors: list[Tensor]) -> None:
        """Refuse tensors whose number or ranks are not those of the source's layout."""
        form, what = self._source_form, f"{self.kind} in {self.source}"
        if form.count is not None and form.count != len(tensors):
            raise UsageError(f"{what} is {form.count} tensors, not {len(tensors)}")
        if self.kind in CONVOLUTIONS:
            _check_ranks(tensors, (3, 4, 5), what)
        elif form.rank is not None:
            _check_ranks(tensors, (form.rank,), what)
        # The steps are worked out from the first tensor.
        if self.kind != "norm" and len({tensor.shape for tensor in tensors}) > 1:
            raise UsageError(f"{', '.join(map(describe, tensors))} differ; give each a rule")

    def _making(self, rearrangement: Rearrangement, shape: Sequence[int]) -> list[Step]:
        """Return the steps that make a rearrangement of tensors of this shape."""
        match rearrangement:
            case layers.Transposed():
                return [Transpose()]
            case layers.ChannelsLast(axis):
                return _swapping_blocks(shape, axis, (self.channels or 0, -1))
            case layers.WindowFirst(channel_axes):
                return [Transpose([*range(2, len(shape)), *channel_axes])]
            case layers.WindowFlipped():
                return [Flip(range(len(shape) - 2))]
            case layers.MultiplierAxis():
                return [Reshape([*shape[:-2], -1, self.multiplier])]
            case layers.HeadAxis(axis):
                return [Reshape([*shape[:axis], self.heads or 0, -1, *shape[axis + 1 :]])]
            case layers.GateOrder(order):
                return [Reorder(order)]
            case layers.SeparateGates(gates):
                return [Split(gates)]
            case layers.Stacked():
                return [Reshape([1, -1]), Concatenate()]
            case layers.Summed(groups):
                return [_Sums(groups, twins=[group[0] for group in groups])]

    def _undoing(self, rearrangement: Rearrangement, shape: Sequence[int]) -> list[Step]:
        """Return the steps that undo a rearrangement, which left tensors of this shape."""
        match rearrangement:
            case layers.Transposed() | layers.WindowFlipped():
                return self._making(rearrangement, shape)
            case layers.ChannelsLast(axis):
                return _swapping_blocks(shape, axis, (-1, self.channels or 0))
            case layers.WindowFirst(channel_axes):
                window = len(shape) - 2
                return [Transpose([*(window + axis for axis in channel_axes), *range(window)])]
            case layers.MultiplierAxis():
                return [Reshape([*shape[:-2], 1, -1])]
            case layers.HeadAxis(axis):
                return [Reshape([*shape[:axis], -1, *shape[axis + 2 :]])]
            case layers.GateOrder(order):
                return [Reorder([order.index(gate) for gate in range(len(order))])]
            case layers.SeparateGates(tensors=1):
                return [Concatenate()]
            case layers.SeparateGates(tensors=count):
                return [Concatenate(), Split(count)]
            case layers.Stacked(rows):
                return [Split(rows), Reshape([-1])]
            case layers.Summed(groups):
                return [_unsumming(groups)]


def _keyword(given: str, known: Collection[str]) -> str:
    """Return the known word that was typed, in any case and with "-" for "_"."""
    word = str(given).strip().lower().replace("-", "_")
    if word not in known:
        raise UsageError(f"{given!r} is not one of {', '.join(known)}")
    return word


def _check_ranks(tensors: list[Tensor], ranks: tuple[int, ...], what: str) -> None:
    for tensor in tensors:
        if tensor.ndim not in ranks:
            axes = " or ".join(map(str, ranks))
            raise UsageError(f"{what} has {axes} axes, unlike {describe(tensor)}")


def _swapping_blocks(shape: Sequence[int], axis: int, lengths: tuple[int, int]) -> list[Step]:
    """Return the steps that take one axis for two of these lengths, and swap those."""
    axes = list(range(len(shape) + 1))
    axes[axis : axis + 2] = axis + 1, axis
    return [Reshape([*shape[:axis], *lengths, *shape[axis + 1 :]]), Transpose(axes), Reshape(shape)]


@dataclass(frozen=True)
class _Sums(Step):
    """A step whose results are sums of its tensors.

    Attributes:
        terms: for each result, the positions of the tensors that it adds up. None gives zeros.
        twins: for each result, the position of the tensor that gets the same gradient as it.
    """

    terms: Sequence[Sequence[int]]
    twins: Sequence[int]

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        if len({describe(tensor) for tensor in tensors}) > 1:
            raise UsageError(f"{', '.join(map(describe, tensors))} must be alike")
        dtype, shape = tensors[0].dtype, tensors[0].shape

        def total(*arrays: Array) -> Array:
            return rounded(reduce(np.add, map(widened, arrays)), dtype, name)

        results = []
        for positions in self.terms:
            if positions:
                results.append(derived(dtype, shape, total, *(tensors[at] for at in positions)))
            else:
                results.append(filled(dtype, shape, 0))
        return results

    def _for_gradients(self) -> Step:
        return _Sums([[twin] for twin in self.twins], self.twins)


def _unsumming(groups: Sequence[Sequence[int]]) -> Step:
    """Return the step that gives each sum to the first of its terms, and zeros to the others."""
    sum_of = {term: number for number, group in enumerate(groups) for term in group}
    firsts = {group[0] for group in groups}
    return _Sums(
        terms=[[sum_of[term]] if term in firsts else [] for term in sorted(sum_of)],
        twins=[sum_of[term] for term in sorted(sum_of)],
    )
