"""Pickled modules and optimizers, to their state dicts and back.

An object that holds one, such as a trainer, becomes the dict of its attributes. Each object
leaves a template in the layout. Elsewhere a reference stands for it, so that a scheduler comes
back with the very optimizer that it drives.

A template is a dict with the object's "path", its "record" with placeholders for its tensors, and
its "kind": a "holder", a "module" with its state dict's "keys", or an "optimizer" with its
"parameters".
"""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfmt._frameworks.torch.containers import children, emptied, item_at, refilled
from ckptfmt._frameworks.torch.modules import Flattener, data_of, pickled_members
from ckptfmt._frameworks.torch.placeholders import MisfitError, placeholder, resolved
from ckptfmt._frameworks.torch.survey import may_hold_weights
from ckptfmt._frameworks.torch.vocabulary import is_quantized
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, fill_record, is_leaf, rebuild, walk

# The class of a record that stands for the object at the path in its argument. Files hold it.
_REFERENCE = Global("ckptfmt", "reference")

Template = dict[str, Any]


@dataclass(frozen=True)
class PlainTree:
    """A saved object with dicts in place of its modules, its optimizers and what holds them.

    Attributes:
        root: the tree.
        kinds: a tensor's identity → "parameter" or "buffer".
        parameters: an optimizer's path → the tensors that it trains, in its order.
        unsaved: name → a tensor that an object holds, and its state dict doesn't.
        templates: one for each object that was replaced.
        notes: what to tell the user about that.
    """

    root: Any
    kinds: dict[object, str] = field(default_factory=dict)
    parameters: dict[Path, list[Tensor]] = field(default_factory=dict)
    unsaved: dict[str, Any] = field(default_factory=dict)
    templates: list[Template] = field(default_factory=list)
    notes: tuple[str, ...] = ()


def as_dicts(root: Any) -> PlainTree:
    """Replace the pickled modules and optimizers in a saved object by their state dicts."""
    return _ObjectReplacer().replace(root)


class _ObjectReplacer:
    """One run of `as_dicts`."""

    def __init__(self) -> None:
        self._flattener = Flattener(pickled_members)
        self._state_dicts: dict[Path, Any] = {}
        self._parameters: dict[Path, list[Tensor]] = {}
        self._templates: list[Template] = []

    def replace(self, root: Any) -> PlainTree:
        records = self._search(root)
        if not self._state_dicts:
            return PlainTree(root)
        ancestors = {path[:end] for path in self._state_dicts for end in range(len(path))}
        references = {
            record: Record(_REFERENCE, (path,))
            for record, path in records.items()
            if path in ancestors or path in self._state_dicts
        }

        def refer(value: Any) -> Any:
            return references.get(value, value) if type(value) is Record else value

        root = self._with_state_dicts(root, (), ancestors)
        root, templates = rebuild((root, self._templates), (), refer)
        templates, unsaved = self._without_tensors(templates, root)
        classes = quote_names(dict.fromkeys(str(record.cls) for record in references))
        note = f"pickled objects were read as dicts, and go back as such unless trusted: {classes}"
        return PlainTree(root, self._flattener.kinds, self._parameters, unsaved, templates, (note,))

    def _search(self, root: Any) -> dict[Record, Path]:
        """Make the state dict of each module and optimizer, and return the path of each record.

        The search is breadth first, so that an object goes by its shortest path.
        """
        paths: dict[Record, Path] = {}
        pending: deque[tuple[Path, Any]] = deque([((), root)])
        while pending:
            path, value = pending.popleft()
            if type(value) is Record:
                if value in paths:
                    continue
                paths[value] = path
                if pickled_members(value) is not None:
                    self._add_module(value, path)
                    continue
                if (parameters := _parameters_of(value)) is not None:
                    self._add_optimizer(value, path, parameters)
                    continue
                if type(value.state) is not dict:
                    continue
                value = value.state
            for key, child in children(value):
                if not is_leaf(child) and may_hold_weights(key, child):
                    pending.append(((*path, key), child))
        return paths

    def _add_module(self, module: Record, path: Path) -> None:
        state_dict = self._flattener.state_dict(module, "".join(f"{key}." for key in path))
        if state_dict:  # One without weights, such as a loss, is left as it is.
            self._state_dicts[path] = state_dict
            self._add_template(path, "module", replace(module), keys=list(state_dict))

    def _add_optimizer(self, optimizer: Record, path: Path, parameters: list[Any]) -> None:
        positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        state = optimizer.state["state"]
        groups = [
            {**_settings(group), "params": [positions[id(tensor)] for tensor in group["params"]]}
            for group in optimizer.state["param_groups"]
        ]
        self._state_dicts[path] = {
            "state": {positions.get(id(key), key): slots for key, slots in state.items()},
            "param_groups": groups,
        }
        self._parameters[path] = list(filter(None, map(data_of, parameters)))
        attributes = {**optimizer.state, "state": emptied(state), "param_groups": None}
        record = replace(optimizer, state=attributes)
        self._add_template(path, "optimizer", record, parameters=parameters)

    def _add_template(self, path: Path, kind: str, record: Record, **entries: Any) -> None:
        self._templates.append({"path": path, "kind": kind, "record": record, **entries})

    def _with_state_dicts(self, value: Any, path: Path, ancestors: set[Path]) -> Any:
        """Return a tree with the state dicts in their places, and dicts on the way to them."""
        if path in self._state_dicts:
            return self._state_dicts[path]
        if path not in ancestors:
            return value
        if type(value) is Record:
            self._add_template(path, "holder", replace(value, state=None))
            value = value.state
        items = [
            (key, self._with_state_dicts(child, (*path, key), ancestors))
            for key, child in children(value)
        ]
        return refilled(emptied(value), items)

    def _without_tensors(
        self, templates: list[Template], root: Any
    ) -> tuple[list[Template], dict[str, Tensor]]:
        """Return the templates with placeholders, and those of their tensors that `root` lacks."""
        places = self._places_in(root)
        member_names = {}
        for name, member in self._flattener.unsaved.items():
            if tensor := data_of(member):
                member_names[tensor._identity] = name
        unsaved: dict[str, Tensor] = {}
        namer = Namer()

        def to_placeholder(value: Any) -> Any:
            if type(value) is Record and value in places:
                return placeholder(places[value], value)
            if type(value) is not Tensor:
                return value
            if value._identity not in places:
                name = namer.claim(member_names.get(value._identity, f"#{len(unsaved)}"))
                unsaved[name] = value._tagged(())
                places[value._identity] = name
            return placeholder(places[value._identity], value)

        return rebuild(templates, (), to_placeholder), unsaved

    def _places_in(self, root: Any) -> dict[object, Any]:
        """Return a tensor's identity, or a quantized tensor's record → the best of its paths."""

        def preference(path: Path) -> tuple[bool, int]:
            # A state dict comes first, since that is where edits reach a tensor.
            return path[:-1] not in self._state_dicts, len(path)

        tensors = _tensors_in(root)
        places: dict[object, Any] = {}
        for path in sorted(tensors, key=preference):
            tensor = tensors[path]
            places.setdefault(tensor._identity if type(tensor) is Tensor else tensor, path)
        return places


