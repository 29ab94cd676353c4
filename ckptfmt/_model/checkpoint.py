"""The checkpoint: the one model that every format converts to and from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any, Self

from ckptfmt._model.collector import gc_paused
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.frozen import ReadOnlyDict, assign, assign_copied
from ckptfmt._model.optimizer import Group, Optimizer, checked_counter, checked_name
from ckptfmt._model.roles import ELEMENTWISE, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.torch_arrays import tie_key
from ckptfmt._model.tree import rebuild

KINDS = ("parameter", "buffer")


@dataclass(frozen=True)
class Origin:
    """The format that a checkpoint came from, and what its converter needs to write it back."""

    format: str
    layout: Any = None

    def __post_init__(self) -> None:
        checked_name(self.format, "a format")
        assign(self, layout=rebuild(self.layout, ("origin",)))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Checkpoint:
    """Weights, optimizers, counters and whatever else resuming needs.

    It is immutable: `dataclasses.replace` makes a changed one. Arrays are not copied, so
    save it before they change. One that was loaded keeps its file open until it is closed,
    leaves a `with` block or is collected. Those made from it share the file, and closing any
    of them closes it. `copy.deepcopy` and `pickle` read all the values, and need it no longer.

    Attributes:
        weights: name → tensor. One array under several names is a tied weight.
        kinds: name → "parameter" or "buffer", for the weights of which that is known.
        optimizers: name → optimizer. A lone one is called "main".
        step: the number of completed updates.
        epoch: the epoch counter.
        state: all else, as a tree of plain data, arrays and tensors.
        origin: the foreign format that it was read from, if any.
    """

    weights: Mapping[str, Tensor] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    step: int | None = None
    epoch: int | None = None
    state: Mapping[Any, Any] = field(default_factory=dict)
    origin: Origin | None = None
    # As InitVars these are no fields, and yet `dataclasses.replace` passes them on.
    _close: InitVar[Callable[[], None] | None] = None
    _is_remote: InitVar[bool] = False

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            weights: Mapping[str, Any] = ...,
            kinds: Mapping[str, str] = ...,
            optimizers: Mapping[str, Optimizer] = ...,
            step: int | None = ...,
            epoch: int | None = ...,
            state: Mapping[Any, Any] = ...,
            origin: Origin | None = ...,
        ) -> None: ...

    def __post_init__(self, _close: Callable[[], None] | None, _is_remote: bool) -> None:
        for part in ("weights", "kinds", "optimizers", "state"):
            if not isinstance(getattr(self, part), Mapping):
                raise UsageError(f"{part} must be a mapping, not {type(getattr(self, part))}")
        for name, optimizer in self.optimizers.items():
            checked_name(name, "an optimizer")
            if not isinstance(optimizer, Optimizer):
                raise UsageError(f"optimizer {name!r} must be a ckptfmt.Optimizer")
        if not all(kind in KINDS for kind in self.kinds.values()):
            raise UsageError(f"a weight's kind must be one of {KINDS}")
        with gc_paused(len(self.weights)):
            weights = _tensors(self.weights)
        kinds = {name: kind for name, kind in self.kinds.items() if name in weights}
        assign(
            self,
            weights=ReadOnlyDict(weights),
            kinds=ReadOnlyDict(kinds),
            optimizers=ReadOnlyDict(self.optimizers),
            step=checked_counter(self.step, "step"),
            epoch=checked_counter(self.epoch, "epoch"),
            state=ReadOnlyDict(rebuild(dict(self.state), ("state",))),
            _close=_close,
            _is_remote=_is_remote,
        )

    @property
    def aliases(self) -> dict[str, str]:
        """Each further name of a tied weight → its first name."""
        first_names: dict[object, str] = {}
        aliases = {}
        for name, tensor in self.weights.items():
            first_name = first_names.setdefault(tensor._identity, name)
            if first_name != name:
                aliases[name] = first_name
        return aliases

    def bind(self, parameters: Iterable[str], optimizer: str = "main") -> "Checkpoint":
        """Name an optimizer's parameters, given in the optimizer's order, group after group."""
        if optimizer not in self.optimizers:
            raise UsageError(
                f"no optimizer {optimizer!r}; there are: {quote_names(self.optimizers)}"
            )
        unbound, aliases = self.optimizers[optimizer], self.aliases
        names = [aliases.get(name, name) for name in parameters]
        if not len(names) == len(set(names)) == len(unbound.parameters):
            raise UsageError(
                f"optimizer {optimizer!r} has {len(unbound.parameters)} parameters, but "
                f"{len(names)} names were given, {len(set(names))} of them distinct"
            )
        renamed = dict(zip(unbound.parameters, names, strict=True))
        # An optimizer that was saved alone has no weights to check the names by.
        if self.weights:
            for parameter, name in renamed.items():
                self._check_owner(unbound, parameter, name)
        bound = replace(rename_parameters(unbound, renamed), binding="recorded")
        return replace(self, optimizers={**self.optimizers, optimizer: bound})

    def _check_owner(self, optimizer: Optimizer, parameter: str, name: str) -> None:
        """Refuse to give a parameter's slots to the weight of this name, unless they fit it."""
        if name not in self.weights:
            raise UsageError(f"there is no weight named {name!r}")
        weight = self.weights[name]
        for slot, value in optimizer.slots.get(parameter, {}).items():
            if isinstance(value, Tensor) and misfits(value, weight, role_of(optimizer, slot)):
                raise UsageError(
                    f"slot {slot!r} of parameter {parameter} is {describe(value)}, which "
                    f"cannot belong to {name!r}, {describe(weight)}"
                )

    def close(self) -> None:
        """Close the files behind a loaded checkpoint. Its tensors can then not be read."""
        close = vars(self)["_close"]
        if close is not None:
            close()

    def _closing(self, close: Callable[[], None] | None, *, is_remote: bool = False) -> Self:
        """Return the same checkpoint, which calls this when it is closed."""
        twin = self.__copy__()
        assign(twin, _close=close, _is_remote=is_remote)
        return twin

    @property
    def _reads_over_network(self) -> bool:
        """Whether its tensors come from a URL, so that reading one again is slow, and may fail."""
        return bool(vars(self)["_is_remote"])

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        assign(twin, **vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_close": None, "_is_remote": False}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        assign_copied(self, fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Checkpoint({len(self.weights)} weights, optimizers={list(self.optimizers)}, "
            f"step={self.step}, epoch={self.epoch}, state={list(self.state)})"
        )


