"""What a Manager's save says of its place in the run's history.

The record lies inside the save, so the two are committed, copied and deleted as one. It is kept
in the manifest's `origin`, which the format has other readers keep unread.
"""

from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import msgspec

from ckptfmt._model.checkpoint import Checkpoint, Origin

Mode = Literal["min", "max"]
NonFinite = Literal["nan", "inf"]

_KEY = "ckptfmt.run"
# The format of an origin that is there only to hold a record.
_HOLDER = "ckptfmt"


class Position(NamedTuple):
    """A save's place in the order in which the saves of a folder were made."""

    sequence: int
    step: int


class Gap(NamedTuple):
    """The stretch of a run that a rollback abandoned: all that lies between two saves."""

    after: Position
    before: Position

    def covers(self, position: Position) -> bool:
        return self.after < position < self.before


class Health(msgspec.Struct, frozen=True, omit_defaults=True):
    """The verdict on a save's weights.

    Attributes:
        diverged: how many weights have turned NaN or infinite.
        example: the name of one of those.
        tolerated: the weights that are not finite by design, such as masks.
        counts: how many such values each of those has.
    """

    diverged: int = 0
    example: str = ""
    tolerated: dict[str, NonFinite] = {}
    counts: dict[str, int] = {}


class SaveRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The facts about a save that only the Manager that made it could know.

    Attributes:
        run: the identifier that it shares with the saves that it continues.
        sequence: greater than that of every save that was in the folder.
        time: when it was made, in seconds since 1970. It is shown, and decides nothing.
        abandoned: the stretches of the run that it does not descend from.
        highest_unrecorded: the highest step of a save without a record that was in the folder.
        earlier: the names of the saves that were in the folder, unless there were many.
        metric, mode: how its Manager ranked saves.
    """

    run: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]  # It goes into a file's name.
    sequence: int
    time: float
    health: Health = msgspec.field(default_factory=Health)
    abandoned: tuple[Gap, ...] = ()
    highest_unrecorded: int = -1
    earlier: tuple[str, ...] | None = None
    metric: str | None = None
    mode: Mode = "min"


def encode(record: SaveRecord) -> bytes:
    return msgspec.json.encode(record)


def decode(text: str | bytes) -> SaveRecord | None:
    """Return None for a text that is no record, so that its save counts as having none."""
    try:
        return msgspec.json.decode(text, type=SaveRecord)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def with_record(checkpoint: Checkpoint, record: SaveRecord) -> Checkpoint:
    """Return the checkpoint as a Manager stores it."""
    origin, text = checkpoint.origin, encode(record).decode()
    if origin is not None and type(origin.layout) is dict and origin.format != _HOLDER:
        stored = Origin(origin.format, {**origin.layout, _KEY: text})
    elif origin is not None:
        stored = Origin(_HOLDER, {_KEY: text, "format": origin.format, "layout": origin.layout})
    else:
        stored = Origin(_HOLDER, {_KEY: text})
    return replace(checkpoint, origin=stored)


def split_record(stored: Checkpoint) -> tuple[Checkpoint, SaveRecord | None]:
    """Undo `with_record`, so that no record is carried into a file that is made from this one."""
    if stored.origin is None or type(stored.origin.layout) is not dict:
        return stored, None
    if type(stored.origin.layout.get(_KEY)) is not str:
        return stored, None
    layout = dict(stored.origin.layout)
    record = decode(layout.pop(_KEY))
    origin = None
    if stored.origin.format != _HOLDER:
        origin = Origin(stored.origin.format, layout)
    elif type(layout.get("format")) is str:
        origin = Origin(layout["format"], layout.get("layout"))
    return replace(stored, origin=origin), record
