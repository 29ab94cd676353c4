"""What a reader can record of optimizer state that lives in a graph, for a reset to go by."""

from collections.abc import Mapping

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.optimizer import Optimizer

# In any origin's layout: a tensor's flat name → the name that its file has for it.
FILE_NAMES = "file_names"

# The rest are variant facts. The file has a place for these slots, and for no others.
FIXED_SLOTS = "fixed_slots"
# The file holds no hyperparameters: whatever runs it has its own.
SESSION_SETTINGS = "session_settings"
# Slot → the number that it starts at, where its role doesn't tell.
INITIAL = "initial"
# Where epsilon enters the update, if not where torch has it.
EPSILON = "epsilon"
# The keys to assume before the slots mean anything outside files of their own kind.
UNEXPLAINED = "unexplained"


def file_names(checkpoint: Checkpoint) -> Mapping[str, str]:
    names = checkpoint.origin and layout_of(checkpoint, checkpoint.origin.format).get(FILE_NAMES)
    return {k: v for k, v in names.items() if type(v) is str} if type(names) is dict else {}


def what_to_assume(optimizer: Optimizer) -> str:
    """The options that would explain the slots; empty if none is needed."""
    keys = optimizer.variant.get(UNEXPLAINED)
    return " ".join(f"--assume {key}=..." for key in keys) if type(keys) is list else ""