def _parameters_of(record: Record) -> list[Any] | None:
    """Return what a pickled optimizer trains, or None for any other record."""
    attributes = record.state
    if not isinstance(attributes, dict) or not isinstance(attributes.get("state"), dict):
        return None
    groups = attributes.get("param_groups")
    if type(groups) is not list or not groups:
        return None
    parameters = []
    for group in groups:
        if not isinstance(group, dict) or type(group.get("params")) is not list:
            return None
        parameters += group["params"]
    are_distinct = len(set(map(id, parameters))) == len(parameters)
    if are_distinct and all(map(data_of, parameters)):
        return parameters
    return None


def _settings(group: dict[Any, Any]) -> dict[Any, Any]:
    """Return a group without "params", which a live group has first and a state dict's last."""
    return {key: value for key, value in group.items() if key != "params"}


def _tensors_in(root: Any) -> dict[Any, Any]:
    """Return path → each tensor, plain or quantized, whose path a placeholder can hold."""
    tensors = {}
    for path, value in walk(root, ()):
        is_tensor = type(value) is Tensor or is_quantized(value)
        if is_tensor and all(type(key) in (int, str) for key in path):
            tensors[path] = value
    return tensors


def as_objects(root: Any, templates: list[Template], unsaved: dict[Any, Any]) -> Any:
    """Undo `as_dicts`: return the tree with its objects again.

    Raises:
        MisfitError: the dicts no longer fit the objects.
    """
    # Objects may refer to one another in a cycle, so all are made empty first, and filled last.
    objects = {template["path"]: Record(_REFERENCE) for template in templates}
    made = set(objects.values())
    try:
        dicts = {path: item_at(root, path) for path in objects}
    except LookupError:
        raise MisfitError from None
    object_for_dict = {id(dicts[path]): record for path, record in objects.items()}
    tensors = {**unsaved, **_tensors_in(root)}

    def restore(value: Any) -> Any:
        if _is_reference(value) and value not in made:
            return objects.get(value.args[0], value)
        if id(value) in object_for_dict:
            return object_for_dict[id(value)]
        return resolved(value, tensors)

    def is_final(value: Any) -> bool:
        return is_leaf(value) or (type(value) is Record and value in made)

    contents = [_record_of(template, dicts[template["path"]]) for template in templates]
    root, contents = rebuild((root, contents), (), restore, is_final=is_final)
    for record, content in zip(objects.values(), contents, strict=True):
        fill_record(record, content, lambda part, _: part)
    return root


def without_references(root: Any, templates: list[Template]) -> Any:
    """Return a tree in which each further use of a module or an optimizer is a copy of its dict."""
    paths = {template["path"] for template in templates if template["kind"] != "holder"}

    def dereference(value: Any) -> Any:
        if _is_reference(value) and value.args[0] in paths:
            with suppress(LookupError):
                return item_at(root, value.args[0])
        return value

    def is_final(value: Any) -> bool:
        return is_leaf(value) or type(value) is Record

    return rebuild(root, (), dereference, is_final=is_final)


def _is_reference(value: Any) -> bool:
    return type(value) is Record and value.cls == _REFERENCE


def _record_of(template: Template, saved: Any) -> Record:
    """Return a template's record with what its dict now holds. Its placeholders remain."""
    record: Record = template["record"]
    if template["kind"] == "holder":
        return replace(record, state=dict(saved))
    if template["kind"] == "module":
        if list(saved) != template["keys"]:
            raise MisfitError
        return record
    return _optimizer_record(record, template["parameters"], saved)


def _optimizer_record(record: Record, parameters: list[Any], saved: Any) -> Record:
    """Return a pickled optimizer with the settings and the slots of a state dict."""
    by_position = dict(enumerate(parameters))
    positions = [position for group in saved["param_groups"] for position in group["params"]]
    if positions != list(by_position) or saved.keys() != {"state", "param_groups"}:
        raise MisfitError
    groups = [
        {"params": [by_position[position] for position in group["params"]], **_settings(group)}
        for group in saved["param_groups"]
    ]
    items = [(by_position.get(key, key), slots) for key, slots in saved["state"].items()]
    state = refilled(record.state["state"], items)
    return replace(record, state={**record.state, "state": state, "param_groups": groups})
