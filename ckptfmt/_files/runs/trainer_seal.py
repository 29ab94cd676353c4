"""The checksums of a Trainer's checkpoint folder, in a hidden file inside it.

A Trainer writes its files in place, and neither syncs nor checksums them. While a `Checkpointer`
is at work, the trainer_state.json that the Trainer writes has the mark `UNFINISHED`. The save is
committed when, after the seal, that file is replaced by one without the mark.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ckptfmt._files.run_record import SaveRecord
from ckptfmt._frameworks.torch.containers import value_at
from ckptfmt._model.blob import Blob, InMemory
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage import file_system
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.drafts import ANY_TARGET, is_draft
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt._storage.source import Source, accessing, parsing
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.threads import for_each
from ckptfmt.converters.safetensors.model_folder import TRAINER_SEAL, TRAINER_STATE

# A key among the states of the callbacks, which is the one place that a Trainer keeps for others.
UNFINISHED = "ckptfmt.unfinished"
_CALLBACKS = "stateful_callbacks"
# Where a finished save says where and when it was made. A Trainer reads this entry without
# complaint, and writes it anew each time, so no later save inherits it.
_CONTROL, _ORIGIN = "TrainerControl", "ckptfmt"


class Seal(msgspec.Struct, frozen=True):
    """A save's place in its run, and the digest of each of its files, by relative name."""

    record: SaveRecord
    files: dict[str, str]


def read_state(folder: str) -> dict[str, Any]:
    """Return the contents of a save's trainer_state.json."""
    with Source(os.path.join(folder, TRAINER_STATE)) as file, parsing(TRAINER_STATE):
        state = json.loads(file.read(0, file.size))
    if not isinstance(state, dict):
        raise InvalidFileError(f"{TRAINER_STATE} holds no JSON object")
    return state


def is_unfinished(state: Mapping[str, Any]) -> bool:
    callbacks = state.get(_CALLBACKS)
    return isinstance(callbacks, dict) and UNFINISHED in callbacks


def original_folder(state: Mapping[str, Any]) -> str | None:
    """Return the folder in which a state was committed, if it says."""
    folder = value_at(dict(state), (_CALLBACKS, _CONTROL, _ORIGIN, "folder"))
    return folder if isinstance(folder, str) else None


def read(folder: str) -> Seal | None:
    """Return a save's seal, or None if it has none."""
    path = os.path.join(folder, TRAINER_SEAL)
    with accessing(path):
        if store_for(path).stat(path) is None:
            return None
    with Source(path) as file:
        try:
            return msgspec.json.decode(file.read(0, file.size), type=Seal)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise InvalidFileError(f"{TRAINER_SEAL} is damaged: {error}") from error


def verify(folder: str) -> None:
    """Raise unless the files that a save's seal lists are as they were written."""
    seal = read(folder)
    if seal is None:
        return
    digests = _digests(folder, seal.files)
    for name, expected in seal.files.items():
        if digests[name] != expected:
            raise InvalidFileError(
                f"{name} has changed since it was saved; if you changed it, delete {TRAINER_SEAL}",
                path=folder,
            )


def commit(folder: str, record: SaveRecord) -> None:
    """Make a local save durable, seal it, and then mark it as finished."""
    state = read_state(folder)
    state[_CALLBACKS].pop(UNFINISHED, None)
    state[_CALLBACKS][_CONTROL][_ORIGIN] = {"folder": folder, "time": record.time}
    finished_state = json.dumps(state, indent=2, sort_keys=True).encode() + b"\n"
    with accessing(folder, "write"):
        names = _sync(Path(folder))
    digests = _digests(folder, names) | {TRAINER_STATE: _digest(InMemory(finished_state))}
    seal = msgspec.json.encode(Seal(record, digests))
    for name, contents in ((TRAINER_SEAL, seal), (TRAINER_STATE, finished_state)):
        with writing(os.path.join(folder, name), WriteOptions()) as output:
            output.write([contents])


def _sync(folder: Path) -> list[str]:
    """Make a folder durable, and return the names of the files that are the save's."""
    names = []
    for path in sorted(folder.rglob("*")):
        if path.is_dir():
            file_system.sync_folder(str(path))
        elif path.name != TRAINER_SEAL and not is_draft(path.name, ANY_TARGET):
            with path.open("rb+") as file:
                file_system.sync_file(file.fileno())
            names.append(path.relative_to(folder).as_posix())
    file_system.sync_folder(str(folder.parent))
    return names


def _digests(folder: str, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    digests = dict.fromkeys(names, "")
    with Source(folder) as source:
        blobs = {name: source.sibling(name) for name in names}
        for_each(lambda name: digests.update({name: _digest(blobs[name])}), names)
    return digests


def _digest(blob: Blob) -> str:
    return digest("".join(map(digest, blob.chunks())).encode())
