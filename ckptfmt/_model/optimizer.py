"""An optimizer's memory, keyed by parameter name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.errors import UsageError
from ckptfmt._model.frozen import ReadOnlyDict, assign, assign_copied
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import rebuild

Binding = Literal["recorded", "inferred", "unbound"]


@dataclass(frozen=True)
class Group:
    """Parameters, in the optimizer's order, and the hyperparameters that they share."""

    parameters: Sequence[str]
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = tuple(checked_name(name, "a parameter") for name in self.parameters)
        settings = rebuild(dict(self.hyperparameters), ("hyperparameters",))
        assign(self, parameters=names, hyperparameters=ReadOnlyDict(settings))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        assign_copied(self, fields)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Optimizer:
    """One optimizer's state.

    Attributes:
        algorithm: such as "adamw"; None if it is not known.
        variant: the facts that tell two algorithms of one name apart.
        groups: the parameters and their hyperparameters.
        step: the updates that it has completed; None if it doesn't count them.
        slots: parameter name → slot name → a tensor or a plain value.
        roles: slot name → what it means in any framework, such as "first_moment".
        shared: state that belongs to no one parameter, such as a loss scale.
        binding: how the slots got their parameter names. A parameter whose name is not
            known goes by its position: "#0", "#1" and so on.
    """

    algorithm: str | None = None
    variant: Mapping[str, Any] = field(default_factory=dict)
    groups: Sequence[Group] = ()
    step: int | None = None
    slots: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)
    shared: Mapping[str, Any] = field(default_factory=dict)
    binding: Binding = "recorded"

    def __post_init__(self) -> None:
        if self.binding not in get_args(Binding):
            raise UsageError(f"binding is {self.binding!r}, not one of {get_args(Binding)}")
        if not all(isinstance(group, Group) for group in self.groups):
            raise UsageError("an optimizer's groups must be ckptfmt.Group objects")
        if self.algorithm is not None:
            checked_name(self.algorithm, "an algorithm")
        slots = {
            checked_name(parameter, "a parameter"): _slots(parameter, values)
            for parameter, values in self.slots.items()
        }
        roles = {
            checked_name(slot, "a slot"): checked_name(role, "a role")
            for slot, role in self.roles.items()
        }
        assign(
            self,
            variant=ReadOnlyDict(rebuild(dict(self.variant), ("variant",))),
            groups=tuple(self.groups),
            step=checked_counter(self.step, "an optimizer's step"),
            slots=ReadOnlyDict(slots),
            roles=ReadOnlyDict(roles),
            shared=ReadOnlyDict(rebuild(dict(self.shared), ("shared",))),
        )

    def __setstate__(self, fields: dict[str, Any]) -> None:
        slots = {parameter: ReadOnlyDict(values) for parameter, values in fields["slots"].items()}
        assign_copied(self, {**fields, "slots": slots})

    @property
    def parameters(self) -> list[str]:
        """The parameters of every group, and then any others that have slots."""
        grouped = [name for group in self.groups for name in group.parameters]
        return list(dict.fromkeys([*grouped, *self.slots]))

    def __repr__(self) -> str:
        return (
            f"Optimizer({self.algorithm}, {len(self.parameters)} parameters, "
            f"step={self.step}, binding={self.binding})"
        )


def position_name(position: int) -> str:
    """Return the name that a parameter goes by while its own is not known."""
    return f"#{position}"


def is_array(value: Any) -> bool:
    """Tell whether a value is an array of any library, and no scalar."""
    return hasattr(value, "__array__") and not isinstance(value, np.generic | type)


def _slots(parameter: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Check and copy one parameter's slots, with its arrays as tensors."""
    if not isinstance(values, Mapping):
        raise UsageError(f"the slots of {parameter!r} must map slot names to values")
    slots = {}
    for name, value in values.items():
        checked_name(name, "a slot")
        # Slots are updated in place and separately, so no two may share memory.
        if isinstance(value, Tensor):
            slots[name] = value._untied()
        elif is_array(value):
            slots[name] = Tensor(value)
        else:
            slots[name] = rebuild(value, (parameter, name))
    return ReadOnlyDict(slots)


def is_name(name: Any) -> bool:
    """Tell whether a value is a string that UTF-8 can hold."""
    return isinstance(name, str) and (
        name.isascii() or not any("\ud800" <= c <= "\udfff" for c in name)
    )


def checked_name(name: Any, what: str) -> str:
    """Return a name as a plain string, or refuse it. `what` is the thing that it names."""
    if type(name) is str and name.isascii():
        return name
    if not is_name(name):
        raise UsageError(f"the name of {what} must be valid Unicode text, not {name!r}")
    return str(name)


def checked_counter(value: Any, what: str) -> int | None:
    """Return a counter as a plain int, or refuse it."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise UsageError(f"{what} must be an integer or None, not {value!r}")
    if not 0 <= value < limits.COUNTER:
        raise UsageError(f"{what} must be at least 0 and below 2**63")
    return int(value)