def layout_of(checkpoint: Checkpoint, format: str) -> dict[Any, Any]:
    """Return what a format's reader recorded; nothing unless the checkpoint came from there."""
    origin = checkpoint.origin
    if origin is None or origin.format != format or type(origin.layout) is not dict:
        return {}
    return origin.layout


def fits(slot: tuple[int, ...], weight: tuple[int, ...]) -> bool:
    """Tell whether a slot can belong to a weight. Only one of the weight's rank can be judged."""
    return len(slot) != len(weight) or all(s in (1, w) for s, w in zip(slot, weight, strict=True))


def misfits(slot: Tensor, weight: Tensor, role: str | None) -> bool:
    """Tell whether a slot surely doesn't belong to a weight."""
    if role in ELEMENTWISE:
        return slot.shape != weight.shape
    if role is not None or is_preconditioner(slot.shape, weight.shape):
        return False
    # An unknown slot may be factored, blockwise or of low rank, but is then the smaller.
    return not fits(slot.shape, weight.shape) and slot.size >= weight.size > 1


def is_preconditioner(slot: tuple[int, ...], weight: tuple[int, ...]) -> bool:
    """Tell whether a slot is a square matrix over one of a weight's axes, or over all of them."""
    return len(slot) == 2 and slot[0] == slot[1] and slot[0] in (*weight, prod(weight))


def rename_parameters(optimizer: Optimizer, renamed: Mapping[str, str]) -> Optimizer:
    """Return the optimizer with some parameters renamed, in its groups and its slots."""
    return replace(
        optimizer,
        groups=[
            Group([renamed.get(name, name) for name in group.parameters], group.hyperparameters)
            for group in optimizer.groups
        ],
        slots={renamed.get(name, name): slots for name, slots in optimizer.slots.items()},
    )


def _tensors(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Wrap arrays as tensors. One array under several names becomes one tensor."""
    tensors = {}
    wrapped: dict[object, Tensor] = {}
    # Arrays are kept so that no id is reused, should the mapping make them on demand.
    arrays = []
    for name, value in weights.items():
        if type(value) is not Tensor:
            key = tie_key(value)
            if key not in wrapped:
                try:
                    wrapped[key] = Tensor(value)
                except UsageError as error:
                    raise UsageError(f"weight {name!r}: {error.message}") from None
                arrays.append(value)
            value = wrapped[key]
        tensors[checked_name(name, "a weight")] = value
    return tensors
