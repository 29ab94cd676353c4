"""The state dict of a pickled or scripted module, found without its code."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._model import limits
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor

# Modules may be shared, so a short pickle can stand for any number of names.
_MOST_CHARACTERS = 2**28
_CHARACTERS_PER_ENTRY = 128
_QUANTIZED_CONVOLUTION = re.compile(r"\.quantized\..*\.Conv\w+$")


@dataclass
class Parts:
    """One module's members, by name. `buffers` are the persistent ones."""

    parameters: dict[Any, Any]
    buffers: dict[Any, Any]
    modules: dict[Any, Any]
    others: dict[Any, Any]


# None for a value that is not a module.
PartsOf = Callable[[Any], Parts | None]


def pickled_parts(value: Any) -> Parts | None:
    attributes = value.state if type(value) is Record else None
    if not isinstance(attributes, dict):
        return None
    tables = ("_parameters", "_buffers", "_modules")
    if not all(isinstance(attributes.get(table), dict) for table in tables):
        return None
    parameters, buffers, modules = (attributes[table] for table in tables)
    unsaved = attributes.get("_non_persistent_buffers_set")
    unsaved = unsaved if type(unsaved) is set else set()
    others = {key: own for key, own in attributes.items() if key not in tables}
    others |= {key: own for key, own in buffers.items() if key in unsaved}
    return Parts(
        parameters, {k: v for k, v in buffers.items() if k not in unsaved}, modules, others
    )


def data_of(value: Any) -> Tensor | None:
    """A parameter's tensor, in any of the forms in which torch has pickled one."""
    if type(value) is Record and value.cls in words.OLD_VARIABLES:
        parts = value.args or value.state
        value = parts[0] if type(parts) is tuple and parts else None
    return words.tensor_in(value)


class Flattener:
    """Makes state dicts of modules.

    Attributes:
        kinds: a tensor's identity → "parameter" or "buffer".
        unsaved: name → a member that `state_dict()` leaves out, such as a non-persistent buffer.
    """

    def __init__(self, parts_of: PartsOf) -> None:
        self.kinds: dict[object, str] = {}
        self.unsaved: dict[str, Any] = {}
        self._parts_of, self._budget = parts_of, _MOST_CHARACTERS

    def state_dict(self, module: Record, label: str) -> OrderedDict[str, Any]:
        """`label` begins the names of its unsaved members."""
        found: OrderedDict[str, Any] = OrderedDict()
        # This is how a state dict is told from other dicts. The versions are in the code.
        vars(found)["_metadata"] = OrderedDict()
        self._add(module, "", found, label, 0)
        return found

    def _add(self, module: Any, prefix: str, found: Any, label: str, depth: int) -> None:
        parts = self._parts_of(module) or _quantized_convolution(module)
        if parts is None:  # It pickles itself in a way of its own, as quantized layers do.
            if type(module) is Record and module.state is not None:
                found[prefix.removesuffix(".")] = _contents(module)
            return
        if depth > limits.NESTING:
            raise UnsupportedError("a module contains itself")
        for kind, members in (("parameter", parts.parameters), ("buffer", parts.buffers)):
            for name, value in self._named(prefix, members):
                if tensor := data_of(value):
                    found[name] = tensor._tagged(())
                    self.kinds.setdefault(tensor._identity, kind)
                elif value is not None:
                    found[name] = value
        is_quantized = ".quantized." in str(module.cls)
        for name, value in self._named(prefix, parts.others):
            is_quantizer = is_quantized and name.removeprefix(prefix) in ("scale", "zero_point")
            if is_quantizer and (type(value) is float or _is_small_int(value)):
                found[name] = Tensor(np.array(value))
            elif type(value) is Record and value.cls == words.SCRIPT_OBJECT:
                found[name] = _contents(value)
            else:
                self.unsaved[label + name] = value
        for name, child in self._named(prefix, parts.modules):
            self._add(child, f"{name}.", found, label, depth + 1)

    def _named(self, prefix: str, members: dict[Any, Any]) -> list[tuple[str, Any]]:
        keys = [key for key in members if is_name(key)]
        self._budget -= sum(len(prefix) + len(key) + _CHARACTERS_PER_ENTRY for key in keys)
        if self._budget < 0:
            raise UnsupportedError("the pickle's modules have too many members")
        return [(prefix + key, members[key]) for key in keys]


def _quantized_convolution(module: Any) -> Parts | None:
    """It pickles a tuple: ten settings, the four entries of its state dict, and its mode."""
    is_one = type(module) is Record and _QUANTIZED_CONVOLUTION.search(str(module.cls))
    if not is_one or type(module.state) is not tuple or len(module.state) != 15:
        return None
    weight, bias, scale, zero_point = module.state[10:14]
    return Parts(
        {"weight": weight, "bias": bias}, {}, {}, {"scale": scale, "zero_point": zero_point}
    )


def _is_small_int(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 64


def _contents(packed: Record) -> Any:
    """A ScriptObject's state is its contents, and the name of its class."""
    state = packed.state
    is_named = packed.cls == words.SCRIPT_OBJECT and type(state) is tuple and len(state) == 2
    return state[0] if is_named else state
