"""Describing a checkpoint, briefly enough to review."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ckptfmt._checks.name_ranges import fold
from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._rules import toml
from ckptfmt._storage.files import Location
from ckptfmt._storage.output import WriteOptions, writing

VERSION = 1
ANY = "*"

_HEADING = """\
# What a checkpoint must hold, for `ckptfmt validate --schema`.
# In a name, {0..3} stands for each of those numbers, and * for any text.
# In a shape, * is any length, and a word is a length that is the same wherever it appears.
"""


def schema(
    source: Location | Checkpoint,
    destination: Location | None = None,
    *,
    format: str | None = None,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
) -> str:
    """The text of a description that this checkpoint meets, for `validate(schema=...)`."""
    opened = io.opened(source, format=format, ignore_manifest=ignore_manifest, assume=assume)
    with opened as read:
        checkpoint = read.checkpoint
        text = _HEADING + "\n".join(_lines(checkpoint)) + "\n"
    if destination is not None:
        with writing(destination, WriteOptions()) as output:
            output.main_file().write_at(0, text.encode())
    return text


def _lines(checkpoint: Checkpoint) -> Iterator[str]:
    yield toml.statement("version", VERSION)
    yield toml.statement("step", checkpoint.step is not None)
    yield toml.statement("epoch", checkpoint.epoch is not None)
    yield toml.statement(
        "state", [_literal(key) for key in checkpoint.state if isinstance(key, str)]
    )
    yield from ("allow_extra = []", "allow_inf = []", "", "[weights]")
    forms = fold({_literal(name): describe(tensor) for name, tensor in checkpoint.weights.items()})
    yield from (toml.statement(name, form) for name, form in forms.items())
    if checkpoint.aliases:
        ties = fold({_literal(alias): name for alias, name in checkpoint.aliases.items()})
        yield from ("", "[ties]", *(toml.statement(alias, name) for alias, name in ties.items()))
    if checkpoint.optimizers:
        yield from ("", "[optimizers]")
        yield from (
            toml.statement(n, own.algorithm or ANY) for n, own in checkpoint.optimizers.items()
        )
    for name, optimizer in checkpoint.optimizers.items():
        yield from _slots(checkpoint, name, optimizer)


def _slots(checkpoint: Checkpoint, name: str, optimizer: Optimizer) -> Iterator[str]:
    alike = defaultdict(list)
    for parameter, slots in optimizer.slots.items():
        lasting = [slot for slot in slots if role_of(optimizer, slot) not in PENDING]
        alike[tuple((slot, _dtype(slots[slot])) for slot in lasting)].append(parameter)
    for dtypes, parameters in alike.items():
        if dtypes:
            yield from ("", "[[slots]]", toml.statement("optimizer", name))
            yield toml.statement("dtypes", dict(dtypes))
            chosen, everyone = set(parameters), trainable(checkpoint)
            listed, others = _folded(parameters), _folded(n for n in everyone if n not in chosen)
            if chosen <= set(everyone) and len(others) < len(listed):
                if others:
                    yield toml.statement("except", others)
            else:
                yield toml.statement("parameters", listed)


def trainable(checkpoint: Checkpoint) -> list[str]:
    """The weights that a table of slots is about, unless it lists its own. Of tied ones, one."""
    trained = {name for own in checkpoint.optimizers.values() for name in own.slots}
    first: dict[object, str] = {}
    for name, tensor in checkpoint.weights.items():
        if tensor.dtype.inexact and first.get(tensor._identity) not in trained:
            first[tensor._identity] = name if name in trained else first.get(tensor._identity, name)
    return list(first.values())


def _dtype(value: Any) -> str:
    return value.dtype.value if isinstance(value, Tensor) else ANY


def _folded(names: Iterable[str]) -> list[str]:
    return list(fold(dict.fromkeys(map(_literal, names))))


def _literal(name: str) -> str:
    """Unlike in a rule, any brace is escaped: here it may start a range."""
    return re.sub(r"([*{\\])", r"\\\1", name)
