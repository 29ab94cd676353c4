"""What the steps of a reset find. They only report, and `_reset.decision` decides."""

from dataclasses import dataclass

from ckptfmt._model.options import Spelling


@dataclass(frozen=True)
class Assignment:
    """A tensor of the target takes its value from one of the source. Both are flat names."""

    target: str
    source: str


@dataclass(frozen=True)
class _Leftover:
    """A tensor, or an entry of the state, that only one side has.

    Attributes:
        role: what it is, such as "weight" or "momentum".
        parameter: the weight that it belongs to, if it is a slot.
        is_optimizer_state: whether the `optimizer` policy has a say in it.
        is_harmless: whether it is left over on request, or at no loss, as a tied copy is.
    """

    name: str
    role: str
    parameter: str | None = None
    is_optimizer_state: bool = False
    is_harmless: bool = False


class Unplaced(_Leftover):
    """Something of the source has no place in the target."""


class Unfilled(_Leftover):
    """Something of the target gets no value from the source."""

    @property
    def is_state(self) -> bool:
        """Whether it is an object that was passed by keyword, or a part of one."""
        return self.role == "state"


@dataclass(frozen=True)
class Constant:
    """A tensor of a graph owes nothing to the weights, and stays."""

    name: str


@dataclass(frozen=True)
class Remedy:
    """A way on: what is to be done, and the options that do it, if there are any."""

    effect: str
    options: tuple[Spelling, ...] = ()

    def __str__(self) -> str:
        if not self.options:
            return self.effect
        return f"{' or '.join(map(str, self.options))} {self.effect}"


@dataclass(frozen=True)
class Conflict:
    """Something stands in the way that no policy excuses.

    Attributes:
        explains_leftovers: whether it is also why tensors are left over, so that going without
            them would be bad advice.
    """

    reason: str
    remedies: tuple[Remedy, ...] = ()
    explains_leftovers: bool = False


class Doubt(Conflict):
    """The result may be wrong, in a way that any run of it would show. A check settles this."""


@dataclass(frozen=True, kw_only=True)
class Misfit(Conflict):
    """The target's weight of this name has another shape than the source's."""

    name: str
    dtype_fits: bool


@dataclass(frozen=True)
class Caution:
    """The reset can go on, but its result may not be what was meant."""

    reason: str
    remedies: tuple[Remedy, ...] = ()


class Unproven(Caution):
    """Nothing vouches for the result but running it, so a check that passes settles this."""


@dataclass(frozen=True)
class Note:
    """Something was assumed or left alone, which the user may want to know."""

    reason: str


Finding = Assignment | Unplaced | Unfilled | Constant | Conflict | Caution | Note
