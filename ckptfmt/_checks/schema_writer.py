"""The schema that a checkpoint meets, as text that is short enough to review."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ckptfmt._checks.name_ranges import fold
from ckptfmt._checks.schema import ANY, VERSION, trainable_weights
from ckptfmt._files import io
from ckptfmt._files.text_outputs import check_not_a_checkpoint
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import PENDING, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._rules import toml
from ckptfmt._storage.files import Location
from ckptfmt._storage.output import WriteOptions, writing

_HEADING = """\
# What a checkpoint must hold, as a schema for `ckptfmt validate`.
# In a name, {0..3} stands for each of those numbers, and * for any text.
# In a shape, * is any length, and a word is a length that is the same wherever it appears.
"""


class SchemaResult(NamedTuple):
    """A schema's text, and the notes of its checkpoint's reader."""

    text: str
    notes: list[str]


def schema(
    source: Location | Checkpoint,
    destination: Location | None = None,
    *,
    format: str | None = None,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
) -> str:
    """Return the text of a schema that this checkpoint meets, for `validate(schema=...)`.

    Args:
        destination: where to write it as well. A checkpoint there is never replaced.
    """
    result = make_schema(
        source, destination, format=format, ignore_manifest=ignore_manifest, assume=assume
    )
    return result.text


def make_schema(
    source: Location | Checkpoint, destination: Location | None, **read_options: Any
) -> SchemaResult:
    """Do what `schema` does, and return the reader's notes too."""
    if destination is not None:
        check_not_a_checkpoint(destination, "a schema")
    with io.opened(source, **read_options) as read:
        text = _HEADING + "\n".join(_lines(read.checkpoint)) + "\n"
    if destination is not None:
        with writing(destination, WriteOptions()) as output:
            output.write([text.encode()])
    return SchemaResult(text, list(read.notes))


def _lines(checkpoint: Checkpoint) -> Iterator[str]:
    yield toml.statement("version", VERSION)
    yield toml.statement("step", checkpoint.step is not None)
    yield toml.statement("epoch", checkpoint.epoch is not None)
    state_keys = [_literal(key) for key in checkpoint.state if isinstance(key, str)]
    yield toml.statement("state", state_keys)
    yield toml.statement("allow_extra", [])
    yield toml.statement("allow_inf", [])

    forms = {_literal(name): describe(tensor) for name, tensor in checkpoint.weights.items()}
    yield from _table("[weights]", fold(forms))
    if checkpoint.aliases:
        ties = {_literal(alias): name for alias, name in checkpoint.aliases.items()}
        yield from _table("[ties]", fold(ties))
    if not checkpoint.optimizers:
        return
    algorithms = {
        name: optimizer.algorithm or ANY for name, optimizer in checkpoint.optimizers.items()
    }
    yield from _table("[optimizers]", algorithms)
    trainable = trainable_weights(checkpoint)
    for name, optimizer in checkpoint.optimizers.items():
        for dtypes, parameters in _parameters_by_slots(optimizer).items():
            entries = {"optimizer": name, "dtypes": dict(dtypes)}
            yield from _table("[[slots]]", entries | _selection(parameters, trainable))


def _table(heading: str, entries: dict[str, Any]) -> Iterator[str]:
    yield ""
    yield heading
    for key, value in entries.items():
        yield toml.statement(key, value)


def _parameters_by_slots(optimizer: Optimizer) -> dict[tuple[tuple[str, str], ...], list[str]]:
    """Group the parameters by the names and dtypes of their slots, less pending gradients."""
    groups = defaultdict(list)
    for parameter, slots in optimizer.slots.items():
        dtypes = tuple(
            (slot, value.dtype.value if isinstance(value, Tensor) else ANY)
            for slot, value in slots.items()
            if role_of(optimizer, slot) not in PENDING
        )
        if dtypes:
            groups[dtypes].append(parameter)
    return groups


def _selection(parameters: list[str], trainable: list[str]) -> dict[str, Any]:
    """Return the entry that picks these parameters: their list, or the others' if it is shorter."""
    chosen = set(parameters)
    listed = _folded(parameters)
    others = _folded(name for name in trainable if name not in chosen)
    if not chosen <= set(trainable) or len(listed) <= len(others):
        return {"parameters": listed}
    return {"except": others} if others else {}


def _folded(names: Iterable[str]) -> list[str]:
    return list(fold(dict.fromkeys(map(_literal, names))))


def _literal(name: str) -> str:
    """Return the pattern for one name. Unlike in a rule, any brace may start a range."""
    return re.sub(r"([*{\\])", r"\\\1", name)
