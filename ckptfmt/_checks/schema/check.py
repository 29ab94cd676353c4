"""Holding a checkpoint against a description."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from ckptfmt._checks.findings import Finding, finding
from ckptfmt._checks.schema.reader import Form, Schema, SlotTable
from ckptfmt._checks.schema.writer import ANY, trainable
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import slot_name
from ckptfmt._model.roles import PENDING, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.tree import path_text, walk
from ckptfmt._rules.patterns import Pattern

# Looking for a new name compares every missing one with every extra one.
_MOST_SUGGESTIONS = 20_000


def check(checkpoint: Checkpoint, schema: Schema) -> Iterator[Finding]:
    checker = _Checker(checkpoint, schema)
    yield from checker.weights()
    yield from checker.ties()
    yield from checker.optimizers()
    for counter in schema.counters:
        if getattr(checkpoint, counter) is None:
            yield finding("schema-counter", f"it has no {counter}")
    entries = {path_text(p[:end]) for p, _ in walk(checkpoint.state, ()) for end in (1, 2, 3)}
    for pattern in schema.state.all:
        if not _matching(pattern, entries):
            yield finding("schema-state", f"its state lacks {pattern.text!r}")


def _matching(pattern: Pattern, names: Collection[str]) -> list[str]:
    if pattern.exact is not None:
        return [pattern.exact] if pattern.exact in names else []
    return [name for name in names if pattern.match(name) is not None]


class _Checker:
    def __init__(self, checkpoint: Checkpoint, schema: Schema) -> None:
        self._checkpoint, self._schema = checkpoint, schema
        # A word's length, and what gave it that.
        self._lengths = {word: (n, "the schema") for word, n in schema.dimensions.items()}
        self._extra: set[str] = set()

    def weights(self) -> Iterator[Finding]:
        weights, described, missing = self._checkpoint.weights, set(), []
        for text, form in self._schema.weights.items():
            pattern = Pattern(text)
            names = _matching(pattern, weights)
            if not names:
                missing.append((pattern.exact or text, form))
            described.update(names)
            for name in names:
                yield from self._conforms(name, weights[name], form)
        self._extra = weights.keys() - described if self._schema.weights else set()
        extra = [n for n in weights if n in self._extra and n not in self._schema.allow_extra]
        for name, form in missing:
            is_cheap = len(missing) * len(extra) <= _MOST_SUGGESTIONS
            alike = [n for n in extra if is_cheap and form.shape in (None, weights[n].shape)]
            close = get_close_matches(name, alike, 1, 0.3)
            hint = f"; was it renamed to {close[0]!r}?" if close else ""
            yield finding(
                "schema-missing", f"the weight {name!r}, {form.text}, is missing{hint}", name
            )
        for name in extra:
            message = f"the weight {name!r}, {describe(weights[name])}, is not in the schema"
            yield finding("schema-extra", message, name)

    def _conforms(self, name: str, tensor: Tensor, form: Form) -> Iterator[Finding]:
        message = f"{name!r} is {describe(tensor)}, and should be {form.text}"
        if form.dtypes and tensor.dtype not in form.dtypes:
            yield finding("schema-dtype", message, name)
        if form.shape is None:
            return
        fits, words = len(form.shape) == tensor.ndim, ""
        for wanted, length in zip(form.shape, tensor.shape, strict=True) if fits else ():
            if isinstance(wanted, int):
                fits &= wanted == length
            elif wanted != ANY:
                known, where = self._lengths.setdefault(wanted, (length, repr(name)))
                if known != length:
                    fits, words = False, f"{words}, with {wanted} = {known} as in {where}"
        if not fits:
            yield finding("schema-shape", message + words, name)

    def ties(self) -> Iterator[Finding]:
        weights = self._checkpoint.weights
        for text, name in self._schema.ties.items():
            for alias in _matching(Pattern(text), weights) or [text]:
                if (
                    not {alias, name} <= weights.keys()
                    or weights[alias]._identity is not weights[name]._identity
                ):
                    yield finding("schema-tie", f"{alias!r} should be tied to {name!r}", alias)

    def optimizers(self) -> Iterator[Finding]:
        optimizers, schema = self._checkpoint.optimizers, self._schema
        wanted = {table.optimizer: ANY for table in schema.slots} | schema.optimizers
        for name, algorithm in wanted.items():
            if name not in optimizers:
                yield finding("schema-optimizer", f"optimizer {name!r} is missing")
            elif algorithm not in (ANY, optimizers[name].algorithm):
                actual = optimizers[name].algorithm or "of an unknown algorithm"
                yield finding(
                    "schema-optimizer", f"optimizer {name!r} is {actual}, not {algorithm!r}"
                )
        described: dict[str, set[str]] = defaultdict(set)
        for table in schema.slots:
            if table.optimizer in optimizers:
                yield from self._slots(table, described[table.optimizer])
        for name, optimizer in optimizers.items():
            if not wanted or (name in wanted and name not in described):
                continue
            for parameter, slots in optimizer.slots.items():
                for slot in slots if parameter not in self._extra else ():
                    flat = slot_name(name, parameter, slot)
                    is_allowed = flat in schema.allow_extra or role_of(optimizer, slot) in PENDING
                    if flat not in described[name] and not is_allowed:
                        yield finding(
                            "schema-extra", f"the slot {flat!r} is not in the schema", flat
                        )

    def _slots(self, table: SlotTable, described: set[str]) -> Iterator[Finding]:
        optimizer = self._checkpoint.optimizers[table.optimizer]
        if table.parameters is None:
            parameters = [name for name in trainable(self._checkpoint) if name not in self._extra]
        else:
            known = {*optimizer.parameters, *self._checkpoint.weights}
            found = (_matching(own, known) or [own.text] for own in table.parameters.all)
            parameters = [name for names in found for name in sorted(names)]
        for parameter in (name for name in parameters if name not in table.excepted):
            slots = optimizer.slots.get(parameter, {})
            for slot, form in table.forms.items():
                flat = slot_name(table.optimizer, parameter, slot)
                described.add(flat)
                if slot not in slots:
                    why = "; the optimizer is unbound" * (optimizer.binding == "unbound")
                    yield finding("schema-slot", f"the slot {flat!r} is missing{why}", flat)
                elif isinstance(slots[slot], Tensor):
                    yield from self._conforms(flat, slots[slot], form)
                elif form.dtypes:
                    yield finding(
                        "schema-dtype", f"{flat!r} is no tensor, and should be {form.text}", flat
                    )
