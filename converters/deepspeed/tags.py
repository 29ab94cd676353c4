"""Finding DeepSpeed's saves in a folder."""

import re

from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._storage.source import Source

# The tag of a folder that is itself a save.
HERE = ""

_RANK_FILE = re.compile(r"(.*_)?(mp|pp|expp)_rank_\d+.*_states\.pt|layer_\d+.*model_states\.pt")
# The text files that name the newest tag, in order of preference.
POINTERS = ("latest", "latest_universal")
_LONGEST_POINTER = 1024
_USUAL_TAG = re.compile(r"global_step\d+.*|pytorch_model(_\d+)?")
# DeepSpeed copies these into the folder at every save.
SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")


def tags_in(folder: Source) -> list[str]:
    """Return the names of the sub-folders that are saves, or `HERE`; none for any other folder."""
    names = folder.listing()
    if any(map(_RANK_FILE.fullmatch, names)):
        return [HERE]
    if not {*SCRIPTS, *POINTERS} & set(names):
        names = list(filter(_USUAL_TAG.fullmatch, names))
    return [name for name in names if _is_save(folder, name)]


def _is_save(folder: Source, name: str) -> bool:
    info = folder.facts(name)
    if info is None or not info.is_folder or name.startswith("."):
        return False
    # Not `member`, after which the sub-folder would count as read.
    with Source(f"{folder.path}/{name}") as subfolder:
        return any(map(_RANK_FILE.fullmatch, subfolder.listing()))


def belongs_to_trainer(folder: Source) -> bool:
    """Tell whether a folder has files from Hugging Face's libraries beside DeepSpeed's saves."""
    from ckptfmt.converters.safetensors import model_folder

    names = folder.listing()
    if any(map(_RANK_FILE.fullmatch, names)):
        return False
    return any(map(model_folder.is_training_state, names)) or model_folder.CONFIG in names


def newest(folder: Source, tags: list[str]) -> str:
    """Return the tag that DeepSpeed would resume from."""
    if tags == [HERE]:
        return HERE
    named = [_read_pointer(folder, name) for name in POINTERS if name in folder.listing()]
    for tag in named:
        if tag in tags:
            return tag
    if named:
        raise InvalidFileError(
            f"DeepSpeed's newest save here is {named[0]!r}, which is gone; name one of "
            f"{quote_names(tags)}"
        )
    if len(tags) > 1:
        raise UnsupportedError(
            f"this folder holds several checkpoints; name one of {quote_names(tags)}"
        )
    return tags[0]


def _read_pointer(folder: Source, name: str) -> str:
    with folder.member(name) as file:
        return file.head[:_LONGEST_POINTER].decode(errors="replace").strip()
