"""Pickled modules and optimizers, to their state dicts and back.

An object that holds one, such as a trainer, becomes the dict of its attributes. Each object
leaves a template in the layout. Elsewhere a reference stands for it, so that a scheduler comes
back with the very optimizer that it drives.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfmt._frameworks.torch.containers import children, emptied, item_at, refilled
from ckptfmt._frameworks.torch.modules import Flattener, data_of, pickled_parts
from ckptfmt._frameworks.torch.placeholders import MisfitError, filling, hole
from ckptfmt._frameworks.torch.survey import may_hold_weights
from ckptfmt._frameworks.torch.vocabulary import is_quantized
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, fill_record, is_leaf, rebuild, walk

_REFERENCE = Global("ckptfmt", "reference")
_OWN = ("state", "param_groups")


@dataclass
class Opened:
    """A saved value with dicts in place of its objects.

    Attributes:
        root: the value.
        kinds: a tensor's identity → "parameter" or "buffer".
        owners: an optimizer's path → its parameters, in its order.
        unsaved: name → a tensor that an object holds, and its state dict doesn't.
        templates: for each object, its "path", its "kind" and a "record" with holes.
    """

    root: Any
    kinds: dict[object, str] = field(default_factory=dict)
    owners: dict[Path, list[Tensor]] = field(default_factory=dict)
    unsaved: dict[str, Any] = field(default_factory=dict)
    templates: list[dict[str, Any]] = field(default_factory=list)


def as_dicts(root: Any, note: Callable[[str], None]) -> Opened:
    opener = _Opener(root)
    if not opener.objects:
        return Opened(root)
    names = quote_names(dict.fromkeys(str(record.cls) for record in opener.objects.values()))
    note(f"pickled objects were read as dicts, and go back as such unless trusted: {names}")
    return opener.opened()


def _parameters_of(value: Any) -> list[Any] | None:
    """What an optimizer trains; None for any other value."""
    attributes = value.state if type(value) is Record else None
    if not isinstance(attributes, dict) or not isinstance(attributes.get("state"), dict):
        return None
    groups = attributes.get("param_groups")
    if type(groups) is not list:
        return None
    lists: Any = [group.get("params") if isinstance(group, dict) else None for group in groups]
    if not lists or any(type(own) is not list for own in lists):
        return None
    parameters = [parameter for own in lists for parameter in own]
    is_distinct = len(set(map(id, parameters))) == len(parameters)
    return parameters if is_distinct and all(map(data_of, parameters)) else None


def _settings(group: dict[Any, Any]) -> dict[Any, Any]:
    """A live group has its parameters first, and one in a state dict has them last."""
    return {key: value for key, value in group.items() if key != "params"}


def _is_holder(value: Any) -> bool:
    return type(value) is Record and type(value.state) is dict


class _Opener:
    def __init__(self, root: Any) -> None:
        self._root, self._flattener = root, Flattener(pickled_parts)
        self._state_dicts: dict[Path, Any] = {}
        self._owners: dict[Path, list[Tensor]] = {}
        self._templates: list[dict[str, Any]] = []
        holders = self._search()
        self._spine = {path[:end] for path in self._state_dicts for end in range(len(path))}
        opened = self._spine | self._state_dicts.keys()
        self.objects = {path: record for path, record in holders.items() if path in opened}

    def _search(self) -> dict[Path, Record]:
        """Breadth first, so that an object goes by its shortest path."""
        paths: dict[Record, Path] = {}
        pending: deque[tuple[Path, Any]] = deque([((), self._root)])
        while pending:
            path, value = pending.popleft()
            if type(value) is Record:
                if value in paths:
                    continue
                paths[value] = path
                if self._take(value, path) or not _is_holder(value):
                    continue
                value = value.state
            pending += [
                ((*path, key), child)
                for key, child in children(value)
                if not is_leaf(child)
                if type(key) is int or (is_name(key) and may_hold_weights(key, child))
            ]
        return {path: record for record, path in paths.items()}

    def _take(self, record: Record, path: Path) -> bool:
        if pickled_parts(record):
            label = "".join(f"{key}." for key in path)
            # One without weights, such as a loss, is left as it is.
            if state_dict := self._flattener.state_dict(record, label):
                self._state_dicts[path] = state_dict
                self._add_template(path, "module", replace(record), keys=list(state_dict))
            return True
        parameters = _parameters_of(record)
        if parameters is None:
            return False
        ids = {id(parameter): position for position, parameter in enumerate(parameters)}
        state, groups = (record.state[key] for key in _OWN)
        self._state_dicts[path] = {
            "state": {ids.get(id(key), key): slots for key, slots in state.items()},
            "param_groups": [
                _settings(g) | {"params": [ids[id(p)] for p in g["params"]]} for g in groups
            ],
        }
        self._owners[path] = list(filter(None, map(data_of, parameters)))
        rest = {**record.state, "state": emptied(state), "param_groups": None}
        self._add_template(path, "optimizer", replace(record, state=rest), parameters=parameters)
        return True

    def _add_template(self, path: Path, kind: str, record: Record, **more: Any) -> None:
        self._templates.append({"path": path, "kind": kind, "record": record, **more})

    def _plain(self, value: Any, path: Path) -> Any:
        if path in self._state_dicts:
            return self._state_dicts[path]
        if path not in self._spine:
            return value
        if type(value) is Record:
            self._add_template(path, "holder", replace(value, state=None))
            value = value.state
        return refilled(
            emptied(value), [(k, self._plain(v, (*path, k))) for k, v in children(value)]
        )

    def opened(self) -> Opened:
        references = {record: Record(_REFERENCE, (path,)) for path, record in self.objects.items()}

        def refer(value: Any) -> Any:
            return references.get(value, value) if type(value) is Record else value

        root, templates = rebuild((self._plain(self._root, ()), self._templates), (), refer)
        places: dict[object, Any] = {}
        # A tensor's place is in a state dict if it can be, since that is where edits reach it.
        tensors = _tensors_in(root)
        for path in sorted(tensors, key=lambda p: (p[:-1] not in self._state_dicts, len(p))):
            tensor = tensors[path]
            places.setdefault(tensor._identity if type(tensor) is Tensor else tensor, path)
        names = {
            tensor._identity: name
            for name, value in self._flattener.unsaved.items()
            if (tensor := data_of(value))
        }
        unsaved: dict[str, Tensor] = {}
        namer = Namer()

        def hollow(value: Any) -> Any:
            if type(value) is not Tensor:
                is_placed = type(value) is Record and value in places
                return hole(places[value], value) if is_placed else value
            if value._identity not in places:
                name = namer.claim(names.get(value._identity, f"#{len(unsaved)}"))
                unsaved[name], places[value._identity] = value._tagged(()), name
            return hole(places[value._identity], value)

        templates = rebuild(templates, (), hollow)
        return Opened(root, self._flattener.kinds, self._owners, unsaved, templates)


def _tensors_in(root: Any) -> dict[Any, Any]:
    return {
        path: value
        for path, value in walk(root, ())
        if type(value) is Tensor or is_quantized(value)
        if all(type(key) in (int, str) for key in path)
    }


def as_objects(root: Any, templates: list[dict[str, Any]], unsaved: dict[Any, Any]) -> Any:
    """The objects again. Raises MisfitError if the dicts no longer fit them."""
    objects = {template["path"]: Record(_REFERENCE) for template in templates}
    try:
        dicts = {path: item_at(root, path) for path in objects}
    except LookupError:
        raise MisfitError from None
    by_dict = {id(dicts[path]): record for path, record in objects.items()}
    finished, tensors = set(objects.values()), {**unsaved, **_tensors_in(root)}

    def change(value: Any) -> Any:
        if type(value) is Record and value.cls == _REFERENCE and value not in finished:
            return objects.get(value.args[0], value)
        return by_dict.get(id(value)) or filling(value, tensors)

    def is_final(value: Any) -> bool:
        return is_leaf(value) or (type(value) is Record and value in finished)

    records = [_refilled_record(template, dicts[template["path"]]) for template in templates]
    root, records = rebuild((root, records), (), change, is_final=is_final)
    for record, contents in zip(objects.values(), records, strict=True):
        fill_record(record, contents, lambda part, _: part)
    return root


def without_references(root: Any, templates: list[dict[str, Any]]) -> Any:
    """A further use of a module or an optimizer becomes a copy of its dict."""
    paths = {template["path"] for template in templates if template["kind"] != "holder"}

    def change(value: Any) -> Any:
        if type(value) is Record and value.cls == _REFERENCE and value.args[0] in paths:
            with suppress(LookupError):
                return item_at(root, value.args[0])
        return value

    return rebuild(root, (), change, is_final=lambda value: is_leaf(value) or type(value) is Record)


def _refilled_record(template: dict[str, Any], saved: Any) -> Record:
    record: Record = template["record"]
    if template["kind"] == "holder":
        return replace(record, state=dict(saved))
    if template["kind"] == "module":
        if list(saved) != template["keys"]:
            raise MisfitError
        return record
    parameters = dict(enumerate(template["parameters"]))
    ids = [id for group in saved["param_groups"] for id in group["params"]]
    if ids != list(parameters) or saved.keys() != {*_OWN}:
        raise MisfitError
    groups = [
        {"params": [parameters[id] for id in g["params"]]} | _settings(g)
        for g in saved["param_groups"]
    ]
    slots = [(parameters.get(id, id), own) for id, own in saved["state"].items()]
    state = refilled(record.state["state"], slots)
    return replace(record, state={**record.state, "state": state, "param_groups": groups})
