"""The names that a file has for tensors, where they differ from the flat names."""

from collections.abc import Mapping

from ckptfmt._model.checkpoint import Checkpoint, layout_of

# In any origin's layout: a tensor's flat name → the name that its file has for it.
FILE_NAMES = "file_names"


def file_names(checkpoint: Checkpoint) -> Mapping[str, str]:
    """Return the name in the file for each flat name that the reader recorded one for."""
    if checkpoint.origin is None:
        return {}
    names = layout_of(checkpoint, checkpoint.origin.format).get(FILE_NAMES)
    if type(names) is not dict:
        return {}
    return {flat: name for flat, name in names.items() if type(name) is str}
