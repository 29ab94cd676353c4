"""Checks of a checkpoint against a schema."""

import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches

from ckptfmt._checks.findings import Finding, finding
from ckptfmt._checks.schema import ANY, Form, Schema, SlotTable, trainable_weights
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import slot_name
from ckptfmt._model.roles import PENDING, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tree import path_text, walk
from ckptfmt._rules.name_index import NameIndex
from ckptfmt._rules.patterns import Pattern

# Comparing two names is slow, and a few hints show what a renaming was.
_MOST_HINTS = 100
_MOST_CANDIDATES = 50
# How deep into the state a schema's names can reach.
_STATE_DEPTH = 3


def check_schema(checkpoint: Checkpoint, schema: Schema) -> Iterator[Finding]:
    checker = _Checker(checkpoint, schema)
    yield from checker.check_weights()
    yield from checker.check_ties()
    yield from checker.check_algorithms()
    yield from checker.check_slots()
    yield from checker.check_counters_and_state()


def _numbers_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[0-9]+", name))


class _Checker:
    """One checkpoint beside one schema. A word in a shape keeps the first length that it meets."""

    def __init__(self, checkpoint: Checkpoint, schema: Schema) -> None:
        self._checkpoint = checkpoint
        self._schema = schema
        self._weight_names = NameIndex(checkpoint.weights)
        self._parameter_names: dict[str, NameIndex] = {}
        # A word → its length, and what gave it that.
        self._lengths = {word: (length, "the schema") for word, length in schema.dimensions.items()}
        # Each pattern of the schema's weights, with its form and the weights that it matches.
        self._matches = []
        described = set()
        for text, form in schema.weights.items():
            pattern = Pattern(text)
            names = list(self._weight_names.matches(pattern))
            self._matches.append((pattern, form, names))
            described.update(names)
        # A schema that lists no weights allows any.
        self._undescribed = checkpoint.weights.keys() - described if schema.weights else set()
        # A table of slots requires its optimizer too.
        self._algorithms = {table.optimizer: ANY for table in schema.slots} | schema.optimizers

    def check_weights(self) -> Iterator[Finding]:
        weights = self._checkpoint.weights
        missing = []
        for pattern, form, names in self._matches:
            if not names:
                missing.append((pattern.exact or pattern.text, form))
            for name in names:
                yield from self._check_form(name, weights[name], form)
        extra = [
            name
            for name in weights
            if name in self._undescribed and name not in self._schema.allow_extra
        ]
        new_names = self._likely_new_names(missing[:_MOST_HINTS], extra)
        for name, form in missing:
            message = f"the weight {name!r}, {form.text}, is missing"
            if name in new_names:
                message += f"; was it renamed to {new_names[name]!r}?"
            yield finding("schema-missing", message, name)
        for name in extra:
            message = f"the weight {name!r}, {describe(weights[name])}, is not in the schema"
            yield finding("schema-extra", message, name)

    def _likely_new_names(
        self, missing: list[tuple[str, Form]], extra: list[str]
    ) -> dict[str, str]:
        """Return the extra weight that resembles each missing one. Most renamings keep numbers."""
        weights = self._checkpoint.weights
        by_numbers = defaultdict(list)
        for name in extra:
            by_numbers[_numbers_in(name)].append(name)
        new_names = {}
        for name, form in missing:
            candidates = extra if len(extra) <= _MOST_CANDIDATES else by_numbers[_numbers_in(name)]
            if len(candidates) > _MOST_CANDIDATES:
                continue
            alike = [other for other in candidates if form.shape in (None, weights[other].shape)]
            if close := get_close_matches(name, alike, n=1, cutoff=0.3):
                new_names[name] = close[0]
        return new_names

    def _check_form(self, name: str, tensor: Tensor, form: Form) -> Iterator[Finding]:
        message = f"{name!r} is {describe(tensor)}, and should be {form.text}"
        if form.dtypes and tensor.dtype not in form.dtypes:
            yield finding("schema-dtype", message, name)
        if form.shape is None:
            return
        if len(form.shape) != tensor.ndim:
            yield finding("schema-shape", message, name)
            return
        fits = True
        for expected, actual in zip(form.shape, tensor.shape, strict=True):
            if isinstance(expected, int):
                if expected != actual:
                    fits = False
            elif expected != ANY:
                length, given_by = self._lengths.setdefault(expected, (actual, repr(name)))
                if length != actual:
                    fits = False
                    message += f", with {expected} = {length} as in {given_by}"
        if not fits:
            yield finding("schema-shape", message, name)

    def check_ties(self) -> Iterator[Finding]:
        weights = self._checkpoint.weights
        for text, name in self._schema.ties.items():
            aliases = self._weight_names.matches(Pattern(text))
            if not aliases:
                yield finding("schema-tie", f"{text!r} should be tied to {name!r}", text)
            for alias in aliases:
                if name not in weights or weights[alias]._identity is not weights[name]._identity:
                    yield finding("schema-tie", f"{alias!r} should be tied to {name!r}", alias)

    def check_algorithms(self) -> Iterator[Finding]:
        for name, expected in self._algorithms.items():
            optimizer = self._checkpoint.optimizers.get(name)
            if optimizer is None:
                yield finding("schema-optimizer", f"optimizer {name!r} is missing")
            elif expected not in (ANY, optimizer.algorithm):
                actual = optimizer.algorithm or "of an unknown algorithm"
                message = f"optimizer {name!r} is {actual}, not {expected!r}"
                yield finding("schema-optimizer", message)

    def check_slots(self) -> Iterator[Finding]:
        optimizers = self._checkpoint.optimizers
        # An optimizer's name → the parameter and the name of each slot that a table describes.
        described: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for table in self._schema.slots:
            if table.optimizer not in optimizers:
                continue
            parameters = self._parameters_of(table)
            described[table.optimizer].update(
                (parameter, slot) for parameter in parameters for slot in table.forms
            )
            for parameter in parameters:
                for slot, form in table.forms.items():
                    yield from self._check_slot(table.optimizer, parameter, slot, form)

        # A schema that names no optimizer allows any, and one that only names it allows any slots.
        if not self._algorithms:
            return
        for name in optimizers:
            if name in described or name not in self._algorithms:
                yield from self._check_extra_slots(name, described[name])

    def _parameters_of(self, table: SlotTable) -> list[str]:
        """Return the parameters that a table is about. An unmatched pattern counts as one."""
        if table.parameters is None:
            trainable = trainable_weights(self._checkpoint)
            parameters = [name for name in trainable if name not in self._undescribed]
        else:
            known = self._names_known_to(table.optimizer)
            parameters = []
            for pattern in table.parameters.all:
                names = known.matches(pattern)
                parameters += sorted(names) if names else [pattern.text]
        return [name for name in parameters if name not in table.excepted]

    def _names_known_to(self, optimizer_name: str) -> NameIndex:
        if optimizer_name not in self._parameter_names:
            parameters = self._checkpoint.optimizers[optimizer_name].parameters
            names = NameIndex([*parameters, *self._checkpoint.weights])
            self._parameter_names[optimizer_name] = names
        return self._parameter_names[optimizer_name]

    def _check_slot(
        self, optimizer_name: str, parameter: str, slot: str, form: Form
    ) -> Iterator[Finding]:
        optimizer = self._checkpoint.optimizers[optimizer_name]
        slots = optimizer.slots.get(parameter, {})
        name = slot_name(optimizer_name, parameter, slot)
        if slot not in slots:
            message = f"the slot {name!r} is missing"
            if optimizer.binding == "unbound":
                message += "; the optimizer is unbound"
            yield finding("schema-slot", message, name)
        elif isinstance(slots[slot], Tensor):
            yield from self._check_form(name, slots[slot], form)
        elif form.dtypes:
            yield finding("schema-dtype", f"{name!r} is no tensor, and should be {form.text}", name)

    def _check_extra_slots(
        self, optimizer_name: str, described: set[tuple[str, str]]
    ) -> Iterator[Finding]:
        optimizer = self._checkpoint.optimizers[optimizer_name]
        for parameter, slots in optimizer.slots.items():
            if parameter in self._undescribed:  # The weight has been reported, or allowed.
                continue
            for slot in slots:
                if (parameter, slot) in described or role_of(optimizer, slot) in PENDING:
                    continue
                name = slot_name(optimizer_name, parameter, slot)
                if name not in self._schema.allow_extra:
                    yield finding("schema-extra", f"the slot {name!r} is not in the schema", name)

    def check_counters_and_state(self) -> Iterator[Finding]:
        for counter in self._schema.counters:
            if getattr(self._checkpoint, counter) is None:
                yield finding("schema-counter", f"it has no {counter}")
        entries = NameIndex(
            path_text(path[:depth])
            for path, _ in walk(self._checkpoint.state, ())
            for depth in range(1, _STATE_DEPTH + 1)
        )
        for pattern in self._schema.state.all:
            if not entries.matches(pattern):
                yield finding("schema-state", f"its state lacks {pattern.text!r}")
