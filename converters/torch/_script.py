"""TorchScript archives. Their code is searched for two declarations, and never run."""

import re
from functools import partial
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch.modules import Flattener, Members
from ckptfmt._frameworks.torch.pickled_objects import PlainTree
from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk
from ckptfmt.converters.torch.archive import Archive

_CONSTANTS = "constants"

_MODULE = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?",
    re.MULTILINE,
)
_QUOTED = re.compile(r'"([^"]*)"')


class _Declaration(NamedTuple):
    """The names that a module's class declares."""

    parameters: list[str]
    buffers: list[str]


_Declarations = dict[Any, _Declaration]


def is_script(archive: Archive) -> bool:
    return f"{_CONSTANTS}.pkl" in archive.listed


def as_state_dict(module: Any, archive: Archive) -> PlainTree:
    """Return the state dict of an archive's module, with the program's constants added."""
    constants, _ = archive.unpickle(_CONSTANTS)
    declarations = _read_declarations(archive)
    if _members_of(module, declarations) is None:
        raise InvalidFileError("the TorchScript archive holds no module that its code declares")
    flattener = Flattener(partial(_members_of, declarations=declarations))
    state_dict = flattener.state_dict(module, "")
    unsaved = {name: value for name, value in flattener.unsaved.items() if _has_tensors(value)}
    if type(constants) is not tuple:
        raise InvalidFileError("the TorchScript archive's constants are not a tuple")
    # Freezing turns weights into constants, so any constant may be a weight.
    for number, value in enumerate(constants):
        is_packed = _is_submodule(value, declarations) and type(value.state) is tuple
        state_dict[f"CONSTANTS.c{number}"] = value.state if is_packed else value
    return PlainTree(state_dict, flattener.kinds, unsaved=unsaved)


def _members_of(value: Any, declarations: _Declarations) -> Members | None:
    """Return the members of a scripted module, or None for any other value."""
    if type(value) is not Record or value.cls not in declarations:
        return None
    if not isinstance(value.state, dict):
        return None
    declared = declarations[value.cls]
    attributes = dict(value.state)
    parameters = {name: attributes.pop(name, None) for name in declared.parameters}
    buffers = {name: attributes.pop(name, None) for name in declared.buffers}
    modules, others = {}, {}
    for name, attribute in attributes.items():
        if _is_submodule(attribute, declarations):
            modules[name] = attribute
        else:
            others[name] = attribute
    return Members(parameters, buffers, modules, others)


def _is_submodule(value: Any, declarations: _Declarations) -> bool:
    """Tell whether a value is a declared module, or a quantized layer's packed parameters."""
    if type(value) is not Record:
        return False
    return value.cls in declarations or str(value.cls).startswith("__torch__.torch.classes.")


def _has_tensors(value: Any) -> bool:
    return any(type(part) is Tensor for _, part in walk(value, ()))


def _read_declarations(archive: Archive) -> _Declarations:
    """Return the class of each module in the archive's code → what it declares."""
    names = [name for name in archive.listed if re.fullmatch(r"code/.*\.py", name)]
    if sum(archive.member(name).size for name in names) > limits.PICKLE_BYTES:
        raise UnsupportedError(f"the archive has over {limits.PICKLE_BYTES:,} bytes of code")
    declarations = {}
    for name in names:
        python_module = name.removeprefix("code/").removesuffix(".py").replace("/", ".")
        code = bytes(archive.member(name).read()).decode(errors="replace")
        for class_name, parameters, buffers in _MODULE.findall(code):
            declaration = _Declaration(_QUOTED.findall(parameters), _QUOTED.findall(buffers))
            declarations[Global(python_module, class_name)] = declaration
    return declarations
