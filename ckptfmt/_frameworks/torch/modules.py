"""The state dict of a pickled or scripted module, found without its code."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model import limits
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor

# Modules may be shared, so a short pickle can stand for any number of names.
_MOST_CHARACTERS = 2**28
_CHARACTERS_PER_ENTRY = 128
_TABLES = ("_parameters", "_buffers", "_modules")
_QUANTIZED_CONVOLUTION = re.compile(r"\.quantized\..*\.Conv\w+$")


@dataclass(frozen=True)
class Members:
    """One module's members, by name. `buffers` are the persistent ones."""

    parameters: dict[Any, Any]
    buffers: dict[Any, Any]
    modules: dict[Any, Any]
    others: dict[Any, Any]


def pickled_members(value: Any) -> Members | None:
    """Return the members of a pickled `nn.Module`, or None for any other value."""
    if type(value) is not Record or not isinstance(value.state, dict):
        return None
    attributes = value.state
    if not all(isinstance(attributes.get(table), dict) for table in _TABLES):
        return None
    non_persistent = attributes.get("_non_persistent_buffers_set")
    if type(non_persistent) is not set:
        non_persistent = set()
    others = {name: member for name, member in attributes.items() if name not in _TABLES}
    buffers = {}
    for name, buffer in attributes["_buffers"].items():
        if name in non_persistent:
            others[name] = buffer
        else:
            buffers[name] = buffer
    return Members(attributes["_parameters"], buffers, attributes["_modules"], others)


def data_of(value: Any) -> Tensor | None:
    """Return a parameter's tensor, from any of the forms in which torch has pickled one."""
    if type(value) is Record and value.cls in vocabulary.OLD_VARIABLES:
        parts = value.args if value.args else value.state
        if type(parts) is not tuple or not parts:
            return None
        value = parts[0]
    return vocabulary.tensor_in(value)


class Flattener:
    """A maker of the state dicts of one file's modules, within one budget for their names.

    Args:
        members_of: gives a module's members, or None for a value that is not a module.

    Attributes:
        kinds: a tensor's identity → "parameter" or "buffer".
        unsaved: name → a member that `state_dict()` leaves out, such as a non-persistent buffer.
    """

    def __init__(self, members_of: Callable[[Any], Members | None]) -> None:
        self.kinds: dict[object, str] = {}
        self.unsaved: dict[str, Any] = {}
        self._members_of = members_of
        self._budget = _MOST_CHARACTERS

    def state_dict(self, module: Record, label: str) -> OrderedDict[str, Any]:
        """Return what `module.state_dict()` would. `label` begins the names in `unsaved`."""
        state_dict = OrderedDict(self._entries(module, "", label, 0))
        # This is how a state dict is told from other dicts. The versions are in the code.
        vars(state_dict)["_metadata"] = OrderedDict()
        return state_dict

    def _entries(
        self, module: Any, prefix: str, label: str, depth: int
    ) -> Iterator[tuple[str, Any]]:
        """Yield the state dict's entries for a module, and then for its submodules."""
        members = self._members_of(module)
        if members is None:
            members = _quantized_convolution_members(module)
        if members is None:  # It has a `__getstate__`, as quantized layers do.
            if type(module) is Record and module.state is not None:
                yield prefix.removesuffix("."), _packed_contents(module)
            return
        if depth > limits.NESTING:
            raise UnsupportedError("a module contains itself")

        for kind, table in (("parameter", members.parameters), ("buffer", members.buffers)):
            for name, value in self._prefixed(prefix, table):
                if tensor := data_of(value):
                    self.kinds.setdefault(tensor._identity, kind)
                    yield name, tensor._tagged(())
                elif value is not None:
                    yield name, value

        is_quantized = ".quantized." in str(module.cls)
        for name, value in self._prefixed(prefix, members.others):
            is_quantizer = is_quantized and name.removeprefix(prefix) in ("scale", "zero_point")
            if is_quantizer and _is_plain_number(value):
                yield name, Tensor(np.array(value))
            elif type(value) is Record and value.cls == vocabulary.SCRIPT_OBJECT:
                yield name, _packed_contents(value)
            else:
                self.unsaved[label + name] = value

        for name, child in self._prefixed(prefix, members.modules):
            yield from self._entries(child, f"{name}.", label, depth + 1)

    def _prefixed(self, prefix: str, table: dict[Any, Any]) -> list[tuple[str, Any]]:
        """Return members under their full names, and charge the names to the budget."""
        keys = [key for key in table if is_name(key)]
        self._budget -= sum(len(prefix) + len(key) + _CHARACTERS_PER_ENTRY for key in keys)
        if self._budget < 0:
            raise UnsupportedError("the pickle's modules have too many members")
        return [(prefix + key, table[key]) for key in keys]


def _quantized_convolution_members(module: Any) -> Members | None:
    """Return the members of a quantized convolution, or None for any other value."""
    if type(module) is not Record or not _QUANTIZED_CONVOLUTION.search(str(module.cls)):
        return None
    # It pickles a tuple: ten settings, the four entries of its state dict, and its mode.
    if type(module.state) is not tuple or len(module.state) != 15:
        return None
    weight, bias, scale, zero_point = module.state[10:14]
    return Members(
        parameters={"weight": weight, "bias": bias},
        buffers={},
        modules={},
        others={"scale": scale, "zero_point": zero_point},
    )


def _is_plain_number(value: Any) -> bool:
    """Tell whether a value is a Python number that a 64-bit tensor can hold."""
    return type(value) is float or (type(value) is int and value.bit_length() < 64)


def _packed_contents(packed: Record) -> Any:
    """Return an object's state, less the name of its class that a ScriptObject adds."""
    state = packed.state
    if packed.cls == vocabulary.SCRIPT_OBJECT and type(state) is tuple and len(state) == 2:
        return state[0]
    return state
