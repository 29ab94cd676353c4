"""The Python files that a folder's configs name, and those that they import. None is run."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.tensor import Tensor
from ckptfmt.converters.huggingface import _names

# transformers and diffusers name a class as "module.Class" under these keys.
_CLASS_KEYS = ("auto_map", "custom_pipelines")
_RELATIVE_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+\.(\w*)[ \t]+import[ \t]*(\([^()]*\)|.*)", re.MULTILINE
)


def needed_modules(configs: Mapping[str, Any], documents: Mapping[str, Tensor]) -> set[str]:
    """Return the Python files among the documents that loading the model would import.

    Args:
        configs: the name of each JSON file → its value.
    """
    pending = [file for name, config in configs.items() for file in _named_in(name, config)]
    pending += filter(_names.is_modelling_code, documents)
    needed = set()
    while pending:
        name = pending.pop()
        if name in documents and name not in needed:
            needed.add(name)
            folder = _names.folder_prefix(name)
            pending += [f"{folder}{module}.py" for module in _imported_by(documents[name])]
    return needed


def _named_in(name: str, config: Any) -> Iterator[str]:
    """Yield the files that a config may mean by the classes that it names."""
    folder = _names.folder_prefix(name)
    if name == _names.PIPELINE_INDEX:  # A part's class is [module, class], in the part's folder.
        for part, value in config.items():
            if type(value) is list and value:
                yield from (f"{value[0]}.py", f"{part}/{value[0]}.py")
    is_module_list = name == _names.SENTENCE_MODULES
    for reference in _texts(config, is_wanted=is_module_list):
        module = reference.rpartition("--")[2].rpartition(".")[0]
        yield from (f"{folder}{module}.py", f"{module}.py")


def _texts(value: Any, *, is_wanted: bool) -> Iterator[str]:
    """Yield the strings under the keys that name classes, or all if they are wanted already."""
    if type(value) is dict:
        for key, item in value.items():
            yield from _texts(item, is_wanted=is_wanted or key in _CLASS_KEYS)
    elif type(value) is list:
        for item in value:
            yield from _texts(item, is_wanted=is_wanted)
    elif type(value) is str and is_wanted:
        yield value


def _imported_by(code: Tensor) -> Iterator[str]:
    """Yield the modules beside it that a Python file imports."""
    text = code[: limits.HEADER_BYTES].tobytes().decode(errors="replace")
    for module, names in _RELATIVE_IMPORT.findall(text):
        yield from [module] if module else re.findall(r"\w+", names)
