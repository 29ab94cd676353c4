"""What the steps of a reset find. They only report; `ckptfmt._reset.decision` decides."""

from dataclasses import dataclass

from ckptfmt._model.options import Spelling


@dataclass(frozen=True)
class Remedy:
    """A way on: any of the `options`, and what it does, such as "takes the weights alone"."""

    options: tuple[Spelling, ...]
    effect: str

    def __str__(self) -> str:
        text = f"{' or '.join(map(str, self.options))} {self.effect}"
        return text.strip()


@dataclass(frozen=True)
class Assigned:
    """A tensor of the target takes its value from one of the source. Both are flat names."""

    target: str
    source: str


@dataclass(frozen=True)
class Unplaced:
    """A tensor of the source has no place in the target.

    Attributes:
        role: what it is, such as "weight" or "momentum".
        parameter: the weight that it belongs to, if it is optimizer state.
        is_optimizer_state: whether the `optimizer` policy has a say in it.
        is_needless: whether nothing is lost without it, as with a counter or a tied copy.
    """

    name: str
    role: str
    parameter: str | None = None
    is_optimizer_state: bool = False
    is_needless: bool = False


@dataclass(frozen=True)
class Unfilled:
    """A tensor of the target gets no value from the source. The fields are as in `Unplaced`."""

    name: str
    role: str
    parameter: str | None = None
    is_optimizer_state: bool = False
    is_needless: bool = False


@dataclass(frozen=True)
class Conflict:
    """Something stands in the way that no policy excuses.

    Attributes:
        explains_tensors: whether it is also why tensors are extra or missing, so that leaving
            them out would be bad advice.
    """

    reason: str
    remedies: tuple[Remedy, ...] = ()
    explains_tensors: bool = False


@dataclass(frozen=True)
class Caution:
    """The reset can go on, but its result may not be what was meant."""

    reason: str
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True)
class Note:
    """Something that was assumed or left alone, and that the user may want to know."""

    reason: str


Finding = Assigned | Unplaced | Unfilled | Conflict | Caution | Note
