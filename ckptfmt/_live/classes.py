"""The classes that a program has defined or imported, by name. Nothing is imported here."""

import sys
from functools import cached_property
from types import MemberDescriptorType, ModuleType
from typing import Any

from ckptfmt._model.records import Global


def name_of(cls: type) -> Global:
    return Global(cls.__module__, cls.__qualname__)


class LoadedClasses:
    """Finds classes by the names in one file."""

    def get(self, name: Any) -> type | None:
        """Return the class of this name, if the program has it already."""
        if type(name) is not Global:
            return None
        holder: Any = sys.modules.get(name.module)
        for step in name.name.split("."):
            # Not getattr, with which a lazy module would import what it is asked for.
            holder = vars(holder).get(step) if isinstance(holder, ModuleType | type) else None
        return holder if isinstance(holder, type) else self._all_classes.get(name)

    @cached_property
    def _all_classes(self) -> dict[Global, type]:
        """Every class there is, such as those defined in functions. The newest of a name counts."""
        classes: list[type] = [object]
        seen = {id(object)}
        for cls in classes:  # The list grows meanwhile.
            children: list[type] = type.__subclasses__(cls)
            subclasses = [child for child in children if id(child) not in seen]
            seen.update(map(id, subclasses))
            classes += subclasses
        return {name_of(cls): cls for cls in classes if type(vars(cls).get("__module__")) is str}


def attributes_in(state: Any) -> dict[str, Any]:
    """Return the attributes in a pickled state, which is a pair where the class has slots."""
    attributes: dict[str, Any] = {}
    for table in state if type(state) is tuple else (state,):
        if table is not None and not isinstance(table, dict):
            raise ValueError("its state is no table of attributes")
        attributes |= table or {}
    if not all(type(name) is str for name in attributes):
        raise ValueError("an attribute has no name")
    return attributes


def set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    """Set attributes without running any code of the instance's class."""
    slots = {
        name: member
        for cls in type(instance).__mro__
        for name, member in vars(cls).items()
        if type(member) is MemberDescriptorType and not name.startswith("__")
    }
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            object.__getattribute__(instance, "__dict__")[name] = value
