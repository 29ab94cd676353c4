"""TorchScript archives. Their code is searched for two declarations, and never run."""

import re
from typing import Any

from ckptfmt._frameworks.torch.modules import Flattener, Parts
from ckptfmt._frameworks.torch.pickled_objects import Opened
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


def is_script(archive: Archive) -> bool:
    return f"{_CONSTANTS}.pkl" in archive.listed


def as_state_dict(module: Any, archive: Archive) -> Opened:
    constants, _ = archive.unpickle(_CONSTANTS)
    declarations = _declarations(archive)

    def parts_of(value: Any) -> Parts | None:
        if type(value) is not Record or value.cls not in declarations:
            return None
        if not isinstance(value.state, dict):
            return None
        others = dict(value.state)
        parameters, buffers = (
            {name: others.pop(name, None) for name in own} for own in declarations[value.cls]
        )
        modules = {name: others.pop(name) for name in list(others) if is_part(others[name])}
        return Parts(parameters, buffers, modules, others)

    def is_part(value: Any) -> bool:
        if type(value) is not Record:
            return False
        is_packed = str(value.cls).startswith("__torch__.torch.classes.")
        return is_packed or value.cls in declarations

    if parts_of(module) is None:
        raise InvalidFileError("the TorchScript archive holds no module that its code declares")
    flattener = Flattener(parts_of)
    state_dict = flattener.state_dict(module, "")
    unsaved = {name: value for name, value in flattener.unsaved.items() if _has_tensors(value)}
    if type(constants) is not tuple:
        raise InvalidFileError("the TorchScript archive's constants are not a tuple")
    # Freezing turns weights into constants, so any constant may be a weight.
    for number, value in enumerate(constants):
        is_packed = is_part(value) and type(value.state) is tuple
        state_dict[f"CONSTANTS.c{number}"] = value.state if is_packed else value
    return Opened(state_dict, flattener.kinds, unsaved=unsaved)


def _has_tensors(value: Any) -> bool:
    return any(type(part) is Tensor for _, part in walk(value, ()))


def _declarations(archive: Archive) -> dict[Any, tuple[list[str], list[str]]]:
    """A module's class → the names of its parameters, and of its buffers."""
    files = {n: archive.member(n) for n in archive.listed if re.fullmatch(r"code/.*\.py", n)}
    if sum(file.size for file in files.values()) > limits.PICKLE_BYTES:
        raise UnsupportedError(f"the archive has over {limits.PICKLE_BYTES:,} bytes of code")
    return {
        Global(name.removeprefix("code/").removesuffix(".py").replace("/", "."), cls): (
            _QUOTED.findall(parameters),
            _QUOTED.findall(buffers),
        )
        for name, file in files.items()
        for cls, parameters, buffers in _MODULE.findall(bytes(file.read()).decode(errors="replace"))
    }
